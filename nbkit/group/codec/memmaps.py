"""Sending a memory-mapped array as its file, so that it is not read, and writes reach the disk."""

import mmap
import os
import socket
import weakref
from pathlib import Path
from typing import Any

import numpy as np

_known_at: weakref.WeakKeyDictionary[mmap.mmap, tuple[int, int]] = weakref.WeakKeyDictionary()


def reduce_mapped(array: np.ndarray[Any, Any]) -> Any:
    """Pickle a memory-mapped array as its file, or return NotImplemented if no other process can open it."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (
        isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename and array.size
    ):
        return NotImplemented
    if root.mode == "c" or not _is_still_at(root, path := os.fspath(root.filename)):
        return NotImplemented  # it may differ from its file, so it is copied
    place = path, root.offset, root.nbytes, "r+" if array.flags.writeable else "r"
    layout = array.shape, array.dtype, array.ctypes.data - root.ctypes.data, array.strides
    return _mapped, (*place, layout, isinstance(array, np.memmap))


def _is_still_at(root: Any, path: str) -> bool:
    """Whether a path still names the mapped file, which lives on if it is deleted, renamed or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    if _known_at.get(root.base) != (identity := (status.st_dev, status.st_ino)):
        maps = Path("/proc/self/maps")
        for line in maps.read_bytes().splitlines() if maps.exists() else ():
            start, end = (int(each, 16) for each in line.partition(b" ")[0].split(b"-"))
            if start <= root.ctypes.data < end and line.split(None, 5)[-1] != os.fsencode(
                os.path.realpath(path)
            ):
                return False
        _known_at[root.base] = identity
    return True


def _mapped(path: str, offset: int, nbytes: int, mode: Any, layout: tuple[Any, ...], is_memmap: bool) -> Any:
    if not os.path.isfile(path) or os.path.getsize(path) < offset + nbytes:
        raise FileNotFoundError(
            f"A memory-mapped array travels as its file, but {socket.gethostname()} has no {path} of "
            "that size. Put it on a shared file system, or send np.array(it), which is a copy."
        )
    root = np.memmap(path, np.uint8, mode, offset, nbytes)
    shape, dtype, start, strides = layout
    array: Any = np.ndarray.__new__(
        np.memmap if is_memmap else np.ndarray, shape, dtype, root, start, strides
    )
    if is_memmap:
        vars(array).update(vars(root))
    return array
