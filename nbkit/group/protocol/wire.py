"""Messages over a stream socket. A sealed file goes as its descriptor, or to another host as its bytes."""

import contextlib
import errno
import itertools
import math
import os
import pickle
import socket
import struct
import threading
import time
import typing
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from nbkit.display import format_bytes
from nbkit.group.protocol.deltas import NamespaceDelta
from nbkit.group.protocol.jobs import Job
from nbkit.group.protocol.messages import Message, Work
from nbkit.group.protocol.payload import HUGE_BYTES, room
from nbkit.group.protocol.sealed import SealedFile, attachments
from nbkit.group.protocol.tls import TlsSocket

LARGEST_FRAME = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_KINDS = (*typing.get_args(Message), *typing.get_args(Job), NamespaceDelta)
_TAGS = {kind: tag for tag, kind in enumerate(_KINDS)}
_HEADER = struct.Struct("<QQQ")  # bytes of pickle, number of raw buffers, number of sealed files
_SIZE = struct.Struct("<Q")  # of each raw buffer, and then of each file
_FIRST_READ = 512  # shorter messages are padded to this, so that most take one system call to read
_SLICE = 1 << 20  # progress is noted after each
_STALL_S = 1.0

Incoming = TypeVar("Incoming", bound=Message)


class BadFrame(ConnectionError):
    """The peer has sent something that is no message, or too large. Nothing after it can be read."""


def _fitting(size: int) -> int:
    if size > LARGEST_FRAME:
        raise BadFrame(
            f"A message of {format_bytes(size)} exceeds this host's {format_bytes(LARGEST_FRAME)} of memory. "
            "Send less, or read it from a file."
        )
    return size


def _flattened(record: Any) -> list[Any]:
    """A record as a tag and bare fields, since pickle is slow to look a class up."""
    fields = [_TAGS[type(record)], *vars(record).values()]
    if type(record) is Work:
        fields[2:4] = _flattened(record.job), list(map(_flattened, record.deltas))
    return fields


def _rebuilt(fields: list[Any]) -> Any:
    record = _KINDS[fields[0]](*fields[1:])
    if type(record) is Work:
        record.job, record.deltas = _rebuilt(fields[2]), list(map(_rebuilt, fields[3]))
    return record


def encode(message: Message) -> list[Any]:
    """The pieces to write for a message; encode once to send to many."""
    buffers: list[pickle.PickleBuffer] = []
    files = attachments.files = []
    data = pickle.dumps(_flattened(message), 5, buffer_callback=buffers.append)
    attachments.files = []
    if not (buffers or files):
        return [(_HEADER.pack(len(data), 0, 0) + data).ljust(_FIRST_READ)]
    raw = list(map(pickle.PickleBuffer.raw, buffers))
    sizes = b"".join(map(_SIZE.pack, [*map(len, raw), *(file.size for file in files)]))
    return [(_HEADER.pack(len(data), len(raw), len(files)) + sizes + data).ljust(_FIRST_READ), *raw, *files]


