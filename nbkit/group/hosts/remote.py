"""The kernel's link to a rank on another host."""

import contextlib
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from nbkit.group.hosts import handshake
from nbkit.group.protocol.wire import Channel, Message


class RemoteRank:
    def __init__(self, connection: socket.socket, hello: dict[str, Any]) -> None:
        self.hello = hello
        self.address: str = connection.getpeername()[0]
        self.host: str = hello["host"]
        self.device = "cpu"
        self.channel = Channel(connection)
        self._ended = threading.Event()
        handshake.keep_watch(connection)

    def listen(self, receive: Callable[[Message], None]) -> None:
        # The node sends a pulse, so this catches a frozen host, whose TCP stack may still answer.
        limit = struct.pack("ll", int(handshake.SILENCE_S), 0)
        self.channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        threading.Thread(target=self._read, args=(receive,), name="nbkit-link", daemon=True).start()

    def call(self, pieces: list[Any]) -> None:
        self.channel.write(pieces)

    control = call

    def dismiss(self) -> None:
        self.channel.send("dismiss")

    def kill(self) -> None:
        # From a thread: a signal handler calls this, perhaps in the middle of a message on this channel.
        with contextlib.suppress(RuntimeError):  # none starts at exit, where hanging up does the same
            threading.Thread(target=self.channel.send, args=("kill",), daemon=True).start()

    def wait(self, timeout: float) -> bool:
        return self._ended.wait(timeout)

    def release(self) -> None:
        self.channel.close()

    def _read(self, receive: Callable[[Message], None]) -> None:
        message: Message = ()
        with contextlib.suppress(EOFError, OSError):
            while (message := self.channel.receive())[0] != "exit":
                if message[0] != "pulse":
                    receive(message)
                message = ()
        if not message:
            self.channel.close()  # frees a thread that is blocked in sending to it
        receive(message or ("exit", None, ""))
        self._ended.set()
