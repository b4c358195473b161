"""Switches Linux's facilities off in each Python process, as far as nbkit can tell. `make portable` uses it.

nbkit then breaks none of gloo's connections, so a blocked collective stays blocked, as it does on macOS.
"""

import fcntl
import mmap
import os
import platform
import socket
import sys

real_system = platform.system
# torch asks too, to find its own libraries.
platform.system = lambda: (
    "Darwin" if sys._getframe(1).f_globals["__name__"].startswith("nbkit") else real_system()
)
for module, names in {
    fcntl: "F_SETSIG F_ADD_SEALS",
    mmap: "MADV_HUGEPAGE",
    os: "memfd_create sched_getaffinity sched_setaffinity O_TMPFILE",
    socket: "TCP_INFO TCP_KEEPIDLE",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