class Channel(Generic[Incoming]):
    """One end of a connection to a trusted peer. One thread receives, and any may ``send`` or ``post``.

    A lost peer is no error in either of those: the receiving thread reports it.
    """

    def __init__(self, connection: socket.socket | TlsSocket) -> None:
        self.socket: Any = connection
        self._is_local = connection.family == socket.AF_UNIX
        self._receiving = False
        self._backlog: deque[Any] = deque()
        self._moved_at = -math.inf
        self._sending = threading.Lock()
        close_in_forks(connection)

    @property
    def transferring(self) -> bool:
        """Whether a long message is half read, or the peer is steadily taking one that was posted."""
        return self._receiving or bool(self._backlog and time.monotonic() < self._moved_at + _STALL_S)

    @property
    def backlog(self) -> int:
        """How many of the pieces that were posted wait for room."""
        return len(self._backlog)

    def send(self, message: Message) -> None:
        """Write a message, waiting for room. Ranks use this, so that a flood slows them down."""
        pieces = encode(message)
        with self._sending:
            try:
                self.socket.sendall(pieces[0])
                for piece in pieces[1:]:
                    self._write(piece)
            except OSError:
                return

    def post(self, pieces: list[Any]) -> None:
        """Write what there is room for, and queue the rest. The owner does, so that no rank stalls it."""
        with self._sending:
            if self._backlog:
                self._backlog.extend(pieces)
                return
            for index, piece in enumerate(pieces):
                if type(piece) is SealedFile:
                    return self._queue(pieces[index:])
                try:
                    written = self.socket.send(piece, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    written = 0
                except OSError:
                    return
                if written < len(piece):
                    return self._queue([memoryview(piece)[written:], *pieces[index + 1 :]])

    def _queue(self, pieces: list[Any]) -> None:
        self._backlog.extend(pieces)
        threading.Thread(target=self._write_backlog, name="nbkit-writer", daemon=True).start()

    def _write(self, piece: Any) -> None:
        if type(piece) is SealedFile and self._is_local:
            return self._pass_descriptor(piece.descriptor)
        view = memoryview(piece.map() if type(piece) is SealedFile else piece)
        for start in range(0, len(view), _SLICE):
            self.socket.sendall(view[start : start + _SLICE])
            self._moved_at = time.monotonic()

    def _pass_descriptor(self, descriptor: int | None) -> None:
        while True:
            try:
                socket.send_fds(self.socket, [b"."], [] if descriptor is None else [descriptor])
                return
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:  # too many are on their way, until peers take some
                    raise
                time.sleep(0.01)

    def _write_backlog(self) -> None:
        more = True
        while more:
            with contextlib.suppress(OSError):
                self._write(self._backlog[0])
            with self._sending:  # a post that still sees a backlog starts no thread, and counts on this one
                self._backlog.popleft()
                more = bool(self._backlog)

    def receive(self) -> Incoming:
        """The next message. Raises EOFError or OSError once the peer is gone or makes no sense."""
        data = self._extended(self.socket.recv(_FIRST_READ, socket.MSG_WAITALL), _FIRST_READ)
        size, count, file_count = _HEADER.unpack_from(data)
        start = _HEADER.size + _SIZE.size * (count + file_count)
        if start == _HEADER.size and start + size <= _FIRST_READ:  # as most are
            return self._decoded(data[start:], [])
        self._receiving = True
        try:
            body = memoryview(self._extended(data, _fitting(start + size)))
            lengths = [length for (length,) in _SIZE.iter_unpack(body[_HEADER.size : start])]
            _fitting(start + size + sum(lengths))
            buffers = [self._fill(room(length)) for length in lengths[:count]]
            attachments.files = [self._receive_file(length) for length in lengths[count:]]
        finally:
            self._receiving = False
        return self._decoded(body[start:], buffers)

    def _decoded(self, data: Any, buffers: list[Any]) -> Incoming:
        try:
            message: Incoming = _rebuilt(pickle.loads(data, buffers=buffers))
        except Exception as error:
            raise BadFrame(f"A message could not be read: {error!r}") from error
        finally:
            attachments.files = []
        return message

    def _receive_file(self, size: int) -> SealedFile:
        if not self._is_local:
            return SealedFile.of(self._slices(size), size)
        byte, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not byte:
            raise EOFError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return SealedFile(descriptors[0] if descriptors else None, size)

    def _slices(self, size: int) -> Iterator[tuple[int, memoryview]]:
        space = memoryview(bytearray(min(size, _SLICE)))
        for start in range(0, size, _SLICE):
            yield start, self._fill(space[: size - start])

    def close(self) -> None:
        hang_up(self.socket)

    def _extended(self, start: Any, size: int) -> Any:
        """What has been read, and as much more as makes ``size`` bytes."""
        if len(start) >= size:
            return start
        whole = memoryview(room(size) if size >= HUGE_BYTES else bytearray(size)).cast("B")
        whole[: len(start)] = start
        self._fill(whole[len(start) :])
        return whole

    def _fill(self, buffer: Any) -> Any:
        view = memoryview(buffer).cast("B") if len(buffer) else memoryview(b"")
        while view.nbytes:
            count = self.socket.recv_into(view, 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            view = view[count:]
        return buffer


def hang_up(connection: socket.socket | TlsSocket) -> None:
    """Close a socket so that its peer, and any thread blocked on it, notice at once."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


_private_sockets: weakref.WeakSet[socket.socket | TlsSocket] = weakref.WeakSet()


def close_in_forks(connection: socket.socket | TlsSocket) -> None:
    """Keep a socket from forked children, such as DataLoader workers, where it would hide our death."""
    _private_sockets.add(connection)


def _close_private_sockets() -> None:
    for connection in list(_private_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_private_sockets)


class PendingReplies:
    """Pairs answers with the questions that wait for them. Both the owner and the ranks ask questions."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, tuple[object, Future[Any]]] = {}

    @contextmanager
    def open(self, topic: object) -> Iterator[tuple[int, Future[Any]]]:
        """A number to send with a question, and the future that its answer will fill."""
        number = next(self._numbers)
        future: Future[Any] = Future()
        self._open[number] = topic, future
        try:
            yield number, future
        finally:
            del self._open[number]

    def answer(self, number: int, value: Any) -> None:
        """Fill a request's future. An answer that nobody waits for any more is dropped."""
        if request := self._open.get(number):
            with suppress(InvalidStateError):
                request[1].set_result(value)

    def answer_all(self, value: Any) -> None:
        for number in list(self._open):
            self.answer(number, value)

    def waiting(self, kind: type) -> list[int]:
        """The numbers of the unanswered requests whose topic is of a kind."""
        return [
            n
            for n, (topic, future) in list(self._open.items())
            if isinstance(topic, kind) and not future.done()
        ]
