"""The join file and the handshake, on loopback."""

import contextlib
import ctypes
import json
import pickle
import shlex
import socket
import ssl
import stat
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nbkit
from nbkit.errors import GroupError
from nbkit.group.hosts import handshake, relay
from nbkit.group.hosts.join_server import JoinServer
from nbkit.group.protocol import tls
from tests.group.conftest import eventually, sealed_files

LOOPBACK = {"address": "127.0.0.1", "devices": "cpu", "name": "joined"}


@pytest.fixture(autouse=True)
def join_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NBKIT_JOIN_DIR", str(tmp_path / "shared folder"))
    return tmp_path / "shared folder"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def assert_refused_without_the_key(where):
    """A client that does not care who the server is, and has no certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        context.wrap_socket(socket.create_connection(where)) as anonymous,
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
    ):
        anonymous.recv(1)


def test_a_manual_start_ignores_strangers(join_folder, tmp_path, capsys):
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(nbkit.start, 2, launcher="manual", timeout=120, **LOOPBACK)
        (path,) = eventually(lambda: [p for p in join_folder.glob("*.json") if p.stat().st_size])
        join_file = handshake.JoinFile.read(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        where = join_file.address, join_file.port
        with socket.create_connection(where), socket.create_connection(where) as noisy:
            noisy.sendall(pickle.dumps(Touch(tmp_path / "unpickled")) * 3)
            with pytest.raises(ssl.SSLError):
                tls.Identity.generate().secure(socket.create_connection(where), as_server=False)
            assert_refused_without_the_key(where)
            printed = eventually(lambda: capsys.readouterr().out)
            joiner = subprocess.Popen([*shlex.split(printed.splitlines()[1]), "--nprocs", "2"])
            with starting.result(120) as group:
                assert group.run(nbkit.all_reduce_mean, 3) == [3, 3]
                with pytest.raises(ConnectionRefusedError):
                    socket.create_connection(where)
    assert joiner.wait(60) == 0
    assert join_file.identity.pem.splitlines()[1] not in printed + repr(join_file)
    assert not path.exists()
    assert not (tmp_path / "unpickled").exists()


def test_a_node_refuses_a_kernel_without_the_key(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def pretend():
            with contextlib.suppress(OSError):
                tls.Identity.generate().secure(server.accept()[0], as_server=True)

        threading.Thread(target=pretend).start()
        handshake.JoinFile(*server.getsockname()).write(tmp_path / "join.json")
        assert relay.join(tmp_path / "join.json") == 1
    assert "did not prove this group's key" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["protocol version", "Python", "torch", "nbkit"])
def test_other_versions_are_refused_with_both(name):
    with (
        JoinServer("127.0.0.1", 1) as server,
        socket.create_connection(("127.0.0.1", server.join_file.port)) as connection,
        server.join_file.identity.secure(connection, as_server=False) as client,
    ):
        handshake.send_note(client, {"host": "old", "versions": handshake.versions() | {name: "0.0"}})
        refusal = handshake.read_note(client)["refusal"]
        assert f"old has {name} 0.0, but the kernel has {handshake.versions()[name]}" in refusal
        assert eventually(lambda: server.refusal) == refusal


@pytest.mark.parametrize(
    ("text", "mode", "words"),
    [
        (None, 0, "Cannot read"),
        ("[1]", 0o600, "not a join file"),
        (json.dumps({"address": "127.0.0.1", "port": 1, "secret": "s"}), 0o600, "same version of nbkit"),
        (json.dumps({"address": "127.0.0.1", "port": 1, "secret": "s"}), 0o644, "chmod 600"),
    ],
)
def test_bad_join_files(tmp_path, capsys, text, mode, words):
    path = tmp_path / "join.json"
    if text:
        path.write_text(text)
        path.chmod(mode)
    assert relay.join(path) == 1
    assert words in capsys.readouterr().err


def test_a_launcher_that_fails_shows_its_own_words(join_folder):
    with pytest.raises(
        GroupError, match=r"status 1 before all ranks had joined. Its output:\nno such partition"
    ):
        nbkit.start(2, launcher=[sys.executable, "-c", "exit('no such partition')"], **LOOPBACK)
    with pytest.raises(GroupError, match="no-such-launcher cannot be run"):
        nbkit.start(2, launcher="no-such-launcher --nodes=2", **LOOPBACK)
    assert not list(join_folder.iterdir())


def test_an_address_of_another_host_is_refused():
    with pytest.raises(ValueError, match=r"does not belong to this host. Choose from: lo \(127.0.0.1\)"):
        nbkit.start(2, launcher="manual", address="127.0.0.9")


def test_a_kernel_that_is_too_busy_to_read_is_not_given_up(monkeypatch):
    monkeypatch.setattr(handshake, "SILENCE_S", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        ThreadPoolExecutor() as pool,
        socket.create_connection(server.getsockname()) as ours,
        server.accept()[0] as busy,
    ):
        tls._keep_alive(ours)
        sending = pool.submit(ours.sendall, bytes(1 << 26))
        for _ in range(20):
            time.sleep(0.1)
            assert not handshake.is_unreachable(ours)
        assert not sending.done()
        assert len(busy.recv(1 << 26, socket.MSG_WAITALL)) == 1 << 26


def test_a_node_ends_a_rank_that_reads_nothing(join_folder, tmp_path):
    launcher = [sys.executable, "-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"]
    with nbkit.start(1, launcher=launcher, **LOOPBACK) as group:
        future = group.submit(lambda: ((tmp_path / "on").touch(), ctypes.PyDLL(None).sleep(600)))
        eventually(lambda: (tmp_path / "on").exists() and "no answer" in group.stacks()[0])
        assert group.probe(len, bytes(1 << 24), timeout=0) == [None]
        eventually(lambda: group.interrupt() or future.done())
        assert "on your second interrupt" in str(future.exception())


def test_a_large_value_goes_to_a_host_once_and_is_held_there_once(join_folder):
    command = ["sh", "-c", 'exec "$@" --nprocs 3', "sh"]
    with nbkit.start(3, launcher=command, start_method="forkserver", **LOOPBACK) as group:
        links, data = group._owner.driver.rank_links.links, torch.rand(1 << 22)
        eventually(lambda: all(link.route is links[0] for link in links))

        def bytes_sent():
            infos = (
                link.channel.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128) for link in links
            )
            return sum(struct.unpack_from("Q", info, 120)[0] for info in infos)  # tcpi_bytes_acked

        before = bytes_sent()
        group.push(data=data)
        assert data.nbytes <= bytes_sent() - before < 1.1 * data.nbytes
        files = group.run(sealed_files)
        assert len(files[0]) == 1
        assert files == [files[0]] * 3
        group.execute("data += rank")
        assert all(torch.equal(got, data + rank) for rank, got in enumerate(group.pull("data")))

        with pytest.raises(GroupError, match="rank 0"):
            group.execute("import os; os._exit(3)", ranks=0)
        sys.modules["__main__"].later = data
        try:
            group.execute("total = later.sum()", ranks=[1, 2])
        finally:
            del sys.modules["__main__"].later
        assert group.pull("total", rank=2) == pytest.approx(data.sum())
