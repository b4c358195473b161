"""Facts about whole tensors, worked out from their shards."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch.flat_shard import FlatShard
from nbkit.tensors.dtypes import is_dtensor, to_local


def reduced(tensor: Any) -> Any:
    """A DTensor of which each rank holds one term, summed by a collective. Any other tensor as it is."""
    if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        from torch.distributed.tensor import Replicate

        tensor = tensor.redistribute(
            placements=[Replicate() if p.is_partial() else p for p in tensor.placements]
        )
    return tensor


def local_values(tensor: Any) -> torch.Tensor:
    """The elements that this rank holds: a shard, the stored values of a sparse tensor, or all of them."""
    local = to_local(reduced(tensor.detach()))
    if local.layout == torch.strided:
        return local
    return (local.coalesce() if local.is_sparse else local).values()


def shard_groups(tensor: Any) -> tuple[dist.ProcessGroup, ...]:
    """The process groups over which a tensor is split. There are none for a plain tensor or a replica."""
    if isinstance(tensor, FlatShard):
        return () if tensor.cut.group is None else (tensor.cut.group,)
    if not is_dtensor(tensor):
        return ()
    return tuple(
        tensor.device_mesh.get_group(dim)
        for dim, placement in enumerate(tensor.placements)
        if not (placement.is_replicate() or placement.is_partial()) and tensor.device_mesh.size(dim) > 1
    )


def holders(tensor: Any) -> tuple[int, ...]:
    """The ranks whose parts make up a distributed tensor, with any replicas that it knows of."""
    if is_dtensor(tensor):
        return tuple(tensor.device_mesh.mesh.flatten().tolist())
    return tuple(rank for group in shard_groups(tensor) for rank in dist.get_process_group_ranks(group))


def combine_shards(
    tensors: Sequence[Any], rows: Sequence[torch.Tensor], combine: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Turn one row of local figures per tensor into global ones, on the CPU.

    ``combine`` reduces dimension 0, which runs over shards. Replicas are not counted twice. A model under
    FSDP takes one collective and one device sync. It gathers, since a MAX reduction can lose a NaN.
    """
    device = next((row.device for row in rows if not row.is_cpu), torch.device("cpu"))
    table = torch.stack([row.to(device, non_blocking=True) for row in rows])
    layouts: dict[tuple[str, tuple[dist.ProcessGroup, ...]], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if groups := shard_groups(tensor):
            wire = tensor.device_mesh.device_type if is_dtensor(tensor) else tensor.wire
            layouts.setdefault((wire, groups), []).append(index)
    for (wire, groups), indices in layouts.items():
        chosen = torch.tensor(indices, device="cpu").to(device, non_blocking=True)
        part = table.index_select(0, chosen).to(wire)
        for group in groups:
            gathered = part.new_empty(group.size(), *part.shape)
            dist.all_gather(list(gathered), part, group=group)
            part = combine(gathered)
        table.index_copy_(0, chosen, part.to(device))
    return table.cpu()
