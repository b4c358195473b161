"""The link between a node and the kernel, seen and altered by a relay of the test's own, on loopback."""

import contextlib
import dataclasses
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nbkit
from nbkit.errors import RankDiedError
from nbkit.group.hosts.handshake import JoinFile
from nbkit.group.protocol import tls, wire
from nbkit.group.protocol.messages import Answer
from tests.group.conftest import eventually


class Eavesdropper:
    """Passes one connection on, keeps all that it sees, and flips one bit when asked to."""

    def __init__(self, target):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.seen, self.flip = bytearray(), None
        threading.Thread(target=self._serve, args=(target,), daemon=True).start()

    def _serve(self, target):
        with self.listener, self.listener.accept()[0] as node, socket.create_connection(target) as kernel:
            threading.Thread(target=self._pass_on, args=(kernel, node, "to the node"), daemon=True).start()
            self._pass_on(node, kernel, "to the kernel")

    def _pass_on(self, source, destination, direction):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                self.seen += data
                if self.flip == direction and len(data) > 4000:
                    self.flip, data[3000] = None, data[3000] ^ 1
                destination.sendall(data)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def tapped(tmp_path, monkeypatch):
    monkeypatch.setenv("NBKIT_JOIN_DIR", str(tmp_path))
    options = {"address": "127.0.0.1", "devices": "cpu", "name": "tapped", "timeout": 120}
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(nbkit.start, 1, launcher="manual", **options)
        (path,) = eventually(lambda: [p for p in tmp_path.glob(".nbkit-join-*") if p.stat().st_size])
        real = JoinFile.read(path)
        relay = Eavesdropper((real.address, real.port))
        dataclasses.replace(real, port=relay.listener.getsockname()[1]).write(tmp_path / "by relay.json")
        with (
            subprocess.Popen([sys.executable, "-m", "nbkit", "join", tmp_path / "by relay.json"]),
            starting.result(120) as group,
        ):
            yield group, relay


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("direction", ["to the node", "to the kernel"])
def test_a_relay_sees_no_plain_text_and_a_flipped_bit_ends_the_link(tapped, direction, tmp_path, capsys):
    group, relay = tapped
    numbers = torch.full((1 << 21,), ord("Z"), dtype=torch.uint8)
    group.push(numbers=numbers)
    group.execute("print('a confidential line')")
    assert torch.equal(group.pull("numbers", rank=0), numbers)
    assert len(relay.seen) > 2 * numbers.nbytes
    for plain in (b"confidential", b"numbers", b"Z" * 16, b"protocol version", b"nbkit"):
        assert plain not in relay.seen

    relay.flip, padding = direction, "x" * 8000
    sent = (Touch(tmp_path / "unpickled"), padding) if direction == "to the node" else ()
    with pytest.raises(RankDiedError):
        group.run(lambda *_: (Touch(tmp_path / "unpickled"), "x" * 8000), *sent)
    assert relay.flip is None
    assert not (tmp_path / "unpickled").exists()
    assert not group.alive
    assert "TLS found a fault in its link" in capsys.readouterr().err


@pytest.fixture
def ends():
    identity = tls.Identity.generate()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        serving = pool.submit(lambda: identity.secure(listener.accept()[0], as_server=True))
        client = identity.secure(socket.create_connection(listener.getsockname()), as_server=False)
        with client, serving.result() as server:
            yield client, server


def test_both_ends_can_send_more_than_the_buffers_hold_while_they_read(ends):
    channels = [wire.Channel(end) for end in ends]
    messages = [
        Answer(number, bytes([number]) * size) for number, size in enumerate([1, 1 << 24, 600, 20_000] * 2)
    ]
    for message in messages:
        for channel in channels:
            channel.post(wire.encode(message))
    with ThreadPoolExecutor() as pool:
        received = pool.map(lambda channel: [channel.receive() for _ in messages], channels)
        assert list(received) == [messages, messages]


def test_nothing_is_written_in_plain_text_after_a_hang_up(ends):
    client, server = ends
    client.shutdown(socket.SHUT_RD)
    client.sendall(b"late")
    assert b"late" not in socket.socket.recv(server._secured, 100)


def test_a_client_with_another_groups_key_is_refused(tmp_path):
    (tmp_path / "other.pem").write_text(tls.Identity.generate().pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.load_cert_chain(tmp_path / "other.pem")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        serving = pool.submit(lambda: tls.Identity.generate().secure(listener.accept()[0], as_server=True))
        with context.wrap_socket(socket.create_connection(listener.getsockname())):
            assert isinstance(serving.exception(60), ssl.SSLCertVerificationError)
