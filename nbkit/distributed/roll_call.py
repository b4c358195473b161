"""Finding out whether all ranks have come to one place, without a collective that some might never join."""

import json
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

    def read() -> list[int]:
        """The number of roll calls that were complete, and then the ranks that wait in this one."""
        return list(json.loads(store.compare_set(key, "", "[0]")))

    def write(old: list[int], new: list[int]) -> None:
        store.compare_set(key, json.dumps(old), json.dumps(new))

    rank, number = dist.get_rank(), read()[0]
    deadline = time.monotonic() + PATIENCE_S
    try:
        while (roll := read())[0] == number and time.monotonic() < deadline:
            if rank in roll[1:]:
                time.sleep(0.005)
            else:
                write(roll, [*roll, rank] if len(roll) < size else [number + 1])
    finally:
        # Leave, unless the last rank comes in this very moment.
        while (roll := read())[0] == number and rank in roll[1:]:
            write(roll, [number, *(other for other in roll[1:] if other != rank)])
    return roll[0] != number
