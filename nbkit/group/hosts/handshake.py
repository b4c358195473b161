"""The join file, and how both ends prove its secret before either unpickles a byte."""

import hashlib
import hmac
import json
import os
import secrets
import socket
import struct
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from nbkit._version import __version__
from nbkit.group.protocol import messages

HANDSHAKE_S = 10.0
SILENCE_S = 20.0
"""A peer that is silent for this long is lost."""
_NONCE = 32
_TCP_INFO = struct.Struct("2xBB52xI")  # tcpi_retransmits, tcpi_probes and tcpi_last_ack_recv
_LONGEST_NOTE = 1 << 16


class Refused(Exception):
    """The other end is not who it should be, or does not want us."""


@dataclass(frozen=True)
class Invitation:
    """What a join file holds."""

    address: str
    port: int
    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)

    def write(self, path: Path) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            json.dump(asdict(self), file)

    @classmethod
    def read(cls, path: Path) -> "Invitation":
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
            return cls(str(fields["address"]), int(fields["port"]), str(fields["secret"]))
        except (ValueError, KeyError, TypeError):
            raise Refused(f"{path} is not a join file. Use the path that nbkit.start printed.") from None


def versions() -> dict[str, str]:
    """What must match between hosts. A torch build, such as +cpu on a kernel without a GPU, need not."""
    return {
        "protocol version": str(messages.VERSION),
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": torch.__version__.partition("+")[0],
        "nbkit": __version__,
    }


def mismatch(host: str, nodes: dict[str, str], kernels: dict[str, Any]) -> str | None:
    """The first of ``versions`` that differs. The first protocol version told nothing but a refusal."""
    nodes, kernels = ({"protocol version": "1"} | each for each in (nodes, kernels))
    for name in versions():
        if name in kernels and nodes.get(name) != kernels[name]:
            return (
                f"{host} has {name} {nodes.get(name)}, but the kernel has {kernels[name]}. Make them match."
            )
    return None


def prove(connection: socket.socket, secret: str, *, as_kernel: bool) -> None:
    """Each end answers the other's challenge. The roles differ, so an answer cannot be echoed back."""
    deadline = time.monotonic() + HANDSHAKE_S
    ours = secrets.token_bytes(_NONCE)
    connection.sendall(ours)
    theirs = _read(connection, _NONCE, deadline)

    def proof(kernel: bool) -> bytes:
        nonces = ours + theirs if as_kernel else theirs + ours
        return hmac.digest(secret.encode(), (b"kernel" if kernel else b"node") + nonces, hashlib.sha256)

    if not as_kernel:
        connection.sendall(proof(False))
    if not hmac.compare_digest(
        _read(connection, hashlib.sha256().digest_size, deadline), proof(not as_kernel)
    ):
        raise Refused("The other end does not know this group's secret.")
    if as_kernel:
        connection.sendall(proof(True))


def send_note(connection: socket.socket, note: dict[str, Any]) -> None:
    """JSON, which unlike a pickle can be read between any two versions."""
    data = json.dumps(note).encode()
    connection.sendall(struct.pack("<I", len(data)) + data)


def read_note(connection: socket.socket) -> dict[str, Any]:
    deadline = time.monotonic() + HANDSHAKE_S
    (size,) = struct.unpack("<I", _read(connection, 4, deadline))
    return dict(json.loads(_read(connection, min(size, _LONGEST_NOTE), deadline)))


def keep_watch(connection: socket.socket) -> None:
    """Have the operating system fail an idle connection when the other host goes silent."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_unreachable(connection: socket.socket) -> bool:
    """Whether the other host has long left what we send unacknowledged. Only Linux tells.

    TCP_USER_TIMEOUT would also give up on a kernel that is merely too busy to read.
    """
    if not hasattr(socket, "TCP_INFO"):
        return False
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, last_ack_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmits, probes) > 1 and last_ack_ms > SILENCE_S * 1000)


def _read(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        connection.settimeout(max(0.001, deadline - time.monotonic()))
        if not (part := connection.recv(size - len(data))):
            raise Refused("The other end hung up: the join file may belong to an earlier group.")
        data += part
    connection.settimeout(None)
    return data
