"""Pickling a rank's objects as they are, shards, hooks and all, for that rank or the one that replaces it.

Other picklers here make plain copies for another process. This one keeps what those drop: storages that
tensors share, gradients, weak references, closures and process groups. FSDP relies on every one of them.
"""

import copyreg
import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbkit._torch import images
from nbkit._torch.dtensor import finished_tensor
from nbkit._torch.modules import is_parametrized_class
from nbkit._torch.storages import resizable_storage
from nbkit.group.serialization import definitions, unkept, views
from nbkit.group.serialization.pickler import ValuePickler, same
from nbkit.parallel.adapter import Reduction, adapters_for
from nbkit.tensors.dtypes import is_dtensor

_WEAK_MAPPINGS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)


@dataclass
class Loading:
    """What the functions in such a pickle need while it loads, and what they leave to be done after."""

    groups: Mapping[str, Any]
    device: torch.device
    device_bytes: Callable[[int], torch.UntypedStorage]
    known_tokens: frozenset[int] = field(default_factory=lambda: frozenset(definitions.by_token))
    loaded: list[Any] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def __enter__(self) -> "Loading":
        _loading.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _loading.pop()

    def rebuild(self) -> None:
        """Call it once all is loaded, since an object in a cycle is filled before its parts are."""
        for value in self.loaded:
            for adapter in adapters_for(value):
                adapter.rebuild(value)
        for value in self.loaded:
            if hasattr(type(value), "_after_restore"):
                value._after_restore()


_loading: list[Loading] = []


