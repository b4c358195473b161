"""Classes and functions that exist only in a notebook: sent by value, yet one object on each side."""

import itertools
import marshal
import operator
import secrets
import sys
import types
import weakref
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from nbkit.group.codec.needs import global_names, imported_submodules
from nbkit.group.codec.pickler import code_bytes

# In a rank or its DataLoader worker: what the notebook defined, by the token that the kernel gave it.
# In the kernel: what it has sent. Never dropped, since instances may come back long after a redefinition.
by_token: dict[int, Any] = {}
tokens: dict[int, int] = {}  # id(definition) -> token

# On a rank: classes defined there that have been sent out, which a returning copy must not rewrite.
native_classes: weakref.WeakSet[type] = weakref.WeakSet()

_FUNCTION_FIELDS = (
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
)
_read_fields = operator.attrgetter(*_FUNCTION_FIELDS)


NOTEBOOK = secrets.randbits(30) + 1
"""Tells this process from any other that has owned the same ranks. Its tokens carry it in their high bits."""
_served: list[int] = []


def new_tokens() -> Iterator[int]:
    return itertools.count(NOTEBOOK << 32)


def serve(notebook: int) -> None:
    """Note on a rank which notebook is attached, since only its tokens can be sent back."""
    _served[:] = [notebook]


def token_known_to_notebook(definition: Any) -> int | None:
    token = tokens.get(id(definition))
    return token if token is not None and _served in ([], [token >> 32]) else None


def remember(token: int, definition: Any) -> None:
    by_token[token] = definition
    tokens[id(definition)] = token


def known(token: int) -> Any:
    return by_token[token]


def define(token: int, make: Any, args: tuple[Any, ...]) -> Any:
    """The definition with this token, made empty on first sight. Its state follows in the same pickle."""
    if token not in by_token:
        remember(token, make(*args))
    return by_token[token]


def guarded(reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle's reduction of a class, changed to leave the class alone in the process that made it."""
    make, args, (members, slots), _, _, set_state = reduction
    # Pickling an instance, or asking for annotations, adds these to a class that is otherwise unchanged.
    members = {
        key: value
        for key, value in members.items()
        if key != "__slotnames__" and (key != "__annotations__" or value)
    }
    return make, args, (set_state, (members, slots)), None, None, _set_class_state


def _set_class_state(cls: type, state: tuple[Any, Any]) -> None:
    if cls not in native_classes:
        state[0](cls, state[1])


def reduce_function(function: types.FunctionType, home: types.ModuleType | None = None) -> tuple[Any, ...]:
    """A function whose globals will be the receiver's ``home`` or ``__main__``, not a copy of ours."""
    cells = function.__closure__ or ()
    if home and home.__name__ != "__main__":
        bare: Any = (*_read_fields(function)[:-1], {}), dict(vars(function)), []  # a library's types stay out
        made = function.__code__, function.__name__, cells, home
        return _in_module, made, bare, None, None, _set_function_state
    modules = [function.__globals__.get(name) for name in global_names(function.__code__)]
    state = _read_fields(function), dict(vars(function)), imported_submodules(function.__code__, modules)
    # Cells are pickled as objects of their own, so functions that share a variable still share it.
    args = code_bytes(function.__code__), function.__name__, cells
    return _function, args, state, None, None, _set_function_state


def _function(code: bytes, name: str, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    return types.FunctionType(marshal.loads(code), vars(sys.modules["__main__"]), name, None, cells)


def _in_module(code: types.CodeType, name: str, cells: Any, home: types.ModuleType) -> types.FunctionType:
    return types.FunctionType(code, vars(home), name, None, cells)


def _set_function_state(function: types.FunctionType, state: tuple[Any, dict[str, Any], list[str]]) -> None:
    fields, attributes, submodules = state
    for field, value in zip(_FUNCTION_FIELDS, fields, strict=True):
        setattr(function, field, value)
    vars(function).update(attributes)
    for module in submodules:
        import_module(module)


def reduce_cell(cell: types.CellType) -> tuple[Any, ...]:
    """Pickle a closure's cell as empty, and fill it later, since a closure may hold its own function."""
    try:
        return _cell, (), [cell.cell_contents], None, None, _fill_cell
    except ValueError:
        return _cell, ()


def _cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    cell.cell_contents = contents[0]


def is_named_in(namespace: dict[str, Any], definition: Any) -> bool:
    """Whether plain pickle would find this definition by its name, as ``torch.save`` must."""
    return definition.__module__ == "__main__" and namespace.get(definition.__qualname__) is definition
