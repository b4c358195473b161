"""The private parts of torch that the monitor relies on, each behind a check."""

import collections
import math
import os
import pickle
import sys
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

Collective = tuple[str, int]

_TORCH_RING_SIZE = 2000
_RING_MARGIN = 8  # for the collectives of a report itself
_STARTS_KEPT = 50_000
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class CollectiveLog:
    """When this rank began its collectives, copied out of torch's flight recorder, which is a ring.

    ``starts`` is keyed by group and number, in ``time.time_ns`` units. ``gaps`` are the stretches of
    time from which entries are missing.
    """

    def __init__(self) -> None:
        self.starts: dict[Collective, int] = {}
        self.gaps: list[tuple[float, float]] = []
        size = os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", ""))
        self._capacity = int(size) if size.isdecimal() else _TORCH_RING_SIZE
        self._next_record: dict[str, int] = {}
        self._read_at_ns = 0
        self._count_when_read = self._longest_burst = 0
        self._count: int | None = None

    def keep_up(self, count: int, *, wanted: bool) -> None:
        """Take ``collectives_so_far()``, and read the ring if it may overflow before the next call."""
        if self._count is not None:
            self._longest_burst = max(self._longest_burst, count - self._count)
        self._count = count
        unread = abs(count - self._count_when_read)  # a repaired group counts from zero again
        may_overflow = unread and unread + self._longest_burst + _RING_MARGIN > self._capacity
        if wanted and may_overflow and len(self.starts) + len(self.gaps) < _STARTS_KEPT:
            self.read()

    def read(self) -> None:
        """Add what the ring holds now. This takes milliseconds."""
        c10d = getattr(torch._C, "_distributed_c10d", None)
        since, self._read_at_ns = self._read_at_ns, time.time_ns()
        self._count_when_read = collectives_so_far()
        recorded = False
        for name in ("_dump_fr_trace", "_dump_nccl_trace"):
            try:
                dump = getattr(c10d, name)
                trace = dump(includeCollectives=True, includeStackTraces=False, onlyActive=False)
                kept = pickle.loads(trace).get("entries", [])  # torch wrote it just now, in this process
                if not kept:
                    continue
                if kept[0]["record_id"] > self._next_record.get(name, 0):
                    self.gaps.append((since, kept[0]["time_created_ns"]))
                self._next_record[name] = kept[-1]["record_id"] + 1
                self.starts.update(
                    ((entry["process_group"][0], entry["collective_seq_id"]), entry["time_created_ns"])
                    for entry in kept
                    if not entry.get("is_p2p")
                )
                recorded = True
            except (AttributeError, TypeError, KeyError, RuntimeError):
                continue
        if not recorded:
            self.gaps.append((since, math.inf))

    def clear(self) -> None:
        """Forget what has been read."""
        self.starts, self.gaps, self._longest_burst = {}, [], 0


def collectives_so_far() -> int:
    """A number that grows whenever this rank begins a collective, in any process group."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    total = 0
    for backend in _backends():
        try:
            total += backend._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):  # only gloo, NCCL and UCC count
            continue
    return total


def _backends() -> list[Any]:
    try:
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        found = [group._get_backend(device) for group in groups for device in group._device_types]
    except (AttributeError, RuntimeError):
        return [dist.group.WORLD]
    return list({id(backend): backend for backend in found}.values())


def packed_weights(module: nn.Module) -> Iterator[tuple[torch.Tensor, bool]]:
    """The tensors that a ``torch.ao`` quantised layer hides in C++ objects, and whether each is a bias."""
    for value in vars(module).values():
        if isinstance(value, torch.ScriptObject):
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
