"""A rank's first moments: its own session, its lifeline and its output, before anything that can fail."""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import io
import multiprocessing
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

_libc = ctypes.CDLL(None)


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
    _redirect_output(*pipes)
    multiprocessing.current_process().daemon = False  # a daemon may not start DataLoader workers
    multiprocessing.set_start_method(None, force=True)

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


def _redirect_output(stdout: Connection, stderr: Connection, crash: Connection) -> None:
    for number, pipe, name in ((1, stdout, "stdout"), (2, stderr, "stderr")):
        os.dup2(pipe.fileno(), number)
        pipe.close()
        raw = io.FileIO(number, "w", closefd=False)
        stream = io.TextIOWrapper(_WholeWrites(raw), "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    faulthandler.enable(crash.fileno())
    with contextlib.suppress(ValueError):  # C's stdout has this name in glibc and musl only
        _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), None, 1, ctypes.c_size_t(0))


class _WholeWrites(io.BufferedWriter):
    """Unbuffered, but unlike a raw file it finishes a write that a signal cuts short."""

    def write(self, data: "bytes | bytearray | memoryview") -> int:  # type: ignore[override]
        count = super().write(data)
        self.flush()
        return count


def flush_c_output() -> None:
    _libc.fflush(None)
