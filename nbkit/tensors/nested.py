"""Batches and other nested data: lists, tuples, dicts and dataclasses with tensors in them."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from nbkit.tensors.dtypes import parse_dtype

T = TypeVar("T")

_FORMAT_NDIM = {torch.channels_last: 4, torch.channels_last_3d: 5}


def is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if is_dataclass_instance(value):
        return [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if hasattr(value, f.name)]
    if isinstance(value, list | tuple | deque):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return []


def leaves(data: Any, name: str = "", within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested data with its dotted path. A module gives its parameters and buffers."""
    if id(data) in within:
        return
    is_module = isinstance(data, torch.nn.Module)
    children = [*data.named_parameters(), *data.named_buffers()] if is_module else _children(data)
    if not children:
        yield name, data
    for key, child in children:
        yield from leaves(child, f"{name}.{key}" if name else str(key), (*within, id(data)))


def map_tensors(
    function: Callable[[torch.Tensor], Any], data: Any, others: Callable[[Any], Any] | None = None
) -> Any:
    """A copy of nested data, in containers of the same types, with ``function`` applied to each tensor.

    ``others`` is applied to whatever is neither a tensor nor a container.
    """
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, PackedSequence):
        # batch_sizes has to stay on the CPU.
        return _repack(data, function(data.data))
    if not (children := _children(data)):
        return data if others is None else others(data)
    mapped = {key: map_tensors(function, child, others) for key, child in children}
    if isinstance(data, Mapping) and not isinstance(data, MutableMapping):
        return cast(Any, type(data))(mapped)
    if isinstance(data, tuple):
        return type(data)(*mapped.values()) if hasattr(data, "_fields") else type(data)(mapped.values())
    # A shallow copy keeps what a constructor would lose: a default factory, a maxlen, fields with init=False.
    is_builtin = isinstance(data, dict | list | deque | UserDict) or is_dataclass_instance(data)
    # A home-made mapping may share its storage with a shallow copy, so that one is built anew.
    result = copy.copy(data) if is_builtin else type(data)({})
    for key, child in mapped.items():
        if isinstance(data, Mapping | list | deque):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def _repack(packed: PackedSequence, data: torch.Tensor) -> PackedSequence:
    indices = (None if index is None else index.to(data.device) for index in packed[2:])
    return PackedSequence(data, packed.batch_sizes, *indices)


def to(
    data: T,
    device: torch.device | str | int | torch.dtype | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    memory_format: torch.memory_format | None = None,
    non_blocking: bool = True,
) -> T:
    """Move every tensor in nested data, keeping the containers' types and all else as it is.

    Args:
        data: A tensor, or lists, tuples, dicts and dataclasses with tensors in them.
        device: Where to move the tensors. A ``torch.dtype`` in this position is taken as ``dtype``.
        dtype: The dtype for floating-point tensors. Token ids and masks keep theirs.
        memory_format: A channels-last format applies only to tensors with its number of dimensions.
        non_blocking: Whether copies may be asynchronous. Those to the CPU are still complete on return.

    Returns:
        Data of the same structure, with the moved tensors.

    Raises:
        ValueError: ``dtype`` is not floating point.

    Examples:
        >>> to({"pixels": torch.zeros(1), "ids": torch.tensor([7])}, "cpu", "bf16")
        {'pixels': tensor([0.], dtype=torch.bfloat16), 'ids': tensor([7])}
    """
    if isinstance(device, torch.dtype):
        device, dtype = None, device
    target = None if device is None else torch.device(device)
    kind = None if dtype is None else parse_dtype(dtype)
    if kind is not None and not kind.is_floating_point:
        raise ValueError(f"dtype={dtype!r} is not floating point, and only such tensors are converted.")
    awaited: set[torch.device] = set()

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if target is not None and target.type == "cpu" and tensor.is_cuda and non_blocking:
            awaited.add(tensor.device)
        if kind is not None and tensor.is_floating_point():
            tensor = tensor.to(kind)
        if memory_format not in (None, torch.preserve_format):
            assert memory_format is not None
            if _FORMAT_NDIM.get(memory_format, tensor.ndim) == tensor.ndim:
                tensor = tensor.contiguous(memory_format=memory_format)
        if target is None:
            return tensor
        return tensor.to(target, non_blocking=non_blocking and (tensor.is_cuda or target.type != "cpu"))

    moved = map_tensors(move, data)
    # Wait once for each GPU, and not once for each tensor.
    for source in awaited:
        torch.cuda.current_stream(source).synchronize()
    return cast(T, moved)


def batch_size(batch: Any) -> int:
    """Count the samples in a batch.

    Args:
        batch: A tensor, an array or nested data. At the top, a list or tuple holds fields, as in ``(x, y)``.
            Within it, or within a dict or dataclass, a list holds one item for each sample.

    Returns:
        The length of its first tensor, array or list of samples.

    Raises:
        ValueError: It has none of those.

    Examples:
        >>> batch_size((torch.zeros(8, 3), torch.zeros(8)))
        8
        >>> batch_size({"tokens": [torch.zeros(5), torch.zeros(9)]})
        2
    """
    size = _first_length(batch, top=True)
    if size is None:
        raise ValueError(f"{batch!r:.80} holds no tensor, array or list with a batch dimension.")
    return size


def _first_length(value: Any, top: bool = False) -> int | None:
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, torch.Tensor | np.ndarray):
        return len(value) if value.ndim else None
    if isinstance(value, list) and not top:
        return len(value)
    for _, child in _children(value):
        if (size := _first_length(child)) is not None:
            return size
    # Nothing inside has a length, so these are the samples: strings or numbers.
    return len(value) if isinstance(value, list | tuple) and value else None
