"""A rank's stdout and stderr, in Python and in C."""

import contextlib
import ctypes
import faulthandler
import io
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from nbkit.group.protocol.messages import BLOCK_GOES_ON
from nbkit.group.protocol.stack_frames import with_cell_names

_MOST_IN_BLOCK = 400
_libc = ctypes.CDLL(None)


class _Capture(threading.local):
    """The ``Output`` widgets that a thread has entered. The last takes its output, in a notebook's format."""

    def __init__(self) -> None:
        self.targets: list[Callable[[dict[str, Any]], None]] = []


capture = _Capture()


def redirect_output(stdout: Connection, stderr: Connection, crash: Connection) -> None:
    for number, pipe, name in ((1, stdout, "stdout"), (2, stderr, "stderr")):
        os.dup2(pipe.fileno(), number)
        pipe.close()
        raw = io.FileIO(number, "w", closefd=False)
        stream = _Stream(_WholeWrites(raw), "utf-8", "backslashreplace", write_through=True)
        stream.pipe = os.fstat(number).st_ino
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    faulthandler.enable(crash.fileno())
    with contextlib.suppress(ValueError):  # C's stdout has this name in glibc and musl only
        _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), None, 1, ctypes.c_size_t(0))


class _Stream(io.TextIOWrapper):
    """A text stream that names cells by their numbers, as in warnings and logged tracebacks."""

    pipe = 0
    """The inode of the pipe to the owner. A program may point the descriptor elsewhere."""

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            return super().write(text)  # for its TypeError
        if capture.targets:
            name = "stdout" if self.fileno() == 1 else "stderr"
            capture.targets[-1]({"output_type": "stream", "name": name, "text": with_cell_names(text)})
        else:
            super().write(self._as_block(with_cell_names(text)))
        return len(text)

    def _as_block(self, text: str) -> str:
        """Mark the lines of one write as a block, which the owner compares with other ranks' as a whole."""
        breaks = text.count("\n") - text.endswith("\n")
        if 0 < breaks <= _MOST_IN_BLOCK and "\r" not in text and os.fstat(self.fileno()).st_ino == self.pipe:
            return text.replace("\n", BLOCK_GOES_ON + "\n", breaks)
        return text


class _WholeWrites(io.BufferedWriter):
    """An unbuffered writer that, unlike a raw file, finishes a write that a signal cuts short."""

    def write(self, data: "bytes | bytearray | memoryview") -> int:  # type: ignore[override]
        count = super().write(data)
        self.flush()
        return count


def flush_c_output() -> None:
    _libc.fflush(None)
