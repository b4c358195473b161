"""The insides of modules: what they hold, and how to copy one without its weights."""

import collections
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from nbkit.runtime.wrappers import own_class, unwrap

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def packed_weights(module: nn.Module) -> Iterator[tuple[torch.Tensor, bool]]:
    """The tensors that a ``torch.ao`` quantised layer hides in C++ objects, and whether each is a bias."""
    values: Iterable[Any] = vars(module).values()
    if isinstance(module, torch.jit.ScriptModule):
        listing = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
        values = [value for _, value in listing["named_attributes"]]
    for value in values:
        if isinstance(value, torch.ScriptObject) and not isinstance(value, torch.ScriptModule):
            yield from _unpack(value)


def _unpack(packed: Any) -> Iterator[tuple[torch.Tensor, bool]]:
    if packed._has_method("unpack"):
        found = packed.unpack()
        for index, tensor in enumerate(found[:2] if isinstance(found, tuple) else [found]):
            if isinstance(tensor, torch.Tensor):
                yield tensor, index == 1
    elif packed._type().name() == "CellParamsBase":
        # A recurrent layer's state ends with its two packed linear layers.
        for linear in packed.__getstate__()[0][-1]:
            yield from _unpack(linear)


def contents(module: nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]]:
    """A module's own parameters, buffers and children. Unlike ``named_children``, it lists repeats."""
    state = vars(module)
    if "_parameters" not in state:  # torch.jit.trace returns a shell that forwards to another module
        return module._parameters, module._buffers, module._modules
    return state["_parameters"], state["_buffers"], state["_modules"]


def stand_in(model: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> dict[int, Any]:
    """Copy a module tree with other tensors, and without its hooks, sharding or compiled code.

    Returns each copy by the ``id`` of its original. ``copy.deepcopy`` would refuse a sharded model.
    """
    copies: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, torch.Tensor):
            return copies.setdefault(id(value), replace(value))
        if isinstance(value, nn.Module):
            return copies.setdefault(id(value), convert_module(value))
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, convert(value.__self__))
        if type(value) in (dict, collections.OrderedDict):
            copy = copies[id(value)] = type(value)()
            copy.update((key, convert(item)) for key, item in value.items())
            return copy
        if type(value) is list:
            copy = copies[id(value)] = []
            copy.extend(map(convert, value))
            return copy
        return type(value)(map(convert, value)) if type(value) in (tuple, set) else value

    def convert_module(module: nn.Module) -> Any:
        inner = unwrap(module)
        if inner is not module and not hasattr(module, "_checkpoint_wrapped_module"):
            return convert(inner)
        copy = copies[id(module)] = object.__new__(own_class(module))
        state = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
        for name in _HOOKS:
            # weight_norm, spectral_norm and pruning compute their weights in hooks, which must stay.
            hooks = state.get(name, {}).items()
            needed = [
                (key, hook) for key, hook in hooks if type(hook).__module__.startswith("torch.nn.utils")
            ]
            state[name] = collections.OrderedDict(needed)
        vars(copy).update({name: convert(value) for name, value in state.items()})
        copies[id(state)] = state  # keeps the temporaries alive, so that no id is used twice
        if isinstance(copy, LazyModuleMixin) and "_initialize_hook" in state:
            copy._load_hook = copy._register_load_state_dict_pre_hook(copy._lazy_load_hook)  # type: ignore[no-untyped-call]
            copy._initialize_hook = copy.register_forward_pre_hook(copy._infer_parameters, with_kwargs=True)
        return copy

    convert(model)
    return copies
