"""Telling which fields of an object one side has changed, and carrying those over to the other's copy."""

import contextlib
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from nbkit.group.codec import definitions
from nbkit.group.codec.hashing import Hasher
from nbkit.group.codec.pickler import SCALARS, ValuePickler
from nbkit.group.sync.journal import ABSENT, Journal

Path = tuple[Hashable, ...]
Marks = dict[Path, Hashable]
"""For each field, something that is equal for equal contents. None where that would take too long to tell."""

OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)
_LEAST_DEPTH, _MOST_DEPTH = 3, 100
_MOST_MARKS = 20_000
_MOST_FIELDS = 1000
_MOST_BYTES = 1 << 20


def marks_of(value: Any, name_unit: Callable[[Any], Hashable]) -> Marks:
    """Fingerprint a value's fields. One that is very large, or is met again, counts as a whole.

    ``name_unit`` names the objects that count by identity, and gives None for any other.
    """
    marks: Marks = {}
    opened: set[int] = set()

    def can_open(path: Path, part: Any) -> bool:
        has_room = len(path) < _MOST_DEPTH and len(marks) < _MOST_MARKS and id(part) not in opened
        return has_room or len(path) < _LEAST_DEPTH

    def visit(path: Path, part: Any) -> None:
        if type(part) in SCALARS:
            marks[path] = repr(part)
        elif (name := name_unit(part)) is not None:
            marks[path] = name
        elif can_open(path, part) and (fields := _fields(part)) is not None:
            opened.add(id(part))
            # A list that grew or shrank is changed as a whole, since its places have shifted.
            marks[path] = type(part).__name__, len(part) if type(part) is list else None
            for key, inner in enumerate(fields) if type(fields) is list else list(fields.items()):
                visit((*path, key), inner)
        else:
            marks[path] = _digest(part, name_unit)

    visit((), value)
    return marks


def changed(before: Marks, after: Marks) -> set[Path]:
    return {path for path in before.keys() | after.keys() if before.get(path, ()) != after.get(path, ())}


def carry_over(
    source: Any, target: Any, paths: Iterable[Path], order: Marks, journal: Journal | None = None
) -> None:
    """Make these fields of the target as they are in the source, whose ``order`` new ones keep."""
    wanted = set(paths) - {()}
    outermost = {path for path in wanted if not any(path[:end] in wanted for end in range(len(path)))}
    for path in [*(outermost - order.keys()), *(path for path in order if path in outermost)]:
        with contextlib.suppress(LookupError, TypeError):  # the other side has done away with what held it
            there = _fields(_at(target, path[:-1]))
            (journal or Journal()).set_item(there, path[-1], _at(source, path) if path in order else ABSENT)


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = _fields(value)[key]
    return value


def _fields(value: Any) -> Any:
    """The dict or list that holds a value's parts, or None if it is to be taken as a whole."""
    if not issubclass(type(value), (dict, list, *OPAQUE)) and id(value) not in definitions.tokens:
        value = getattr(value, "__dict__", None) or None
    if isinstance(value, dict):
        return value if len(value) <= _MOST_FIELDS and all(type(key) in SCALARS for key in value) else None
    return value if type(value) is list and len(value) <= _MOST_FIELDS else None


def _digest(value: Any, name_unit: Callable[[Any], Hashable]) -> Hashable:
    if type(value) in (set, tuple) and len(value) < 10 and all(type(each) in SCALARS for each in value):
        return repr(value)
    pickler = ValuePickler(hasher := Hasher(_MOST_BYTES), hasher.write_buffer)
    pickler.persistent_id = lambda part: name_unit(part) or definitions.tokens.get(id(part))
    try:
        pickler.dump(value)
    except Exception:
        return None
    return hasher.hash.digest()
