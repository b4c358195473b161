"""Pickling a rank's objects as they are, shards, hooks and all, for that rank or the one that replaces it.

Other picklers here make plain copies for another process. This one keeps what those drop: storages that
tensors share, gradients, weak references, closures and process groups. FSDP relies on every one of them.
"""

import argparse
import contextlib
import copyreg
import gc
import inspect
import io
import pickle
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import Dataset, Sampler

from nbkit._torch import exact_copies
from nbkit._torch.dtensor import finished_tensor
from nbkit._torch.instances import loaded_class, new_instance
from nbkit.distributed.user_code import is_users
from nbkit.errors import NoRoomForSnapshot
from nbkit.group.codec import definitions, views
from nbkit.group.codec.pickler import ValuePickler, same
from nbkit.group.snapshot import loading, unpicklable
from nbkit.group.snapshot.identities import identities
from nbkit.group.snapshot.naming import is_stateful_loader
from nbkit.object_graph import attributes_of
from nbkit.parallel.adapter import Reduction, adapters_for
from nbkit.parallel.state import state_of, training_classes
from nbkit.runtime.headroom import most_untouched_pages, untouched_pages
from nbkit.tensors.dtypes import is_dtensor

_WEAK_MAPPINGS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_RECURSION_DEPTH = 5000
_MOST_LEFT_FREE = 128 << 20
_WIDGET_TRAITS = "description", "options", "min", "max", "step", "value", "children"
_BLANKS = copyreg.__newobj__, new_instance, exact_copies.new_hooked_optimizer  # type: ignore[attr-defined]


