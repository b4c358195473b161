"""Guessing how much the profiler has recorded, which torch does not tell until it has stopped."""

import contextlib
import ctypes
import time

import psutil

_FASTEST = 400e6  # bytes for a second of CPU time: four times what the tiniest operations were seen to fill


class EventMemoryEstimator:
    """The process's slow growth. Events take some 200 bytes each, whereas tensors come and go in leaps.

    Speed is measured in CPU time. By the clock, a tensor on a busy machine would grow as slowly as events do.
    """

    def __init__(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)  # or events would fill freed memory unseen
        self._process = psutil.Process()
        self.restart()

    def restart(self) -> None:
        self._first = self._last = self._process.memory_info().rss
        self._when, self._crept = time.process_time(), 0

    def nbytes(self) -> int:
        """Since the restart. It must be asked every few milliseconds."""
        now, resident = time.process_time(), self._process.memory_info().rss
        if abs(resident - self._last) <= _FASTEST * (now - self._when):
            self._crept += resident - self._last
        self._when, self._last = now, resident
        return min(self._crept, resident - self._first)
