"""Arranging the ranks for a sharding strategy."""

import socket
import weakref
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist

from nbkit.distributed import all_gather

# A two-dimensional mesh opens connections of its own, so a cell that is run again must reuse it.
_meshes: "weakref.WeakKeyDictionary[Any, dict[tuple[str, int], Any]]" = weakref.WeakKeyDictionary()


def mesh_for(strategy: str, shard_size: int | None, device: torch.device) -> Any:
    """A device mesh whose last dimension shards, and whose first, if it has two, replicates."""
    from torch.distributed.device_mesh import init_device_mesh

    world = dist.get_world_size()
    if shard_size is None:
        shard_size = _ranks_per_host() if strategy == "hybrid" else 1 if strategy == "ddp" else world
    if not isinstance(shard_size, int) or shard_size < 1 or world % shard_size:
        valid = [size for size in range(1, world + 1) if world % size == 0]
        raise ValueError(f"shard_size={shard_size!r} does not divide the {world} ranks. Use one of {valid}.")
    known = _meshes.setdefault(dist.group.WORLD, {})
    if (key := (device.type, shard_size)) not in known:
        sizes = (
            {"shard": world}
            if shard_size == world
            else {"replicate": world // shard_size, "shard": shard_size}
        )
        known[key] = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return known[key]


def _ranks_per_host() -> int:
    hosts = all_gather(socket.gethostname())
    runs = [len(list(ranks)) for _, ranks in groupby(hosts)]
    if len(set(runs)) > 1 or len(runs) != len(set(hosts)):
        raise ValueError(
            f"strategy='hybrid' needs equally many consecutive ranks on each host, but they are on {hosts}. "
            "Pass shard_size= to choose the groups yourself."
        )
    return runs[0]
