"""Telling which fields of an object each side has changed, and carrying those over to the other's copy.

Fields that only one side has changed merge exactly. Where both have set one field, the notebook's value
counts. A container that both have changed and that cannot be matched field by field is a conflict: a list
whose items have moved, a set, or anything past the limits below.
"""

import collections
import contextlib
import json
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from nbkit.group.codec import definitions
from nbkit.group.codec.hashing import Hasher, hash_long_containers
from nbkit.group.codec.pickler import SCALARS, ValuePickler
from nbkit.group.sync.journal import ABSENT, Journal
from nbkit.object_graph import attributes_of

Path = tuple[Hashable, ...]
Marks = dict[Path, Hashable]
"""For each field, something that is equal for equal contents."""

OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)
_MOST_DEPTH = 100
_MOST_MARKS = 20_000
_MOST_FIELDS = 1000


class _Container(NamedTuple):
    """The mark of a container. A list has its length, and one that is taken as a whole has a digest."""

    kind: str
    length: int | None = None
    digest: str | None = None


class _Alias(NamedTuple):
    """The mark of a container that has been met before."""

    path: Path


def marks_of(value: Any, name_unit: Callable[[Any], Hashable]) -> Marks:
    """Fingerprint a value's fields. One that is very large counts as a whole.

    ``name_unit`` names the objects that count by identity, and gives None for any other.
    """
    marks: Marks = {}
    opened: dict[int, Path] = {}

    def visit(path: Path, part: Any) -> None:
        kind = type(part)
        if kind in SCALARS:
            marks[path] = repr(part)
        elif (name := name_unit(part)) is not None:
            marks[path] = name
        elif path[-1:] == ("_tokenizer",) and kind.__module__ == "tokenizers":
            # transformers sets its padding and truncation anew in each call, which is no edit.
            own = json.loads(part.to_str()) | {"padding": None, "truncation": None}
            marks[path] = _Container(kind.__name__, digest=_digest(json.dumps(own), name_unit))
        elif id(part) in opened:
            marks[path] = _Alias(opened[id(part)])
        elif (fields := fields_of(part)) is None and not issubclass(kind, set | collections.deque):
            digest = _digest(part, name_unit)
            marks[path] = _Container(kind.__name__, digest=digest) if _is_mutable(kind) else digest
        elif _is_matchable(fields) and len(path) < _MOST_DEPTH and len(marks) < _MOST_MARKS:
            opened[id(part)] = path
            marks[path] = _Container(kind.__name__, len(part) if isinstance(fields, list) else None)
            for key, inner in enumerate(fields) if isinstance(fields, list) else list(fields.items()):
                visit((*path, key), inner)
        else:
            marks[path] = _Container(kind.__name__, digest=_digest(part, name_unit))

    visit((), value)
    return marks


def changed(before: Marks, after: Marks) -> set[Path]:
    paths = {path for path in before.keys() | after.keys() if before.get(path, ()) != after.get(path, ())}
    return paths | {path for path, mark in after.items() if type(mark) is _Alias and mark.path in paths}


def outermost(paths: set[Path]) -> set[Path]:
    return {path for path in paths if not _is_within(path[:-1], paths) or not path}


class Merge(NamedTuple):
    """The fields to take from each side. The rank's include the ``conflicts``."""

    ranks: set[Path]
    notebooks: set[Path]
    conflicts: set[Path]


def merge(then: Marks, ranks: Marks, notebooks: Marks) -> Merge:
    """Plan a merge, from a value's marks when it was last sent, and those of the two copies now."""
    mine, theirs = _edits(then, ranks, notebooks), _edits(then, notebooks, ranks)
    differing, touched = _with_parents(changed(ranks, notebooks)), _with_parents(mine) & _with_parents(theirs)
    conflicts = {
        path
        for path in (mine | theirs) & touched & differing
        if type(ranks.get(path)) is type(notebooks.get(path)) is _Container
    }
    theirs = {path for path in theirs if not _is_within(path, conflicts)}
    return Merge(conflicts | {path for path in mine if not _is_within(path, theirs)}, theirs, conflicts)


