"""Messages over a stream socket. Tensor memory goes from storage to socket to storage, uncopied."""

import contextlib
import ctypes
import mmap
import os
import pickle
import socket
import struct
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch

Message = tuple[Any, ...]
_HEADER = struct.Struct("<QQ")  # bytes of pickle, number of raw buffers
_SIZE = struct.Struct("<Q")  # of each raw buffer
_FIRST_READ = 512  # shorter messages are padded to this, so that most take one system call to read
_HUGE_BYTES = 1 << 22  # from here on, faulting pages in one by one takes longer than the transfer
_libc = ctypes.CDLL(None)


def memory_of(tensor: torch.Tensor) -> Any:
    """A CPU tensor's storage as a buffer that keeps it alive as ``.storage``.

    ``Tensor.numpy()`` would do, but it leaves the storage unresizable for good.
    """
    storage = tensor.untyped_storage()
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.storage = storage
    return memory


def _room(size: int) -> Any:
    """New tensor memory. Where Linux allows it a large piece gets huge pages, as numpy's arrays do."""
    memory = memory_of(torch.empty(size, dtype=torch.uint8, device="cpu"))
    if size >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -ctypes.addressof(memory) % mmap.PAGESIZE
        _libc.madvise(ctypes.byref(memory, skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE)
    return memory


@dataclass
class Parcel:
    """A user's value, pickled apart from its message so that a failure to load it cannot break the stream."""

    data: bytes
    buffers: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.data, [pickle.PickleBuffer(buffer) for buffer in self.buffers])

    def load(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)


def encode(message: Message) -> list[Any]:
    """The pieces to write for a message; encode once to send to many."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, 5, buffer_callback=buffers.append)
    raw = list(map(pickle.PickleBuffer.raw, buffers))
    sizes = b"".join(map(_SIZE.pack, map(len, raw)))
    return [(_HEADER.pack(len(data), len(raw)) + sizes + data).ljust(_FIRST_READ), *raw]


class Channel:
    """One end of a connection to a trusted peer. Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()
        close_in_forks(connection)

    def send(self, *message: Any) -> None:
        self.write(encode(message))

    def write(self, pieces: list[Any]) -> None:
        """Send an encoded message. A lost peer is not an error here: the receiving thread reports it."""
        with self._sending:
            try:
                for piece in pieces:
                    self.socket.sendall(piece)
            except OSError:
                return

    def receive(self) -> Message:
        """The next message. Raises EOFError or OSError once the peer is gone."""
        data = self._extended(self.socket.recv(_FIRST_READ, socket.MSG_WAITALL), _FIRST_READ)
        size, count = _HEADER.unpack_from(data)
        start = _HEADER.size + _SIZE.size * count
        body, buffers = memoryview(self._extended(data, start + size)), []
        for (length,) in _SIZE.iter_unpack(body[_HEADER.size : start]):
            buffers.append(self._fill(_room(length)))
        message: Message = pickle.loads(body[start:], buffers=buffers)
        return message

    def close(self) -> None:
        hang_up(self.socket)

    def _extended(self, start: bytes | bytearray, size: int) -> bytes | bytearray:
        """What has been read, and as much more as makes ``size`` bytes."""
        if len(start) >= size:
            return start
        whole = bytearray(size)
        whole[: len(start)] = start
        self._fill(memoryview(whole)[len(start) :])
        return whole

    def _fill(self, buffer: Any) -> Any:
        view = memoryview(buffer).cast("B") if len(buffer) else memoryview(b"")
        while view.nbytes:
            count = self.socket.recv_into(view, 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            view = view[count:]
        return buffer


def hang_up(connection: socket.socket) -> None:
    """Close a socket so that its peer, and any thread blocked on it, notice at once."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


_private_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_forks(connection: socket.socket) -> None:
    """Keep a socket from forked children, such as DataLoader workers, where it would hide our death."""
    _private_sockets.add(connection)


def _close_private_sockets() -> None:
    for connection in list(_private_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_private_sockets)
