"""Keeping a rank on the cores near its GPU."""

import os
from contextlib import suppress
from typing import NamedTuple

import torch

from nbkit.distributed import get_device

_MAX_CORES = 4096


class Affinity(NamedTuple):
    """What ``set_numa_affinity`` returns: the ``cores``, or the ``reason`` for none. It is true if pinned."""

    cores: tuple[int, ...]
    reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.cores)

    def __repr__(self) -> str:
        return f"Pinned to cores {list(self.cores)}" if self else f"Not pinned: {self.reason}"


def set_numa_affinity(device: torch.device | str | int | None = None) -> Affinity:
    """Pin this process's threads to the allowed cores that are near its GPU.

    Args:
        device: The GPU. By default, this process's own.

    Returns:
        A named tuple of the ``cores``, or the ``reason`` for none. It is true if the process was pinned.

    Raises:
        ValueError: This process sees no such GPU.

    Examples:
        >>> set_numa_affinity("cpu")
        Not pinned: the device is cpu, not a CUDA GPU.
    """
    if device is None:
        device = get_device()
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return Affinity((), f"the device is {device}, not a CUDA GPU.")
    if not torch.cuda.is_available():
        return Affinity((), "CUDA is not available.")
    if not hasattr(os, "sched_setaffinity"):
        return Affinity((), "this operating system cannot pin processes.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no {device}: this process sees {torch.cuda.device_count()} GPUs.")

    import pynvml

    # NVML ignores CUDA_VISIBLE_DEVICES and may number the GPUs differently, so the UUID picks the GPU.
    uuid = f"GPU-{str(torch.cuda.get_device_properties(device).uuid).removeprefix('GPU-')}"
    try:
        pynvml.nvmlInit()
        try:
            words = pynvml.nvmlDeviceGetCpuAffinity(pynvml.nvmlDeviceGetHandleByUUID(uuid), _MAX_CORES // 64)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Affinity((), f"NVML could not locate {device}: {error}.")
    near = {64 * index + bit for index, word in enumerate(words) for bit in range(64) if word >> bit & 1}
    allowed = os.sched_getaffinity(0)
    if not (cores := near & allowed):
        return Affinity((), f"none of the cores near {device} is among the allowed {sorted(allowed)}.")
    # Affinity belongs to each thread, and torch has started some already.
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
    return Affinity(tuple(sorted(cores)))
