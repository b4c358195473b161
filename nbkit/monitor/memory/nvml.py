"""What the NVIDIA driver says about a card. NVML needs no CUDA context."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple


class Card(NamedTuple):
    """A GPU or MIG slice. None is a figure that the driver cannot give."""

    uuid: str | None = None
    name: str | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    utilisation: float | None = None


@functools.cache
def _nvml() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(question: Callable[..., Any], *args: object) -> Any:
    try:
        answer = question(*args)
    except _nvml().NVMLError:
        return None
    return answer.decode() if isinstance(answer, bytes) else answer


def _read(handle: object) -> Card:
    nvml = _nvml()
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    return Card(
        _ask(nvml.nvmlDeviceGetUUID, handle),
        _ask(nvml.nvmlDeviceGetName, handle),
        None if memory is None else memory.used,
        None if memory is None else memory.total,
        None if rates is None else rates.gpu / 100,
    )


def all_cards() -> list[Card]:
    """Return every card of this machine, in nvidia-smi's order. Without a driver, the list is empty."""
    if (nvml := _nvml()) is None:
        return []
    handles = [_ask(nvml.nvmlDeviceGetHandleByIndex, i) for i in range(_ask(nvml.nvmlDeviceGetCount) or 0)]
    return [Card() if handle is None else _read(handle) for handle in handles]


def find_card(index: int, uuid: str) -> Card:
    """Return the card behind ``cuda:index``, given the UUID that CUDA reports for it.

    Indices cannot be used: NVML ignores ``CUDA_VISIBLE_DEVICES``, and numbers cards in another order.
    """
    if (nvml := _nvml()) is None:
        return Card()
    visible = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    # For a MIG slice, CUDA may report the parent card's UUID, so the slice's own id comes first.
    slices = [entry for entry in visible[index : index + 1] if entry.startswith("MIG-")]
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    for candidate in [*slices, f"MIG-{bare}", *([] if slices else [f"GPU-{bare}"])]:
        if (handle := _ask(nvml.nvmlDeviceGetHandleByUUID, candidate)) is not None:
            return _read(handle)
    return Card()
