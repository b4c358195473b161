"""Float8 weights, which mean nothing without the scales that are stored beside them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from nbkit.training.weights.files import Stored

# The names of a weight's scale. Each is a factor, in spite of the "inv".
_SCALES = ("{}_scale", "{}_scale_inv", "scale_{}")
_OF_ACTIVATIONS = ("input_scale", "scale_input", "activation_scale", "k_scale", "v_scale", "kv_scale")


def with_scales_applied(entries: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a source's entries with each float8 weight multiplied by its scale, for a model with ``state``.

    It raises ``ValueError`` if the source has a scale that would be left out.
    """
    result = dict(entries)
    quantized = [key for key, value in entries.items() if isinstance(value, Stored) and _is_float8(value)]
    for key in quantized:
        path, dot, name = key.rpartition(".")
        scales = [f"{path}{dot}{pattern.format(name)}" for pattern in _SCALES]
        scale = next((each for each in scales if each in result and each not in state), None)
        if scale is None or _is_float8(state.get(key)):
            continue
        if (blocks := _block_sizes(entries[key], entries[scale])) is not None:
            view = partial(_scaled, entries[key], result.pop(scale), blocks)
            result[key] = Stored(entries[key].shape, torch.float32, view)
    parents = {key.rpartition(".")[0] for key in quantized}
    has_unscaled = any(result[key] is entries[key] for key in quantized)
    for key in result if quantized else ():
        path, _, name = key.rpartition(".")
        is_suspect = ("scale" in key or "zero_point" in key) and name not in _OF_ACTIVATIONS
        if is_suspect and key not in state and (has_unscaled or path in parents):
            raise ValueError(
                f"The source has float8 weights, and {key}, which nbkit cannot apply to them. Multiply each "
                "weight by its scale in a state dict, and pass that without the scales"
            )
    return result


def _is_float8(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1


def _block_sizes(weight: Stored, scale: object) -> list[int] | None:
    """How many elements share a scale in each dimension: all, one, or a power of two. None if unclear."""
    if not isinstance(scale, Stored) or not scale.dtype.is_floating_point:
        return None
    counts = [*scale.shape, *[1] * (len(weight.shape) - len(scale.shape))]
    if len(counts) != len(weight.shape) or 0 in counts:
        return None
    blocks = []
    for size, count in zip(weight.shape, counts, strict=True):
        block = size if count == 1 else 1 << (-(-size // count) - 1).bit_length()
        # Two scales for 192 rows could mean blocks of 96 or of 128.
        if -(-size // max(block, 1)) != count or (size % count == 0 and block != size // count):
            return None
        blocks.append(block)
    return blocks


def _scaled(weight: Stored, scale: Stored, blocks: list[int]) -> torch.Tensor:
    factors = scale.view().float()
    factors = factors.reshape([*factors.shape, *[1] * (len(blocks) - factors.ndim)])
    for dim, (size, block) in enumerate(zip(weight.shape, blocks, strict=True)):
        if factors.size(dim) > 1:
            factors = factors.repeat_interleave(block, dim).narrow(dim, 0, size)
    return weight.view().float().mul_(factors)
