"""How much more host memory this process can take before the system ends something."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# By the controllers that a line of /proc/self/cgroup names: its folder, limit, usage and droppable cache.
_LAYOUTS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def host_headroom() -> int:
    """In bytes. A container or a Slurm job has a limit of its own, below what the host has free."""
    return max(0, min([int(psutil.virtual_memory().available), *_below_limits()]))


def untouched_pages(nbytes: int) -> mmap.mmap | None:
    """Memory that takes no RAM but counts against this process's limits, or None if they do not allow it."""
    try:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except (OSError, MemoryError):
        return None


def _below_limits() -> Iterator[int]:
    listing = Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in _LAYOUTS:
            mount, limit, usage, cache = _LAYOUTS[controllers]
            own = Path(path.lstrip("/"))
            for folder in (_CGROUPS / mount / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):  # absent, or "max"
                    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    used = int((folder / usage).read_text()) - int(stats[cache])
                    yield int((folder / limit).read_text()) - used
