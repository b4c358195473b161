"""The functions that a snapshot's pickle calls as it loads."""

import functools
import io
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from nbkit._torch import exact_copies
from nbkit._torch.storages import resizable_storage
from nbkit.group.codec import definitions
from nbkit.group.snapshot import unpicklable
from nbkit.parallel.adapter import adapters_for


@dataclass
class UnpickleContext:
    """What the functions in such a pickle need while it loads, and what they leave to be done after."""

    groups: Mapping[str, Any]
    device: torch.device
    device_bytes: Callable[[int], torch.UntypedStorage]
    known_tokens: frozenset[int] = field(default_factory=lambda: frozenset(definitions.by_token))
    loaded: list[Any] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def __enter__(self) -> "UnpickleContext":
        _loading.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _loading.pop()

    def rebuild(self) -> None:
        """Have adapters and objects rebuild what was left out. Call it only once everything has loaded.

        An object in a cycle is filled before its parts are, so it cannot do that by itself.
        """
        for value in self.loaded:
            for adapter in adapters_for(value):
                adapter.rebuild(value)
        for value in self.loaded:
            if hasattr(type(value), "_after_restore"):
                value._after_restore()


_loading: list[UnpickleContext] = []


def scripted(saved: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    """Load a TorchScript module, and give it the very tensors that an optimizer may hold."""
    module = torch.jit.load(io.BytesIO(saved))
    for path, tensor in tensors.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, module), name, tensor)
    return module


def with_fx_node_meta(make: Any, args: tuple[Any, ...], notes: list[dict[str, Any]]) -> Any:
    module = make(*args)
    if len(nodes := list(module.graph.nodes)) == len(notes):
        for node, own in zip(nodes, notes, strict=True):
            node.meta.update(own)
    return module


def make_or_placeholder(label: str, make: Any, args: tuple[Any, ...]) -> Any:
    try:
        return make(*args)
    except Exception as error:
        _loading[-1].failures.append(f"{label} ({error!r:.200})")
        return unpicklable.MissingObject(label)


def set_state(value: Any, state: Any) -> None:
    """Set an object's state as pickle does, but without a ``__getattr__``, which may recurse for ever."""
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, each in slots.items():
        object.__setattr__(value, name, each)


def try_set_state(value: Any, state: Any) -> None:
    try:
        if type(value) is not unpicklable.MissingObject:
            set_state(value, state)
    except Exception as error:
        _loading[-1].failures.append(f"{unpicklable.described(value)} ({error!r:.200})")


def fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)
    _loading[-1].loaded.append(value)


def with_class_shared_dict(cls: type, name: str) -> Any:
    value: Any = object.__new__(cls)
    value.__dict__ = getattr(cls, name)
    return value


def fill_shared(_: Any, state: tuple[str, dict[type, dict[str, Any]]]) -> None:
    for cls, own in state[1].items():
        (shared := getattr(cls, state[0])).clear()
        shared.update(own)


def fill_tensor(tensor: torch.Tensor, state: tuple[dict[str, Any], Any]) -> None:
    vars(tensor).update(state[0])
    with exact_copies.unobserved_by_subclasses():
        exact_copies.set_autograd_state(tensor, *state[1])


def fill_mesh(mesh: Any, state: dict[str, Any]) -> None:
    exact_copies.set_mesh_state(mesh, state, process_group)


def fill_if_new(definition: Any, state: tuple[int, Any, Any]) -> None:
    """Fill in a notebook function or class, unless the rank still has it, and so has its latest code."""
    token, setter, own = state
    if token not in _loading[-1].known_tokens:
        setter(definition, own)


def host_storage(memory: Any, pinned: bool) -> torch.UntypedStorage:
    storage = getattr(memory, "storage", None)
    if storage is None:
        storage = resizable_storage(memory) if len(memory) else torch.UntypedStorage(0, device="cpu")
    return storage.pin_memory() if pinned else storage


def device_storage(index: int, device: str) -> torch.UntypedStorage:
    source = _loading[-1].device_bytes(index)
    storage = torch.UntypedStorage(source.nbytes(), device=device)
    storage.copy_(source)
    return storage


def process_group(name: str) -> Any:
    groups = _loading[-1].groups
    return (
        groups[name]
        if name in groups
        else unpicklable.MissingObject("a process group that had been destroyed")
    )


def stream(priority: int) -> Any:
    return torch.cuda.Stream(priority=priority)


def bound_method(owner: Any, function: Any) -> types.MethodType:
    """Bind a method. The owner must load first, since making an optimizer replaces its class's ``step``."""
    return types.MethodType(function, owner)


def weak_reference(referent: Any) -> "weakref.ref[Any]":
    return weakref.ref(set() if referent is None else referent)
