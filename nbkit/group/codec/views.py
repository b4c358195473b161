"""Tensors and arrays as raw memory, such that those which share some still do when they arrive."""

import ctypes
import math
import pickle
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbkit._torch.storages import resizable_storage
from nbkit.group.protocol.payload import Extent, Payload, memory_of

_WIDEST_ITEM = 16


def _span_size(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    return itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def _span(owner: Any, address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Any:
    """The bytes from a view's first element to its last. Strides are in bytes."""
    size = _span_size(shape, strides, itemsize)
    memory: Any = (ctypes.c_char * (size if all(shape) else 0)).from_address(address)
    memory.owner, memory.needed = owner, math.prod(shape) * itemsize
    return memory


def tensor_memory(tensor: torch.Tensor) -> pickle.PickleBuffer:
    if tensor.is_contiguous():
        memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        memory.owner = tensor
        return pickle.PickleBuffer(memory)
    width = tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    return pickle.PickleBuffer(_span(tensor, tensor.data_ptr(), tensor.shape, strides, width))


def tensor_over(
    memory: Any, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    whole, offset = getattr(memory, "whole", memory), getattr(memory, "offset", 0)
    storage = getattr(whole, "storage", None)
    if storage is None and (storage := getattr(whole, "lent", lambda: None)()) is None:
        whole.lent = weakref.ref(storage := resizable_storage(whole))  # the storage holds the memory
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    if len(shape) and _was_packed(memory, shape, [n * dtype.itemsize for n in stride], dtype.itemsize):
        stride = torch.empty(shape, device="meta").stride()
    return tensor.set_(storage, offset // dtype.itemsize, shape, stride)


def reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """Pickle an array as raw memory. numpy does so only for a contiguous one, and copies any other."""
    if array.flags.forc or array.dtype.hasobject or min(array.strides) < 0 or not array.flags.writeable:
        return NotImplemented
    memory = _span(array, array.ctypes.data, array.shape, array.strides, array.itemsize)
    return _array_over, (pickle.PickleBuffer(memory), array.dtype, array.shape, array.strides)


def _array_over(memory: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    packed = _was_packed(memory, shape, strides, dtype.itemsize)
    return np.ndarray(shape, dtype, memory, strides=None if packed else strides)


def _was_packed(memory: Any, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    return all(shape) and len(memory) != _span_size(shape, strides, itemsize)


def own_bytes(buffer: pickle.PickleBuffer) -> memoryview:
    """A buffer with each element once, and no gaps: a column must not drag its whole table along."""
    raw, span = buffer.raw(), memoryview(buffer).obj
    if getattr(span, "needed", len(raw)) == len(raw):
        return raw
    owner = span.owner  # type: ignore[attr-defined]
    if isinstance(owner, torch.Tensor):
        return pickle.PickleBuffer(memory_of(owner.clone(memory_format=torch.contiguous_format))).raw()
    return np.ascontiguousarray(owner).reshape(-1).view(np.uint8).data


def payload_of(data: bytes, buffers: list[pickle.PickleBuffer]) -> Payload:
    if (payload := unsealed_payload(data, buffers)).regions:
        payload.seal()
    return payload


def unsealed_payload(data: bytes, buffers: list[pickle.PickleBuffer]) -> Payload:
    """Buffers that overlap become one region, unless that would be mostly gaps."""
    if not buffers:
        return Payload(data, [])
    regions: list[Any] = []
    views: list[Any] = [None] * len(buffers)
    for members in _overlapping(buffers):
        start = members[0][0] - members[0][0] % _WIDEST_ITEM  # so that each offset is a whole number of items
        size = max(end for _, end, _ in members) - start
        shared = [buffers[index] for *_, index in members]
        if len(shared) > 1 and size <= _WIDEST_ITEM + 2 * sum(map(_needed, shared)):
            memory: Any = (ctypes.c_char * size).from_address(start)
            memory.owners = shared
            for first, end, index in members:
                views[index] = Extent(len(regions), first - start, end - first)
            regions.append(pickle.PickleBuffer(memory).raw())
            continue
        for *_, index in members:
            regions.append(own_bytes(buffers[index]))
            views[index] = Extent(len(regions) - 1, 0, len(regions[-1]))
    if len(regions) == len(buffers):
        return Payload(data, [regions[view.source] for view in views])
    return Payload(data, regions, views)


def _needed(buffer: pickle.PickleBuffer) -> int:
    return int(getattr(memoryview(buffer).obj, "needed", len(buffer.raw())))


def _overlapping(buffers: list[pickle.PickleBuffer]) -> list[list[tuple[int, int, int]]]:
    """The start, end and index of each buffer, in runs that overlap."""
    starts = (np.frombuffer(each.raw(), np.uint8).__array_interface__["data"][0] for each in buffers)
    runs: list[list[tuple[int, int, int]]] = []
    apart = []  # an empty one, or a tensor that no offset in a storage could describe
    reach = 0
    for start, index in sorted(zip(starts, range(len(buffers)), strict=True)):
        end = start + len(buffers[index].raw())
        owner = getattr(memoryview(buffers[index]).obj, "owner", None)
        if start == end or (isinstance(owner, torch.Tensor) and start % owner.element_size()):
            apart.append([(start, end, index)])
            continue
        if start >= reach:
            runs.append([])
        runs[-1].append((start, end, index))
        reach = max(reach, end)
    return runs + apart
