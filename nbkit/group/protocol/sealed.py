"""Sealed memory: bytes written once to a memory file, which every reader on the host maps copy-on-write.

Such a file is not in ``/dev/shm`` and has no name. Its memory returns when the last descriptor is closed and
the last mapping dropped, also after a SIGKILL.
"""

import ctypes
import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

AVAILABLE = hasattr(os, "memfd_create")

# Python's own mmap would keep a descriptor open for as long as the mapping lives.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Attachments(threading.local):
    """The files of the message that this thread is pickling or unpickling."""

    def __init__(self) -> None:
        self.files: list[SealedFile] = []


attachments = _Attachments()


def _attached(index: int) -> "SealedFile":
    return attachments.files[index]


class SealedFile:
    """Owns a descriptor, or with None stands for one that did not fit in this process's table."""

    def __init__(self, descriptor: int | None, size: int) -> None:
        self.descriptor, self.size = descriptor, size
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def of(cls, parts: Iterable[tuple[int, Any]], size: int) -> "SealedFile":
        """Write buffers at their offsets. Unlike a copy into a mapping, this takes no page faults."""
        file = cls(descriptor := os.memfd_create("nbkit", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), size)
        os.ftruncate(descriptor, size)
        for offset, buffer in parts:
            view, written = memoryview(buffer), 0
            while written < len(view):
                written += os.pwrite(descriptor, view[written:], offset + written)
        seals = fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        return file

    def map(self) -> Any:
        """A buffer whose writes stay in this process. It needs no descriptor."""
        if self.descriptor is None:
            raise OSError(
                "A large value could not arrive, as this process has too many open files. Close some."
            )
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, self.size, access, mmap.MAP_PRIVATE, self.descriptor, 0)
        if address == -1:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        memory = (ctypes.c_char * self.size).from_address(address)
        weakref.finalize(memory, _libc.munmap, address, self.size).atexit = False
        return memory

    def __reduce__(self) -> tuple[Any, ...]:
        attachments.files.append(self)
        return _attached, (len(attachments.files) - 1,)
