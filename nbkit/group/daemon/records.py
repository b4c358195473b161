"""Finding a user's lingering groups. Each has a private folder, with a socket and a record in JSON."""

import contextlib
import json
import os
import secrets
import shlex
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

from nbkit.errors import GroupError
from nbkit.group.hosts import cleanup, handshake

MODULE = "nbkit.group.daemon"
_PREFIX = "nbkit-group-"
_LONGEST_ADDRESS = 100
_PATIENCE_S = 20.0


@dataclass(frozen=True)
class GroupRecord:
    """How to reach one daemon. Every version of nbkit must be able to read it, to list and end the group."""

    name: str
    host: str
    pid: int
    started: float
    """Seconds from the host's boot to the process's start, which no change of the clock moves."""
    folder: str
    secret: str = field(repr=False)

    def process(self) -> psutil.Process | None:
        """The daemon's process, or None if it has ended. Its id alone could be another process's by then."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_nbkits = any(word.startswith("nbkit.group.") for word in process.cmdline())  # of any version
            if abs(_started(process) - self.started) < 0.005 and is_nbkits:
                return process
        return None

    def call(self, want: str) -> tuple[socket.socket, dict[str, Any]]:
        """Connect to the daemon, prove the secret, and return the connection with the daemon's reply."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            with _address(self.folder) as address:
                connection.connect(address)
            handshake.prove(connection, self.secret, as_server=False)
            handshake.send_note(connection, {"want": want, "pid": os.getpid(), **handshake.versions()})
            return connection, handshake.read_note(connection)
        except (OSError, handshake.Refused) as error:
            connection.close()
            raise GroupError(f"The group {self.name!r} does not answer ({error!r}). {self.way_out}") from None

    @property
    def way_out(self) -> str:
        return f"To end it, run `python -m nbkit close {shlex.quote(self.name)}`."

    def end(self) -> None:
        """Have the daemon end its ranks and itself, and return once it has."""
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process := self.process():
                    stop(process)
            deadline = time.monotonic() + _PATIENCE_S
            while self.process() and time.monotonic() < deadline:
                time.sleep(0.01)


@contextlib.contextmanager
def published(name: str) -> Iterator[tuple[GroupRecord, socket.socket]]:
    """Publish this process's record and listening socket, until the block or the process ends."""
    _root().mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=_root())
    with cleanup.removing(Path(folder)), socket.socket(socket.AF_UNIX) as listener:
        with _address(folder) as address:
            listener.bind(address)
        listener.listen()
        started, secret = _started(psutil.Process()), secrets.token_hex(32)
        record = GroupRecord(name, socket.gethostname(), os.getpid(), started, folder, secret)
        with open(os.open(f"{folder}/record.json", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            json.dump(asdict(record), file)
        yield record, listener


def records(name: str | None = None) -> list[GroupRecord]:
    """The records of this user's living daemons on this host, oldest first."""
    found = []
    for folder in _root().glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # being made, or removed
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
                known = json.loads((folder / "record.json").read_bytes())
                record = GroupRecord(*(known[key] for key in GroupRecord.__match_args__))
                if name in (None, record.name) and record.host == socket.gethostname() and record.process():
                    found.append(record)
    return sorted(found, key=lambda record: (record.started, record.pid))


def record_of(name: str) -> GroupRecord:
    if found := records(name):
        return found[0]
    names = [record.name for record in records()]
    advice = f"These do: {names}." if names else "Only one that is started with linger= outlives its kernel."
    raise GroupError(f"No group called {name!r} lingers on this host. {advice}")


def _root() -> Path:
    return Path(os.environ.get("NBKIT_RUNTIME_DIR") or tempfile.gettempdir()).expanduser().absolute()


def _started(process: psutil.Process) -> float:
    boot = psutil.boot_time()
    return float(process.create_time() - boot)


@contextlib.contextmanager
def _address(folder: str) -> Iterator[str]:
    """A path to the socket in a folder. A socket's path must be short, and the folder's may not be."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_short = len(os.fsencode(folder)) < _LONGEST_ADDRESS - len("/socket")
        yield f"{folder if is_short else f'/proc/self/fd/{descriptor}'}/socket"
    finally:
        os.close(descriptor)
