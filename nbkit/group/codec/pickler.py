"""Pickling values as copies, with tensors as raw CPU memory."""

import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch

from nbkit._torch.dtensor import finished_tensor
from nbkit.group.codec import views
from nbkit.group.codec.memmaps import reduce_mapped
from nbkit.group.codec.special import reduce_special
from nbkit.group.protocol.payload import Payload
from nbkit.parallel.gathering import reduce_parametrized
from nbkit.parallel.gathering import same as same
from nbkit.tensors.dtypes import is_distributed, to_full

SCALARS = (bool, int, float, str, types.NoneType)
"""The types whose values cannot change, and cannot fail to load."""

# Where tensors that left a GPU are put. A rank sets its own device; in the kernel they stay on the CPU.
_arrival_device = torch.device("cpu")


def set_arrival_device(device: torch.device) -> None:
    global _arrival_device
    _arrival_device = device


def code_bytes(code: types.CodeType) -> bytes:
    """Marshal code with its file name, which cloudpickle would drop. Version 2 gives stable bytes."""
    return marshal.dumps(code, 2)


def _tensor(
    memory: Any, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], from_gpu: bool
) -> torch.Tensor:
    tensor = views.tensor_over(memory, dtype, shape, stride)
    return tensor.to(_arrival_device) if from_gpu else tensor


def _saved(tensor: torch.Tensor) -> bytes:
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


def _loaded(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)


def _dressed(tensor: torch.Tensor, parameter: bool, requires_grad: bool) -> torch.Tensor:
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The base of nbkit's picklers, which sends tensors and arrays as out-of-band buffers."""

    def __init__(
        self, file: Any = None, on_buffer: Callable[[pickle.PickleBuffer], None] | None = None
    ) -> None:
        self._file = file or io.BytesIO()
        self._buffers: list[Any] = []
        super().__init__(self._file, 5, buffer_callback=on_buffer or self._buffers.append)

    def pack(self, value: Any) -> Payload:
        self.dump(value)
        return views.payload_of(self._file.getvalue(), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, torch.nn.Module):
            return reduce_parametrized(value) or NotImplemented
        if type(value) in (np.ndarray, np.memmap):
            mapped = reduce_mapped(value)
            return (
                views.reduce_array(value)
                if mapped is NotImplemented and type(value) is np.ndarray
                else mapped
            )
        if isinstance(value, types.CodeType):
            return marshal.loads, (code_bytes(value),)
        special = reduce_special(value)
        return super().reducer_override(value) if special is NotImplemented else special

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        tensor = finished_tensor(tensor)
        dress = isinstance(tensor, torch.nn.Parameter), tensor.requires_grad and tensor.is_leaf
        if is_distributed(tensor):
            return _dressed, (to_full(tensor.detach()).cpu(), *dress)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return NotImplemented
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            if not tensor.is_cpu:
                return same, (tensor.detach().cpu(),)
            # Plain pickle leaves a sparse tensor on a list of torch's, which only torch.load empties.
            return NotImplemented if tensor.layout == torch.strided else (_loaded, (_saved(tensor),))
        if any(dress) or vars(tensor):
            return _dressed, (tensor.detach(), *dress), vars(tensor) or None, None, None, _set_attributes
        data = tensor.detach().cpu().resolve_conj().resolve_neg()
        memory = views.tensor_memory(data)
        return _tensor, (memory, data.dtype, tuple(data.shape), data.stride(), not tensor.is_cpu)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
