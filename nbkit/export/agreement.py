"""Making the ranks agree on values that each has computed by itself, such as a temporary folder's name."""

import contextlib
import io
import pickle
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

from nbkit.group.codec.hashing import Hasher
from nbkit.group.codec.pickler import SCALARS, ValuePickler


class _NamingPickler(ValuePickler):
    """Refers to the variables in ``kept`` by name, and to classes and functions by their place."""

    def __init__(self, file: Any, kept: dict[str, Any]) -> None:
        super().__init__(file, on_buffer=lambda _: True)  # type: ignore[arg-type]
        self._names = {id(value): name for name, value in kept.items() if not isinstance(value, SCALARS)}

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, torch.nn.Parameter) and id(value) not in self._names:
            raise pickle.PicklingError("A copy would part this parameter from its optimizer.")
        return self._names.get(id(value))


class _NamingUnpickler(pickle.Unpickler):
    """Takes the variables that a pickle names from ``namespace``."""

    def __init__(self, data: bytes, namespace: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._namespace = namespace

    def persistent_load(self, name: str) -> Any:
        return self._namespace[name]


def gathered(value: Any, group: Any) -> list[Any]:
    """Return every rank's ``value``, in rank order."""
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def agree(namespace: dict[str, Any], assigned: Collection[str], group: Any) -> None:
    """Give all ranks rank 0's value of each ``assigned`` variable that differs between them.

    A value that holds parameters, or cannot be pickled, stays as each rank has made it.
    """
    reports = gathered((set(namespace), set(assigned)), group)
    common = sorted(set.intersection(*(names for names, _ in reports)))
    fresh = set.union(*(names for _, names in reports)).intersection(common)
    older = {name: namespace[name] for name in common if name not in fresh}
    digests = {}
    for name in fresh:
        with contextlib.suppress(Exception):
            _NamingPickler(hasher := Hasher(), older).dump(namespace[name])
            digests[name] = hasher.hash.digest()
    all_digests = gathered(digests, group)
    differing = [name for name in all_digests[0] if len({each.get(name) for each in all_digests}) > 1]
    if differing:
        file, is_sender = io.BytesIO(), dist.get_rank(group) == 0
        if is_sender:
            kept = {name: namespace[name] for name in common if name not in differing}
            _NamingPickler(file, kept).dump({name: namespace[name] for name in differing})
        dist.broadcast_object_list(box := [file.getvalue()], 0, group=group)
        if not is_sender:
            namespace.update(_NamingUnpickler(box[0], namespace).load())
