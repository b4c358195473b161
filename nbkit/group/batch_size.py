"""``Group.find_batch_size``: it takes a snapshot, tries sizes, and restores the snapshot."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from nbkit.display import Live
from nbkit.errors import GroupError, RankError
from nbkit.group.snapshot.record import Snapshot
from nbkit.group.snapshots import Snapshots
from nbkit.monitor.memory.batch_sizes.search import Search
from nbkit.monitor.memory.batch_sizes.trial import DoesNotFit, try_size

_ABSURD = 2**31
_NAME = "before find_batch_size"
_searches = itertools.count(1)

RunTrial = Callable[..., list[Any]]


class Rewindable(Protocol):
    """What the search needs of a group."""

    @property
    def alive(self) -> bool: ...
    @property
    def snapshots(self) -> Snapshots: ...
    def snapshot(self, name: str) -> Snapshot: ...
    def _restore(self, snapshot: Snapshot, branch: None) -> object: ...


def find(
    group: Rewindable, run: RunTrial, step: Callable[[int], object], start: int, limit: int | None
) -> int:
    _check(step, start, limit)
    search = Search(start, limit or max(start, _ABSURD))
    live, failure = Live(f"batch size:{next(_searches)}", lambda: search), None
    with _rewound(group) as before:
        try:
            while size := search.next_size():
                live.refresh()
                if failure:  # it may have cut an optimizer's step in two
                    group._restore(before, None)
                try:
                    search.note_run(size, run(try_size, step, size, list(before.skipped)))
                    failure = None
                except RankError as error:
                    if not (isinstance(error.__cause__, DoesNotFit) and group.alive):
                        raise
                    search.note_failure(size, (failure := error).ranks)
        finally:
            search.was_stopped = True
            live.finish()
    if not search.best:
        raise failure or GroupError(f"{search.finding} Free some, or use fewer ranks.")
    if limit is None and not search.failed:
        raise ValueError(
            f"Even a batch of {search.best:,} fits, so step(size) cannot be making a batch of that size. "
            "If it slices a dataset, pass limit=len(dataset)."
        )
    return search.best


def _check(step: object, start: object, limit: object) -> None:
    if not callable(step):
        raise TypeError(
            f"step={step!r:.80} is not a function. Pass one that takes a batch size and trains for one step. "
            "For one that was defined on the ranks, pass `lambda size: step(size)`."
        )
    if type(start) is not int or start < 1:
        raise ValueError(f"start={start!r:.80} is not a batch size. Pass a whole number, 1 or more.")
    if limit is not None and (type(limit) is not int or limit < start):
        raise ValueError(f"limit={limit!r:.80} must be a whole number, at least start={start}, or None.")


@contextlib.contextmanager
def _rewound(group: Rewindable) -> Iterator[Snapshot]:
    """Take a snapshot, and restore it when the block ends.

    If the ranks cannot be put back, the snapshot stays as the latest, where ``recover`` finds it.
    """
    names = (_NAME + f" {number}" * (number > 1) for number in itertools.count(1))
    before = group.snapshot(next(name for name in names if name not in group.snapshots))
    try:
        yield before
    finally:
        if group.alive:
            try:
                group._restore(before, None)
            except BaseException as error:
                error.args = (
                    f"{error}\nThe ranks still hold what the trials did. Undo that with "
                    f"group.restore({before.name!r}).".lstrip(),
                )
                raise
            del group.snapshots[before.name]
