"""A way for code in a visit to read the paused run's own gradients and random state, and not the visit's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_providers: list[Callable[[], AbstractContextManager[object]]] = []


@contextmanager
def providing_runs_state(provider: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Span a visit, whose ``provider`` brings back the run's state for a block."""
    _providers.append(provider)
    try:
        yield
    finally:
        _providers.pop()


def runs_state() -> AbstractContextManager[object]:
    """Within this block, gradients and random states are those that the paused run will go on with."""
    return _providers[-1]() if _providers else nullcontext()
