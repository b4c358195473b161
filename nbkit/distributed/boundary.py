"""The step boundary, as loops see it: the gap between two items, where a rank may be held."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Gaps = AbstractContextManager[Callable[[], object]]

_watchers: list[Callable[[], Gaps]] = []


def watch_loops(watcher: Callable[[], Gaps]) -> None:
    """For a rank's worker. In any other process, gaps do nothing."""
    _watchers[:] = [watcher]


def loop_gaps() -> Gaps:
    """Spans a loop, and gives a function to call once an item is done with and before the next is fetched."""
    return _watchers[0]() if _watchers else nullcontext(bool)
