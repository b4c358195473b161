"""Pickling a spread object as the plain whole one that a single process would have."""

import io
import pickle
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from nbkit._torch.flat_shard import Cut, FlatShard
from nbkit._torch.instances import new_instance
from nbkit._torch.modules import is_parametrized_class, new_parametrized
from nbkit.distributed import all_gather
from nbkit.parallel.adapter import Reduction, adapters_for
from nbkit.parallel.models import own_class, unwrap
from nbkit.parallel.unknown import lacks_adapter
from nbkit.tensors.dtypes import is_distributed, to_full

Role = Literal["sender", "helper", "alone", "trial"]
"""A rank's part in pickling a value.

A sender builds all of it, while a helper makes the same collectives and keeps no tensor. One that is alone
has no peers to ask. A trial only finds out whether the value could be pickled, and makes no collective.
"""


class NeedsPeers(Exception):
    """The value is sharded, so every rank has to take part in sending it."""


def same(value: Any) -> Any:
    return value


class Gatherer:
    """Answers a pickler's ``reducer_override``. ``new_pickler(role, file)`` makes another such pickler."""

    def __init__(self, role: Role, new_pickler: Callable[[Role, io.BytesIO], Any]) -> None:
        self._role, self._new_pickler = role, new_pickler

    def reduce(self, value: Any) -> Reduction | None:
        """How to pickle an object without its wrappers, hooks and shards, or None if it has none."""
        if isinstance(value, torch.Tensor) and lacks_adapter(value):
            raise TypeError(f"nbkit has no adapter for {type(value).__name__}")
        adapters = adapters_for(value)
        for adapter in adapters:
            if reduction := adapter.gather(value, self._pool):
                return reduction
        if self._role in ("sender", "alone") and lacks_adapter(value):
            warnings.warn(
                f"nbkit has no adapter for {type(value).__name__}, so it may arrive as one rank's part only.",
                stacklevel=1,
            )
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if not isinstance(value, nn.Module):
            return None
        if (inner := unwrap(value)) is not value:
            return same, (inner,)
        for adapter in adapters:
            adapter.reshard(value)
        if all(adapter.plain_state(value, vars(value)) is vars(value) for adapter in adapters):
            return None
        make, args, state = _reduce_module(value)
        for adapter in adapters:
            state = adapter.plain_state(value, state)
        return make, args, state

    def _reduce_tensor(self, tensor: torch.Tensor) -> Reduction | None:
        if self._role == "sender" or not (is_distributed(tensor) or self._role == "helper"):
            return None
        if self._role == "alone":
            raise NeedsPeers
        if self._role == "helper" and is_distributed(tensor):
            to_full(tensor.detach())
        return same, (None,)

    def _pool(self, part: Any, group: Any) -> Any:
        if self._role == "alone":
            raise NeedsPeers
        if self._role == "trial":
            return [part]
        return Pooled(part, group, partial(self._new_pickler, "sender"), keep=self._role == "sender")


def reduce_parametrized(module: nn.Module) -> Reduction | None:
    """Pickle a module with parametrizations, which torch refuses to. Returns None for any other module."""
    return _reduce_module(module) if any(map(is_parametrized_class, type(module).__mro__)) else None


def _reduce_module(module: nn.Module) -> Reduction:
    """A module under its own class. Unlike pickle's way, it also works for one with parametrizations."""
    classes = type(module).__mro__
    made = [adapter.made for adapter in adapters_for(module)]
    cls: Any = own_class(module)
    if not any(map(is_parametrized_class, classes)):
        return new_instance, (cls,), cls.__getstate__(module)
    cls = next(c for c in classes if not is_parametrized_class(c) and not any(test(c) for test in made))
    return new_parametrized, (cls, list(module.get_submodule("parametrizations"))), cls.__getstate__(module)  # type: ignore[call-overload]


class Pooled:
    """Every member's part, which unpickles as a list of them. Making one is a collective.

    Each rank pickles its own part without its tensors, and then those travel one at a time. Without ``keep``
    a rank only helps, and drops each at once.
    """

    def __init__(self, part: Any, group: Any, new_pickler: Callable[[io.BytesIO], Any], keep: bool) -> None:
        group = group or dist.group.WORLD
        own: dict[int, tuple[int, torch.Tensor]] = {}

        def set_aside(value: Any) -> int | None:
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
                return None
            return own.setdefault(id(value), (len(own), value))[0]

        pickler = new_pickler(file := io.BytesIO())
        pickler.persistent_id = set_aside
        pickler.dump(part)
        tensors = [tensor for _, tensor in own.values()]
        forms = [(t.shape, t.dtype, isinstance(t, nn.Parameter), t.requires_grad) for t in tensors]
        self._parts: list[tuple[bytes, list[torch.Tensor]]] = []
        for source, (outline, theirs) in enumerate(all_gather((file.getvalue(), forms), group=group)):
            self._parts.append((outline, []))
            for index, (shape, dtype, is_parameter, learns) in enumerate(theirs):
                sent = tensors[index] if source == group.rank() else torch.empty(0, dtype=dtype, device="cpu")
                bounds = tuple(shape.numel() * (rank > source) for rank in range(group.size() + 1))
                cut = Cut(shape, tuple(range(len(shape))), bounds, group.rank(), group)
                whole = FlatShard(to_full(sent.detach()).reshape(-1), cut).whole()
                if keep:
                    self._parts[-1][1].append(
                        nn.Parameter(whole.cpu(), learns) if is_parameter else whole.cpu()
                    )

    def __reduce__(self) -> Reduction:
        return _load_parts, (self._parts,)


def _load_parts(parts: list[tuple[bytes, list[torch.Tensor]]]) -> list[Any]:
    class Reader(pickle.Unpickler):
        """Puts a part's tensors back into its outline."""

        def __init__(self, outline: bytes, tensors: list[torch.Tensor]) -> None:
            super().__init__(io.BytesIO(outline))
            self._tensors = tensors

        def persistent_load(self, index: int) -> torch.Tensor:
            return self._tensors[index]

    return [Reader(*part).load() for part in parts]
