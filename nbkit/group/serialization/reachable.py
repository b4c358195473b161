"""Walking through what a value holds, without running any of its code."""

import gc
from collections.abc import Callable, Iterator
from typing import Any


def reachable(value: Any, limit: int, is_leaf: Callable[[Any], bool]) -> Iterator[Any]:
    """The value and what it holds, nearest first. Past ``limit`` objects, no further one is looked into."""
    found, seen = [value], {id(value)}
    for each in found:
        yield each
        if len(found) < limit and not is_leaf(each):
            parts = {id(part): part for part in gc.get_referents(each)[:limit]}
            found += [part for key, part in parts.items() if key not in seen]
            seen.update(parts)
