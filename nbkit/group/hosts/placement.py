"""Giving each rank its device, backend and variables."""

import contextlib
import math
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from nbkit.group.protocol.messages import RankPlacement

Devices = str | torch.device | Sequence[int | str | torch.device] | None

_STALE = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "NBKIT_DEVICE",
)
_REPAIR_DEFAULTS = {
    "TORCH_FR_BUFFER_SIZE": "128",
    "NCCL_RUNTIME_CONNECT": "0",  # or each algorithm connects at its first use, where no abort reaches
    "NCCL_NVLS_ENABLE": "0",  # communicators that use it are not known to abort safely
    # That launcher holds the GIL while it waits for room in the GPU's queue, so no abort could begin.
    "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",
}
# NCCL's watchdog must leave a failed rank alive, for nbkit to abort and reconnect.
_WATCHDOG_OFF = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",  # or it sleeps a minute on a peer's abort, blocking ours
}
REPAIR_SETTINGS = *_REPAIR_DEFAULTS, *_WATCHDOG_OFF
"""The variables in which a rank differs from one of torchrun's, for the sake of repairs."""
_SHARING_NOTE = (
    "nbkit: NCCL on a shared GPU is for testing. Its ranks talk over sockets and take turns on the card, so "
    "its timings mean nothing."
)


@dataclass
class Options:
    """The arguments of ``nbkit.start`` that say how ranks are started."""

    nprocs: int | None
    devices: Devices
    backend: str | None
    env: dict[str, str]
    start_method: str
    launcher: str | Sequence[str] | None
    address: str | None
    timeout: float | None


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def visible_gpus(env: Mapping[str, str]) -> int:
    """How many GPUs a rank will see. Counting makes no CUDA context."""
    count, variables = torch.cuda.device_count(), {**os.environ, **env}
    if not (count and env.keys() & _masks()):
        return count
    listed = {
        mask: sum(name.strip() not in ("", "-1") for name in variables[mask].split(","))
        for mask in _masks()
        if mask in variables
    }
    if "HIP_VISIBLE_DEVICES" in listed:
        listed.pop("CUDA_VISIBLE_DEVICES", None)
    return min(listed.values())


def _masks() -> tuple[str, ...]:
    """The variables that hide GPUs. On ROCm, HIP's overrules CUDA's, and chooses among what ROCR's leaves."""
    on_rocm = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if torch.version.hip else ()
    return "CUDA_VISIBLE_DEVICES", *on_rocm


def choose_devices(nprocs: int | None, devices: Devices, gpus: int) -> tuple[list[str], str | None]:
    """The device of each rank on one host, and a line for the user if that is not what they would expect.

    >>> choose_devices(None, None, gpus=2)
    (['cuda:0', 'cuda:1'], None)
    >>> choose_devices(2, None, gpus=1)
    (['cpu', 'cpu'], 'nbkit: 2 ranks run on the CPU, as there is 1 GPU. devices=[0, 0] would share it.')
    """
    if isinstance(devices, str | torch.device):
        if str(devices) == "cpu":
            return ["cpu"] * (nprocs or 2), None
        devices = range(nprocs or max(gpus, 1)) if str(devices) == "cuda" else [devices] * (nprocs or 1)
    if devices is None:
        count = nprocs or gpus or 2
        if count <= gpus:
            return [f"cuda:{index}" for index in range(count)], None
        reason = "is no GPU." if not gpus else f"{'is' if gpus == 1 else 'are'} {plural(gpus, 'GPU')}."
        if gpus:
            reason += (
                f" devices={[i % gpus for i in range(count)]} would share {'it' if gpus == 1 else 'them'}."
            )
        verb = "runs" if count == 1 else "run"
        return ["cpu"] * count, f"nbkit: {plural(count, 'rank')} {verb} on the CPU, as there {reason}"
    if not isinstance(devices, Sequence) or not devices:
        raise ValueError(
            f'devices={devices!r} is not a list of devices. Write devices=[0, 1] or devices="cpu".'
        )
    if nprocs is not None and nprocs != len(devices):
        raise ValueError(
            f"devices={devices!r} names {plural(len(devices), 'device')} for {plural(nprocs, 'rank')}. "
            "Give one for each rank, repeating a GPU to share it."
        )
    return [_device_name(device, gpus) for device in devices], None


