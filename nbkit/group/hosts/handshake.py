"""What two of nbkit's processes exchange before either unpickles a byte: proof of a secret, and versions.

Between hosts, the proof is TLS with the key from the join file. The sockets within a host pass descriptors,
which TLS cannot carry, and nobody else can read them. There each end answers a challenge with an HMAC.
"""

import hashlib
import hmac
import json
import os
import secrets
import socket
import struct
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nbkit._version import __version__
from nbkit.group.protocol import messages
from nbkit.group.protocol.tls import HANDSHAKE_S, SILENCE_S, Identity, TlsSocket

_NONCE = 32
_TCP_INFO = struct.Struct("2xBB52xI")  # tcpi_retransmits, tcpi_probes and tcpi_last_ack_recv
_LONGEST_NOTE = 1 << 16


class Refused(Exception):
    """The other end is not who it should be, or does not want us."""


@dataclass(frozen=True)
class JoinFile:
    """The file that tells a node where the kernel listens, and holds the group's TLS key."""

    address: str
    port: int
    identity: Identity = field(default_factory=Identity.generate)

    def write(self, path: Path) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            json.dump({"address": self.address, "port": self.port, "key": self.identity.pem}, file)

    @classmethod
    def read(cls, path: Path) -> "JoinFile":
        try:
            status = path.stat()
            with path.open("rb") as file:
                data = file.read(_LONGEST_NOTE)
        except OSError as error:
            raise Refused(
                f"Cannot read {path}: {error.strerror}. The file lasts only while nbkit.start waits, and "
                "must be on a file system that this host shares. Set NBKIT_JOIN_DIR to move it."
            ) from None
        if status.st_mode & 0o077:
            raise Refused(f"{path} holds a secret, but other users can open it. Run chmod 600 on it.")
        try:
            fields = json.loads(data)
            return cls(str(fields["address"]), int(fields["port"]), Identity(str(fields["key"])))
        except (ValueError, KeyError, TypeError):
            raise Refused(
                f"{path} is not a join file of nbkit {__version__}. Use the path that nbkit.start printed, "
                "and the same version of nbkit on every host."
            ) from None


def versions() -> dict[str, str]:
    """What must match between hosts. A torch build, such as +cpu on a kernel without a GPU, need not."""
    return {
        "protocol version": str(messages.VERSION),
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": torch.__version__.partition("+")[0],
        "nbkit": __version__,
    }


def mismatch(host: str, theirs: dict[str, str]) -> str | None:
    """A sentence about the first of a node's ``versions`` that differs from this process's."""
    for name, ours in versions().items():
        if theirs.get(name) != ours:
            return f"{host} has {name} {theirs.get(name)}, but the kernel has {ours}. Make them match."
    return None


def prove(connection: socket.socket, secret: str, *, as_server: bool) -> None:
    """Prove a shared secret over a local socket.

    Each end answers the other's challenge. The roles differ, so an answer cannot be echoed back.
    """
    deadline = time.monotonic() + HANDSHAKE_S
    ours = secrets.token_bytes(_NONCE)
    connection.sendall(ours)
    theirs = _read(connection, _NONCE, deadline)

    def proof(kernel: bool) -> bytes:
        nonces = ours + theirs if as_server else theirs + ours
        return hmac.digest(secret.encode(), (b"kernel" if kernel else b"node") + nonces, hashlib.sha256)

    if not as_server:
        connection.sendall(proof(False))
    if not hmac.compare_digest(
        _read(connection, hashlib.sha256().digest_size, deadline), proof(not as_server)
    ):
        raise Refused("The other end does not know this group's secret.")
    if as_server:
        connection.sendall(proof(True))


def send_note(connection: socket.socket | TlsSocket, note: dict[str, Any]) -> None:
    """Send a note as JSON, which unlike a pickle can be read between any two versions."""
    data = json.dumps(note).encode()
    connection.sendall(struct.pack("<I", len(data)) + data)


def read_note(connection: socket.socket | TlsSocket) -> dict[str, Any]:
    deadline = time.monotonic() + HANDSHAKE_S
    (size,) = struct.unpack("<I", _read(connection, 4, deadline))
    return dict(json.loads(_read(connection, min(size, _LONGEST_NOTE), deadline)))


def is_unreachable(connection: socket.socket) -> bool:
    """Whether the other host has long left what we send unacknowledged. Only Linux tells.

    TCP_USER_TIMEOUT would also give up on a kernel that is merely too busy to read.
    """
    if not hasattr(socket, "TCP_INFO"):
        return False
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, last_ack_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmits, probes) > 1 and last_ack_ms > SILENCE_S * 1000)


def _read(connection: socket.socket | TlsSocket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        connection.settimeout(max(0.001, deadline - time.monotonic()))
        if not (part := connection.recv(size - len(data))):
            raise Refused("The other end hung up: the join file may belong to an earlier group.")
        data += part
    connection.settimeout(None)
    return data
