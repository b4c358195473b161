"""Reading from torch's flight recorder when this rank began each collective."""

import math
import os
import time

from nbkit._torch.backends import RECORDERS, collectives_so_far, is_transfer, records

Collective = tuple[str, int]

_TORCH_RING_SIZE = 2000
_RING_MARGIN = 8  # leaves room for the collectives that a straggler report makes
_STARTS_KEPT = 50_000


class CollectiveLog:
    """When this rank began its collectives, copied out of torch's flight recorder, which is a ring.

    ``starts`` is keyed by group and number, in ``time.time_ns`` units. ``gaps`` are the stretches of
    time from which entries are missing.
    """

    def __init__(self) -> None:
        self.starts: dict[Collective, int] = {}
        self.gaps: list[tuple[float, float]] = []
        size = os.environ.get("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", ""))
        self._capacity = int(size) if size.isdecimal() else _TORCH_RING_SIZE
        self._next_record: dict[str, int] = {}
        self._read_at_ns = 0
        self._count_when_read = self._longest_burst = 0
        self._count: int | None = None

    def keep_up(self, count: int, *, wanted: bool) -> None:
        """Note the count of collectives and, if ``wanted``, read the ring before it can overflow."""
        if self._count is not None:
            self._longest_burst = max(self._longest_burst, count - self._count)
        self._count = count
        unread = abs(count - self._count_when_read)  # a repaired group counts from zero again
        may_overflow = unread and unread + self._longest_burst + _RING_MARGIN > self._capacity
        if wanted and may_overflow and len(self.starts) + len(self.gaps) < _STARTS_KEPT:
            self.read()

    def read(self) -> None:
        """Copy the ring's entries into ``starts``. This takes milliseconds."""
        since, self._read_at_ns = self._read_at_ns, time.time_ns()
        self._count_when_read = collectives_so_far()
        recorded = False
        for backend in RECORDERS:
            if not (kept := records(backend)):
                continue
            if kept[0]["record_id"] > self._next_record.get(backend, 0):
                self.gaps.append((since, kept[0]["time_created_ns"]))
            self._next_record[backend] = kept[-1]["record_id"] + 1
            self.starts.update(
                ((entry["process_group"][0], entry["collective_seq_id"]), entry["time_created_ns"])
                for entry in kept
                if not is_transfer(entry)
            )
            recorded = True
        if not recorded:
            self.gaps.append((since, math.inf))

    def clear(self) -> None:
        """Forget what has been read."""
        self.starts, self.gaps, self._longest_burst = {}, [], 0