def _device_name(device: object, gpus: int) -> str:
    index = str(device).removeprefix("cuda:")
    if index == "cpu":
        return index
    if not index.isdecimal():
        raise ValueError(f'{device!r} is not a device. Use a GPU\'s index, "cuda:1" or "cpu".')
    if int(index) >= gpus:
        raise ValueError(
            f"There is no GPU {index}: {plural(gpus, 'GPU')} can be seen. "
            f'Check {" and ".join(_masks())}, or pass devices="cpu".'
        )
    return f"cuda:{int(index)}"


def choose_backend(backend: str | None, cards: Sequence[str]) -> str:
    """NCCL when each rank has a GPU to itself, else gloo. ``cards`` tells the ranks' devices apart."""
    if backend is None:
        return "nccl" if _has_own_gpus(cards) else "gloo"
    name = str(backend).lower()
    if name not in ("gloo", "nccl", "cpu:gloo,cuda:nccl"):
        raise ValueError(f'backend={backend!r} is unknown. Use "nccl", "gloo" or "cpu:gloo,cuda:nccl".')
    if "nccl" in name and "cpu" in cards:
        raise ValueError(f'backend={backend!r} needs a separate GPU for each rank. Use backend="gloo".')
    return name


def sharing_variables(backend: str, cards: Sequence[str], rank: int) -> dict[str, str]:
    """The variables that let NCCL ranks share a card.

    NCCL refuses a card twice on one host, so ranks that share one pose as hosts joined by sockets.
    """
    if "nccl" not in backend or _has_own_gpus(cards):
        return {}
    off = {"NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    return {"NCCL_HOSTID": f"nbkit-{os.getpid()}-{rank}", **off}


def sharing_note(backend: str, cards: Sequence[str]) -> str | None:
    return _SHARING_NOTE if sharing_variables(backend, cards, 0) else None


def visible_cards() -> list[str]:
    """A name for each GPU of this process that is the same in any other, whatever number it has there."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    slices = {
        index: entry for index, entry in enumerate(mask) if entry.startswith("MIG-")
    }  # they share a UUID
    return [
        slices.get(i) or str(torch.cuda.get_device_properties(i).uuid)
        for i in range(torch.cuda.device_count())
    ]


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _has_own_gpus(devices: Sequence[str]) -> bool:
    return "cpu" not in devices and len(set(devices)) == len(devices)


def clean_environment() -> dict[str, str]:
    """This process's variables, without those that describe some other job's ranks."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _STALE and not name.startswith("TORCHELASTIC_")
    }


def free_port() -> int:
    """A port for MASTER_PORT. nbkit does not listen there, but a library that starts its own store may."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def rank_environment(place: RankPlacement, master: tuple[str, int], env: Mapping[str, str]) -> dict[str, str]:
    """A rank's variables: ours where the user has none, torchrun's, then ``env``."""
    defaults = {
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": (share := str(max(1, _cores() // place.sharing_cores))),
        **_REPAIR_DEFAULTS,
    }
    assigned = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "GROUP_RANK": place.node,
        "GROUP_WORLD_SIZE": place.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.size,
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "TORCHELASTIC_RUN_ID": "nbkit",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "NBKIT_DEVICE": place.device,
        **_WATCHDOG_OFF,
    }
    if place.device == "cpu":
        assigned |= dict.fromkeys(_masks(), "")
    variables = defaults | clean_environment() | {name: str(value) for name, value in assigned.items()}
    variables |= env
    if not variables["OMP_NUM_THREADS"].split(",")[0].strip().lstrip("0").isdecimal():
        variables["OMP_NUM_THREADS"] = share  # as job scripts leave it when what it is set from is unset
    if variables["PYTHONHASHSEED"] in ("", "random"):
        variables["PYTHONHASHSEED"] = "0"  # sets must iterate alike on all ranks
    if variables.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        variables["TORCH_DISTRIBUTED_DEBUG"] = (
            "INFO"  # DETAIL hides connections that a repair could not break
        )
    return variables


def checked_env(env: Mapping[str, object] | None) -> dict[str, str]:
    for name in env or ():
        if name in _STALE and not name.startswith("MASTER_"):
            raise ValueError(f"env sets {name}, which nbkit gives each rank itself. Remove it from env.")
    return {name: str(value) for name, value in (env or {}).items()}


def _cores() -> int:
    """The least of torch's own choice, the allowed cores and a container's quota."""
    limits = [torch.get_num_threads(), len(allowed_cores())]
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
