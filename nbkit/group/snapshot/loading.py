"""The functions that a snapshot's pickle calls as it loads.

An object or a storage that is still alive is used again. What is to be written into it waits until
``UnpickleContext.write``, so that a load which fails on any rank has changed nothing.
"""

import functools
import gc
import io
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from nbkit._torch import exact_copies
from nbkit._torch.storages import resizable_storage
from nbkit.group.codec import definitions
from nbkit.group.protocol.image import MappedImage
from nbkit.group.protocol.payload import memory_of, part_of
from nbkit.group.snapshot import unpicklable
from nbkit.group.snapshot.header import SnapshotHeader
from nbkit.group.snapshot.identities import Key, identities
from nbkit.parallel.adapter import adapters_for


class UnpickleContext:
    """What the functions in such a pickle need while it loads, and what they leave to be done after."""

    def __init__(self, groups: Mapping[str, Any], image: MappedImage, header: SnapshotHeader) -> None:
        self.groups, self.image, self.header = groups, image, header
        self.known_tokens = frozenset(definitions.by_token)
        self.failures: list[str] = []
        self.has_built = False
        self.loaded: list[weakref.ref[Any]] = []
        """The objects that may have something to rebuild."""
        self.pending: list[Callable[[], object]] = []
        self.reused: dict[int, Any] = {}
        """By id, the living objects that get the snapshot's contents."""
        self.substitutes: dict[Key, Any] = {}
        """By key, what stands for a saved object and is left as it is, or None if that must be built."""
        self.untouched: set[int] = set()
        self.met: set[Key] = set()
        self.new_widgets: set[int] = set()
        self._written_elsewhere: dict[int, torch.UntypedStorage] = {}
        self._storages = {
            block: storage
            for block, key in header.storage_keys.items()
            if (storage := identities.find(key)) is not None
            and storage.nbytes() == image.image.blocks[block].size
            and image.image.blocks[block].source not in image.image.lent
            and storage.resizable()
        }

    def __enter__(self) -> "UnpickleContext":
        _loading.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _loading.pop()

    def substitute(
        self, keys: Mapping[str, Any], parts: Mapping[str, Any], storages: Mapping[int, torch.UntypedStorage]
    ) -> None:
        """Have an object and its parts stand for saved ones. Its ``storages`` are written by the caller."""
        self.substitutes |= {key: parts.get(name) for name, key in keys.items()}
        self.untouched.update(map(id, parts.values()))
        for block, storage in storages.items():
            self._storages.pop(block, None)
            is_on_device = self.header.regions <= block < self.header.regions + self.header.on_device
            if storage.nbytes() == self.image.image.blocks[block].size and is_on_device != (
                storage.device.type == "cpu"
            ):
                self._written_elsewhere[block] = storage

    def was_alive(self, value: Any) -> bool:
        return id(value) in self.reused or id(value) in self.untouched

    def new_device_bytes(self) -> int:
        blocks = range(self.header.regions, self.header.regions + self.header.on_device)
        return sum(self.image.image.blocks[each].size for each in blocks if self.living_storage(each) is None)

    def living_storage(self, block: int) -> torch.UntypedStorage | None:
        return self._storages.get(block, self._written_elsewhere.get(block))

    def note_storage(self, block: int, storage: torch.UntypedStorage) -> None:
        """Have a new storage take the key of the one that it stands for."""
        self.has_built |= storage.nbytes() > _LARGE_BYTES
        if (key := self.header.storage_keys.get(block)) is not None:
            identities.assign(key, storage)

    def buffers(self) -> list[Any]:
        regions = []
        for block in range(self.header.regions):
            if (living := self.living_storage(block)) is not None:
                regions.append(memory_of(_as_bytes(living)))
            else:
                regions.append(memory := self.image.image.read(block))
                if hasattr(memory, "storage"):
                    self.note_storage(block, memory.storage)
        if not self.header.views:
            return regions
        return [
            regions[block] if size == len(regions[block]) else part_of(regions[block], offset, size)
            for block, offset, size in self.header.views
        ]

    def write(self) -> None:
        """Fill the living storages and objects, and then have adapters rebuild what was left out.

        An object in a cycle is filled before its parts are, so it cannot do that by itself.
        """
        for block, storage in self._storages.items():
            if storage.device.type == "cpu":
                self.image.image.read(block, into=memory_of(_as_bytes(storage)))
            else:
                self.copy_to_device(block, storage)
        for value in self.reused.values():
            for adapter in adapters_for(value):
                adapter.take_apart(value)
        while self.pending:
            self.pending.pop(0)()
        if self.substitutes:
            gc.collect()  # of the parts that only a substituted object's original held
        loaded = [value for reference in self.loaded if (value := reference()) is not None]
        for value in loaded:
            for adapter in adapters_for(value):
                adapter.rebuild(value)
        for value in loaded:
            if hasattr(type(value), "_after_restore"):
                value._after_restore()

    def copy_to_device(self, block: int, storage: torch.UntypedStorage) -> None:
        if storage.nbytes():
            _as_bytes(storage).copy_(torch.frombuffer(self.image.view(block), dtype=torch.uint8))


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


