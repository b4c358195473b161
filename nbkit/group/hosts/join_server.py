"""The port on which the kernel waits for its ranks. It is open only until they have all joined."""

import contextlib
import select
import socket
import threading
from typing import Self

from nbkit.group.hosts import handshake
from nbkit.group.hosts.remote import RemoteRank
from nbkit.group.protocol.wire import close_in_forks, hang_up


class JoinServer:
    """Admits nodes that have the group's key and the kernel's versions, up to the group's size."""

    def __init__(self, address: str, size: int) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=1024)
        close_in_forks(self._listener)
        self.join_file = handshake.JoinFile(address, self._listener.getsockname()[1])
        self.refusal: str | None = None
        """Why a node that knew the secret was turned away."""
        self._size = size
        self._joined: list[RemoteRank] = []
        self._lock = threading.Lock()
        self._open = True
        threading.Thread(target=self._accept, name="nbkit-lobby", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._lock:
            self._open = False
        hang_up(self._listener)
        for rank in self._joined if failure else ():
            rank.release()

    def joined(self) -> list[RemoteRank]:
        """The ranks that have joined and are still there.

        A waiting node is silent, so readable means gone.
        """
        with self._lock:
            poller = select.poll()
            for rank in self._joined:
                poller.register(rank.channel.socket, select.POLLIN)
            gone = {descriptor for descriptor, _ in poller.poll(0)}
            for rank in [rank for rank in self._joined if rank.channel.socket.fileno() in gone]:
                self._joined.remove(rank)
                rank.release()
            return list(self._joined)

    def _accept(self) -> None:
        while self._open:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                threading.Event().wait(0.05)  # closed, or out of descriptors for the moment
                continue
            # A thread each, so that a silent stranger delays nobody.
            threading.Thread(target=self._admit, args=(connection,), daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        with (
            contextlib.suppress(handshake.Refused, OSError, ValueError),
            contextlib.ExitStack() as unless_admitted,
        ):
            secured = unless_admitted.enter_context(
                self.join_file.identity.secure(connection, as_server=True)
            )
            hello = handshake.read_note(secured)
            with self._lock:
                refusal = self._objection(hello["host"], hello["versions"])
                handshake.send_note(secured, {"refusal": refusal})
                if refusal:
                    self.refusal = refusal
                else:
                    self._joined.append(RemoteRank(secured, hello))
                    unless_admitted.pop_all()

    def _objection(self, host: str, theirs: dict[str, str]) -> str | None:
        if mismatch := handshake.mismatch(host, theirs):
            return mismatch
        if len(self._joined) >= self._size or not self._open:
            return f"More than {self._size} ranks were started. Make the launcher's count match nprocs."
        return None
