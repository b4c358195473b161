"""Arranging the ranks for a sharding strategy."""

import socket
import weakref
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from nbkit.distributed import all_gather, get_rank
from nbkit.tensors.dtypes import is_dtensor

T = TypeVar("T")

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


def check_mesh(mesh: Any, strategy: str, shard_size: int | None) -> None:
    """Refuse a user's mesh that contradicts the other options."""
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh={mesh!r:.80} is not a DeviceMesh. Make one with init_device_mesh.")
    if shard_size is not None:
        raise ValueError(f"shard_size={shard_size!r} and mesh= both say how to shard. Leave out one.")
    fits = {"hybrid": mesh.ndim == 2, "ddp": mesh.ndim == 2 and mesh.size(1) == 1}.get(
        strategy, mesh.ndim < 3
    )
    if not fits:
        shape = {"hybrid": "(replicas, shards)", "ddp": "(replicas, 1)"}.get(
            strategy, "(shards,) or (replicas, shards)"
        )
        raise ValueError(f"strategy={strategy!r} takes a mesh of shape {shape}, not {tuple(mesh.shape)}.")
    if mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in {mesh}. Wrap the model on its ranks only.")


def check_apart(model: nn.Module, mesh: Any) -> None:
    """Refuse to shard over ranks among which tensor parallelism has already split the model."""
    ours = set(mesh.mesh.flatten().tolist())
    for name, parameter in model.named_parameters():
        theirs = parameter.device_mesh.mesh.flatten().tolist() if is_dtensor(parameter) else []  # type: ignore[attr-defined]
        if len(ours.intersection(theirs)) > 1:
            raise ValueError(
                f"{name} is already split over ranks {theirs}, as by tensor parallelism. Pass the other "
                "dimension of the same mesh, as in wrap_fsdp(model, mesh=mesh['dp'])."
            )


def groups_of(mesh: Any) -> list[dist.ProcessGroup]:
    """Return process groups such that one collective on each, in turn, reaches all of the mesh's ranks."""
    if mesh.size() == 1:
        return []
    if mesh.size() == dist.get_world_size():
        return [dist.group.WORLD]  # type: ignore[list-item]
    return [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]


def gather_over(groups: list[dist.ProcessGroup], value: T) -> dict[int, T]:
    """Gather a value from every rank that ``groups`` reach, and return the values sorted by rank."""
    found = {get_rank(): value}
    for group in groups:
        found = {rank: theirs for part in all_gather(found, group=group) for rank, theirs in part.items()}
    return dict(sorted(found.items()))
