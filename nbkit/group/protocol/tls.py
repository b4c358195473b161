"""TLS between hosts, keyed by one self-signed certificate that both ends take from the group's join file.

Each end trusts only that certificate, and demands that the other proves its private key. So a connection is
encrypted and authenticated in both directions before a byte of it is unpickled.
"""

import datetime
import select
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

HANDSHAKE_S = 10.0
SILENCE_S = 20.0
"""A peer that is silent for this long is lost."""
_MOST_AT_ONCE = 1 << 18  # OpenSSL repeats a write that found no room only if it is given as much again


@dataclass(frozen=True)
class Identity:
    """A group's private key and certificate, in PEM format."""

    pem: str = field(repr=False)

    @classmethod
    def generate(cls) -> "Identity":
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519

        key, name = ed25519.Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=nbkit")
        # It is always valid, so the hosts' clocks need not agree. The key lives only as long as the group.
        always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
        builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        return cls((private + builder.sign(key, None).public_bytes(pem)).decode())

    def secure(self, connection: socket.socket, *, as_server: bool) -> "TlsSocket":
        """Take a TCP connection over, and shake hands on it. If that fails, it is closed."""
        with connection:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if as_server else ssl.PROTOCOL_TLS_CLIENT)
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            if as_server:
                context.num_tickets = 0
            with tempfile.NamedTemporaryFile("w") as file:  # ssl reads a key only from a file
                print(self.pem, file=file, flush=True)
                context.load_cert_chain(file.name)
                context.load_verify_locations(file.name)
            _keep_alive(connection)
            connection.settimeout(HANDSHAKE_S)
            return TlsSocket(context.wrap_socket(connection, server_side=as_server))


class TlsSocket:
    """As much of a socket as a ``Channel`` uses. One thread may read while another writes.

    An ``SSLSocket`` does not allow that. So here it never blocks, each call holds a lock, and a thread waits
    outside the lock.
    """

    def __init__(self, secured: ssl.SSLSocket) -> None:
        self.timeout: float | None = None
        """The seconds for which a read may wait."""
        self._secured, self._lock = secured, threading.Lock()
        secured.setblocking(False)

    def __getattr__(self, name: str) -> Any:
        """The address, the options and the descriptor are the TCP socket's."""
        return getattr(self._secured, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def settimeout(self, seconds: float | None) -> None:
        self.timeout = seconds

    def send(self, data: Any, flags: int = 0) -> int:
        """Write what there is room for. After a ``BlockingIOError``, the same data must be written next."""
        try:
            with self._lock:
                return self._secured.send(memoryview(data)[:_MOST_AT_ONCE])
        except ssl.SSLWantWriteError:
            raise BlockingIOError from None

    def sendall(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        while view:
            view = view[self._when_ready(self._secured.send, view[:_MOST_AT_ONCE]) :]

    def recv_into(self, buffer: Any, size: int = 0, flags: int = 0) -> int:
        return self._when_ready(self._secured.recv_into, buffer)

    def recv(self, size: int, flags: int = 0) -> bytes:
        buffer = bytearray(size)
        return bytes(buffer[: self.recv_into(buffer)])

    def shutdown(self, how: int) -> None:
        """Unlike ``SSLSocket.shutdown``, this never lets later reads and writes go on in plain text."""
        socket.socket.shutdown(self._secured, how)

    def close(self) -> None:
        has_lock = self._lock.acquire(timeout=0.1)  # in a forked child, the thread that held it is gone
        self._secured.close()
        if has_lock:
            self._lock.release()

    def _when_ready(self, operation: Callable[[Any], int], buffer: Any) -> int:
        while True:
            try:
                with self._lock:
                    return operation(buffer)
            except ssl.SSLWantReadError:
                event, timeout = select.POLLIN, self.timeout
            except ssl.SSLWantWriteError:
                event, timeout = select.POLLOUT, None
            if (descriptor := self._secured.fileno()) < 0:
                raise ConnectionAbortedError
            poller = select.poll()
            poller.register(descriptor, event)
            if not poller.poll(None if timeout is None else 1000 * timeout):
                raise TimeoutError(f"Nothing came for {timeout:g} s.")


def _keep_alive(connection: socket.socket) -> None:
    """Send small messages at once, and have the system fail an idle connection to a host that is gone."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
