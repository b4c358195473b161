"""A rank's first moments: its own session, its lifeline and its output, before anything that can fail."""

import fcntl
import gc
import multiprocessing
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

from nbkit.group.worker.streams import redirect_output


def main(
    calls: socket.socket,
    control: socket.socket,
    lifeline: socket.socket,
    pipes: list[Connection],
    environment: dict[str, str],
) -> None:
    # Jupyter signals the kernel's whole process group. Ranks stop only when the kernel says so.
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)  # a fork server still has the variables of the day it started
    for descriptor in (calls.fileno(), control.fileno(), lifeline.fileno(), *(p.fileno() for p in pipes)):
        os.set_inheritable(descriptor, False)
    _die_with(lifeline)
    redirect_output(*pipes)
    multiprocessing.current_process().daemon = False  # a daemon may not start DataLoader workers
    multiprocessing.set_start_method(None, force=True)
    if "kernel_launcher" in sys.argv[0]:
        del sys.argv[1:]  # a pasted parse_args() would choke on the kernel's -f

    # torch's own objects last for good. Scanning them is a fifth of its import, and would slow each repair.
    gc.disable()
    from nbkit.group.worker.loop import Worker

    worker = Worker(calls, control)
    gc.freeze()
    gc.enable()
    worker.serve()


def _die_with(lifeline: socket.socket) -> None:
    """Have Linux kill this rank and its children when the owner's end of the lifeline closes.

    No Python runs for it, so it works while C code holds the GIL. Elsewhere the control thread does it.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
