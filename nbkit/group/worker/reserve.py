"""Memory that the user's code cannot fill, so that a rank which has run out can still report and repair."""

import mmap
import resource

from nbkit.runtime.headroom import most_untouched_pages

_FOR_CONTROL, _FOR_REPAIR = 32 << 20, 224 << 20
_SLACK = 2 << 20
_LIMITS = resource.RLIMIT_AS, resource.RLIMIT_DATA
LEAST_FOR_REPAIR = 160 << 20
"""The bytes that an error's report must leave free, since memory that it uses may never be returned."""


class Reserve:
    """Address space that is held while the user's code runs, and so takes no RAM.

    It helps under a limit such as ``ulimit -v``.
    """

    def __init__(self) -> None:
        self._for_control: mmap.mmap | None = None
        self._for_repair: mmap.mmap | None = None

    def hold(self) -> None:
        """Take the reserve. Near the limit, leave room for a cell that deletes something."""
        if self._for_control and self._for_repair:
            return
        slack = most_untouched_pages(_SLACK)
        self._for_control = self._for_control or most_untouched_pages(_FOR_CONTROL)
        self._for_repair = self._for_repair or most_untouched_pages(_FOR_REPAIR)
        del slack

    def release_for_control(self) -> None:
        """Release enough for a few threads. The user's code may still be running, and may take it."""
        self._for_control = None

    def release_unless_unlimited(self) -> None:
        """Release the reserve if memory is limited. Taking it anew would be a fifth of a small call."""
        if any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in _LIMITS):
            self.release()

    def release(self) -> None:
        self._for_control = self._for_repair = None
