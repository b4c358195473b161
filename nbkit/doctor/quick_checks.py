"""The quick checks: what is installed, what the machine has, and whether a group starts."""

import importlib.util
import platform
import shutil
import tempfile
import time
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist
from packaging.version import Version

import nbkit
from nbkit._torch import internals
from nbkit.display import format_bytes
from nbkit.doctor import collectives
from nbkit.doctor.runner import Check, Problem, Skipped
from nbkit.monitor.memory import nvml

_LEAST_SHARED_MEMORY = 1 << 30


def _versions() -> str:
    found = f"Python {platform.python_version()}, torch {torch.__version__}, nbkit {nbkit.__version__}"
    if Version(torch.__version__).release < (2, 10) or not dist.is_available():
        raise Problem(found, "Install torch 2.10 or newer, in a build with torch.distributed.")
    if dist.is_nccl_available():
        found += f", NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    return f"{found}, {platform.system()} {platform.machine()}"


def _internals() -> str:
    if missing := internals.complaints():
        raise Problem("\n".join(missing), "Upgrade nbkit, or install another torch.")
    return "torch has every private part that nbkit relies on"


def _gpus() -> str:
    cards, count = [card.name or "unnamed" for card in nvml.all_cards()], torch.cuda.device_count()
    if cards and not count:
        raise Problem(
            f"the driver has {len(cards)}, but torch {torch.__version__} sees none",
            "Install a CUDA build of torch that the driver supports, and check CUDA_VISIBLE_DEVICES.",
        )
    return f"{count} visible ({', '.join(sorted(set(cards)))})" if count else "none, so ranks run on the CPU"


def _shared_memory() -> str:
    if not Path("/dev/shm").is_dir():
        return "not used on this system"
    free = shutil.disk_usage("/dev/shm").free
    if free < _LEAST_SHARED_MEMORY:
        raise Problem(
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
        f"{name} {metadata.version(name)}"
        for name in ("anywidget", "ipywidgets", "jupyterlab_widgets", "ipykernel")
    )


def _group() -> str:
    began = time.perf_counter()
    with nbkit.start(name="doctor", devices=None if torch.cuda.device_count() else "cpu") as group:
        started = time.perf_counter() - began
        seconds = max(group.run(collectives.time_all_reduce, 1 << 20))
        return (
            f"{group.size} ranks over {group.run(dist.get_backend)[0]} started in {started:.1f} s; "
            f"a 1 MiB all_reduce takes {seconds * 1000:.2f} ms"
        )


def _if_installed(check: Check, *packages: str) -> Check:
    absent = [package for package in packages if importlib.util.find_spec(package) is None]

    def skip() -> str:
        raise Skipped(f"{' and '.join(absent)} not installed")

    return Check(check.name, skip) if absent else check


def checks(*, full: bool) -> list[Check]:
    """List the quick checks. With ``full``, missing packages are skipped and the group check is left out."""
    gpus = Check("GPUs", _gpus, "Run pip install nvidia-ml-py, and check that nvidia-smi works.")
    encoder = Check("encoder", _encoder, "Run pip install --force-reinstall av: its wheels include H.264.")
    widgets = Check(
        "widgets", _widgets, "Run pip install anywidget ipykernel here, and where JupyterLab is installed."
    )
    found = [
        Check("versions", _versions, "Reinstall torch."),
        Check("internals", _internals, "Reinstall torch."),
        _if_installed(gpus, "pynvml") if full else gpus,
        Check("/dev/shm", _shared_memory, "Check that /dev/shm is mounted and writable.", vital=not full),
    ]
    if full:
        return [
            *found,
            _if_installed(encoder, "av", "PIL"),
            _if_installed(widgets, "ipywidgets", "ipykernel"),
        ]
    group = Check("group", _group, "Check that loopback is up. On GPUs, run again with NCCL_DEBUG=INFO.")
    return [*found, encoder, widgets, group]
