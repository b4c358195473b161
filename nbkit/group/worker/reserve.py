"""Memory that the user's code cannot fill, so that a rank which has run out can still report and repair."""

import contextlib
import ctypes
import mmap
import resource

import numpy as np

from nbkit.runtime.headroom import most_untouched_pages

_FOR_CONTROL, _FOR_REPAIR = 32 << 20, 224 << 20
_SLACK = 2 << 20
_HEAP_PIECE = 32 << 10
_LIMITS = resource.RLIMIT_AS, resource.RLIMIT_DATA
_M_ARENA_MAX = -8
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
LEAST_FOR_REPAIR = 160 << 20
"""The bytes that an error's report must leave free, since memory that it uses may never be returned."""


class Reserve:
    """Address space that is held while the user's code runs, and so takes no RAM.

    It helps under a limit such as ``ulimit -v``.
    """

    def __init__(self) -> None:
        self._for_control: mmap.mmap | None = None
        self._for_repair: mmap.mmap | None = None
        self._in_heap: list[object] = []
        _forbid_new_arenas()

    def hold(self) -> None:
        """Take the reserve. Near the limit, leave room for a cell that deletes something."""
        if self._for_control and self._for_repair:
            return
        slack = most_untouched_pages(_SLACK)
        self._for_control = self._for_control or most_untouched_pages(_FOR_CONTROL)
        self._for_repair = self._for_repair or most_untouched_pages(_FOR_REPAIR)
        if slack:
            self._hold_the_rest_in_the_heap()
        del slack

    def _hold_the_rest_in_the_heap(self) -> None:
        """What a repair has freed stays with ``malloc``. The next leak would fill that for good."""
        mapped = len(self._for_control or b"") + len(self._for_repair or b"")
        with contextlib.suppress(MemoryError):
            while mapped + len(self._in_heap) * _HEAP_PIECE < _FOR_CONTROL + _FOR_REPAIR:
                self._in_heap.append(np.empty(_HEAP_PIECE, np.uint8))

    def release_for_control(self) -> None:
        """Release enough for a few threads. The user's code may still be running, and may take it."""
        self._for_control = None

    def release_unless_unlimited(self) -> None:
        """Release the reserve if memory is limited. Taking it anew would be a fifth of a small call."""
        if any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in _LIMITS):
            self.release()

    def release(self) -> None:
        self._for_control = self._for_repair = None
        self._in_heap.clear()
        _forbid_new_arenas()  # the user's code may have set the limit


def _forbid_new_arenas() -> None:
    """If address space is limited, have new threads share the heaps that there are.

    glibc would give each an arena of 64 MiB for good, so the threads of two repairs would use up the reserve.
    It heeds this only until it has made more than eight.
    """
    if _mallopt and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        _mallopt(_M_ARENA_MAX, 1)
