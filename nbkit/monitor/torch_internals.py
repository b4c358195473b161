"""The private parts of torch that the monitor relies on, each behind a check."""

import collections
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

Collective = tuple[str, int]

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def collective_starts() -> tuple[dict[Collective, int], int] | None:
    """When this rank began its recent collectives, by group and number, in ``time.time_ns`` units.

    The second value is the time from which the record is complete. None if torch keeps no record.
    """
    c10d = getattr(torch._C, "_distributed_c10d", None)
    entries, complete_from = [], 0
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        try:
            trace = getattr(c10d, name)(includeCollectives=True, includeStackTraces=False, onlyActive=False)
            kept = pickle.loads(trace).get("entries", [])  # torch wrote it just now, in this process
            if kept and kept[0]["record_id"] > 0:
                complete_from = max(complete_from, kept[0]["time_created_ns"])
            entries += [
                ((entry["process_group"][0], entry["collective_seq_id"]), entry["time_created_ns"])
                for entry in kept
                if not entry.get("is_p2p")
            ]
        except (AttributeError, TypeError, KeyError, RuntimeError):
            continue
    return (dict(entries), complete_from) if entries else None


def collectives_so_far() -> int:
    """A number that changes whenever this rank begins a collective in the default group."""
    try:
        return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return 0


def inside_wrappers(module: nn.Module) -> nn.Module:
    """The module under DDP, DataParallel, ``torch.compile`` and activation checkpointing."""
    while True:
        if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            module = module.module
        elif (inner := module._modules.items()) and (name := next(iter(inner))[0]) in _WRAPPED:
            module = getattr(module, name)
        else:
            return module


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class before ``fully_shard`` replaced it."""
    cls, fsdp = type(module), sys.modules.get("torch.distributed.fsdp")
    mixin = getattr(fsdp, "FSDPModule", None)
    return cls.__bases__[-1] if mixin in cls.__bases__ else cls


def contents(module: nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]]:
    """A module's own parameters, buffers and children. Unlike ``named_children``, it lists repeats."""
    state = vars(module)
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
        inner = inside_wrappers(module)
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
