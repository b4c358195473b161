"""Finding NaN and inf."""

from typing import Any

import numpy as np
import torch

from nbkit.tensors.nested import leaves
from nbkit.tensors.shards import combine_shards, local_values


def find_nonfinite(data: Any) -> dict[str, dict[str, int]]:
    """Count NaN and inf. Sharded tensors are counted whole, so all ranks must then call it.

    Args:
        data: A tensor, nested data, or a model, whose weights, buffers and gradients are checked.

    Returns:
        The counts for each tensor that has any, by its name. It is empty if all is finite.

    Examples:
        >>> find_nonfinite({"loss": torch.tensor(1.0), "logits": [torch.tensor([0, 1, -1]) / 0]})
        {'logits.0': {'nan': 1, 'inf': 2}}
    """
    found: list[tuple[str, torch.Tensor]] = []
    for name, leaf in leaves(data):
        if isinstance(leaf, float | np.ndarray | np.inexact) and np.asarray(leaf).dtype.kind in "fc":
            leaf = torch.from_numpy(np.array(leaf, dtype=np.complex128))
        if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            found.append((name or "tensor", leaf))
            if isinstance(leaf, torch.nn.Parameter) and leaf.grad is not None:
                found.append((f"{name or 'tensor'}.grad", leaf.grad))
    if not found:
        return {}
    shards = (local_values(tensor) for _, tensor in found)
    rows = [torch.stack([shard.isnan().sum(), shard.isinf().sum()]) for shard in shards]
    counts = combine_shards([tensor for _, tensor in found], rows, lambda parts: parts.sum(0)).tolist()
    return {
        name: {"nan": nan, "inf": inf}
        for (name, _), (nan, inf) in zip(found, counts, strict=True)
        if nan or inf
    }
