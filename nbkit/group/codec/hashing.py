"""Hashing a value's content quickly enough to do it for every cell."""

import contextlib
import io
import itertools
import pickle
import types
from typing import Any, NoReturn

import xxhash

from nbkit.group.codec.views import own_bytes
from nbkit.tensors.checksum import digest

_LONG = 10_000
_BYTES_PER_ITEM = 4096
_CONTAINERS = (list, tuple, dict, set, frozenset)
_OPAQUE = (type, types.ModuleType, types.FunctionType)


class Hasher:
    """A file that keeps only the hash of what is written, and refuses more than ``limit`` bytes."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.hash, self._room = xxhash.xxh3_128(), limit

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._room -= len(view)
        if self._room < 0:
            raise io.UnsupportedOperation
        self.hash.update(view if len(view) < _LONG else digest(view, threads=True))

    def write_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.write(own_bytes(buffer))


class _PlainPickler(pickle.Pickler):
    """Takes only built-in data. Keeping no note of each object makes it ten times as quick."""

    def reducer_override(self, value: Any) -> NoReturn:
        raise pickle.PicklingError


def hash_long_containers(value: Any, hasher: Hasher) -> dict[int, tuple[int, Any]]:
    """Hash the long containers of plain data near the top of a value.

    The result is a pickler's memo, which makes it pass them by.
    """
    memo: dict[int, tuple[int, Any]] = {}
    for container in _long_containers(value):
        # With no note of what it has seen, a part that is shared many times over could take for ever.
        pickler = _PlainPickler(own := Hasher(len(container) * _BYTES_PER_ITEM), 5)
        pickler.fast = True
        try:
            pickler.dump(container)
        except (pickle.PicklingError, io.UnsupportedOperation, ValueError, RecursionError):
            continue
        hasher.write(own.hash.digest())
        memo[id(container)] = len(memo), container
    return memo


def _long_containers(value: Any) -> list[Any]:
    found, level = {}, [value]
    for _ in range(4):
        below: list[Any] = []
        for each in level:
            if (kind := type(each)) in _CONTAINERS and len(each) >= _LONG:
                found[id(each)] = each
            elif kind in _CONTAINERS:
                below += itertools.islice(each.values() if kind is dict else each, 64)
            elif kind.__dictoffset__ and not issubclass(kind, _OPAQUE):
                with contextlib.suppress(AttributeError):
                    below += object.__getattribute__(each, "__dict__").values()
        level = below[:256]
    return list(found.values())
