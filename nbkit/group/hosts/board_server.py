"""Keeping the board of a group that a launcher started, in the relay of rank 0.

The kernel could keep it too, but every step would then wait whenever the notebook is busy.
"""

import contextlib
import socket
import threading
from typing import NamedTuple

from nbkit.group.protocol import tls
from nbkit.group.protocol.board import COLUMNS, Ballot, Row
from nbkit.group.protocol.messages import BoardUpdate, LateRows
from nbkit.group.protocol.wire import Channel

_LONGEST_WAIT_S = 0.02  # for the last peer, before a rank is told who is late
_EMPTY_ROW = (0,) * COLUMNS


class _OpenBallot(NamedTuple):
    """A step that some ranks wait for."""

    late: set[int]
    complete: threading.Event


class BoardServer:
    """Serves each rank on a thread of its own, for as long as the listener is open."""

    def __init__(self, listener: socket.socket, identity: tls.Identity) -> None:
        self._identity = identity
        self._rows: dict[int, Row] = {}
        self._open: dict[Ballot, _OpenBallot] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, args=(listener,), name="nbkit-board", daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with (
            contextlib.suppress(EOFError, OSError),
            self._identity.secure(connection, as_server=True) as secured,
        ):
            channel = Channel[BoardUpdate](secured)
            while True:
                update = channel.receive()
                self._post(update.rank, memoryview(update.row).cast("q"))
                if update.ballot is not None:
                    channel.send(LateRows(self._wait(Ballot(*update.ballot))))

    def _post(self, rank: int, row: Row) -> None:
        with self._lock:
            self._rows[rank] = row
            if not any(row):  # a new rank, after a restart, whose calls are numbered from the start again
                self._open.clear()
            for ballot, (late, complete) in list(self._open.items()):
                if rank in late and ballot.is_reached_by(row):
                    late.remove(rank)
                    if not late:
                        complete.set()
                        del self._open[ballot]

    def _wait(self, ballot: Ballot) -> dict[int, list[int]]:
        with self._lock:
            if ballot not in self._open:
                rows = ((peer, self._rows.get(peer, _EMPTY_ROW)) for peer in ballot.peers)
                if not (late := {peer for peer, row in rows if not ballot.is_reached_by(row)}):
                    return {}
                self._open = {other: each for other, each in self._open.items() if other.call == ballot.call}
                self._open[ballot] = _OpenBallot(late, threading.Event())
            late, complete = self._open[ballot]
        complete.wait(_LONGEST_WAIT_S)
        with self._lock:
            return {peer: list(self._rows.get(peer, _EMPTY_ROW)) for peer in late}
