"""The kernel's link to a rank on another host."""

import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from nbkit.group.hosts import handshake
from nbkit.group.protocol.messages import Exit, FromRank, Pulse, Text, ToRank
from nbkit.group.protocol.wire import BadFrame, Channel


class RemoteRank:
    """The ``Link`` to a node's relay. ``hello`` is what the node said of itself on joining."""

    def __init__(self, connection: socket.socket, hello: dict[str, Any]) -> None:
        self.hello = hello
        self.address: str = connection.getpeername()[0]
        self.host: str = hello["host"]
        self.device = "cpu"
        self.channel = Channel[FromRank | Pulse](connection)
        self._ended = threading.Event()
        handshake.keep_watch(connection)

    def listen(self, receive: Callable[[FromRank], None]) -> None:
        # The node sends a pulse, so this catches a frozen host, whose TCP stack may still answer.
        limit = struct.pack("ll", int(handshake.SILENCE_S), 0)
        self.channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        threading.Thread(target=self._read, args=(receive,), name="nbkit-link", daemon=True).start()

    @property
    def transferring(self) -> bool:
        return self.channel.transferring

    def send(self, message: ToRank, pieces: list[Any]) -> None:
        self.channel.post(pieces)

    def wait(self, timeout: float) -> bool:
        return self._ended.wait(timeout)

    def release(self) -> None:
        self.channel.close()

    def _read(self, receive: Callable[[FromRank], None]) -> None:
        try:
            while not isinstance(message := self.channel.receive(), Exit):
                if not isinstance(message, Pulse):
                    receive(message)
                del message
        except (EOFError, OSError) as error:
            if isinstance(error, BadFrame):
                receive(Text("stderr", f"nbkit gave this rank up. {error}\n"))
            self.channel.close()  # frees the thread that may be writing to it
            message = Exit(None)
        receive(message)
        self._ended.set()
