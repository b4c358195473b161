"""The kernel's link to a rank on another host."""

import ssl
import threading
from collections.abc import Callable
from typing import Any

from nbkit.group.protocol import tls
from nbkit.group.protocol.messages import Attached, Done, Exit, FromRank, Heartbeat, Start, Text, ToRank
from nbkit.group.protocol.wire import BadFrame, Channel


class RemoteRank:
    """The ``Link`` to a node's relay. ``hello`` is what the node said of itself on joining."""

    def __init__(self, connection: tls.TlsSocket, hello: dict[str, Any]) -> None:
        self.hello = hello
        self.address: str = connection.getpeername()[0]
        self.host: str = hello["host"]
        self.device = "cpu"
        self.channel = Channel[FromRank | Attached | Heartbeat](connection)
        self.neighbours: list[RemoteRank] = [self]
        """The ranks on its host. The first is their hub."""
        self.forwarded: list[Any] | None = None
        """A job that went through the hub and is not done yet, to be sent again if that is lost."""
        self.start: Start | None = None
        self.lost = False
        """Whether the relay is gone too, and not only its rank."""
        self._attached = self._gone = False
        self._ended = threading.Event()

    def start_rank(self, start: Start) -> None:
        self.start, self._gone = start, False
        self._ended.clear()
        self.channel.send(start)

    def listen(self, receive: Callable[[FromRank], None]) -> None:
        # The node sends a pulse, so this catches a frozen host, whose TCP stack may still answer.
        self.channel.socket.settimeout(tls.SILENCE_S)
        threading.Thread(target=self._read, args=(receive,), name="nbkit-link", daemon=True).start()

    @property
    def transferring(self) -> bool:
        return self.channel.transferring or bool(self.forwarded and self.route.channel.transferring)

    @property
    def route(self) -> "RemoteRank":
        """The link by which a large job should come."""
        return self.neighbours[0] if self._attached and not self.neighbours[0]._gone else self

    def send(self, message: ToRank, pieces: list[Any]) -> None:
        self.channel.post(pieces)

    def wait(self, timeout: float) -> bool:
        return self._ended.wait(timeout)

    def release(self) -> None:
        self.channel.close()

    def _read(self, receive: Callable[[FromRank], None]) -> None:
        try:
            while not isinstance(message := self.channel.receive(), Exit):
                if isinstance(message, Done):
                    self.forwarded = None
                if isinstance(message, Attached):
                    self._attached = True
                elif not isinstance(message, Heartbeat):
                    receive(message)
                del message
        except (EOFError, OSError) as error:
            if isinstance(error, BadFrame):
                receive(Text("stderr", f"nbkit gave this rank up. {error}\n"))
            elif isinstance(error, ssl.SSLError):
                receive(
                    Text("stderr", f"nbkit gave this rank up, as TLS found a fault in its link: {error}\n")
                )
            self.channel.close()  # frees the thread that may be writing to it
            message, self.lost = Exit(None), True
        self._gone, self.forwarded = True, None
        receive(message)  # which waits for a job that is being routed at this moment
        for other in self.neighbours if self is self.neighbours[0] else ():
            if pieces := other.forwarded:
                other.channel.post(pieces)  # a relay drops a job that it has had already
        self._ended.set()
