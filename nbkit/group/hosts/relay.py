"""``python -m nbkit join``: on a node, start one rank and relay between it and the kernel.

The relay is the rank's parent, so it can report a crash, with its signal and last words.
"""

import contextlib
import os
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nbkit.distributed import get_rank
from nbkit.distributed.addresses import interface_of
from nbkit.group.hosts import handshake, placement
from nbkit.group.hosts.board_server import BoardServer
from nbkit.group.hosts.hub import Hub, follow_hub
from nbkit.group.hosts.process import LocalRank
from nbkit.group.protocol import sealed, tls
from nbkit.group.protocol.link import EXIT_GRACE_S
from nbkit.group.protocol.messages import Attached, Forward, Heartbeat, Start, ToRank, Work
from nbkit.group.protocol.wire import Channel, close_in_forks, encode
from nbkit.group.snapshot.store import SnapshotStore

_HEARTBEAT_S = 4.0


def join(path: Path, nprocs: int = 1) -> int:
    """Serve ``nprocs`` ranks until the kernel closes the group or is lost. Returns an exit status."""
    try:
        join_file = handshake.JoinFile.read(path)
        with ThreadPoolExecutor(nprocs) as pool:
            return max(pool.map(_serve, [join_file] * nprocs))
    except handshake.Refused as refusal:
        print(f"nbkit join on {socket.gethostname()}: {refusal}", file=sys.stderr)
        return 1


def _connect(join_file: handshake.JoinFile) -> tuple[tls.TlsSocket, socket.socket]:
    """The link to the kernel, and a listener for the board, in case this turns out to be rank 0's relay."""
    where = f"{join_file.address} port {join_file.port}"
    try:
        connection = socket.create_connection((join_file.address, join_file.port), tls.HANDSHAKE_S)
        listener = socket.create_server(
            (connection.getsockname()[0], 0), family=connection.family, backlog=1024
        )
        secured = join_file.identity.secure(connection, as_server=False)
        hello: dict[str, Any] = {
            "versions": handshake.versions(),
            "host": socket.gethostname(),
            "launcher_rank": get_rank(),
            "nodes": os.environ.get("SLURM_STEP_NODELIST"),
            "cards": placement.visible_cards(),
            "cores": sum(1 << core for core in placement.allowed_cores()),
            "port": placement.free_port(),
            "board": listener.getsockname()[:2],
        }
        handshake.send_note(secured, hello)
        if refusal := handshake.read_note(secured)["refusal"]:
            raise handshake.Refused(refusal)
    except ssl.SSLError as error:
        raise handshake.Refused(
            f"What answers at {where} did not prove this group's key ({error}). The join file may belong to "
            "an earlier group."
        ) from None
    except OSError as error:
        raise handshake.Refused(
            f"Cannot reach the kernel at {where}: {error}. "
            "Pass nbkit.start an address= that this host can reach."
        ) from None
    return secured, listener


def _serve(join_file: handshake.JoinFile) -> int:
    connection, listener = _connect(join_file)
    kernel = Channel[ToRank | Start | Forward](connection)
    try:
        start = kernel.receive()
    except (EOFError, OSError):
        raise handshake.Refused("The kernel gave up before all ranks had joined.") from None
    assert isinstance(start, Start)
    if start.place.rank == 0:
        close_in_forks(listener)
        BoardServer(listener, join_file.identity)
    else:
        listener.close()
    done = threading.Event()
    for duty in (_heartbeat, _watch):
        threading.Thread(target=duty, args=(kernel, done), daemon=True).start()
    place, deliver = start.place, _RankSupervisor(kernel, start)
    hub = None
    if sealed.IN_MEMORY and place.local_rank == 0:
        hub = Hub(start.hub, place.local_size - 1, join_file.identity.pem)
    elif sealed.IN_MEMORY:
        following = start.hub, place.rank, join_file.identity.pem, lambda: kernel.send(Attached()), deliver
        threading.Thread(target=follow_hub, args=following, daemon=True).start()
    # The relay outlives a rank that dies: launchers end the whole job when one task fails,
    # and the survivors' state is still worth rescuing.
    with contextlib.suppress(EOFError, OSError):
        while True:
            if isinstance(message := kernel.receive(), Start):
                deliver.replace_rank(message)
            elif not isinstance(message, Forward):
                deliver(message)
            elif hub:
                hub.forward(message)
                if place.rank in message.ranks:
                    deliver(message.work)
            del message
    done.set()
    kernel.close()
    deliver.end_rank()
    return 0


class _RankSupervisor:
    """Starts a rank and passes it messages. A job that comes both by the hub and directly counts once."""

    def __init__(self, kernel: Channel[Any], start: Start) -> None:
        self._kernel, self._snapshot_store, self._lock = kernel, SnapshotStore(), threading.Lock()
        self._rank, self._last_call = self._spawn(start), 0

    def replace_rank(self, start: Start) -> None:
        with self._lock:
            self.end_rank()
            self._rank, self._last_call = self._spawn(start), 0

    def end_rank(self) -> None:
        self._rank.kill()
        self._rank.wait(EXIT_GRACE_S)

    def _spawn(self, start: Start) -> LocalRank:
        env = start.env
        # gloo would otherwise use whatever the host name resolves to, which is often loopback.
        interface = interface_of(self._kernel.socket.getsockname()[0])
        if interface and "GLOO_SOCKET_IFNAME" not in os.environ:
            env = {"GLOO_SOCKET_IFNAME": interface} | env
        rank = LocalRank(
            placement.rank_environment(start.place, start.master, env),
            start.start_method,
            self._snapshot_store,
        )
        rank.listen(self._kernel.send)
        return rank

    def __call__(self, message: ToRank) -> None:
        with self._lock:
            if isinstance(message, Work):
                if message.call <= self._last_call:
                    return
                self._last_call = message.call
            self._rank.send(message, encode(message))


def _heartbeat(kernel: Channel[Any], done: threading.Event) -> None:
    while not done.wait(_HEARTBEAT_S):
        kernel.send(Heartbeat())


def _watch(kernel: Channel[Any], done: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while not done.wait(1):
            if handshake.is_unreachable(kernel.socket):
                kernel.close()
