"""A storage over memory that torch did not allocate, which can be resized all the same."""

import ctypes
import functools
import warnings
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from nbkit._torch.internals import needs

_LOST = "each rank gets a copy of its own of large tensors"
_STORAGE = needs("torch", "UntypedStorage._cdata", lost=_LOST)
_WEAK = needs("torch", "UntypedStorage._new_with_weak_ptr", lost="snapshots cannot be taken")
_POINTER_WORDS = 3  # a C++ DataPtr holds the address, the owner and the owner's deleter


def resizable_storage(memory: Any) -> torch.UntypedStorage:
    """Return a storage that uses a writable buffer and keeps it alive. Resizing gives it memory of its own.

    ``resize_``, ``out=`` and FSDP all refuse a storage that ``frombuffer`` made. So an ordinary storage,
    whose own pages are never touched, swaps data pointers with such a one. If that fails, the buffer is
    copied.
    """
    borrowed = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    storage: Any = torch.UntypedStorage(borrowed.nbytes(), device="cpu")
    # torch's _swap_data_ptr_ will not do, since it also swaps the flag that allows resizing.
    if (offset := _pointer_offset()) is not None:
        ours, theirs = (_words(each, offset, _POINTER_WORDS) for each in (storage, borrowed))
        ours[:], theirs[:] = theirs[:], ours[:]
    else:
        storage.copy_(borrowed)
    return storage  # type: ignore[no-any-return]


def _words(storage: Any, offset: int, count: int) -> Any:
    return (ctypes.c_size_t * count).from_address(storage._cdata + offset * ctypes.sizeof(ctypes.c_size_t))


@functools.cache
def _pointer_offset() -> int | None:
    """Find the word at which a C++ storage keeps its DataPtr, or return None if the layout is unknown."""
    if not _STORAGE.check():
        return None
    scratch = torch.UntypedStorage(12345, device="cpu")
    words, address = list(_words(scratch, 0, 10)), scratch.data_ptr()
    start = words.index(address) if address in words[:5] else None
    # torch's own allocator has the address as its owner too. The device and the size follow.
    fits = start is not None and address in words[start + 1 : start + 3] and words[start + 4] == 12345
    if not fits:
        warnings.warn(
            f"torch {torch.__version__} lays out storages anew, so {_LOST}.", RuntimeWarning, stacklevel=1
        )
    return start if fits else None


class WeakStorage:
    """A weak reference to a storage. No other storage gets its ``address`` while it exists."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        _WEAK.require()
        self._reference = StorageWeakRef(storage)
        self.address: int = self._reference.cdata

    def __call__(self) -> torch.UntypedStorage | None:
        storage: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(self.address)
        return storage
