"""``python -m nbkit join``: on a node, start one rank and relay between it and the kernel.

The relay is the rank's parent, so it can report a crash, with its signal and last words.
"""

import contextlib
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nbkit.distributed import get_rank
from nbkit.distributed.addresses import interface_of
from nbkit.group.hosts import handshake, placement
from nbkit.group.hosts.hub import Hub, follow_hub
from nbkit.group.hosts.process import LocalRank
from nbkit.group.hosts.vault import Vault
from nbkit.group.protocol import sealed
from nbkit.group.protocol.link import EXIT_GRACE_S
from nbkit.group.protocol.messages import Attached, Forward, Pulse, Start, ToRank, Work
from nbkit.group.protocol.wire import Channel, encode

_PULSE_S = 4.0


def join(path: Path, nprocs: int = 1) -> int:
    """Serve ``nprocs`` ranks until the kernel closes the group or is lost. Returns an exit status."""
    try:
        invitation = handshake.Invitation.read(path)
        with ThreadPoolExecutor(nprocs) as pool:
            return max(pool.map(_serve, [invitation] * nprocs))
    except handshake.Refused as refusal:
        print(f"nbkit join on {socket.gethostname()}: {refusal}", file=sys.stderr)
        return 1


def _connect(invitation: handshake.Invitation) -> socket.socket:
    try:
        connection = socket.create_connection((invitation.address, invitation.port), handshake.HANDSHAKE_S)
        handshake.prove(connection, invitation.secret, as_kernel=False)
        hello: dict[str, Any] = {
            "versions": handshake.versions(),
            "host": socket.gethostname(),
            "order": get_rank(),
            "nodes": os.environ.get("SLURM_STEP_NODELIST"),
            "cards": placement.visible_cards(),
            "cores": sum(1 << core for core in placement.allowed_cores()),
            "port": placement.free_port(),
        }
        handshake.send_note(connection, hello)
        reply = handshake.read_note(connection)
        # An older kernel does not know that there are protocol versions, and would let this node in.
        if refusal := reply["refusal"] or handshake.mismatch("This node", hello["versions"], reply):
            raise handshake.Refused(refusal)
    except OSError as error:
        raise handshake.Refused(
            f"Cannot reach the kernel at {invitation.address} port {invitation.port}: {error}. "
            "Pass nbkit.start an address= that this host can reach."
        ) from None
    handshake.keep_watch(connection)
    return connection


def _serve(invitation: handshake.Invitation) -> int:
    kernel = Channel[ToRank | Start | Forward](_connect(invitation))
    try:
        start = kernel.receive()
    except (EOFError, OSError):
        raise handshake.Refused("The kernel gave up before all ranks had joined.") from None
    assert isinstance(start, Start)
    done = threading.Event()
    for duty in (_pulse, _watch):
        threading.Thread(target=duty, args=(kernel, done), daemon=True).start()
    seat, deliver = start.seat, _Post(kernel, start)
    hub = None
    if sealed.IN_MEMORY and seat.local_rank == 0:
        hub = Hub(start.hub, seat.local_size - 1, invitation.secret)
    elif sealed.IN_MEMORY:
        following = start.hub, seat.rank, invitation.secret, lambda: kernel.send(Attached()), deliver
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
                if seat.rank in message.ranks:
                    deliver(message.work)
            del message
    done.set()
    kernel.close()
    deliver.end_rank()
    return 0


class _Post:
    """Passes messages to the rank. A job may come both through the hub and directly, and counts once."""

    def __init__(self, kernel: Channel[Any], start: Start) -> None:
        self._kernel, self._vault, self._lock = kernel, Vault(), threading.Lock()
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
            placement.rank_environment(start.seat, start.master, env), start.start_method, self._vault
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


def _pulse(kernel: Channel[Any], done: threading.Event) -> None:
    while not done.wait(_PULSE_S):
        kernel.send(Pulse())


def _watch(kernel: Channel[Any], done: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while not done.wait(1):
            if handshake.is_unreachable(kernel.socket):
                kernel.close()
