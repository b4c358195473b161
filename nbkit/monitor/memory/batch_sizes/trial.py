"""On a rank: running the user's step at one size."""

import contextlib
import gc
import os
import platform
import resource
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import psutil
import torch

from nbkit.display.muting import muted
from nbkit.distributed import barrier, get_device
from nbkit.distributed.step_hooks import Stage, Step, on_step
from nbkit.monitor.memory.census import Census, Trail
from nbkit.monitor.memory.gauges import empty_cache
from nbkit.monitor.memory.holders import failed_allocation
from nbkit.monitor.memory.usage import track_memory
from nbkit.monitor.timing.timers import wait_for_device
from nbkit.parallel.optimizers import parameters_in
from nbkit.runtime.headroom import host_headroom

# Of a CPU rank's share of the free memory. The search closes in on the first, and so keeps clear of the
# second, where a small allocation of any thread could fail.
_FITS, _REFUSED = 0.75, 0.9
_HAS_LIMITS = platform.system() == "Linux"  # macOS enforces none on memory


class DoesNotFit(MemoryError):
    """The step ran out of memory. Any other error of the step is raised as it is."""


class Measurement(NamedTuple):
    """One rank's figures at a size that ran to its end."""

    seconds: float
    peak_bytes: int
    is_safe: bool
    """False if it left the host too little."""
    on_gpu: bool


def try_size(step: Callable[[int], object], size: int, unkept: Collection[str]) -> Measurement:
    """Run the step twice and measure it. Only the second runs beside the optimizer's state, at full speed."""
    on_gpu = get_device().type == "cuda"
    with muted(), _refusing_strays(step, unkept):
        gc.collect()
        empty_cache()
        share = _share_of_host()
        barrier()  # all have measured before any allocates
        try:
            cap = _capped(_REFUSED * share) if _HAS_LIMITS and not on_gpu else contextlib.nullcontext()
            with track_memory() as used, cap:
                for _ in range(2):
                    began = time.perf_counter()
                    step(size)
                    wait_for_device()
                    seconds = time.perf_counter() - began
        except Exception as error:
            if failed_allocation(error):
                raise DoesNotFit(f"a batch of {size:,} does not fit.") from error
            raise
    return Measurement(seconds, used.peak_bytes, on_gpu or used.extra_bytes <= _FITS * share, on_gpu)


def _share_of_host() -> float:
    """The bytes that this rank can still take, if its neighbours take as many."""
    share, used = host_headroom() / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), psutil.Process().memory_info()
    if not _HAS_LIMITS:
        return share
    for kind, taken in ((resource.RLIMIT_DATA, used.data), (resource.RLIMIT_AS, used.vms)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            share = min(share, max(limit - taken, 0))
    return share


@contextlib.contextmanager
def _capped(more_bytes: float) -> Iterator[None]:
    """Limit this process's memory for a block. Without that, Linux grants too much and later kills for it."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + int(more_bytes)
    try:
        if before[0] == resource.RLIM_INFINITY or cap < before[0]:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        for child in psutil.Process().children(recursive=True):  # a loader's workers may stay
            with contextlib.suppress(psutil.Error):
                if child.rlimit(psutil.RLIMIT_DATA)[0] == cap:
                    child.rlimit(psutil.RLIMIT_DATA, before)


@contextlib.contextmanager
def _refusing_strays(step: object, unkept: Collection[str]) -> Iterator[None]:
    """Stops an optimizer before it changes a weight that the snapshot does not hold."""
    strays = _strays(step, unkept)

    def check(step: Step) -> None:
        if any(id(weight) in strays for weight in parameters_in(step.optimizer)):
            raise RuntimeError(
                f"This {type(step.optimizer).__name__} trains weights that no snapshot can put back, "
                "so it was stopped before its step. Keep the model in a variable on the ranks, not in an "
                "imported module or in one of a snapshot's .skipped."
            )

    with on_step(Stage.CHECK, check):
        yield


def _strays(step: object, unkept: Collection[str]) -> "weakref.WeakValueDictionary[int, torch.Tensor]":
    census, names = Census(), vars(sys.modules["__main__"])
    census.avoid(names)
    kept = [value for name, value in names.items() if name not in unkept and not name.startswith("__")]
    census.walk((value, Trail("", depth=0)) for value in (*kept, step))
    return weakref.WeakValueDictionary({id(each): each for each in census.unmet_tensors()})
