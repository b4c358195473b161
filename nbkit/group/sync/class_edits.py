"""Telling whether a class was edited, and finding the instances that still run its old code."""

import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from nbkit.group.codec.needs import nested_code
from nbkit.group.codec.pickler import SCALARS
from nbkit.object_graph import reachable, referents

_MOST_OBJECTS = 50_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType)


def edition(holder: type | types.ModuleType) -> int:
    """A hash of a class's or module's code and constants, which is the same for the same source."""
    members = {name: list(_essence(each, holder)) for name, each in vars(holder).items()}
    telling = [item for item in members.items() if item[1] and item[0] not in ("__doc__", "__firstlineno__")]
    return xxhash.xxh3_64_intdigest(repr(sorted(telling)).encode())


def _essence(member: Any, holder: type | types.ModuleType) -> Iterator[Any]:
    function: Any = member.fget if type(member) is property else member
    if type(function) in (types.FunctionType, staticmethod, classmethod):
        function = inspect.unwrap(function)
    if type(function) is types.FunctionType:
        for code in nested_code(function.__code__):
            constants = [each for each in code.co_consts if not isinstance(each, types.CodeType | frozenset)]
            yield code.co_code, code.co_names, constants
    elif type(holder) is types.ModuleType and issubclass(type(member), type):
        yield edition(member) if member.__module__ == holder.__name__ else None
    elif type(member) in SCALARS:
        yield repr(member)


def outdated(variables: Mapping[str, Any], name: str, current: int) -> list[str]:
    """The variables that are, or hold, an instance of a notebook class in another edition than this."""
    is_old: dict[type, bool] = {}

    def parts_of(each: Any) -> list[Any]:
        return [] if each is variables else referents(each, _OPAQUE)

    def holds(value: Any) -> bool:
        for each in reachable(value, parts_of, _MOST_OBJECTS).objects:
            if (cls := type(each)) not in is_old:
                named = [c for c in cls.__mro__ if (c.__module__, c.__qualname__) == ("__main__", name)]
                is_old[cls] = any(edition(old) != current for old in named)
            if is_old[cls]:
                return True
        return False

    return [label for label, value in list(variables.items()) if not label.startswith("_") and holds(value)]