class LikenessPickler(ValuePickler):
    """Leaves out the objects with the ids in ``omitted``, and lists in ``refusing`` any more that it must."""

    def __init__(self, omitted: Mapping[int, Any]) -> None:
        super().__init__()
        self._omitted = omitted
        self.refusing: dict[int, str] = {}
        self.met: dict[int, Any] = {}
        """By id, all but built-in values and containers."""
        self.on_device: list[torch.UntypedStorage] = []

    def unsealed(self) -> Any:
        return views.unsealed_parcel(self._file.getvalue(), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        self.met[id(value)] = value
        if id(value) in self._omitted:
            return unkept.stand_in(value)
        try:
            return self._reduce(value)
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            why = "" if "pickle" in str(error) else f": {error!s:.120}"
            self.refusing[id(value)] = unkept.described(value) + why
            return unkept.stand_in(value)

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(value)
        if kind is torch.UntypedStorage:
            return self._reduce_storage(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        if reduction := _reduce_plumbing(value):
            return reduction
        if name := _shared_attributes(value):
            return _sharing, (kind, name), (name, _shared_states(kind, name)), None, None, _fill_shared
        if (state := _exact_state(value)) is not None:
            hooked = issubclass(kind, Optimizer) and images.calls_step_hooks(kind)
            return images.new_hooked_optimizer if hooked else object.__new__, (kind,), state, None, None, _fill
        if issubclass(kind, torch.fx.GraphModule):  # it is traced again from its code
            return _with_notes, (*value.__reduce__(), [_shapes_only(node.meta) for node in value.graph.nodes])
        if (special := super().reducer_override(value)) is not NotImplemented:
            return special
        reducer = self.dispatch_table.get(kind)
        try:
            return reducer(value) if reducer else _guarded(value, value.__reduce_ex__(5))
        except pickle.PicklingError:
            if "__wrapped__" not in vars(value):  # as around the forward of Accelerate's mixed precision
                raise
            return object.__new__, (kind,), vars(value), None, None, _fill

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if (finished := finished_tensor(tensor)) is not tensor:
            return same, (finished,)
        make: Any
        with images.unobserved_by_subclasses():
            if is_dtensor(tensor):
                make, (args, attributes) = images.new_dtensor, images.dtensor_parts(tensor)
            elif images.has_own_storage(tensor):
                layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
                make, attributes = images.over_storage, vars(tensor)
                args = type(tensor), tensor.untyped_storage(), tensor.dtype, *layout
            elif type(tensor) in (torch.Tensor, nn.Parameter):
                return super()._reduce_tensor(tensor)
            else:
                (make, args), attributes = tensor.__reduce_ex__(5), {}
            autograd = images.autograd_state(tensor)
        if not (attributes or autograd[0] or autograd[1] is not None or autograd[2]):
            return make, args
        for adapter in adapters_for(tensor) if attributes else ():
            attributes = adapter.kept_state(tensor, attributes)
        return make, args, (attributes, autograd), None, None, _fill_tensor

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Reduction:
        if storage.device.type == "meta":
            raise TypeError("it has no memory")
        if storage.device.type != "cpu":
            self.on_device.append(storage)
            return _device_storage, (len(self.on_device) - 1, str(storage.device))
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return _host_storage, (views.tensor_memory(whole), torch.cuda.is_initialized() and whole.is_pinned())

    def _reduce_definition(self, value: Any) -> Any:
        if value.__module__ == __name__:
            return NotImplemented
        reduction = super().reducer_override(value)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        if isinstance(value, type):
            if value.__module__ != "__main__" and issubclass(value, nn.Module):
                # Made for one model, and bound to it. cloudpickle would rewrite the one that is in use.
                make, (*before, _, extra), *rest = reduction
                reduction = make, (*before, None, extra), *rest
        elif (home := sys.modules.get(value.__globals__.get("__name__"))) and vars(home) is value.__globals__:
            decorated = vars(home).get(value.__qualname__) if home.__name__ != "__main__" else None
            if getattr(decorated, "__wrapped__", None) is value:  # FSDP uses one as a key
                return getattr, (decorated, "__wrapped__")
            reduction = definitions.reduce_function(value, home)
        if (token := definitions.tokens.get(id(value))) is None:
            return reduction
        make, args, state, _, _, set_state = reduction
        return definitions.define, (token, make, args), (token, set_state, state), None, None, _fill_if_new


def _reduce_plumbing(value: Any) -> Reduction | None:
    kind = type(value)
    if kind is types.CellType:
        return definitions.reduce_cell(value)
    if kind is types.MethodType:
        return _bound, (value.__self__, value.__func__)
    if kind is types.BuiltinFunctionType and not isinstance(value.__self__, types.ModuleType):
        home, name = sys.modules.get(value.__module__), value.__name__  # pybind11's pass for methods
        return (getattr, (home, name)) if getattr(home, name, None) is value else None
    if operator := images.operator_name(value):
        return images.operator_named, (operator,)
    if kind is weakref.ReferenceType:
        return _weak, (value(),)
    if kind in _WEAK_MAPPINGS:
        return kind, (), None, None, iter(list(value.items()))
    if issubclass(kind, dist.ProcessGroup):
        return _group, (value.group_name,)
    if issubclass(kind, DeviceMesh):
        return object.__new__, (kind,), images.mesh_state(value), None, None, _fill_mesh
    if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        torch.jit.save(value, file := io.BytesIO())
        is_module = issubclass(kind, nn.Module)
        return _scripted, (file.getvalue(), value.state_dict(keep_vars=True) if is_module else {})
    if kind is torch.fx.Node:
        return kind.__new__, (kind,), value.__getstate__() | {"meta": _shapes_only(value.meta)}
    if issubclass(kind, torch.Stream | torch.cuda.Stream) and value.device.type == "cuda":
        is_default = value == torch.cuda.default_stream(value.device)
        return (torch.cuda.default_stream, ()) if is_default else (_stream, (getattr(value, "priority", 0),))
    if issubclass(kind, torch.Event | torch.cuda.Event):
        return kind, ()  # all that it waited for is done by now
    if issubclass(kind, io.IOBase) and not issubclass(kind, io.BytesIO | io.StringIO):
        for name in ("stdout", "stderr"):
            if value is getattr(sys, name):
                return getattr, (sys, name)
        raise TypeError("cannot pickle a file")  # cloudpickle would read it, and bring back a StringIO
    if issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__:
        return kind.__new__, (kind, *value.args), vars(value), None, None, _fill
    return None


def _shapes_only(notes: dict[str, Any]) -> dict[str, Any]:
    """A node's notes hold the fake tensors that it was traced with. A pipeline sizes its buffers by them."""

    def shape_of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [shape_of(each) for each in value]
        if isinstance(value, torch.Tensor) and all(type(size) is int for size in value.shape):
            like = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return like.requires_grad_(value.requires_grad)
        return None

    return {"val": shape_of(notes["val"])} if "val" in notes else {}


def _shared_attributes(value: Any) -> str | None:
    """The class attribute that is the ``__dict__`` of all instances, as with Accelerate's states."""
    if type(value).__dictoffset__ and not issubclass(type(value), types.ModuleType):
        own = object.__getattribute__(value, "__dict__")
        return next((name for name, each in vars(type(value)).items() if each is own), None)
    return None


def _shared_states(kind: type, name: str) -> dict[type, dict[str, Any]]:
    """Also those of its module's other such classes, whose instances are made whenever one is wanted."""
    fellows = [each for each in vars(sys.modules[kind.__module__]).values() if isinstance(each, type)]
    return {cls: dict(own) for cls in (kind, *fellows) if type(own := vars(cls).get(name)) is dict}


def _exact_state(value: Any) -> dict[str, Any] | None:
    """The attributes of an object whose own way of pickling would drop some, or None for any other."""
    kind, state = type(value), None
    if hasattr(kind, "_snapshot_state"):
        return None
    if issubclass(kind, Optimizer | torch.amp.GradScaler) or hasattr(kind, "_after_restore"):
        state = dict(vars(value))
    elif issubclass(kind, DataLoader):
        state = vars(value) | {"_iterator": None}  # persistent workers start again
    elif issubclass(kind, nn.Module) and kind.__reduce__ is object.__reduce__:
        getters = (cls for cls in kind.__mro__ if "__getstate__" in vars(cls))
        if next(cls for cls in getters if not is_parametrized_class(cls)) is nn.Module:
            state = dict(vars(value))
    if issubclass(kind, nn.Module):
        for adapter in adapters_for(value):
            before = vars(value) if state is None else state
            if (after := adapter.kept_state(value, before)) is not before:
                state = after
    return state


def _guarded(value: Any, reduction: Any) -> Any:
    """An object that fails to load must cost only itself, as that may show only once the rank is dead."""
    if isinstance(reduction, str):
        return reduction
    make, args, state, items, pairs, set_state = (*reduction, None, None, None, None)[:6]
    if hasattr(type(value), "_snapshot_state"):
        state = value._snapshot_state()
    if set_state or type(value).__module__.startswith("torch"):  # no model could do without one of those
        return make, args, state, items, pairs, set_state or _set_state
    if not (items or pairs) and (make is not copyreg.__newobj__ or len(reduction[1]) > 1):  # type: ignore[attr-defined]
        make, args = _make_or_not, (unkept.described(value), make, args)
    return make, args, state, items, pairs, _set_state_or_not


def _scripted(saved: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    """Over the very tensors that an optimizer may hold."""
    module = torch.jit.load(io.BytesIO(saved))  # type: ignore[no-untyped-call]
    for path, tensor in tensors.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, module), name, tensor)
    return module


def _with_notes(make: Any, args: tuple[Any, ...], notes: list[dict[str, Any]]) -> Any:
    module = make(*args)
    if len(nodes := list(module.graph.nodes)) == len(notes):
        for node, own in zip(nodes, notes, strict=True):
            node.meta.update(own)
    return module


def _make_or_not(label: str, make: Any, args: tuple[Any, ...]) -> Any:
    try:
        return make(*args)
    except Exception as error:
        _loading[-1].failures.append(f"{label} ({error!r:.200})")
        return unkept.Unkept(label)


def _set_state(value: Any, state: Any) -> None:
    """As pickle does, but without asking a ``__getattr__``, which in an empty object may never return."""
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, each in slots.items():
        object.__setattr__(value, name, each)


def _set_state_or_not(value: Any, state: Any) -> None:
    try:
        if type(value) is not unkept.Unkept:
            _set_state(value, state)
    except Exception as error:
        _loading[-1].failures.append(f"{unkept.described(value)} ({error!r:.200})")


def _fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)
    _loading[-1].loaded.append(value)


