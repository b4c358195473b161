"""Estimating how much memory the profiler's events take, which torch does not tell until it has stopped."""

import contextlib
import ctypes
import time

import psutil

# Faster growth, in bytes per second of CPU time, is not from events. The tiniest operations fill a quarter of
# this.
_FASTEST = 400e6


class EventMemoryEstimator:
    """Counts the process's slow growth as events. Each takes about 200 bytes, while tensors come in leaps.

    Speed is measured in CPU time. By the wall clock, a tensor on a busy machine would grow as slowly as
    events do.
    """

    def __init__(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            # without this, events would fill freed memory and not show as growth
            ctypes.CDLL(None).malloc_trim(0)
        self._process = psutil.Process()
        self.restart()

    def restart(self) -> None:
        self._first = self._last = self._process.memory_info().rss
        self._when, self._crept = time.process_time(), 0

    def nbytes(self) -> int:
        """Return the slow growth since ``restart``. It must be called every few milliseconds."""
        now, resident = time.process_time(), self._process.memory_info().rss
        if abs(resident - self._last) <= _FASTEST * (now - self._when):
            self._crept += resident - self._last
        self._when, self._last = now, resident
        return min(self._crept, resident - self._first)
