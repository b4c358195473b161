"""Moving, regrouping and slicing dimensions."""

import math
from collections.abc import Callable, Sequence

import torch


def _dim(tensor: torch.Tensor, name: str, dim: int) -> int:
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"{name}={dim} is not a dimension of a tensor of shape {tuple(tensor.shape)}.")
    return dim % tensor.ndim


def shift_dim(
    tensor: torch.Tensor, source: int = -1, destination: int = -1, *, contiguous: bool = True
) -> torch.Tensor:
    """Move one dimension of a tensor, and keep the others in order.

    Args:
        tensor: The tensor.
        source: The dimension to move.
        destination: Where to move it.
        contiguous: If False, return a view.

    Returns:
        The tensor with its dimensions in the new order.

    Examples:
        >>> shift_dim(torch.zeros(2, 3, 4), 1, -1).shape
        torch.Size([2, 4, 3])
    """
    moved = tensor.movedim(_dim(tensor, "source", source), _dim(tensor, "destination", destination))
    return moved.contiguous() if contiguous else moved


def view_range(tensor: torch.Tensor, start: int, stop: int | None, shape: Sequence[int]) -> torch.Tensor:
    """Reshape a range of a tensor's dimensions.

    Args:
        tensor: The tensor.
        start: The first dimension of the range.
        stop: The dimension after the range, as in a slice. None means to the end.
        shape: What those dimensions become.

    Returns:
        A view, unless the strides forbid one.

    Raises:
        ValueError: The range is not the tensor's, or its elements do not fit the shape.

    Examples:
        >>> view_range(torch.zeros(2, 12, 5), 1, 2, (3, -1)).shape
        torch.Size([2, 3, 4, 5])
    """
    first = _dim(tensor, "start", start)
    end = tensor.ndim if stop is None else stop + tensor.ndim if stop < 0 else stop
    if not first < end <= tensor.ndim:
        raise ValueError(f"{start}:{stop} is not a range of dimensions of shape {tuple(tensor.shape)}.")
    count, known = math.prod(tensor.shape[first:end]), math.prod(size for size in shape if size != -1)
    sizes = [count // known if size == -1 and known else size for size in shape]
    if list(shape).count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != count:
        raise ValueError(
            f"Dimensions {start}:{stop} of shape {tuple(tensor.shape)} hold {count} elements, "
            f"which do not fit shape={tuple(shape)}."
        )
    return tensor.reshape((*tensor.shape[:first], *sizes, *tensor.shape[end:]))


def tensor_slice(tensor: torch.Tensor, begin: Sequence[int], size: Sequence[int]) -> torch.Tensor:
    """Slice the leading dimensions of a tensor by their starts and lengths.

    Args:
        tensor: The tensor.
        begin: Where the slice starts in each of those dimensions.
        size: Its length in each, where -1 means the rest.

    Returns:
        A view of the tensor.

    Raises:
        ValueError: The slice overruns the tensor, or ``begin`` and ``size`` differ in length.

    Examples:
        >>> tensor_slice(torch.arange(12).view(3, 4), [1, -2], [-1, 2])
        tensor([[ 6,  7],
                [10, 11]])
    """
    if len(begin) != len(size) or len(begin) > tensor.ndim:
        raise ValueError(
            f"begin={list(begin)} and size={list(size)} need equal lengths, of at most the "
            f"{tensor.ndim} dimensions of shape {tuple(tensor.shape)}."
        )
    for dim, (start, length) in enumerate(zip(begin, size, strict=True)):
        extent = tensor.shape[dim]
        first = start + extent if start < 0 else start
        count = extent - first if length == -1 else length
        if first < 0 or count < 0 or first + count > extent:
            raise ValueError(f"begin={start} and size={length} overrun dimension {dim}, of length {extent}.")
        tensor = tensor.narrow(dim, first, count)
    return tensor


def apply_channels_last(
    tensor: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor], *, dim: int = 1
) -> torch.Tensor:
    """Call a function with the channels moved last, as Linear and LayerNorm want, and move them back.

    Args:
        tensor: The input.
        function: The function, which must keep the number of dimensions.
        dim: The dimension that has the channels.

    Returns:
        The function's result, with its channels in ``dim``.

    Raises:
        ValueError: The function changed the number of dimensions.

    Examples:
        >>> apply_channels_last(torch.zeros(2, 3, 8, 8), torch.nn.Linear(3, 5)).shape
        torch.Size([2, 5, 8, 8])
    """
    dim = _dim(tensor, "dim", dim)
    result = function(tensor.movedim(dim, -1))
    if result.ndim != tensor.ndim:
        raise ValueError(
            f"The function turned {tensor.ndim} dimensions into shape {tuple(result.shape)}, "
            "so its channels cannot be moved back. Keep the number of dimensions."
        )
    return result.movedim(-1, dim)
