"""Logged values on their way to Python floats, without making the host wait for a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbkit.tensors import to_local

Scalar = float | torch.Tensor


def as_scalar(name: str, value: Any) -> Scalar:
    """A float, or for a value on an accelerator a detached copy that stays there."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if any(size != 1 for size in value.shape):
            raise ValueError(
                f"{name!r} has shape {tuple(value.shape)}, but a metric is one number. "
                "Reduce it first, for example with .mean()."
            )
        if isinstance(value, torch.Tensor) and not value.is_meta:
            value = tensor = to_local(value.detach())
            if is_on_accelerator(tensor):
                # A copy, because the caller may go on to change the tensor in place.
                return tensor.reshape(()).clone()
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, (str, bytes)):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise TypeError(
        f"{name!r} is the {type(value).__name__} {value!r:.60}, but a metric is one real number. "
        "Pass a float, an int or a tensor with one element."
    )


def is_on_accelerator(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def start_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """A CPU tensor that receives ``tensor``, and the event that says when; None if it has arrived."""
    if not tensor.is_cuda:
        return tensor.cpu(), None
    host = tensor.to("cpu", non_blocking=True)
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(tensor.device))
    return host, event


class Readback:
    """Scalars whose tensors are being copied to the host, in one transfer for each device and dtype."""

    def __init__(self, values: Sequence[Scalar]) -> None:
        self._values: list[Any] = list(values)
        places: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, value in enumerate(values):
            if type(value) is not float and isinstance(value, torch.Tensor):
                places.setdefault((value.device, value.dtype), []).append(index)
        self._copies = [
            (indices, *start_copy(torch.stack([self._values[i] for i in indices])))
            for indices in places.values()
        ]

    def ready(self) -> bool:
        """Whether ``result`` would return without waiting."""
        return all(event is None or event.query() for _, _, event in self._copies)

    def result(self) -> list[float]:
        for indices, host, event in self._copies:
            if event is not None:
                event.synchronize()
            for index, number in zip(indices, host.tolist(), strict=True):
                self._values[index] = float(number)
        return self._values
