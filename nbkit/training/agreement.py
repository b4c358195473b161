"""Saving and loading in steps that succeed on all ranks or fail on all, so that no rank is left waiting."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch

from nbkit.display import rank_label
from nbkit.distributed import all_gather, barrier, get_rank
from nbkit.distributed.collectives import group_size
from nbkit.distributed.identity import is_supervised
from nbkit.distributed.rendezvous import Rendezvous
from nbkit.distributed.uninterruptible import uninterruptible
from nbkit.errors import CheckpointError
from nbkit.training.ema import averages_set_aside

T = TypeVar("T")
Report = TypeVar("Report")
Gather = Callable[[Any], list[Any]]

_ROLL_CALL_S = 30.0
_BACKGROUND_PATIENCE_S = 1800.0
_MOST_NAMES, _MOST_PROBLEMS = 4, 10


def together(gather: Gather, action: str, step: Callable[[], T]) -> list[T]:
    """Run ``step`` and return every rank's result. If it raised on any rank, raise on all."""
    result, failure, message = None, None, None
    try:
        result = step()
    except Exception as error:
        failure = error
        is_explained = isinstance(error, CheckpointError)
        message = str(error) if is_explained else f"Could not {action}: {type(error).__name__}: {error}"
    outcomes = gather((result, message))
    if failed := {rank: text for rank, (_, text) in enumerate(outcomes) if text is not None}:
        where = "" if len(failed) == len(outcomes) else f" (on {rank_label(failed)})"
        cause = failure.__cause__ if isinstance(failure, CheckpointError) else failure
        raise CheckpointError((message or failed[min(failed)]) + where) from cause
    return [theirs for theirs, _ in outcomes]


def require_all_ranks(function: str, timeout: float | None) -> None:
    """Wait until all ranks have called the same function, before its first collective."""
    if timeout is None and is_supervised():
        barrier()  # needs no time limit, since the group's owner reports a rank that can never come
    elif Rendezvous(function).meet(timeout=(timeout := timeout or _ROLL_CALL_S)) is None:
        raise CheckpointError(
            f"Rank {get_rank()} called {function}, but not all {group_size()} ranks did "
            f"within {timeout:g} s. Every rank must call it: remove any `if rank == 0` around it. "
            "If the others are only slow, pass a longer timeout=."
        )


def background_gather(name: str) -> Gather:
    """A gather for a background thread, where a collective could pair with one of the training loop's."""
    rendezvous = Rendezvous(name)

    def gather(value: Any) -> list[Any]:
        if (values := rendezvous.meet(value, timeout=_BACKGROUND_PATIENCE_S)) is None:
            raise CheckpointError(
                f"A background save waited {_BACKGROUND_PATIENCE_S:g} s for other ranks in vain."
            )
        return values

    return gather


def listed(names: Iterable[object]) -> str:
    """The first few names, and how many more there are."""
    words = list(map(str, names))
    more = f" and {len(words) - _MOST_NAMES} more" if words[_MOST_NAMES:] else ""
    return ", ".join(words[:_MOST_NAMES]) + more


class Load(abc.ABC, Generic[Report]):
    """The one path by which files are loaded into living objects: match, agree, prepare, apply.

    Only ``apply`` changes anything, and it begins only once every rank has passed the other three. The ranks
    work jointly if the objects are sharded or replicated. Otherwise one may load by itself, as into a model
    for evaluation.
    """

    function: str
    """The public function, which all ranks must have called."""
    source: str
    """What messages call the files."""
    misfit_text: str
    is_joint: bool
    timeout: float | None = None
    _has_met = False

    @abc.abstractmethod
    def match(self) -> Report:
        """Pair the objects' entries with the files', by their headers. The result goes to all ranks."""

    @abc.abstractmethod
    def agree(self, reports: list[Report]) -> None:
        """Raise unless the ranks' matches make up one whole."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Do everything else that can fail because of the files or the objects."""

    @abc.abstractmethod
    def apply(self) -> None:
        """Change the objects. Doing it twice must give the same result."""

    def run(self) -> None:
        self.agree(together(self._gather, f"load {self.source}", self.match))
        together(self._gather, f"load {self.source}", self.prepare)
        # An interrupt could leave one rank with its old shards while the others load theirs. The end of
        # ``ema.applied()`` would undo a load into the averaged weights.
        with uninterruptible(), averages_set_aside():
            self._gather(None)
            action = f"finish loading {self.source}, so the model has only some of the new weights"
            together(self._gather, action, self._apply_to_the_end)

    def misfit(self, *problems: str) -> CheckpointError:
        lines = "".join(f"\n  {problem}." for problem in problems[:_MOST_PROBLEMS])
        more = f"\n  There are {len(problems) - _MOST_PROBLEMS} more." if problems[_MOST_PROBLEMS:] else ""
        return CheckpointError(f"{self.misfit_text}, so nothing was changed:{lines}{more}")

    def _gather(self, value: Any) -> list[Any]:
        if self.is_joint and not self._has_met:  # not sooner, since ``match`` may find that the load is joint
            require_all_ranks(self.function, self.timeout)
            self._has_met = True
        return all_gather(value) if self.is_joint else [value]

    def _apply_to_the_end(self) -> None:
        try:
            self.apply()
        except KeyboardInterrupt:  # In a script. The objects would be left half old and half new.
            self.apply()
            raise
        finally:
            torch.clear_autocast_cache()  # it holds casts of the old weights
