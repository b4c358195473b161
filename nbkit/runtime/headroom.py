"""How much more host memory this process can take before the system kills a process."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

import psutil

_STEP = 2 << 20
_CGROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 ("") and v1 ("memory"), as /proc/self/cgroup names them: the mount folder, the files with the
# limit and the usage, and the statistic that counts reclaimable cache.
_LAYOUTS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def host_headroom() -> int:
    """Return the bytes still available, within the host's free memory and any container's or job's limit."""
    return max(0, min([int(psutil.virtual_memory().available), *_below_limits()]))


def untouched_pages(nbytes: int) -> mmap.mmap | None:
    """Map memory that takes no RAM but counts against this process's limits. Return None if refused."""
    try:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except (OSError, MemoryError):
        return None


def most_untouched_pages(most: int) -> mmap.mmap | None:
    """Map as many ``untouched_pages`` as this process's limits allow, up to ``most`` bytes."""
    return next(filter(None, map(untouched_pages, range(most, 0, -_STEP))), None)


def _below_limits() -> Iterator[int]:
    """Yield the bytes left under the limit of each cgroup that contains this process."""
    listing = Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in _LAYOUTS:
            mount, limit, usage, cache = _LAYOUTS[controllers]
            own = Path(path.lstrip("/"))
            for folder in (_CGROUPS / mount / each for each in (own, *own.parents)):
                # The files are absent, or the limit is "max".
                with contextlib.suppress(OSError, ValueError, KeyError):
                    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    used = int((folder / usage).read_text()) - int(stats[cache])
                    yield int((folder / limit).read_text()) - used
