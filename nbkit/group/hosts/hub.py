"""One transfer for each host: a large job goes to the host's first relay, which hands it to the others."""

import contextlib
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from nbkit.group.hosts import handshake
from nbkit.group.hosts.remote import RemoteRank
from nbkit.group.protocol.link import RankLinks
from nbkit.group.protocol.messages import Forward, ToRank, Work
from nbkit.group.protocol.sealed import SealedFile
from nbkit.group.protocol.tls import HANDSHAKE_S
from nbkit.group.protocol.wire import Channel, encode


class RemoteLinks(RankLinks):
    """The kernel's links to launched ranks, which send a large job to each host only once.

    A rank that has not reached its hub, as in another container, is sent its own copy.
    """

    links: Sequence[RemoteRank]

    def start_again(self) -> bool:
        if any(link.lost or not link.wait(0) for link in self.links):
            return False
        for link in self.links:
            assert link.start
            link.start_rank(link.start)
        return True

    def send(self, ranks: Sequence[int], message: ToRank) -> None:
        pieces = encode(message)
        large = isinstance(pieces[-1], SealedFile)
        by_hub: dict[RemoteRank, list[int]] = {}
        for rank in ranks:
            by_hub.setdefault(self.links[rank].route if large else self.links[rank], []).append(rank)
        for hub, sharers in by_hub.items():
            if len(sharers) > 1 and isinstance(message, Work):
                for rank in sharers:
                    self.links[rank].forwarded = pieces
                hub.channel.post(encode(Forward(sharers, message)))
            else:
                for rank in sharers:
                    self.links[rank].send(message, pieces)


class Hub:
    """Forwards jobs from a host's first relay to the others. It listens only until they have all come."""

    def __init__(self, name: str, peers: int, secret: str) -> None:
        self._channels: dict[int, Channel[Any]] = {}
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0{name}")
        listener.listen(peers)
        listener.settimeout(HANDSHAKE_S)
        threading.Thread(target=self._admit, args=(listener, peers, secret), daemon=True).start()

    def forward(self, message: Forward) -> None:
        pieces = encode(message.work)
        for rank in self._channels.keys() & message.ranks:
            self._channels[rank].post(pieces)

    def _admit(self, listener: socket.socket, peers: int, secret: str) -> None:
        with listener, contextlib.suppress(TimeoutError):
            while len(self._channels) < peers:
                connection, _ = listener.accept()
                try:
                    handshake.prove(connection, secret, as_server=True)
                    self._channels[handshake.read_note(connection)["rank"]] = Channel(connection)
                    handshake.send_note(connection, {})
                except (handshake.Refused, OSError):
                    connection.close()


def follow_hub(
    name: str, rank: int, secret: str, reached: Callable[[], None], take: Callable[[Work], None]
) -> None:
    """Connect to the host's first relay, and pass on the jobs that it forwards."""
    with (
        socket.socket(socket.AF_UNIX) as connection,
        contextlib.suppress(handshake.Refused, EOFError, OSError),
    ):
        for _ in range(100):  # the hub is told its place at the same moment
            if connection.connect_ex(f"\0{name}") == 0:
                break
            threading.Event().wait(0.05)
        handshake.prove(connection, secret, as_server=False)
        handshake.send_note(connection, {"rank": rank})
        handshake.read_note(connection)
        reached()
        channel = Channel[Work](connection)
        while True:
            take(channel.receive())