_LARGE_BYTES = 1 << 20
_loading: list[UnpickleContext] = []


def living_or_new(key: Key, make: Any, args: tuple[Any, ...]) -> Any:
    """The object with this key if it is alive, and otherwise a new one."""
    context = _loading[-1]
    if (substitute := context.substitutes.get(key)) is not None:
        return substitute
    if key in context.met:  # pickle asks twice for one that its class refers to, and drops this answer
        return None
    context.met.add(key)
    new = make(*args)
    living = None if key in context.substitutes else identities.find(key)
    if living is None or context.was_alive(living) or not _can_stand_for(living, new):
        if isinstance(key, int):
            identities.assign(key, new)
        context.has_built |= isinstance(new, torch.nn.Module)
        return new
    context.reused[id(living)] = living
    context.pending.append(functools.partial(_empty, living, new))
    return living


def _can_stand_for(living: Any, new: Any) -> bool:
    if isinstance(new, torch.Tensor):
        return exact_copies.can_take_data(living, new)
    return type(living) is type(new) or isinstance(new, torch.nn.Module)  # sharding replaces a module's class


def _empty(living: Any, new: Any) -> None:
    if isinstance(new, torch.Tensor):
        exact_copies.take_data(living, new)
    elif type(living) is not type(new):
        object.__setattr__(living, "__class__", type(new))
    object.__getattribute__(living, "__dict__").clear()


def set_when_due(value: Any, setting: tuple[Callable[[Any, Any], object], Any]) -> None:
    """Set a new object's state now, a living one's at ``write``, and that of a substitute never."""
    context, (setter, state) = _loading[-1], setting
    if id(value) in context.reused:
        context.pending.append(functools.partial(setter, value, state))
    elif id(value) not in context.untouched:
        setter(value, state)


def widget(key: int, cls: type, traits: dict[str, Any], model_id: str | None) -> Any:
    """A widget belongs to the page, so a living one stays as it is. On fresh ranks, a new one takes over."""
    if (living := identities.find(key)) is None:
        identities.assign(key, living := cls(**traits))
        _loading[-1].new_widgets.add(id(living))
        _loading[-1].pending.append(functools.partial(living._nbkit_replace, model_id))
    return living


def add_callbacks(widget: Any, callbacks: list[tuple[str | None, Any]]) -> None:
    """Give a new widget its observers. They are listed by trait, with "" for all and None for clicks."""
    for name, callback in callbacks if id(widget) in _loading[-1].new_widgets else ():
        if name is None:
            widget.on_click(callback)
        else:
            widget.observe(callback, *[name] * bool(name))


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
    if type(value).__weakrefoffset__ and not isinstance(value, torch.Tensor):
        _loading[-1].loaded.append(weakref.ref(value))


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


def device_storage(index: int, nbytes: int, device: str) -> torch.UntypedStorage:
    context = _loading[-1]
    if (storage := context.living_storage(block := context.header.regions + index)) is None:
        context.copy_to_device(block, storage := torch.UntypedStorage(nbytes, device=device))
        context.note_storage(block, storage)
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
