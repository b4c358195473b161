"""On a rank: nbkit's memory readings against the allocator's own."""

import gc

import torch

from nbkit.display import format_bytes
from nbkit.distributed import get_device
from nbkit.monitor import track_memory
from nbkit.monitor.memory import gauges

BLOCK_BYTES = 1 << 27


def disagreements() -> list[str]:
    """Allocate a block of known size, and list the readings that miss it."""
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
