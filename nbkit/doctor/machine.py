"""``python -m nbkit doctor``: what this machine can do, and a remedy for what it cannot."""

import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist
from packaging.version import Version

import nbkit
from nbkit._torch import internals
from nbkit.display import format_bytes

_LEAST_SHARED_MEMORY = 1 << 30
_ROUNDS = 20


class _Problem(Exception):
    """A finding that comes with its own remedy."""


def _versions() -> str:
    found = f"Python {platform.python_version()}, torch {torch.__version__}, nbkit {nbkit.__version__}"
    if Version(torch.__version__).release < (2, 11) or not dist.is_available():
        raise _Problem(found, "Install torch 2.11 or newer, in a build with torch.distributed.")
    return found


def _internals() -> str:
    if missing := internals.complaints():
        raise _Problem(f"\n{'':<19}".join(missing), "Upgrade nbkit, or install an earlier torch.")
    return "torch has every private part that nbkit relies on"


def _gpus() -> str:
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        cards = [pynvml.nvmlDeviceGetName(handle) for handle in handles]
    except pynvml.NVMLError:
        cards = []
    count = torch.cuda.device_count()
    if cards and not count:
        raise _Problem(
            f"the driver has {len(cards)}, but torch {torch.__version__} sees none",
            "Install a CUDA build of torch that the driver supports, and check CUDA_VISIBLE_DEVICES.",
        )
    return f"{count} visible ({', '.join(sorted(set(cards)))})" if count else "none, so ranks run on the CPU"


def _shared_memory() -> str:
    if not Path("/dev/shm").is_dir():
        return "not used on this system"
    free = shutil.disk_usage("/dev/shm").free
    if free < _LEAST_SHARED_MEMORY:
        raise _Problem(
            f"only {format_bytes(free)} free",
            "nbkit does not need it, but DataLoader workers and NCCL do. In Docker, pass --shm-size=8g.",
        )
    return f"{format_bytes(free)} free"


def _encoder() -> str:
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("mp4", "gif"):
            nbkit.read_video(nbkit.save_video(torch.rand(1, 3, 4, 32, 32), f"{folder}/test.{suffix}"))
    return f"MP4 and GIF written and read back with av {metadata.version('av')}"


def _widgets() -> str:
    return ", ".join(
        f"{name} {metadata.version(name)}" for name in ("ipywidgets", "jupyterlab_widgets", "ipykernel")
    )


def _time_all_reduce() -> float:
    data = torch.zeros(1 << 18, device=nbkit.get_device())
    dist.all_reduce(data)
    began = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(data)
    data.sum().item()  # waits for a GPU
    return (time.perf_counter() - began) / _ROUNDS


def _group() -> str:
    began = time.perf_counter()
    with nbkit.start(name="doctor", devices=None if torch.cuda.device_count() else "cpu") as group:
        started = time.perf_counter() - began
        seconds = max(group.run(_time_all_reduce))
        return (
            f"{group.size} ranks over {group._driver.roster.backend} started in {started:.1f} s; "
            f"a 1 MiB all_reduce takes {seconds * 1000:.2f} ms"
        )


_CHECKS: list[tuple[str, Callable[[], str], str]] = [
    ("versions", _versions, "Reinstall torch."),
    ("internals", _internals, "Reinstall torch."),
    ("GPUs", _gpus, "Run pip install nvidia-ml-py, and check that nvidia-smi works."),
    ("/dev/shm", _shared_memory, "Check that /dev/shm is mounted and writable."),
    ("encoder", _encoder, "Run pip install --force-reinstall av: its wheels include H.264."),
    ("widgets", _widgets, "Run pip install ipywidgets ipykernel here, and where JupyterLab is installed."),
    ("group", _group, "Check that loopback is up. On GPUs, run again with NCCL_DEBUG=INFO."),
]


def examine() -> int:
    """Print a line for each check. Returns 1 if any found a problem."""
    problems = 0
    for name, check, remedy in _CHECKS:
        try:
            print(f"ok       {name:<9} {check()}", flush=True)
        except Exception as error:
            finding, advice = error.args if isinstance(error, _Problem) else (repr(error), remedy)
            print(f"PROBLEM  {name:<9} {finding}\n{'':<19}{advice}", flush=True)
            problems += 1
    return min(problems, 1)
