"""Means of named losses, over ranks and over steps."""

import math
import numbers
import struct
import zlib
from collections.abc import Iterable, Mapping
from json import dumps, loads

import numpy as np
import torch
import torch.distributed as dist

from nbkit.distributed.collectives import group_size, wire_device
from nbkit.distributed.identity import get_rank, get_world_size
from nbkit.tensors.dtypes import to_full

Losses = Mapping[str, torch.Tensor | float]

# Ranks may hold different names, so names travel with the values, in a message whose size all ranks know
# without asking: a header, the compressed names, and float64 values. This holds about 3,000 losses.
_MESSAGE_BYTES = 32 * 1024
_HEADER = struct.Struct("<qq")


def reduce_losses(losses: Losses, *, dst: int | None = None) -> dict[str, float]:
    """Average a dict of losses over the ranks. All ranks must call it, and it waits for the GPU once.

    Args:
        losses: This rank's losses by name. A name that some ranks lack is averaged over those that have it.
        dst: The only rank that gets the result. The others then get an empty dict.

    Returns:
        Each loss's mean, as a float.

    Raises:
        ValueError: ``dst`` is not one of the ranks.

    Examples:
        >>> reduce_losses({"mse": torch.tensor(0.5), "kl": 2})
        {'mse': 0.5, 'kl': 2.0}
    """
    if dst is not None and not 0 <= dst < get_world_size():
        raise ValueError(f"dst={dst!r} is not a rank of this group of {get_world_size()}.")
    values = _stack(list(losses.items()))
    if group_size() == 1:
        return dict(zip(losses, values.tolist(), strict=True))

    names = zlib.compress(dumps(list(losses)).encode(), 1)
    head = torch.frombuffer(bytearray(_HEADER.pack(len(names), len(values)) + names), dtype=torch.uint8)
    device = wire_device(values.device)
    message = torch.cat([head.to(device, non_blocking=True), values.to(device).view(torch.uint8)])
    rows = _exchange(message, _MESSAGE_BYTES)
    sizes = [_HEADER.unpack_from(row) for row in rows]
    if (longest := max(_HEADER.size + length + 8 * count for length, count in sizes)) > _MESSAGE_BYTES:
        rows = _exchange(message, longest)
    if dst is not None and get_rank() != dst:
        return {}
    pairs: list[tuple[str, float]] = []
    for row, (length, count) in zip(rows, sizes, strict=True):
        end = _HEADER.size + length
        theirs = loads(zlib.decompress(row[_HEADER.size : end]))
        pairs += zip(theirs, np.frombuffer(row, np.float64, count, end).tolist(), strict=True)
    return _mean_by_name(pairs)


def average_losses(steps: Iterable[Losses]) -> dict[str, float]:
    """Average losses over several steps on this rank. It waits for the GPU once, and makes no collective.

    Args:
        steps: A dict of losses for each step.

    Returns:
        Each loss's mean over the dicts that have it.

    Raises:
        TypeError: One dict was passed in place of a list.

    Examples:
        >>> average_losses([{"mse": 1.0}, {"kl": 4.0, "mse": torch.tensor(2.0)}])
        {'mse': 1.5, 'kl': 4.0}
    """
    if isinstance(steps, Mapping):
        raise TypeError(f"average_losses takes a list of dicts, not one dict with keys {list(steps)}.")
    items = [item for losses in steps for item in losses.items()]
    return _mean_by_name(zip((name for name, _ in items), _stack(items).tolist(), strict=True))


def _exchange(message: torch.Tensor, size: int) -> list[bytes]:
    padded = message.new_zeros(size)
    padded[: len(message)] = message[:size]
    gathered = message.new_empty(group_size(), size)
    dist.all_gather(list(gathered), padded)
    return [row.tobytes() for row in gathered.cpu().numpy()]


def _stack(items: list[tuple[str, torch.Tensor | float]]) -> torch.Tensor:
    """Stack the losses into one float64 tensor, which is on the accelerator if any of them is."""
    tensors = []
    for name, value in items:
        if not isinstance(name, str):
            raise TypeError(f"Losses are named by strings, not {name!r}.")
        if isinstance(value, numbers.Real):
            value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Loss {name!r} is {value!r:.80}, not a number or a tensor.")
        if value.numel() != 1:
            raise ValueError(f"Loss {name!r} has shape {tuple(value.shape)}. Reduce it first, as by .mean().")
        tensors.append(to_full(value.detach()).reshape(()))
    if not tensors:
        return torch.empty(0, dtype=torch.float64, device="cpu")
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    return torch.stack([tensor.to(device, torch.float64, non_blocking=True) for tensor in tensors])


def _mean_by_name(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    by_name: dict[str, list[float]] = {}
    for name, value in pairs:
        by_name.setdefault(name, []).append(value)
    return {
        # fsum is exact, but raises on inf - inf.
        name: (math.fsum(values) if all(map(math.isfinite, values)) else sum(values)) / len(values)
        for name, values in by_name.items()
    }
