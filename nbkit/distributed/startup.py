"""Joining the process group that torchrun, Slurm or Open MPI describes."""

import atexit
import os
import re
import socket
import time
import zlib
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from nbkit.distributed.identity import get_device, get_local_rank, get_rank, get_world_size, is_initialized

_LOOPBACK = "127.0.0.1"
_EXIT_PAUSE_S = 0.2


class Membership(NamedTuple):
    """What ``init_distributed`` returns. ``backend`` is None for a process that runs alone.

    >>> init_distributed().rank
    0
    """

    rank: int
    world_size: int
    local_rank: int
    device: torch.device
    backend: str | None


def init_distributed(backend: str | None = None, *, timeout: float | timedelta | None = None) -> Membership:
    """Join the group that torchrun, Slurm or Open MPI describes, or run alone if there is none.

    It is safe to call twice, and on an nbkit rank. ``MASTER_ADDR`` and ``MASTER_PORT`` are used where set.
    Otherwise ranks meet on the job's first host, at a port derived from the job's id.

    Args:
        backend: By default NCCL with a GPU, and gloo without.
        timeout: The limit, in seconds, on the wait for the other ranks and on each later collective.

    Returns:
        A named tuple of ``rank``, ``world_size``, ``local_rank``, ``device`` and ``backend``.

    Raises:
        ValueError: ``timeout`` is not positive, or the launcher's variables contradict each other.

    Examples:
        >>> rank, world_size, local_rank, device, backend = init_distributed()
        >>> rank, world_size, backend
        (0, 1, None)
    """
    if timeout is not None and not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=timeout)
    if timeout is not None and timeout <= timedelta(0):
        raise ValueError(f"timeout={timeout.total_seconds()} must be a positive number of seconds.")
    device = get_device()
    if not is_initialized():
        rank, size = get_rank(), get_world_size()
        if rank >= size:
            raise ValueError(
                f"The launcher's variables give rank {rank} in a world of size {size}. "
                "Set WORLD_SIZE as well as RANK, or unset both."
            )
        if size > 1 or all(os.environ.get(name) for name in ("RANK", "MASTER_ADDR", "MASTER_PORT")):
            _join(backend or ("nccl" if device.type == "cuda" else "gloo"), rank, size, device, timeout)
    in_use = str(dist.get_backend()) if is_initialized() else None
    return Membership(get_rank(), get_world_size(), get_local_rank(), device, in_use)


def _join(backend: str, rank: int, size: int, device: torch.device, timeout: timedelta | None) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    host, port = meeting_point()
    # Other libraries look for torchrun's variables.
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_RANK=str(get_local_rank()),
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
    )
    if "gloo" in backend:
        # gloo's threads need the GIL to drop a collective's tensors, and abort a Python that is ending.
        atexit.register(time.sleep, _EXIT_PAUSE_S)
    if host != _LOOPBACK or "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
        return
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    wait = timeout or timedelta(minutes=10)
    store = dist.TCPStore(host, port, size, rank == 0, wait, master_listen_fd=listener)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def meeting_point() -> tuple[str, int]:
    """Return the host and port of rank 0's store. Every rank derives the same from its environment."""
    env = os.environ
    under_mpi = "OMPI_COMM_WORLD_SIZE" in env
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    if under_mpi:
        # mpirun's daemons are a step of their own, which leaves out the first host.
        nodes = env.get("SLURM_JOB_NODELIST")
        one_host = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == env["OMPI_COMM_WORLD_SIZE"]
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid")
    else:
        one_host = env.get("SLURM_STEP_NUM_NODES") == "1"
        job = f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID', 0)}" if "SLURM_JOB_ID" in env else None

    host = env.get("MASTER_ADDR") or (_LOOPBACK if one_host else nodes and first_host(nodes))
    if not host:
        raise RuntimeError(
            f"Rank {get_rank()} of {get_world_size()} cannot tell where rank 0 runs. Set MASTER_ADDR "
            "to that host on every rank, as in `mpirun -x MASTER_ADDR=node1 ...`."
        )
    port = env.get("MASTER_PORT", "").strip()
    if not port:
        # The port is below Linux's ephemeral range, and differs between jobs that share a host.
        return host, (20000 + zlib.crc32(job.encode()) % 10000 if job else 29500)
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"MASTER_PORT={port!r} is not a port number. Correct or unset the variable.")
    return host, int(port)


def first_host(nodes: str) -> str:
    """The first host of a compressed Slurm node list.

    >>> first_host("rack[2-3]-gpu[007-009,012],login1")
    'rack2-gpu007'
    """
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes.strip()).split(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise ValueError(f"{nodes!r} is not a Slurm node list. Set MASTER_ADDR to the host of rank 0.")
    return host
