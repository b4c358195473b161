"""Having all ranks meet at one place in the code, and finding out safely when some do not come.

A collective cannot do that. If a rank never enters it, it hangs, or pairs with another collective, which gloo
can answer by ending the process. So the ranks meet in the process group's key-value store, in rounds:

1. Each rank stores its value under the current round, and adds one to the round's count.
2. The rank that completes the count sets the round's verdict to "met". One that gives up sets it to "off".
3. The store keeps only the first verdict, so either every rank is told that all have met, or none is.
"""

import math
import pickle
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from nbkit.distributed.collectives import group_size
from nbkit.distributed.identity import get_rank, is_supervised

KEY_PREFIX = "nbkit/rendezvous/"
"""A group's repair neither refuses nor forgets the keys that have this in them."""
PATIENCE_S = 5.0
_MET, _OFF = b"met", b"off"
_LONGEST_PAUSE_S = 0.02


class Rendezvous:
    """A named place at which all ranks meet, any number of times. Any one thread may use it."""

    def __init__(self, place: str, among: tuple[int, int] | None = None) -> None:
        """If only some ranks meet, ``among`` has this one's number among them, and how many they are."""
        self._key, (self.rank, self.size) = KEY_PREFIX + place, among or (get_rank(), group_size())
        world: Any = dist.group.WORLD
        self._store: Any = world.get_group_store() if self.size > 1 else None

    def meet(
        self, value: Any = None, *, timeout: float = math.inf, give_up: Callable[[], bool] = bool
    ) -> list[Any] | None:
        """Wait until every rank has come, and return their values by rank.

        It returns None if they have not within ``timeout`` seconds, or once ``give_up()`` is true.
        """
        if self.size == 1:
            return [value]
        deadline = time.monotonic() + timeout

        def is_over() -> bool:
            return time.monotonic() > deadline or give_up()

        while True:
            number = int(self._store.compare_set(self._key, "", "0"))
            if self._attend(number, value, is_over) == _MET:
                return self._values(number)
            if is_over():
                return None

    def _attend(self, number: int, value: Any, is_over: Callable[[], bool]) -> bytes:
        """Take part in one round, and return its verdict. Leaving by an exception calls the round off."""
        store, verdict, pause = self._store, f"{self._key}/{number}/verdict", 0.0002
        try:
            store.set(f"{self._key}/{number}/{self.rank}", pickle.dumps(value))
            if store.add(f"{self._key}/{number}/arrived", 1) == self.size:
                store.compare_set(verdict, "", _MET)
            while not (store.check([verdict]) or is_over()):
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_S))
        finally:
            decided = bytes(store.compare_set(verdict, "", _OFF))
            store.compare_set(self._key, str(number), str(number + 1))
        return decided

    def _values(self, number: int) -> list[Any]:
        """Read all ranks' values, and have one rank delete the round's keys when all have."""
        keys = [f"{self._key}/{number}/{name}" for name in (*range(self.size), "arrived", "verdict", "left")]
        values = list(map(pickle.loads, self._store.multi_get(keys[: self.size])))
        left, deadline = self._store.add(keys[-1], 1), time.monotonic() + PATIENCE_S
        # In a script, rank 0 may host the store. It must not exit while the others are still reading.
        may_host = self.rank == 0 and not is_supervised()
        while may_host and left < self.size and time.monotonic() < deadline:
            time.sleep(0.001)
            left = self._store.add(keys[-1], 0)
        if left == self.size and (may_host or is_supervised()):
            for key in keys:
                self._store.delete_key(key)
        return values


def all_are_here(place: str) -> bool:
    """Wait a few seconds for the other ranks to ask the same. Code under ``if rank == 0:`` is told False."""
    return Rendezvous(place).meet(timeout=PATIENCE_S) is not None
