"""Using a memory file again for a large value that is sent repeatedly. New pages cost more than the copy.

Readers get a read-only descriptor that holds a shared ``flock``. Linux keeps that lock until the last copy
of the descriptor is closed and the last mapping dropped, in any process. So once the sender can lock the file
for itself, nobody can see it change.
"""

import ctypes
import fcntl
import functools
import mmap
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np

from nbkit.group.protocol.sealed import SealedFile

LEAST_BYTES = 1 << 25
KEPT_S = 10.0
"""How long after a value was sent its memory is kept for the next of that size."""
_CHUNK = 1 << 24

Parts = Sequence[tuple[int, Any]]
"""Buffers, each with its offset in a file."""


class _ReusableFile:
    """A file that this process can still write to."""

    def __init__(self, parts: Parts, size: int) -> None:
        self._file, self.size, self.used_at = SealedFile.empty("nbkit", size), size, 0.0
        self._descriptor = cast(int, self._file.descriptor)
        for offset, buffer in parts:
            self._file.write(offset, buffer)

    @functools.cached_property
    def _mapping(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True

    def lend(self) -> SealedFile:
        self.used_at = time.monotonic()
        file = SealedFile(os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY), self.size)
        fcntl.flock(cast(int, file.descriptor), fcntl.LOCK_SH)
        return file

    def overwrite(self, parts: Parts) -> None:
        """Copy on several threads, as one core cannot keep up with memory."""
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        copies = [
            (
                base + offset + start,
                np.frombuffer(buffer, np.uint8).ctypes.data + start,
                min(_CHUNK, len(buffer) - start),
            )
            for offset, buffer in parts
            for start in range(0, len(buffer), _CHUNK)
        ]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(lambda copy: ctypes.memmove(*copy), copies))


_lock = threading.Lock()
_files: list[_ReusableFile] = []
_sent_at: dict[int, float] = {}
"""By size, when a file was last made."""
os.register_at_fork(after_in_child=_files.clear)


def files_for(contents: Sequence[tuple[Parts, int]]) -> list[SealedFile]:
    """Make one value's files from their parts and sizes. A size that was just sent uses memory again."""
    if not any(size >= LEAST_BYTES for _, size in contents):
        return [SealedFile.of(*each) for each in contents]
    with _lock:
        now, was_empty = time.monotonic(), not _files
        recent = {size: then for size, then in _sent_at.items() if now < then + KEPT_S}
        files = [
            _recycled(*each) if each[1] in recent and _locks_last() else SealedFile.of(*each)
            for each in contents
        ]
        _sent_at.clear()
        _sent_at.update(recent | {size: time.monotonic() for _, size in contents if size >= LEAST_BYTES})
        if was_empty and _files:
            threading.Thread(target=_let_go, name="nbkit-recycling", daemon=True).start()
        return files


def _recycled(parts: Parts, size: int) -> SealedFile:
    if file := next((each for each in _files if each.size == size and each.is_free()), None):
        file.overwrite(parts)
    else:
        _files.append(file := _ReusableFile(parts, size))
    return file.lend()


def _let_go() -> None:
    while True:
        time.sleep(1.0)
        with _lock:
            _files[:] = [each for each in _files if time.monotonic() < each.used_at + KEPT_S]
            if not _files:
                return


@functools.cache
def _locks_last() -> bool:
    """Whether a mapping alone keeps a lock here. A sandbox that imitates Linux might not see to that."""
    try:
        file = _ReusableFile([], mmap.PAGESIZE)
        mapping = file.lend().map(is_source=False)
        is_held = not file.is_free()
        del mapping
        return is_held and file.is_free()
    except OSError:
        return False
