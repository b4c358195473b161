"""This process's rank and device, from the process group or else from the launcher's variables."""

import os

import torch
import torch.distributed as dist

# torchrun's variables come first. It often runs inside a Slurm step, and Slurm's variables then describe
# torchrun's agents and not the ranks.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")

_supervised = False


def _from_launcher(names: tuple[str, ...], default: int) -> int:
    for name in names:
        if value := os.environ.get(name, "").strip():
            if not value.isdecimal():
                raise ValueError(f"{name}={value!r} is not a whole number. Correct or unset the variable.")
            return int(value)
    return default


def is_initialized() -> bool:
    """Return whether this process belongs to a process group.

    Examples:
        >>> is_initialized()
        False
    """
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return this process's rank, which is 0 when it runs alone.

    Examples:
        >>> get_rank()
        0
    """
    return dist.get_rank() if is_initialized() else _from_launcher(_RANK, 0)


def get_local_rank() -> int:
    """Return this process's rank among those on its host.

    Examples:
        >>> get_local_rank()
        0
    """
    return _from_launcher(_LOCAL_RANK, 0)


def get_world_size() -> int:
    """Return the number of ranks, which is 1 when this process runs alone.

    Examples:
        >>> get_world_size()
        1
    """
    return dist.get_world_size() if is_initialized() else _from_launcher(_WORLD_SIZE, 1)


def get_device() -> torch.device:
    """Return the device that this process should compute on. On an nbkit rank, ``start`` has chosen it.

    Examples:
        >>> get_device().type in ("cpu", "cuda")
        True
    """
    if assigned := os.environ.get("NBKIT_DEVICE"):
        return torch.device(assigned)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", get_local_rank() % torch.cuda.device_count())


def declare_supervised() -> None:
    """Note that a group's controller watches this rank, and reports any wait that can never end."""
    global _supervised
    _supervised = True


def is_supervised() -> bool:
    """Whether a controller watches this rank, so that a wait for other ranks needs no time limit."""
    return _supervised
