"""``watch_layers``, and what it returns."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from nbkit import parallel
from nbkit._torch.autograd import require_watching
from nbkit.display import Block, Layout
from nbkit.distributed import all_gather, get_rank
from nbkit.distributed.identity import is_supervised
from nbkit.distributed.rendezvous import all_are_here
from nbkit.monitor.models.watching.nonfinite import NonFinite
from nbkit.monitor.models.watching.report import LayerReport, LayerRow, RankLayerStats
from nbkit.monitor.models.watching.session import Session


def watch_layers(model: nn.Module, *, every: int = 10) -> "LayerWatch":
    """Show each layer's figures live, and name the source of the first NaN or inf. It changes no result.

    Args:
        model: The model to watch. It may be wrapped or sharded.
        every: The steps between two readings of the figures. Every step is checked for NaN and inf.

    Returns:
        A context manager for the training. What it gives has ``rows``, ``nonfinite`` and ``finding``.

    Raises:
        TypeError: ``model`` is not a module.
        ValueError: ``every`` is less than 1.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Threshold(9.0, float("nan")), nn.Linear(2, 2))
        >>> with watch_layers(model) as watch:
        ...     _ = model(torch.ones(1, 2))
        The first NaN arose on rank 0 at step 0, in the forward pass of layer 1 (Threshold).
        ...
    """
    model = parallel.as_module(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"watch_layers takes a torch module, not {model!r:.80}.")
    if not isinstance(every, int) or isinstance(every, bool) or every < 1:
        raise ValueError(f"every={every!r} must be a whole number of steps, 1 or more.")
    return LayerWatch(model, every)


class LayerWatch(Layout):
    """What ``watch_layers`` returns. Its figures are this rank's within the block, and all ranks' after."""

    def __init__(self, model: nn.Module | None, every: int, report: LayerReport | None = None) -> None:
        self._model, self._every = model, every
        self._session: Session | None = None
        self._last = report or LayerReport([RankLayerStats(get_rank(), 1, [], [], 0, every, None, ())])

    @property
    def finding(self) -> str:
        """The sentence that heads the view."""
        return self._report().finding

    @property
    def nonfinite(self) -> NonFinite | None:
        """The first NaN or inf, with its ``rank``, ``step``, ``layer``, ``kind`` and ``phase``, or None."""
        return self._report().nonfinite

    @property
    def rows(self) -> list[LayerRow]:
        """Each layer's ``name``, ``activation``, ``gradient``, ``update``, ``dead`` and ``history``."""
        return self._report().rows

    def blocks(self) -> Sequence[Block]:
        return self._report().blocks()

    def _report(self) -> LayerReport:
        return self._session.report() if self._session else self._last

    def __enter__(self) -> Self:
        if self._session or self._model is None:
            raise RuntimeError("This watch has been entered before. Call watch_layers(model) for a new one.")
        require_watching()
        self._session, self._model = Session(self._model, self._every), None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        session, self._session = self._session, None
        if session is None:  # a copy, as from a snapshot
            return
        with contextlib.suppress(*[Exception] * (kind is not None)):  # the block's own error matters more
            session.close()
            self._last = session.report()
        if kind is None and all_are_here("watch_layers"):
            self._last = LayerReport(all_gather(self._last.notes[0]))
        if is_supervised():
            session.live.finish()
        else:  # in a script, one rank speaks for those that it has heard
            session.finish(self._last if self._last.notes[0].rank == get_rank() else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerWatch, (None, self._every, self._report())
