"""Bringing numbers from a GPU to the host, without making the host wait for them."""

from collections.abc import Sequence
from typing import Any

import torch

Scalar = float | torch.Tensor


def start_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Start copying a tensor to the CPU. Return the copy, and a CUDA event to wait on or else None."""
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
