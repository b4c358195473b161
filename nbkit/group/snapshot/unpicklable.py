"""What a snapshot cannot keep, such as an open file: finding it, naming it, and standing in for it."""

import argparse
import contextlib
import functools
import io
import sys
import types
import uuid
import weakref
from collections.abc import Iterator, Mapping, Set
from itertools import islice
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, Dataset

from nbkit._torch.instances import loaded_class
from nbkit.group.codec.blame import parts_of
from nbkit.group.protocol.stack_frames import is_users
from nbkit.object_graph import ATOMS, Walk, reachable, referents

_MOST_OBJECTS = 200_000
_MOST_PARTS = 2000
_TRAINED = (torch.nn.Module, torch.optim.Optimizer)
_SEE_THROUGH = (
    *(*_TRAINED, DataLoader, Dataset, argparse.Namespace, types.SimpleNamespace),
    *(dict, list, tuple, types.FunctionType, types.MethodType, functools.partial),
)
_CODE = (type, types.ModuleType, types.FunctionType)
_PROCESS = uuid.uuid4().hex
_living: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


class MissingObject:
    """Takes the place of an object that a snapshot could not keep. Any use of it raises and says so."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __repr__(self) -> str:
        return f"<{self._label}, which no snapshot can keep>"

    def __reduce__(self) -> tuple[Any, ...]:
        return MissingObject, (self._label,)

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse(kind=AttributeError)

    def _refuse(self, *_: Any, kind: type[Exception] = RuntimeError, **__: Any) -> NoReturn:
        raise kind(f"This was {self._label}, which the snapshot could not keep. Make it again.")

    __call__ = __iter__ = __next__ = __enter__ = __exit__ = __getitem__ = __len__ = _refuse

    def __bool__(self) -> bool:
        return True


def stand_in(value: Any) -> tuple[Any, ...]:
    """A reduction that loads as the object itself while it lives, and later as a ``MissingObject``."""
    key = f"{_PROCESS} {id(value)} {uuid.uuid4().hex}"
    with contextlib.suppress(TypeError):
        key = next((known for known, each in list(_living.items()) if each is value), key)
        _living[key] = value
    return _found, (key, described(value))


def _found(key: str, label: str) -> Any:
    return _living.get(key, MissingObject(label))


def reopening_writer(writer: Any) -> tuple[Any, ...]:
    """A reduction for torch's ``SummaryWriter``. It loads as the writer while that lives.

    On fresh ranks it loads as a closed one, which opens a new file in the same folder when it is next used.
    """
    closed = vars(writer) | {"file_writer": None, "all_writers": None}
    return _found_or_made, (stand_in(writer)[1][0], type(writer), closed)


def _found_or_made(key: str, kind: Any, attributes: dict[str, Any]) -> Any:
    if (value := _living.get(key)) is None:
        value = _living[key] = object.__new__(kind)
        vars(value).update(attributes)
    return value


def described(value: Any) -> str:
    if isinstance(value, io.IOBase):
        return "a closed file" if value.closed else "an open file"
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"


def blame(variables: Mapping[str, Any], refusing: Set[int], omitted: Set[int]) -> dict[str, Any]:
    """Choose, by their paths, the objects to leave out so that the pickler meets none of ``refusing``.

    A library's object goes as a whole, since a copy of a writer around the old one's lock would not work.
    One of the user's, or one that holds a model, loses only that part.
    """
    found: dict[str, Any] = {}
    whole = torch.Tensor, loaded_class("ipywidgets", "Widget")  # whose parts are not pickled
    walk = Walk[tuple[str, tuple[str, Any] | None]](_MOST_OBJECTS)
    walk.add((value, (name, None)) for name, value in variables.items())
    for value, (path, box) in walk:
        if id(value) in refusing:
            path, value = box or (path, value)
            if all(value is not each for each in found.values()) or path.isidentifier():
                found[path] = value
        elif id(value) not in omitted and not issubclass(type(value), whole) and walk.enter(value):
            box = box or (None if _is_see_through(value) else (path, value))
            walk.add((part, (path + step, box)) for step, part in _parts(value) if type(part) not in ATOMS)
    return found


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(Exception):
        yield from islice(parts_of(value), _MOST_PARTS)


def _is_see_through(value: Any) -> bool:
    if issubclass(type(value), _SEE_THROUGH):
        return True
    module = sys.modules.get(type(value).__module__)
    if type(value).__module__ == "__main__" or is_users(getattr(module, "__file__", None) or "<frozen"):
        return True
    inside = reachable(value, functools.partial(referents, opaque=_CODE), _MOST_PARTS).objects
    return any(issubclass(type(each), _TRAINED) for each in inside)
