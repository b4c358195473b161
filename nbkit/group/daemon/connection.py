"""A kernel's connection to a daemon."""

import contextlib
import contextvars
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nbkit.errors import GroupError
from nbkit.group.daemon import requests
from nbkit.group.daemon.records import MODULE, GroupRecord, records
from nbkit.group.hosts import handshake
from nbkit.group.protocol.messages import Envelope
from nbkit.group.protocol.wire import Channel, PendingReplies, encode

_SHOWN_WITHIN_S = 0.5  # from the arrival of news until a front end has it


class ConnectionLost(GroupError):
    """The daemon has ended."""


class Connection:
    """Two sockets to a daemon, one for requests and one for notifications. Any thread may ``call``."""

    def __init__(self, record: GroupRecord, connection: socket.socket, news: socket.socket) -> None:
        self.record, self.is_down = record, False
        self.context = contextvars.copy_context()
        """The context in which the daemon's prints are shown.

        It tells ipykernel which cell they belong to.
        """
        self._requests, self._news = Channel[Envelope](connection), Channel[Envelope](news)
        self._replies = PendingReplies()
        self._serial, self._unseen = 0, threading.Event()
        _in_thread(self._take_replies)

    @classmethod
    def to_new(cls, name: str) -> "Connection":
        """Start a daemon, and connect to it."""
        ours, theirs = socket.socketpair()
        with theirs:
            subprocess.run(
                [sys.executable, "-m", MODULE, name, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                check=False,
            )
        try:
            pid, news = _news_socket(ours)
            record, *_ = rivals = records(name)
        except (EOFError, ValueError):
            ours.close()
            raise GroupError(
                "The process that keeps a lingering group could not start. Check that NBKIT_RUNTIME_DIR, or "
                "else the temporary folder, can be written and can hold a socket."
            ) from None
        except BaseException:
            ours.close()  # which ends a daemon that has no ranks
            raise
        made = cls(next(each for each in rivals if each.pid == pid), ours, news)
        if record.pid != pid:
            made.close()
            raise taken(record)
        return made

    @classmethod
    def to(cls, record: GroupRecord) -> "Connection":
        connection, reply = record.call("attach")
        if theirs := reply.get("versions"):
            name, ours = next((n, v) for n, v in handshake.versions().items() if theirs.get(n) != v)
            refusal = f"was started with {name} {theirs.get(name)}, and this is {ours}. Attach from the "
            refusal += "environment that started it."
        elif reply["kernel"]:
            refusal = f"is attached to process {reply['kernel']}. Shut that kernel down, and attach again."
        else:
            return cls(record, connection, _news_socket(connection)[1])
        connection.close()
        raise GroupError(f"The group {record.name!r} {refusal} {record.way_out}")

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the daemon, and return its result."""
        with self._replies.open(request := requests.MethodCall(method, args)) as (number, reply):
            if not self.is_down:
                self._requests.post(encode(Envelope(number, request)))
                if not isinstance(value := reply.result(), BaseException):
                    return value
                if not self.is_down:
                    raise value
        raise ConnectionLost(f"The process that kept the group {self.record.name!r} has ended.")

    def listen(
        self, receive: Callable[[requests.Notified], None], down: Callable[[], None], serial: int
    ) -> None:
        """Pass on the notifications after ``serial`` from a thread, and call ``down`` after the last."""
        self._serial = serial
        self._unseen.set()
        _in_thread(self._take_news, receive, down)
        _in_thread(self._acknowledge)

    def close(self) -> None:
        self._requests.close()
        self._news.close()

    def _take_replies(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._replies.answer(*vars(self._requests.receive()).values())
        self.is_down = True
        self._replies.answer_all(EOFError())

    def _take_news(self, receive: Callable[[requests.Notified], None], down: Callable[[], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                envelope = self._news.receive()
                self._serial = envelope.number or self._serial
                if isinstance(envelope.content, requests.Notified):
                    receive(envelope.content)
                else:
                    self.context.copy().run(print, envelope.content.text, end="", flush=True)
                self._unseen.set()
                del envelope
        self.is_down = True
        self._unseen.set()
        self.close()
        down()

    def _acknowledge(self) -> None:
        with contextlib.suppress(ConnectionLost):
            while self._unseen.wait():
                self._unseen.clear()
                serial = self._serial
                time.sleep(0 if self.is_down else _SHOWN_WITHIN_S)
                self.call("mark_seen", serial, False)

    def leave(self) -> None:
        """Disconnect, after marking the output of ended calls as shown.

        A running call's is replayed later.
        """
        with contextlib.suppress(GroupError):
            self.call("mark_seen", self._serial, True)
        self.close()


def taken(record: GroupRecord) -> GroupError:
    return GroupError(
        f"A group called {record.name!r} lingers, so nothing was started. Get it back with "
        f"nbkit.attach({record.name!r}), or start under another name=. {record.way_out}"
    )


def _news_socket(connection: socket.socket) -> tuple[int, socket.socket]:
    """Receive the daemon's process id, and the socket for its notifications."""
    pid, descriptors, _, _ = socket.recv_fds(connection, 16, 1)
    if not descriptors:
        raise EOFError
    os.set_inheritable(descriptors[0], False)
    return int(pid), socket.socket(fileno=descriptors[0])


def _in_thread(function: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=function, args=args, name="nbkit-line", daemon=True).start()
