"""Dtypes by name, and the plain tensor inside a distributed one."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch.flat_shard import FlatShard

_SHORT_NAMES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "f16": torch.float16,
    "fp32": torch.float32,
    "f32": torch.float32,
    "fp64": torch.float64,
    "f64": torch.float64,
}


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """Return the dtype that a config means.

    Args:
        dtype: A short name such as "bf16", any of torch's own names, or a dtype.

    Raises:
        ValueError: There is no dtype of that name.

    Examples:
        >>> parse_dtype("bf16"), parse_dtype("torch.float32")
        (torch.bfloat16, torch.float32)
    """
    if isinstance(dtype, torch.dtype):
        return dtype
    name = str(dtype).strip().lower().removeprefix("torch.")
    found = _SHORT_NAMES.get(name, vars(torch).get(name))
    if not isinstance(found, torch.dtype):
        raise ValueError(
            f"{dtype!r} is not a dtype. Use 'bf16', 'fp16', 'fp32', 'fp64' or a torch name such as 'int64'."
        )
    return found


def is_half(value: torch.Tensor | torch.dtype | str) -> bool:
    """Return whether a tensor or dtype is 16-bit floating point.

    Args:
        value: A tensor, a dtype or a dtype's name.

    Examples:
        >>> is_half("bf16"), is_half(torch.zeros(1, dtype=torch.int16))
        (True, False)
    """
    dtype = value.dtype if isinstance(value, torch.Tensor) else parse_dtype(value)
    return dtype in (torch.float16, torch.bfloat16)


def is_dtensor(value: object) -> bool:
    """Whether ``value`` is a DTensor. This avoids importing the class, which takes a second."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and isinstance(value, dtensor)


def is_distributed(value: object) -> bool:
    """Whether ``value`` has the shape of a whole tensor, of which this rank may hold only a part."""
    return isinstance(value, FlatShard) or is_dtensor(value)


def to_local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor as it is.

    Args:
        tensor: The tensor. If a collective is still filling it, that is waited for.

    Examples:
        >>> to_local(torch.ones(2))
        tensor([1., 1.])
    """
    if isinstance(tensor, FlatShard):
        return tensor.local
    if is_dtensor(tensor):
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    # The result of an asynchronous collective is a tensor subclass with a wait method.
    wait = getattr(tensor, "wait", None)
    return wait() if wait else tensor


def to_full(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a sharded tensor, which is a collective. Any other tensor is returned as it is."""
    if isinstance(tensor, FlatShard):
        return tensor.whole()
    if not is_dtensor(tensor):
        return to_local(tensor)
    sharded: Any = tensor
    # NCCL cannot gather a shard that was offloaded to the CPU, and gloo crashes on one that is on a GPU.
    mesh = sharded.device_mesh
    wire = "cpu" if dist.get_backend(mesh.get_group(0)) == "gloo" else mesh.device_type
    return to_local(sharded.to(wire).full_tensor()).to(tensor.device)
