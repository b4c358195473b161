"""``SmoothedValue``, the meter of one metric, and the checks on the values that it takes."""

import collections
import math
import statistics
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nbkit import _migration
from nbkit._stored import Storable
from nbkit.display.axes import Floats
from nbkit.distributed import all_gather, is_initialized
from nbkit.monitor.metrics.tracker import MetricTracker, window_statistic
from nbkit.tensors import to_local
from nbkit.tensors.readback import Readback, Scalar

# Values are queued, and folded in by numpy this many at a time.
BATCH = 1024


def as_scalar(name: str, value: Any) -> Scalar:
    """Check that a value is one number, and return it as a float, or as a copy that stays on its GPU."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if any(size != 1 for size in value.shape):
            raise ValueError(
                f"{name!r} has shape {tuple(value.shape)}, but a metric is one number. "
                "Reduce it first, for example with .mean()."
            )
        if isinstance(value, torch.Tensor) and not value.is_meta:
            value = tensor = to_local(value.detach())
            if is_on_accelerator(tensor):
                # A copy, because the caller may go on to change the tensor in place.
                return tensor.reshape(()).clone()
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, (str, bytes)):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise TypeError(
        f"{name!r} is the {type(value).__name__} {value!r:.60}, but a metric is one real number. "
        "Pass a float, an int or a tensor with one element."
    )


def is_on_accelerator(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def as_weight(name: str, n: Any) -> float:
    """Check that ``n`` is a number of samples, and return it as a float."""
    weight = n if type(n) is int else n.item() if getattr(n, "ndim", None) == 0 else n
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise ValueError(f"n={n!r} for {name!r} is not a count. Pass the number of samples behind the value.")
    return float(weight)


class SmoothedValue(Storable):
    """A series of values, with statistics over the last ``window_size`` and an average over all.

    The statistics of an empty meter are NaN.

    Args:
        window_size: How many recent values ``median``, ``avg`` and ``max`` cover. None covers all.
        fmt: The template for ``str()``. It may use ``median``, ``avg``, ``global_avg``, ``max``, ``value``,
            ``count`` and ``total``.

    Raises:
        ValueError: ``window_size`` is less than 1.

    Examples:
        >>> loss = SmoothedValue(window_size=2)
        >>> for value in (9, 2, 1):
        ...     loss.update(value)
        >>> loss.median, loss.global_avg, str(loss)
        (1.5, 4.0, '1.5000 (4.0000)')
    """

    __module__ = "nbkit.monitor"
    _STORED_AS = "SmoothedValue"
    _INTERNAL = (
        *("fmt", "_recent", "_updates", "_count", "_total", "_peer_count", "_peer_total", "_tracker"),
        *("_validation_tracker", "_queue", "_queue_has_tensors", "_in_flight", "_route", "_collect"),
    )

    def __init__(self, window_size: int | None = 20, fmt: str | None = None) -> None:
        if window_size is not None and (not isinstance(window_size, int) or window_size < 1):
            raise ValueError(f"A window of {window_size!r} values is not possible. Pass 1 or more.")
        self.fmt = fmt
        self._create_buffers(window_size)
        self.reset()

    def _create_buffers(self, window_size: int | None) -> None:
        self._recent: collections.deque[float] = collections.deque(maxlen=window_size)
        # The queue is flat: each entry's value, weight and step follow one another.
        self._queue: list[Any] = []
        self._queue_has_tensors = False
        self._in_flight: collections.deque[Readback] = collections.deque()
        # A logger that owns this meter sets these: its ``add`` for this metric, and its buffer's ``deliver``.
        self._route: Callable[..., None] | None = None
        self._collect: Callable[[], None] | None = None
        self._tracker = MetricTracker(window_size)
        # While the logger is in a validation loop, this tracker gets the values instead.
        self._validation_tracker: MetricTracker | None = None

    def reset(self) -> None:
        """Forget every value."""
        if self._collect is not None:
            self._collect()
        self._queue.clear()
        self._in_flight.clear()
        self._recent.clear()
        self._updates = 0
        self._count = self._total = 0.0
        # The other ranks' share at the last synchronisation, kept apart so that it is never added twice.
        self._peer_count = self._peer_total = 0.0
        (self._validation_tracker or self._tracker).reset()

    def update(self, value: Any, n: float = 1) -> None:
        """Add a value that is the mean of ``n`` samples.

        Args:
            value: A number or a one-element tensor.
            n: The number of samples behind the value, which is its weight in ``global_avg``.
        """
        if self._route is not None:
            self._route(value, n=n)
        else:
            self._push(as_scalar("value", value), as_weight("value", n), self._updates)
            self._updates += 1

    def synchronize_between_processes(self) -> None:
        """Make ``count``, ``total`` and ``global_avg`` cover all ranks. Every rank must call it."""
        self._adopt_totals(all_gather(self._own_totals()))

    @property
    def deque(self) -> collections.deque[float]:
        """The values in the window, oldest first."""
        self._fold()
        return self._recent

    @property
    def count(self) -> float:
        """The number of samples so far."""
        count = self._own_totals()[0] + self._peer_count
        return int(count) if count.is_integer() else count

    @count.setter
    def count(self, count: float) -> None:
        self._fold()
        self._count, self._peer_count = float(count), 0.0

    @property
    def total(self) -> float:
        """The sum over all samples."""
        return self._own_totals()[1] + self._peer_total

    @total.setter
    def total(self, total: float) -> None:
        self._fold()
        self._total, self._peer_total = float(total), 0.0

    @property
    def global_avg(self) -> float:
        """The mean over all samples."""
        return self.total / self.count if self.count else math.nan

    @property
    def median(self) -> float:
        """The median of the window: for an even number of values, the mean of the middle two."""
        return window_statistic(self.deque, statistics.median)

    @property
    def avg(self) -> float:
        """The mean of the window."""
        return window_statistic(self.deque, lambda values: sum(values) / len(values))

    @property
    def max(self) -> float:
        """The largest value in the window."""
        return window_statistic(self.deque, max)

    @property
    def value(self) -> float:
        """The latest value."""
        return self.deque[-1] if self.deque else math.nan

    def state_dict(self) -> dict[str, Any]:
        """Return everything in the meter, as plain Python values."""
        return self._plain_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state.

        Args:
            state: What ``state_dict`` returned, in this release or an earlier one.
        """
        self.reset()
        self._set_values(_migration.upgrade_meter_state_dict(state))

    def _plain_state(self) -> dict[str, Any]:
        self._fold()
        return {
            "window_size": self._recent.maxlen,
            "fmt": self.fmt,
            "recent": list(self._recent),
            "updates": self._updates,
            "totals": [self._count, self._total, self._peer_count, self._peer_total],
            "track": self._tracker.state_dict(),
        }

    def _load_plain_state(self, state: dict[str, Any]) -> None:
        self._create_buffers(state["window_size"])
        self._set_values(state)

    def _set_values(self, state: Mapping[str, Any]) -> None:
        self.fmt = state["fmt"]
        self._recent = collections.deque(state["recent"], state["window_size"])
        self._updates = state["updates"]
        self._count, self._total, self._peer_count, self._peer_total = state["totals"]
        self._tracker.recent = collections.deque(maxlen=state["window_size"])
        self._tracker.load_state_dict(state["track"])

    def __str__(self) -> str:
        if self.fmt is None:
            return f"{_fixed(self.median)} ({_fixed(self.global_avg)})"
        fields = ("median", "avg", "global_avg", "max", "value", "count", "total")
        return self.fmt.format(**{field: getattr(self, field) for field in fields})

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def _push(self, value: Scalar, weight: float, step: int) -> None:
        if weight:  # the mean of an empty batch is NaN, and must not spoil the total
            self._queue_has_tensors |= type(value) is not float
            self._queue.extend((value, weight, step))
            if len(self._queue) >= 3 * BATCH:
                self._fold(wait=False)

    def _push_many(self, values: Floats, steps: Floats) -> None:
        self._fold(wait=False)
        if self._in_flight:
            for value, step in zip(values.tolist(), steps.tolist(), strict=True):
                self._push(value, 1.0, step)
        else:
            self._absorb(values, np.ones(len(values)), steps)

    def _fold(self, *, wait: bool = True) -> None:
        """Take queued values into the statistics. Without ``wait``, values still on a GPU stay queued."""
        if self._collect is not None:
            self._collect()
        if self._queue:
            entries = self._queue.copy()
            self._queue.clear()
            if self._queue_has_tensors or self._in_flight:
                self._queue_has_tensors = False
                self._in_flight.append(Readback(entries))
            else:
                self._absorb(*_columns(entries))
        while self._in_flight and (wait or self._in_flight[0].ready()):
            self._absorb(*_columns(self._in_flight.popleft().result()))

    def _absorb(self, values: Floats, weights: Floats, steps: Floats) -> None:
        self._recent.extend(values[-(self._recent.maxlen or 0) :].tolist())
        added = (self._validation_tracker or self._tracker).absorb(values, weights, steps)
        self._count += added.samples
        self._total += added.total

    def _own_totals(self) -> tuple[float, float]:
        self._fold()
        return self._count, self._total

    def _adopt_totals(self, by_rank: list[tuple[float, float]]) -> None:
        """Note the other ranks' samples and sums, given those of every rank."""
        del by_rank[dist.get_rank() if is_initialized() else 0]
        self._peer_count = float(sum(count for count, _ in by_rank))
        self._peer_total = float(sum(total for _, total in by_rank))


def _columns(entries: list[float]) -> Floats:
    return np.fromiter(entries, np.float64, len(entries)).reshape(-1, 3).T


def _fixed(value: float) -> str:
    return f"{value:.4e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"
