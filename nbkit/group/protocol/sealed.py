"""Sealed memory: bytes written once to a memory file, which every reader on the host maps copy-on-write.

Such a file is not in ``/dev/shm`` and has no name. Its memory returns when the last descriptor is closed and
the last mapping dropped, also after a SIGKILL. Only Linux has memory files. Elsewhere a temporary file that
has no name stands in, and is not sealed.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import Any, cast

# Python's own mmap keeps a descriptor open for as long as the mapping lives, and conda's has no memfd_create.
_libc = ctypes.CDLL(None, use_errno=True)
IN_MEMORY = platform.system() == "Linux" and hasattr(_libc, "memfd_create")
MOST_AT_ONCE = 1 << 30
"""macOS refuses to read or write 2 GiB in one call."""
_CLOSE_ON_EXEC, _ALLOW_SEALING, _ADD_SEALS, _ALL_SEALS = 1, 2, 1033, 15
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
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

_sources: dict[int, "SealedFile"] = {}
"""By the address of its mapping, each file that is held open for ``source_of``."""
_most_sources = 0


def remember_sources(most: int) -> None:
    """Hold this many files open for as long as they are mapped. A rank does, for the sake of snapshots."""
    global _most_sources
    _most_sources = most


def source_of(address: int, size: int) -> "tuple[SealedFile, int] | None":
    """The file and offset that some memory was mapped from, if it still holds the same bytes."""
    for start, file in list(_sources.items()):
        if start <= address and address + size <= start + file.size:
            pristine = file.map()
            if not _libc.memcmp(address, ctypes.addressof(pristine) + address - start, size):
                return file, address - start
    return None


def _unmap(address: int, size: int) -> None:
    _sources.pop(address, None)
    _libc.munmap(address, size)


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
    def empty(cls, name: str, size: int) -> "SealedFile":
        """Create a file of zeros that can still be written to."""
        if not IN_MEMORY:
            with tempfile.TemporaryFile(prefix=name) as nameless:
                descriptor = os.dup(nameless.fileno())
        elif (descriptor := _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)) < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        file = cls(descriptor, size)
        os.ftruncate(descriptor, size)
        return file

    @classmethod
    def of(cls, parts: Iterable[tuple[int, Any]], size: int) -> "SealedFile":
        """Write buffers at their offsets. Unlike a copy into a mapping, this takes no page faults."""
        file = cls.empty("nbkit", size)
        for offset, buffer in parts:
            file.write(offset, buffer)
        if IN_MEMORY:
            fcntl.fcntl(cast(int, file.descriptor), _ADD_SEALS, _ALL_SEALS)
        return file

    def write(self, offset: int, buffer: Any) -> None:
        """Write to a file that has not been sealed."""
        view, written = memoryview(buffer), 0
        while written < len(view):
            written += os.pwrite(cast(int, self.descriptor), view[written:][:MOST_AT_ONCE], offset + written)

    def map(self, *, is_source: bool = True) -> Any:
        """Map the file copy-on-write. The buffer outlives the descriptor."""
        if self.descriptor is None:
            raise OSError(
                "A large value could not arrive, as this process has too many open files. Close some."
            )
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, self.size, access, mmap.MAP_PRIVATE, self.descriptor, 0)
        if address == -1:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        memory = (ctypes.c_char * self.size).from_address(address)
        weakref.finalize(memory, _unmap, address, self.size).atexit = False
        if is_source and len(_sources) < _most_sources:
            _sources[address] = self
        return memory

    def __reduce__(self) -> tuple[Any, ...]:
        attachments.files.append(self)
        return _attached, (len(attachments.files) - 1,)
