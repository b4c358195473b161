"""A storage over memory that torch did not allocate, which can be resized all the same."""

import ctypes
import functools
import warnings
from typing import Any

import torch

from nbkit._torch.internals import needs

_LOST = "each rank gets a copy of its own of large tensors"
_STORAGE = needs("torch", "UntypedStorage._cdata", lost=_LOST)
_POINTER_WORDS = 3  # of a C++ DataPtr: the address, and its owner with the owner's deleter


def resizable_storage(memory: Any) -> torch.UntypedStorage:
    """A storage that keeps a writable buffer alive and uses it, until it is resized and so gets its own.

    ``resize_``, ``out=`` and FSDP all refuse one that ``frombuffer`` made. So an ordinary storage, whose own
    pages are never touched, trades memory with that. Where that cannot be done, it gets a copy.
    """
    borrowed = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    storage: Any = torch.UntypedStorage(borrowed.nbytes(), device="cpu")
    # Not _swap_data_ptr_, which also trades the mark of being resizable.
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
    """The word of a C++ storage at which its DataPtr begins, found on a scratch one."""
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
