"""Connecting a rank's process groups, proving that they work, and connecting them again after a fault."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch import c10d, graphs, waits


def connect(store: c10d.Store, backend: str, rank: int, size: int, device: torch.device) -> None:
    if "nccl" in backend:
        graphs.watch_captures()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=c10d.TIMEOUT)
    check(device)


def check(device: torch.device, group: Any = None) -> None:
    """Prove with a known sum that a group works."""
    size = dist.get_world_size(group)
    total = _scratch(device).fill_(dist.get_rank(group) + 1)
    dist.all_reduce(total, group=group)
    if total.item() != size * (size + 1) // 2:
        raise RuntimeError(f"A test all_reduce gave {total.item()}, not {size * (size + 1) // 2}.")


@functools.cache
def _scratch(device: torch.device) -> torch.Tensor:
    """The tensor for test collectives. It is made once and kept, since a repair may find the card full."""
    return torch.empty(1, dtype=torch.int64, device=device)


def connect_now(device: torch.device, group: Any) -> None:
    """Connect a new NCCL group at once.

    NCCL connects at a group's first collective, and cannot be aborted while it waits there for a peer.

    So that collective is made here, once all members have met in the store, where a wait can be released.
    """
    if group.size() > 1 and c10d.connects_lazily(group):
        store, keys = c10d.store_of(group), [f"nbkit/met/{rank}" for rank in range(group.size())]
        store.set(keys[group.rank()], "here")
        store.wait(keys)
        torch.cuda.empty_cache()
        check(device, group)


def check_all(device: torch.device) -> None:
    check(device)
    for group in list(c10d.process_groups().values())[1:]:
        connect_now(device, group)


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
    torch.cuda.empty_cache()  # NCCL allocates outside torch's cache, which may have filled the card
    with waits.reconnecting():
        for name, group in c10d.process_groups().items():
            if name in keep:
                c10d.reconnect(group, prefix)
            else:
                dist.destroy_process_group(group)
        c10d.set_groups_made(groups_made)
