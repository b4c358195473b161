"""A tensor of which each rank holds one contiguous range of elements, which a DTensor cannot describe."""

import math
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbkit._torch.internals import needs

_SUBCLASSES = needs(
    "torch",
    "Tensor._make_wrapper_subclass",
    lost="a model under FullyShardedDataParallel cannot be pulled, averaged or saved",
)
_ELEMENTWISE = {"alias", "clone", "copy_", "detach", "empty_like", "zeros_like", "_to_copy"}


class Cut(NamedTuple):
    """Rank ``r`` of ``group`` holds elements ``bounds[r]`` to ``bounds[r + 1]`` of the flattened tensor."""

    shape: torch.Size
    order: tuple[int, ...]
    """The dimensions as they were flattened, outermost first."""
    bounds: tuple[int, ...]
    rank: int
    group: Any
    """The process group, or None if this rank holds the whole tensor."""


class FlatShard(torch.Tensor):
    """One rank's part of a tensor, with the whole shape. It can be copied, cast and gathered, but no more."""

    local: torch.Tensor
    cut: Cut
    origin: Hashable = None
    """A key that is equal for all shards that stand for the same parameter."""
    original: torch.Tensor | None = None
    """The parameter that an optimizer holds for this one under ``use_orig_params``, and otherwise None."""

    def __new__(cls, local: torch.Tensor, cut: Cut) -> "FlatShard":
        _SUBCLASSES.require()
        shard = torch.Tensor._make_wrapper_subclass(cls, cut.shape, dtype=local.dtype, device=local.device)
        shard.local, shard.cut = local, cut
        return shard

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *others = args
        cut = getattr(first, "cut", None)
        if func.overloadpacket.__name__ not in _ELEMENTWISE or cut is None:
            raise TypeError(f"{func} cannot run on a flat shard. Use nbkit.tensors.to_local, or pull it.")
        others = [first.own_part(each) if isinstance(each, torch.Tensor) else each for each in others]
        result = func(first.local, *others, **kwargs or {})
        return first if func.overloadpacket.__name__ == "copy_" else FlatShard(result, cut)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatShard({self.local.numel()} values of {list(self.shape)}, {self.dtype})"

    def as_parameter(self, requires_grad: bool, origin: Hashable) -> "FlatShard":
        """Make ``isinstance`` take this shard for a ``Parameter``, and return it."""
        vars(self).update(_is_param=True, origin=origin)
        self.requires_grad_(requires_grad)
        return self

    def like(self, local: torch.Tensor) -> "FlatShard":
        """Return a shard with the same cut as this one, which holds ``local``."""
        return FlatShard(local, self.cut)

    def own_part(self, other: torch.Tensor) -> torch.Tensor:
        """The elements of a whole tensor, or of a like shard, that correspond to ``local``."""
        if isinstance(other, FlatShard):
            if other.cut[:4] != self.cut[:4]:
                raise ValueError(f"{other!r} is not cut as {self!r} is.")
            return other.local
        start, stop = self.cut.bounds[self.cut.rank : self.cut.rank + 2]
        return other.expand(self.shape).permute(self.cut.order).reshape(-1)[start:stop]

    @property
    def wire(self) -> str:
        """The kind of device that its group's collectives need."""
        group = self.cut.group
        return "cuda" if group is not None and "nccl" in str(dist.get_backend(group)) else "cpu"

    def whole(self) -> torch.Tensor:
        """Gather the whole tensor into new memory. This is a collective."""
        shape, order, bounds, rank, group = self.cut
        flat = self.local.new_empty(shape.numel(), device=self.wire)
        flat[bounds[rank] : bounds[rank + 1]] = self.local
        for source, (start, stop) in enumerate(pairwise(bounds)):
            if group is not None and start < stop:
                dist.broadcast(flat[start:stop].view(torch.uint8), group=group, group_src=source)
        return flat.view([shape[dim] for dim in order]).permute(self._restoring()).to(self.device)

    def boxes(self) -> dict[tuple[int, ...], torch.Tensor]:
        """Split ``local`` into views that are rectangles of the whole tensor, keyed by their first index."""
        shape, order, bounds, rank, _ = self.cut
        found, used, back = {}, 0, self._restoring()
        for corner, sizes in _rectangles([shape[dim] for dim in order], bounds[rank], bounds[rank + 1]):
            box = self.local[used : used + math.prod(sizes)].view(sizes)
            found[tuple(corner[dim] for dim in back)] = box.permute(back)
            used += box.numel()
        return found

    def _restoring(self) -> list[int]:
        return [self.cut.order.index(dim) for dim in range(self.ndim)]

    # torch.distributed.checkpoint looks for these three on any tensor.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(corner), box.shape) for corner, box in self.boxes().items()]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self.boxes()[tuple(index.offset)]


def _rectangles(shape: list[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The corners and sizes of the few rectangles that make up a run of elements, in order.

    >>> list(_rectangles([4, 3], 2, 10))
    [([0, 2], [1, 1]), ([1, 0], [2, 3]), ([3, 0], [1, 1])]
    """
    if not shape and start < stop:
        yield [], []
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield [index] + [0] * len(shape[1:]), [rows, *shape[1:]]
            start += rows * row
        else:
            end = min(stop - index * row, row)
            for corner, sizes in _rectangles(shape[1:], within, end):
                yield [index, *corner], [1, *sizes]
            start = index * row + end
