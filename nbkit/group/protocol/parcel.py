"""A user's value in transit."""

import ctypes
import pickle
from dataclasses import dataclass
from typing import Any

import torch


def memory_of(tensor: torch.Tensor) -> Any:
    """A CPU tensor's storage as a buffer that keeps it alive as ``.storage``.

    ``Tensor.numpy()`` would do, but it leaves the storage unresizable for good.
    """
    storage = tensor.untyped_storage()
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.storage = storage
    return memory


@dataclass
class Parcel:
    """A user's value, pickled apart from its message so that a failure to load it cannot break the stream."""

    data: bytes
    buffers: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.data, [pickle.PickleBuffer(buffer) for buffer in self.buffers])

    def load(self) -> Any:
        """The value. This lets go of the buffers, which would keep a tensor that has moved to a GPU."""
        buffers, self.buffers = self.buffers, []
        return pickle.loads(self.data, buffers=buffers)

    def freeze(self) -> None:
        """Copy the buffers, which until then are the very memory of the value's tensors and arrays."""
        self.buffers = [bytearray(pickle.PickleBuffer(buffer).raw()) for buffer in self.buffers]
