"""Run on ranks: problems with a known cause, which nbkit's monitoring tools must then find."""

import gc
import math
import time

import torch
import torch.distributed as dist

from nbkit.display import format_bytes
from nbkit.display.muting import muted
from nbkit.distributed import get_device
from nbkit.doctor import training
from nbkit.monitor import memory_holders, profile, track_memory, watch_layers
from nbkit.monitor.memory import gauges
from nbkit.monitor.timing.timers import wait_for_device

BLOCK_BYTES = 1 << 27
LEAKED_BYTES = 1 << 26
LARGEST_BATCH = 3


def _is_last() -> bool:
    return dist.get_rank() == dist.get_world_size() - 1


def wrong_memory_readings() -> list[str]:
    """Allocate a block of known size, and describe each memory reading that disagrees with it."""
    device = get_device()
    gc.collect()
    with track_memory(device=device) as tracked:
        block = torch.ones(BLOCK_BYTES, dtype=torch.uint8, device=device)
        sample = gauges.sample_rank()
        # Resident memory also moves with the interpreter's own, and a GPU's allocator rounds a block up.
        slack = 1 << 21 if device.type == "cuda" else BLOCK_BYTES // 8
        pairs = {"allocated": (sample.allocated_bytes or 0, tracked.start_bytes + block.nbytes)}
        if device.type == "cuda":
            pairs["allocated"] = sample.allocated_bytes or 0, torch.cuda.memory_allocated()
            pairs["reserved"] = sample.reserved_bytes or 0, (reserved := torch.cuda.memory_reserved())
            if (used := sample.card.used_bytes) is not None:  # less than ours means another card's reading
                pairs["the card's use"] = min(used, reserved), reserved
        del block
    pairs["the peak's rise"] = tracked.extra_bytes, BLOCK_BYTES
    return [
        f"{name} reads {format_bytes(got)}, not {format_bytes(wanted)}"
        for name, (got, wanted) in pairs.items()
        if abs(got - wanted) > slack
    ]


def profile_a_slow_rank() -> tuple[str, bool]:
    """Profile a slowed last rank. Return the finding, and whether work was timed on the right device."""
    device = get_device()
    matrix = torch.ones((4096, 4096) if device.type == "cuda" else (512, 512), device=device)
    with muted(), profile() as result:
        for _ in range(3):
            until = time.monotonic() + 0.3 * _is_last()
            while time.monotonic() < until:
                torch.mm(matrix, matrix)
                wait_for_device()
            training.train(1)
    return result.finding, ("as the GPU spent it" in result.text()) == (device.type == "cuda")


def bytes_of_a_leak() -> int:
    """Leak ``LEAKED_BYTES`` in autograd graphs, and return how many bytes ``memory_holders`` blames."""
    weight = torch.ones(1, device=get_device(), requires_grad=True)
    losses = [(torch.ones(LEAKED_BYTES // 16, device=get_device()) * weight).sum() for _ in range(4)]
    rows = [row for row in memory_holders().rows if row.device == str(losses[0].device)]
    return sum(row.nbytes for row in rows if (row.name, row.kind) == ("losses", "graph"))


def step_of(size: int) -> None:
    """Take a step in which the last rank runs out of memory if ``size`` is over ``LARGEST_BATCH``."""
    try:
        training.step_with(training.run_out_of_memory if size > LARGEST_BATCH else lambda: None)
    finally:
        training.lift_quota()


def watch_a_bad_layer() -> str:
    """Make layer 3 return NaN on the last rank at step 2, and return the finding of ``watch_layers``."""
    run = training.current_run()
    with muted(), watch_layers(run.model) as watch:
        run.train(2)
        factor = math.nan if _is_last() else 1.0
        with run.layers[3].register_forward_hook(lambda *call: call[2] * factor, prepend=True):
            run.train(1)
    return watch.finding
