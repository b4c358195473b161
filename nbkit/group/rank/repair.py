"""A rank's part in mending the group after a fault."""

import gc
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbkit.group.private import c10d, wrappers
from nbkit.tensors.dtypes import is_dtensor


@dataclass
class Inventory:
    """What must agree between ranks for training to go on correctly."""

    replicas: list[tuple[str, tuple[int, ...], int]]
    """For each DDP model: its name, the ranks that hold it, and a checksum of its weights."""
    sharded: bool
    schedules: dict[str, int]
    scalers: dict[str, dict[str, Any]]
    spoiled: bool
    """An optimizer step ran on the output of an aborted collective."""


def connect(store: c10d.Store, backend: str, rank: int, size: int, device: torch.device) -> None:
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=c10d.TIMEOUT)
    check(device)


def check(device: torch.device, group: Any = None) -> None:
    """Prove with a known sum that a group works."""
    size = dist.get_world_size(group)
    total = torch.full((1,), dist.get_rank(group) + 1, dtype=torch.int64, device=device)
    dist.all_reduce(total, group=group)
    if total.item() != size * (size + 1) // 2:
        raise RuntimeError(f"A test all_reduce gave {total.item()}, not {size * (size + 1) // 2}.")


def connect_now(device: torch.device, group: Any) -> None:
    """NCCL connects at a group's first collective, and cannot be aborted while it waits there for a peer.

    So that collective is made here, once all members have met in the store, where a wait can be released.
    """
    if group.size() > 1 and c10d.connects_lazily(group):
        store, keys = c10d.store_of(group), [f"nbkit/met/{rank}" for rank in range(group.size())]
        store.set(keys[group.rank()], "here")
        store.wait(keys)
        check(device, group)


def device_is_lost(device: torch.device) -> bool:
    """Whether an error such as a device-side assert has ended this process's use of its GPU for good."""
    try:
        if device.type == "cuda":
            torch.cuda.current_stream(device).query()
    except RuntimeError:
        return True
    return False


def reconnect(keep: list[str], groups_made: int, prefix: str) -> None:
    """Connect the named groups again, and drop those that only some of their members had made."""
    for name, group in c10d.process_groups().items():
        if name in keep:
            c10d.reconnect(group, prefix)
        else:
            dist.destroy_process_group(group)
    c10d.set_groups_made(groups_made)


def reset_models(names: dict[str, Any], spoiled: bool) -> Inventory:
    """Reset every DDP and FSDP model in the process, wherever it is held."""
    kinds = wrappers.wrapper_types()
    gc.collect()  # models that are already garbage differ from rank to rank
    models = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    for model in models:
        wrappers.reset(model)
    known_as = {id(value): f"`{name}`" for name, value in names.items()}
    replicas = [
        (known_as.get(id(model), "a DDP model"), c10d.members(model.process_group), _checksum(model))
        for model in models
        if isinstance(model, DistributedDataParallel) and hasattr(model, "reducer")
    ]
    schedules = {
        name: value.last_epoch
        for name, value in names.items()
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler)
    }
    scalers = {n: v.state_dict() for n, v in names.items() if isinstance(v, torch.amp.GradScaler)}
    sharded = any(not isinstance(model, DistributedDataParallel) for model in models)
    return Inventory(replicas, sharded, schedules, scalers, spoiled)


def _checksum(model: torch.nn.Module) -> int:
    """Exact, and computed where the weights are: sums of their bits."""
    sums = []
    for parameter in model.parameters():
        if not is_dtensor(parameter):
            data = parameter.detach().reshape(-1)
            bits = data.view({1: torch.int8, 2: torch.int16}.get(data.element_size(), torch.int32))
            sums += [int(chunk.sum(dtype=torch.int64)) for chunk in bits.split(1 << 24)]
    return hash(tuple(sums))
