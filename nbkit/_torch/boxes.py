"""Where a rank's part lies in a sharded tensor, as the tensor would tell torch.distributed.checkpoint."""

from collections.abc import Iterator
from typing import Any

import torch

from nbkit._torch.internals import members, needs

_NEEDED = needs(
    "torch.distributed.tensor",
    members("DTensor", "__create_chunk_list__ __get_tensor_shard__"),
    lost="weights cannot be loaded into a sharded model",
)

Box = tuple[slice, ...]


def local_boxes(tensor: Any) -> Iterator[tuple[Box, torch.Tensor]]:
    """The rectangles of the whole tensor that this rank holds, each with a view to write it through."""
    if not hasattr(tensor, "__create_chunk_list__"):
        yield tuple(slice(0, size) for size in tensor.shape), tensor.detach()
        return
    _NEEDED.require()
    from torch.distributed.checkpoint.metadata import MetadataIndex

    for chunk in tensor.__create_chunk_list__():
        if 0 not in chunk.sizes:
            box = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
            yield box, tensor.__get_tensor_shard__(MetadataIndex("", chunk.offsets)).detach()
