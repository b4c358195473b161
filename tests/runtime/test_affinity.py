import os
from contextlib import suppress
from types import SimpleNamespace

import pynvml
import pytest
import torch

from nbkit.runtime import set_numa_affinity


@pytest.fixture
def near(monkeypatch):
    """Two GPUs seen in reverse, as under CUDA_VISIBLE_DEVICES=1,0. Fill in the cores near each."""
    near, allowed = {}, os.sched_getaffinity(0)

    def mask(handle, words):
        if handle not in near:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [sum(1 << core % 64 for core in near[handle] if core // 64 == word) for word in range(words)]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="ba"[device.index])
    )
    for name, fake in {"nvmlInit": int, "nvmlShutdown": int, "nvmlDeviceGetHandleByUUID": str}.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCpuAffinity", mask)
    yield near
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(int(thread), allowed)


def test_it_pins_to_the_allowed_cores_near_the_visible_gpu(near):
    core = max(os.sched_getaffinity(0))
    near.update({"GPU-a": {4001}, "GPU-b": {core, 4000}})
    assert set_numa_affinity(0).cores == (core,)
    assert os.sched_getaffinity(0) == {core}


def test_it_says_why_it_cannot(near):
    before = os.sched_getaffinity(0)
    near["GPU-a"] = {4001}
    assert "among the allowed" in set_numa_affinity(1).reason
    assert "NVML could not locate cuda:0: Not Supported" in set_numa_affinity(0).reason
    assert not set_numa_affinity("cpu")
    assert os.sched_getaffinity(0) == before