def _edits(then: Marks, now: Marks, other: Marks) -> set[Path]:
    """What one side has changed. A list that only it has appended to counts item by item, not as a whole."""
    paths = changed(then, now)
    rewritten = _with_parents({path[:-1] for path in paths & then.keys() if path})
    for path in paths - rewritten:
        old, new = then.get(path), now.get(path)
        if type(old) is type(new) is _Container and old.length and new.length and other.get(path) == old:
            paths.discard(path)
    if not (both := _with_parents(paths) & _with_parents(changed(then, other))):
        return paths
    lists = (path for path in both if getattr(then.get(path), "length", None))
    return paths | {path for path in lists if _has_moved_items(path, then, now)}


def _has_moved_items(path: Path, then: Marks, now: Marks) -> bool:
    """Whether an item of a list is now where another was, so that a place no longer says which is meant."""

    def items(marks: Marks) -> dict[Hashable, frozenset[Any]]:
        found = collections.defaultdict(set)
        for each, mark in marks.items():
            if len(each) > len(path) and each[: len(path)] == path:
                found[each[len(path)]].add((each[len(path) + 1 :], mark))
        return {place: frozenset(content) for place, content in found.items()}

    old, new = items(then), items(now)
    places = [place for place in old.keys() & new.keys() if old[place] != new[place]]
    return not {old[place] for place in places}.isdisjoint(new[place] for place in places)


def _with_parents(paths: Iterable[Path]) -> set[Path]:
    return {path[:end] for path in paths for end in range(len(path) + 1)}


def _is_within(path: Path, paths: set[Path]) -> bool:
    return any(path[:end] in paths for end in range(len(path) + 1))


def carry_over(
    source: Any, target: Any, paths: Iterable[Path], order: Marks, journal: Journal | None = None
) -> None:
    """Make these fields of the target as they are in the source, whose ``order`` new ones keep."""
    wanted = outermost(set(paths) - {()})
    for path in [*(wanted - order.keys()), *(path for path in order if path in wanted)]:
        with contextlib.suppress(LookupError, TypeError):  # the other side has done away with what held it
            there = fields_of(at(target, path[:-1]))
            (journal or Journal()).set_item(there, path[-1], at(source, path) if path in order else ABSENT)


def at(value: Any, path: Path) -> Any:
    for key in path:
        value = fields_of(value)[key]
    return value


def written_as(name: str, value: Any, path: Path) -> str:
    """The expression for a field of the value that has this name."""
    for key in path:
        name += f"[{key!r}]" if fields_of(value) is value else f".{key}"
        value = fields_of(value)[key]
    return name


def fields_of(value: Any) -> Any:
    """The dict or list that holds a value's parts, or None if there is none."""
    if issubclass(type(value), dict) or type(value) is list:
        return value
    if issubclass(type(value), (list, *OPAQUE)) or id(value) in definitions.tokens:
        return None
    return (type(value).__dictoffset__ and attributes_of(value)) or None


def _is_mutable(kind: type) -> bool:
    """A class whose objects cannot change has a hash of its own, as a tuple or a path has."""
    is_constant = issubclass(kind, (*OPAQUE, types.BuiltinFunctionType, torch.dtype))
    return not is_constant and kind.__hash__ in (None, object.__hash__)  # type: ignore[comparison-overlap]


def _is_matchable(fields: Any) -> bool:
    if fields is None or len(fields) > _MOST_FIELDS:
        return False
    return type(fields) is list or all(type(key) in SCALARS for key in fields)


def _digest(value: Any, name_unit: Callable[[Any], Hashable]) -> str | None:
    if type(value) in (set, tuple) and len(value) < 10 and all(type(each) in SCALARS for each in value):
        return repr(value)
    pickler = ValuePickler(hasher := Hasher(), hasher.write_buffer)
    pickler.persistent_id = lambda part: name_unit(part) or definitions.tokens.get(id(part))
    try:
        pickler.memo = hash_long_containers(value, hasher)
        pickler.dump(value)
    except Exception:
        return None
    return hasher.hash.hexdigest()