class SnapshotPickler(ValuePickler):
    """Leaves out the objects whose ids are in ``omitted``, and lists in ``refusing`` those that fail.

    Near a limit such as ``ulimit -v``, it gives up once it has taken half of what was left. Python needs
    memory to leave a ``with`` block by an exception, and without any it tries again for ever.
    """

    def __init__(self, omitted: Mapping[int, Any]) -> None:
        super().__init__()
        self.omitted = omitted
        self._left_free = len(most_untouched_pages(2 * _MOST_LEFT_FREE) or b"") // 2
        self.refusing: dict[int, str] = {}
        self.met: dict[int, Any] = {}
        """By id, every object that was pickled, apart from built-in values and containers."""
        self.on_device: list[torch.UntypedStorage] = []
        self.writable: list[torch.UntypedStorage] = []
        """The host's storages that a restore may write to, unlike a mapped file or a numpy array's."""

    def unsealed(self) -> Any:
        return views.unsealed_payload(self._file.getvalue(), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        self.met[id(value)] = value
        if not len(self.met) % 256 and not untouched_pages(self._left_free):
            raise NoRoomForSnapshot("A rank is too near its process's memory limit to save so many objects.")
        if id(value) in self.omitted:
            return unpicklable.stand_in(value)
        try:
            return _with_key(value, self._reduce(value))
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            why = "" if "pickle" in str(error) else f": {error!s:.120}"
            self.refusing[id(value)] = unpicklable.described(value) + why
            return unpicklable.stand_in(value)

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(value)
        if kind is torch.UntypedStorage:
            return self._reduce_storage(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        if issubclass(kind, loaded_class("ipywidgets", "Widget")):
            traits = {name: getattr(value, name) for name in _WIDGET_TRAITS if value.has_trait(name)}
            arguments = identities.key_of(value), kind, traits, value.comm and value.model_id
            making = unpicklable.described(value), loading.widget, arguments
            return (
                loading.make_or_placeholder,
                making,
                _callbacks_of(value),
                None,
                None,
                loading.add_callbacks,
            )
        if reduction := _reduce_plumbing(value):
            return reduction
        if name := _shared_attributes(value):
            return (
                loading.with_class_shared_dict,
                (kind, name),
                (name, _shared_states(kind, name)),
                None,
                None,
                loading.fill_shared,
            )
        if (state := state_of(value).snapshot_attributes()) is not None:
            hooked = issubclass(kind, Optimizer) and exact_copies.calls_step_hooks(kind)
            return (
                exact_copies.new_hooked_optimizer if hooked else new_instance,
                (kind,),
                state,
                None,
                None,
                loading.fill,
            )
        if issubclass(kind, torch.fx.GraphModule):  # it is traced again from its code
            return loading.with_fx_node_meta, (
                *value.__reduce__(),
                [_shapes_only(node.meta) for node in value.graph.nodes],
            )
        if (special := super().reducer_override(value)) is not NotImplemented:
            return special
        reducer = self.dispatch_table.get(kind)
        try:
            return reducer(value) if reducer else _guarded(value, value.__reduce_ex__(5))
        except pickle.PicklingError:
            if "__wrapped__" not in getattr(value, "__dict__", ()):  # as in Accelerate's mixed precision
                raise
            return object.__new__, (kind,), vars(value), None, None, loading.fill

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if (finished := finished_tensor(tensor)) is not tensor:
            return same, (finished,)
        if type(tensor) in (nn.UninitializedParameter, nn.UninitializedBuffer):
            blank = tensor.requires_grad, tensor.device, tensor.dtype
            return type(tensor), blank, vars(tensor), None, None, loading.fill
        make: Any
        with exact_copies.unobserved_by_subclasses():
            if is_dtensor(tensor):
                make, (args, attributes) = exact_copies.new_dtensor, exact_copies.dtensor_parts(tensor)
            elif exact_copies.has_own_storage(tensor):
                layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
                make, attributes = exact_copies.over_storage, vars(tensor)
                args = type(tensor), tensor.untyped_storage(), tensor.dtype, *layout
            elif type(tensor) in (torch.Tensor, nn.Parameter):
                return super()._reduce_tensor(tensor)
            else:
                (make, args), attributes = tensor.__reduce_ex__(5), {}
            autograd = exact_copies.autograd_state(tensor)
        if not (
            attributes or autograd[0] or autograd[1] is not None or autograd[2] or identities.key_of(tensor)
        ):
            return make, args
        for adapter in adapters_for(tensor) if attributes else ():
            attributes = adapter.kept_state(tensor, attributes)
        return make, args, (attributes, autograd), None, None, loading.fill_tensor

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Reduction:
        if storage.device.type == "meta":
            raise TypeError("it has no memory")
        if storage.device.type != "cpu":
            self.on_device.append(storage)
            return loading.device_storage, (len(self.on_device) - 1, storage.nbytes(), str(storage.device))
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        is_pinned = torch.cuda.is_initialized() and whole.is_pinned()
        if storage.resizable() and not (is_pinned or storage.is_shared()):
            self.writable.append(storage)
        return loading.host_storage, (views.tensor_memory(whole), is_pinned)

    def _reduce_definition(self, value: Any) -> Any:
        if value.__module__ == loading.__name__:
            return NotImplemented
        home = None if isinstance(value, type) else sys.modules.get(value.__globals__.get("__name__"))
        if home and vars(home) is value.__globals__:  # cloudpickle would take a millisecond to say as much
            if _is_found_by_name(value):
                return NotImplemented
            decorated = vars(home).get(value.__qualname__) if home.__name__ != "__main__" else None
            if getattr(decorated, "__wrapped__", None) is value:  # FSDP uses one as a key
                return getattr, (decorated, "__wrapped__")
            reduction = definitions.reduce_function(value, home)
        elif (reduction := super().reducer_override(value)) is NotImplemented or len(reduction) < 6:
            return reduction
        if isinstance(value, type) and value.__module__ != "__main__" and issubclass(value, nn.Module):
            # Made for one model, and bound to it. cloudpickle would rewrite the one that is in use.
            make, (*before, _, extra), *rest = reduction
            reduction = make, (*before, None, extra), *rest
        if (token := definitions.tokens.get(id(value))) is None:
            return reduction
        make, args, state, _, _, set_state = reduction
        return (
            definitions.define,
            (token, make, args),
            (token, set_state, state),
            None,
            None,
            loading.fill_if_new,
        )


def _with_key(value: Any, reduction: Any) -> Any:
    """Change a reduction so that a restore writes into this very object, if that is still alive."""
    if type(reduction) is not tuple or len(reduction) < 6 or not _is_refillable(value, reduction):
        return reduction
    make, args, state, _, _, setter = reduction
    if (key := identities.key_of(value)) is None:
        return reduction
    return loading.living_or_new, (key, make, args), (setter, state), None, None, loading.set_when_due


def _is_refillable(value: Any, reduction: Reduction) -> bool:
    """Whether all of an object is in its state, and it is the user's or serves training.

    Other libraries' objects are copied, since a living one may be part of their global state.
    """
    make, _, state, items, pairs, setter = reduction
    if setter is loading.fill_tensor:
        return True
    kind = type(value)
    if make not in _BLANKS or state is None or items or pairs or not kind.__dictoffset__:
        return False
    if issubclass(kind, (*training_classes(), Sampler, Dataset)) or is_stateful_loader(value):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_users_own = kind.__module__ == "__main__" or (bool(file) and is_users(str(file)))
    return (is_users_own or kind is argparse.Namespace) and not hasattr(kind, "__del__")


@contextlib.contextmanager
def deep_and_quiet() -> Iterator[None]:
    """Raise the recursion limit, and silence warnings, while a snapshot is pickled or loaded.

    Sharded blocks point at each other, so the pickler goes deeper with each.

    And a copy of a deprecated object warns as its making did, of which the user can do nothing. The
    garbage collector is off meanwhile, as the many new objects would have it search the heap in vain.
    """
    limit, was_collecting = sys.getrecursionlimit(), gc.isenabled()
    gc.disable()
    sys.setrecursionlimit(max(limit, _RECURSION_DEPTH))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.enable()


def _is_found_by_name(function: Any) -> bool:
    found: Any = None if function.__module__ == "__main__" else sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _reduce_plumbing(value: Any) -> Reduction | None:
    kind = type(value)
    if kind is types.CellType:
        return definitions.reduce_cell(value)
    if kind is types.MethodType:
        return loading.bound_method, (value.__self__, value.__func__)
    if kind is types.BuiltinFunctionType and not isinstance(value.__self__, types.ModuleType):
        home, name = sys.modules.get(value.__module__), value.__name__  # pybind11's pass for methods
        return (getattr, (home, name)) if getattr(home, name, None) is value else None
    if operator := exact_copies.operator_name(value):
        return exact_copies.operator_named, (operator,)
    if kind is weakref.ReferenceType:
        return loading.weak_reference, (value(),)
    if kind in _WEAK_MAPPINGS:
        return kind, (), None, None, iter(list(value.items()))
    if issubclass(kind, dist.ProcessGroup):
        return loading.process_group, (value.group_name,)
    if issubclass(kind, DeviceMesh):
        return object.__new__, (kind,), exact_copies.mesh_state(value), None, None, loading.fill_mesh
    if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        torch.jit.save(value, file := io.BytesIO())
        is_module = issubclass(kind, nn.Module)
        return loading.scripted, (file.getvalue(), value.state_dict(keep_vars=True) if is_module else {})
    if kind is torch.fx.Node:
        return kind.__new__, (kind,), value.__getstate__() | {"meta": _shapes_only(value.meta)}
    if issubclass(kind, torch.Stream | torch.cuda.Stream) and value.device.type == "cuda":
        is_default = value == torch.cuda.default_stream(value.device)
        return (
            (torch.cuda.default_stream, ())
            if is_default
            else (loading.stream, (getattr(value, "priority", 0),))
        )
    if issubclass(kind, torch.Event | torch.cuda.Event):
        return kind, ()  # all that it waited for is done by now
    if issubclass(kind, io.IOBase) and not issubclass(kind, io.BytesIO | io.StringIO):
        for name in ("stdout", "stderr"):
            if value is getattr(sys, name):
                return getattr, (sys, name)
        raise TypeError("cannot pickle a file")  # cloudpickle would read it, and bring back a StringIO
    if kind is loaded_class("torch.utils.tensorboard.writer", "SummaryWriter"):
        return unpicklable.reopening_writer(value)
    if issubclass(kind, threading.Thread):  # its parts, which other threads share, are not to blame
        raise TypeError("cannot pickle a thread")
    if kind.__module__ == "itertools" and any(map(inspect.isgenerator, gc.get_referents(value))):
        raise TypeError("cannot pickle what a generator feeds")  # a copy would outlive the generator
    if issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__:
        return kind.__new__, (kind, *value.args), vars(value), None, None, loading.fill
    return None


def _shapes_only(notes: dict[str, Any]) -> dict[str, Any]:
    """Replace the fake tensors in an FX node's metadata by meta tensors. A pipeline needs their shapes."""

    def shape_of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [shape_of(each) for each in value]
        if isinstance(value, torch.Tensor) and all(type(size) is int for size in value.shape):
            like = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return like.requires_grad_(value.requires_grad)
        return None

    return {"val": shape_of(notes["val"])} if "val" in notes else {}


def _callbacks_of(widget: Any) -> list[tuple[Any, Any]]:
    """The notebook's functions that observe a widget, each with its trait, or with None for a click."""
    observers = vars(widget).get("_trait_notifiers", {})
    found = [(name, each) for name, kinds in observers.items() for each in kinds.get("change", ())]
    found += [(None, each) for each in getattr(vars(widget).get("_click_handlers"), "callbacks", ())]
    return [
        ("" if name is not None and not isinstance(name, str) else name, each)
        for name, each in found
        if type(each) is types.FunctionType and each.__module__ == "__main__"
    ]


def _shared_attributes(value: Any) -> str | None:
    """The class attribute that is the ``__dict__`` of all instances, as with Accelerate's states."""
    if type(value).__dictoffset__ and not issubclass(type(value), types.ModuleType):
        own = attributes_of(value)
        return next((name for name, each in vars(type(value)).items() if each is own), None)
    return None


def _shared_states(kind: type, name: str) -> dict[type, dict[str, Any]]:
    """The shared attributes of this class and of its module's other such classes.

    The others have no lasting instances, since one is made whenever it is wanted.
    """
    fellows = [each for each in vars(sys.modules[kind.__module__]).values() if isinstance(each, type)]
    return {cls: dict(own) for cls in (kind, *fellows) if type(own := vars(cls).get(name)) is dict}


def _guarded(value: Any, reduction: Any) -> Any:
    """Change a reduction so that a failure to load leaves a ``MissingObject``.

    An object that fails to load must cost only itself, as that may show only once the rank is dead.
    """
    if isinstance(reduction, str):
        pickle.dumps(value)  # a name that leads elsewhere would later fail the whole variable
        return reduction
    make, args, state, items, pairs, set_state = (*reduction, None, None, None, None)[:6]
    if hasattr(type(value), "_snapshot_state"):
        state = value._snapshot_state()
    if set_state or type(value).__module__.startswith("torch"):  # no model could do without one of those
        return make, args, state, items, pairs, set_state or loading.set_state
    if not (items or pairs) and (make is not copyreg.__newobj__ or len(reduction[1]) > 1):  # type: ignore[attr-defined]
        make, args = loading.make_or_placeholder, (unpicklable.described(value), make, args)
    return make, args, state, items, pairs, loading.try_set_state
