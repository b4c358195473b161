"""Finding out whether all ranks have come to one place, without a collective that some might never join."""

import time

import torch.distributed as dist

from nbkit.distributed.collectives import group_size

PATIENCE_S = 5.0


def all_are_here(place: str) -> bool:
    """Wait a few seconds for every other rank to ask the same. If one is told True, all are.

    Code under ``if rank == 0:`` is told False. A collective there would have paired with another of the
    peers', which gloo can answer by ending the process.
    """
    if (size := group_size()) == 1:
        return True
    store, key = dist.group.WORLD.get_group_store(), f"nbkit/roll call/{place}"  # type: ignore[union-attr]
    full = -(-store.add(key, 1) // size) * size
    deadline = time.monotonic() + PATIENCE_S
    try:
        while store.add(key, 0) < full and time.monotonic() < deadline:
            time.sleep(0.005)
    finally:
        # Leave, unless the last rank comes in this very moment.
        while (count := store.add(key, 0)) < full:
            if int(store.compare_set(key, str(count), str(count - 1))) == count - 1:
                break
    return bool(count >= full)
