"""How many values and bytes a weight really holds, when it is sharded, packed or not yet made."""

import functools
import math
from typing import NamedTuple

import torch
from torch import nn

from nbkit.tensors import to_local

_PAIRED_FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)
_PLAIN = (nn.Parameter, torch.Tensor)


class Size(NamedTuple):
    """Logical values and stored bytes, in the whole tensor and in this rank's part of it."""

    values: int
    nbytes: int
    local_values: int
    local_nbytes: int
    dtype: str


@functools.lru_cache(maxsize=1024)
def _plain(values: int, dtype: torch.dtype) -> Size:
    nbytes = values * dtype.itemsize
    return Size(values, nbytes, values, nbytes, str(dtype).removeprefix("torch."))


def measure(tensor: torch.Tensor) -> Size:
    dtype = tensor.dtype
    if type(tensor) in _PLAIN and dtype is not _PAIRED_FLOAT4 and "quant_state" not in vars(tensor):
        return _plain(tensor.numel(), dtype)
    name = str(dtype).removeprefix("torch.")
    if nn.parameter.is_lazy(tensor):
        return Size(0, 0, 0, 0, "lazy")
    with torch.no_grad():
        local = to_local(tensor)
    values, local_nbytes = tensor.numel(), _stored_bytes(local)
    if (shape := getattr(getattr(tensor, "quant_state", None), "shape", None)) is not None:
        # bitsandbytes packs pairs of weights into a tensor of any dtype, and keeps their shape beside it.
        values, name = math.prod(shape), str(getattr(tensor, "quant_type", "4-bit"))
    elif dtype is _PAIRED_FLOAT4:
        values *= 2
    if local.numel() == tensor.numel():
        return Size(values, local_nbytes, values, local_nbytes, name)
    local_values = values * local.numel() // tensor.numel()
    return Size(values, tensor.numel() * dtype.itemsize, local_values, local_nbytes, name)


def measure_qweight(module: nn.Module, tensor: torch.Tensor) -> Size | None:
    """Measure the ``qweight`` in which GPTQ and AWQ layers pack their weights. Return None for any other."""
    bits = getattr(module, "bits", None) or getattr(module, "w_bit", None)
    if not isinstance(bits, int) or tensor.is_floating_point():
        return None
    size = measure(tensor)
    return size._replace(
        values=size.nbytes * 8 // bits, local_values=size.local_nbytes * 8 // bits, dtype=f"int{bits}"
    )


def measure_unpacked(tensor: torch.Tensor, is_bias: bool) -> Size:
    """Measure a ``torch.ao`` layer's weight or bias, from the copy that unpacking it gives."""
    if not tensor.is_quantized:
        # Half-precision weights unpack as float32.
        return _plain(tensor.numel(), tensor.dtype if is_bias else torch.float16)
    nbytes = tensor.untyped_storage().nbytes()
    return _plain(tensor.numel(), tensor.dtype)._replace(nbytes=nbytes, local_nbytes=nbytes)


def identity(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tied weights, even two ``Parameter`` objects over the same memory."""
    if type(tensor) in _PLAIN and not tensor.is_meta and tensor.layout is torch.strided:
        return (tensor.data_ptr() or id(tensor), tensor.numel(), tensor.device)
    return id(tensor)


def _stored_bytes(tensor: torch.Tensor) -> int:
    # Quantised tensor subclasses, such as torchao's, show a logical dtype and hold smaller tensors.
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return sum(_stored_bytes(getattr(tensor, name)) for name in flatten()[0])
    return tensor.numel() * tensor.element_size()