def _sharing(cls: type, name: str) -> Any:
    value: Any = object.__new__(cls)
    value.__dict__ = getattr(cls, name)
    return value


def _fill_shared(_: Any, state: tuple[str, dict[type, dict[str, Any]]]) -> None:
    for cls, own in state[1].items():
        (shared := getattr(cls, state[0])).clear()
        shared.update(own)


def _fill_tensor(tensor: torch.Tensor, state: tuple[dict[str, Any], Any]) -> None:
    vars(tensor).update(state[0])
    with images.unobserved_by_subclasses():
        images.set_autograd_state(tensor, *state[1])


def _fill_mesh(mesh: Any, state: dict[str, Any]) -> None:
    images.set_mesh_state(mesh, state, _group)


def _fill_if_new(definition: Any, state: tuple[int, Any, Any]) -> None:
    """A rank that still has one of the notebook's definitions has its latest edition."""
    token, set_state, own = state
    if token not in _loading[-1].known_tokens:
        set_state(definition, own)


def _host_storage(memory: Any, pinned: bool) -> torch.UntypedStorage:
    storage = getattr(memory, "storage", None)
    if storage is None:
        storage = resizable_storage(memory) if len(memory) else torch.UntypedStorage(0, device="cpu")
    return storage.pin_memory() if pinned else storage


def _device_storage(index: int, device: str) -> torch.UntypedStorage:
    source = _loading[-1].device_bytes(index)
    storage = torch.UntypedStorage(source.nbytes(), device=device)
    storage.copy_(source)
    return storage


def _group(name: str) -> Any:
    groups = _loading[-1].groups
    return groups[name] if name in groups else unkept.Unkept("a process group that had been destroyed")


def _stream(priority: int) -> Any:
    return torch.cuda.Stream(priority=priority)


def _bound(owner: Any, function: Any) -> types.MethodType:
    """The owner loads first: making an optimizer puts another function in its class."""
    return types.MethodType(function, owner)


def _weak(referent: Any) -> "weakref.ref[Any]":
    return weakref.ref(set() if referent is None else referent)
