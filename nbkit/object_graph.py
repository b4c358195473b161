"""Walking through what objects hold, nearest first, without running any of their code."""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

Label = TypeVar("Label")

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), range})
"""The types whose objects hold nothing."""


class Walk(Generic[Label]):
    """A breadth-first walk that its user steers: iterate over it, and ``add`` the parts of each new object.

    It yields an object once for each way of reaching it, with the label that it was added under, such as a
    path. It accepts at most ``limit`` additions, and ``is_cut_short`` says whether it had to refuse any.
    """

    def __init__(self, limit: int = sys.maxsize) -> None:
        self.is_cut_short = False
        self._room = limit
        self._queue: deque[tuple[Any, Label]] = deque()
        self._seen: dict[int, Any] = {}  # holds the objects, so that no id is used twice

    def __iter__(self) -> Iterator[tuple[Any, Label]]:
        while self._queue:
            yield self._queue.popleft()

    def add(self, parts: Iterable[tuple[Any, Label]]) -> None:
        rest, before = iter(parts), len(self._queue)
        self._queue.extend(islice(rest, self._room))
        self._room -= len(self._queue) - before
        self.is_cut_short = self.is_cut_short or (not self._room and next(rest, None) is not None)

    def enter(self, value: Any) -> bool:
        """Mark an object as seen, and return whether it is new."""
        is_new, self._seen[id(value)] = id(value) not in self._seen, value
        return is_new

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen


class WalkResult(NamedTuple):
    """What ``reachable`` has found, and whether it had to stop at its limit."""

    objects: list[Any]
    is_cut_short: bool


def reachable(value: Any, parts_of: Callable[[Any], Iterable[Any]], limit: int) -> WalkResult:
    """The value and all that it holds, each once. ``parts_of`` says what an object holds, if anything."""
    found, seen = [value], {id(value)}
    for each in found:
        for part in parts_of(each):
            if id(part) not in seen:
                if len(found) >= limit:
                    return WalkResult(found, is_cut_short=True)
                seen.add(id(part))
                found.append(part)
    return WalkResult(found, is_cut_short=False)


def referents(value: Any, opaque: Any = ()) -> list[Any]:
    """What an object holds, apart from numbers and strings. One of an ``opaque`` class counts as empty."""
    parts = [] if issubclass(type(value), opaque) else gc.get_referents(value)
    return [] if ATOMS.issuperset(map(type, parts)) else [part for part in parts if type(part) not in ATOMS]


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own ``__dict__``. Some classes in C, such as asyncio's Future, hide theirs."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes
