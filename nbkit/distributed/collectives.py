"""Collectives that take numbers as well as tensors, and that also work in a process that runs alone."""

import numbers
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist

from nbkit.distributed.identity import get_device, is_initialized
from nbkit.tensors.dtypes import to_full
from nbkit.tensors.nested import leaves, map_tensors

T = TypeVar("T")


def group_size(group: dist.ProcessGroup | None = None) -> int:
    """How many ranks a collective would join: 1 without a process group."""
    return dist.get_world_size(group) if is_initialized() else 1


def wire_device(device: torch.device, group: dist.ProcessGroup | None = None) -> torch.device:
    """Return the device to which a tensor on ``device`` must move for a collective in ``group``."""
    backend = str(dist.get_backend(group)) if is_initialized() else "gloo"
    # The type of device depends only on the group's backend, or ranks could pick different backends.
    if "nccl" in backend:
        return device if device.type == "cuda" else get_device()
    return torch.device("cpu") if "gloo" in backend else get_device()


def barrier(group: dist.ProcessGroup | None = None) -> None:
    """Wait for all ranks. Without a process group, it returns at once.

    Args:
        group: The process group. By default, all ranks.

    Examples:
        >>> barrier()
    """
    if group_size(group) > 1:
        on_gpu = dist.get_backend(group) == "nccl"
        dist.barrier(group, device_ids=[torch.cuda.current_device()] if on_gpu else None)


@overload
def all_reduce_mean(value: torch.Tensor, *, group: dist.ProcessGroup | None = None) -> torch.Tensor: ...
@overload
def all_reduce_mean(value: float, *, group: dist.ProcessGroup | None = None) -> float: ...
def all_reduce_mean(
    value: torch.Tensor | float, *, group: dist.ProcessGroup | None = None
) -> torch.Tensor | float:
    """Average a number or a tensor over the ranks. All ranks must call it.

    Args:
        value: This rank's value, which is left as it is. The sum is taken in float64, so 16-bit values do not
            overflow.
        group: The process group. By default, all ranks.

    Returns:
        A float for a number, and a new, detached tensor for a tensor. Integer tensors give float64.

    Raises:
        TypeError: The value is neither. For a dict, use ``reduce_losses``.

    Examples:
        >>> all_reduce_mean(3)
        3.0
    """
    if isinstance(value, torch.Tensor):
        tensor = to_full(value.detach())
    elif isinstance(value, numbers.Real):
        tensor = torch.tensor(float(value), dtype=torch.float64, device="cpu")
    else:
        raise TypeError(
            f"all_reduce_mean takes a number or a tensor, not {type(value).__name__} {value!r:.80}. "
            "For a dict, use nbkit.distributed.reduce_losses."
        )
    # All ranks must send one dtype, and a rank with nothing to report may pass 0 where others pass 0.5.
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    total = tensor.to(
        wire_device(tensor.device, group), wide, copy=True, memory_format=torch.contiguous_format
    )
    if (size := group_size(group)) > 1:
        dist.all_reduce(total, group=group)
        total /= size
    if not isinstance(value, torch.Tensor):
        return float(total)
    return total.to(
        tensor.device, tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else wide
    )


def all_gather(value: T, *, group: dist.ProcessGroup | None = None) -> list[T]:
    """Collect a value from every rank. All ranks must call it.

    Args:
        value: A number, a tensor or anything else that pickles. Tensors may differ in shape.
        group: The process group. By default, all ranks.

    Returns:
        Every rank's value, in the order of the ranks. Tensors arrive detached, on the device of the tensor
        that this rank passed. Those inside a list, dict or dataclass arrive on the CPU.

    Examples:
        >>> all_gather(7)
        [7]
    """
    device = value.device if isinstance(value, torch.Tensor) else None
    # The tensor is copied, since pickling a view would send all of the storage behind it.
    own = to_full(value.detach()).to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
    if torch.cuda.is_initialized() and any(getattr(leaf, "is_cuda", None) is True for _, leaf in leaves(own)):
        own = map_tensors(torch.Tensor.cpu, own)  # or each rank would open a context on the sender's card
    gathered: list[Any] = [own] * group_size(group)
    if len(gathered) > 1:
        dist.all_gather_object(gathered, own, group=group)
    if device is not None:
        gathered = [item.to(device) if isinstance(item, torch.Tensor) else item for item in gathered]
    return gathered
