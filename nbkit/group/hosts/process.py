"""One rank's process on this host: starting it, hearing from it, and ending it."""

import codecs
import contextlib
import multiprocessing.util
import os
import select
import signal
import socket
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.multiprocessing

from nbkit._torch.compiler import DYNAMO
from nbkit.group.hosts import cleanup
from nbkit.group.protocol.jobs import Restore, TakeSnapshot
from nbkit.group.protocol.messages import (
    Answer,
    Exit,
    ExportImage,
    FromRank,
    KeepOnly,
    Kill,
    Query,
    RankRequest,
    Shutdown,
    StoreSnapshot,
    Text,
    ToRank,
    Work,
)
from nbkit.group.protocol.wire import BadFrame, Channel, close_in_forks, encode, hang_up
from nbkit.group.snapshot.store import SnapshotStore
from nbkit.group.worker import boot

_starting = threading.Lock()


class LocalRank:
    """The ``Link`` to a child process: two sockets, and pipes for its output and its crash report."""

    def __init__(self, environment: dict[str, str], start_method: str, snapshot_store: SnapshotStore) -> None:
        self._snapshot_store = snapshot_store
        self.host = socket.gethostname()
        self.device = environment["NBKIT_DEVICE"]
        context: Any = torch.multiprocessing.get_context(start_method)
        if start_method == "forkserver":
            _prepare_fork_server(context)
        # Unnamed socket pairs: nothing listens, so nobody else can connect.
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        readers, writers = zip(*(context.Pipe(duplex=False) for _ in range(3)), strict=True)
        self._calls, self._control = Channel[FromRank](ours[0]), Channel[FromRank](ours[1])
        self._lifeline = ours[2]
        close_in_forks(self._lifeline)
        self._readers = readers
        self._pipes = {
            r.fileno(): name for r, name in zip(readers, ("stdout", "stderr", "crash"), strict=True)
        }
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._pipes.values()
        }
        self._crash = ""
        self._ended = threading.Event()
        self._process = context.Process(
            target=boot.main, args=(*theirs, list(writers), environment), daemon=True
        )
        try:
            with _as_child_should_see(environment):
                self._process.start()
        finally:
            for end in (*theirs, *writers):
                end.close()
        self._pid: int = self._process.pid

    def listen(self, receive: Callable[[FromRank], None]) -> None:
        self._receive = receive
        threading.Thread(target=self._read, args=(receive,), name="nbkit-link", daemon=True).start()

    @property
    def transferring(self) -> bool:
        return self._calls.transferring or self._control.transferring

    def send(self, message: ToRank, pieces: list[Any]) -> None:
        store = self._snapshot_store
        match message:
            case Work(job=Restore(images=[]) as job):
                filled = replace(job, image=store.get(job.key[1]))
                self._calls.post(encode(replace(message, job=filled)))
            case Work(job=TakeSnapshot() as taking):
                taking = replace(taking, earlier=store.latest(), spare=store.take_spare())
                self._calls.post(encode(replace(message, job=taking)))
            case KeepOnly():
                store.keep_only(message)
            case Query(number, ExportImage(wanted)):
                answer = Answer(number, store.export(wanted))
                threading.Thread(target=self._receive, args=(answer,), daemon=True).start()
            case Work():
                self._calls.post(pieces)
            case Shutdown():
                self._calls.close()
            case Kill():
                self.kill()
            case _:
                self._control.post(pieces)

    def kill(self) -> None:
        if not self._ended.is_set():
            # The rank leads a process group of its own, except during its first moments.
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    return send(self._pid, signal.SIGKILL)

    def wait(self, timeout: float) -> bool:
        return self._ended.wait(timeout)

    def _read(self, receive: Callable[[FromRank], None]) -> None:
        poller, control = select.poll(), self._control.socket.fileno()
        for descriptor in (control, *self._pipes):  # looked at in this order, so no earlier print is missed
            poller.register(descriptor, select.POLLIN)
        try:
            while True:
                ready = dict(poller.poll())
                message = self._control.receive() if control in ready else None
                # What the rank printed before a message is in the pipes by now, and goes first.
                if len(ready) > bool(message):
                    self._drain(poller, receive, rounds=16 if message else 1)
                if isinstance(message, RankRequest) and isinstance(message.about, StoreSnapshot):
                    self._control.post(
                        encode(Answer(message.number, self._snapshot_store.put(message.about)))
                    )
                elif message:
                    receive(message)
                del message
        except BadFrame as error:
            receive(Text("stderr", f"nbkit ended this rank. {error}\n"))
        except (EOFError, OSError):
            pass
        finally:
            status = self._reap()
            self._drain(poller, receive, rounds=16)
            for end in (self._calls, self._control, *self._readers):
                end.close()
            receive(Exit(status, self._crash))
            self._ended.set()

    def _drain(self, poller: "select.poll", receive: Callable[[FromRank], None], rounds: int) -> None:
        for _ in range(rounds):
            ready = [descriptor for descriptor, _ in poller.poll(0) if descriptor in self._pipes]
            if not ready:
                return
            for descriptor in ready:
                name = self._pipes[descriptor]
                if not (data := os.read(descriptor, 1 << 16)):
                    poller.unregister(descriptor)
                elif name == "crash":
                    self._crash += data.decode(errors="replace")
                else:
                    receive(Text(name, self._decoders[name].decode(data)))

    def _reap(self) -> int | None:
        # join() is no use: it waits on a pipe that the rank's forked workers hold open.
        deadline = time.monotonic() + 1
        while self._process.exitcode is None:
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(0.002)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        hang_up(self._lifeline)
        status: int | None = self._process.exitcode
        self._process.close()
        return status


def _prepare_fork_server(context: Any) -> None:
    preload = ["nbkit.group.worker.loop", "numpy.random"]
    if torch.version.cuda is None and torch.version.hip is None:
        preload.append(DYNAMO)  # the first optimizer needs it; on a GPU build it may touch the driver
    context.set_forkserver_preload(preload)
    cleanup.remove_at_exit(Path(multiprocessing.util.get_temp_dir()))  # it holds the server's socket


@contextlib.contextmanager
def _as_child_should_see(environment: dict[str, str]) -> Iterator[None]:
    """Swap in a child's environment, and hide ``__main__``, while that child is started.

    multiprocessing would give it our variables and run our ``__main__`` again, and has no option for either.

    Hiding ``__main__`` spares scripts the ``if __name__`` guard: their definitions travel by value anyway.
    """
    with _starting:
        main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
        changed = {
            name: os.environ.get(name) for name, value in environment.items() if os.environ.get(name) != value
        }
        sys.modules["__main__"] = types.ModuleType("__main__")
        os.environ.update({name: environment[name] for name in changed})
        try:
            yield
        finally:
            sys.modules["__main__"] = main
            multiprocessing.set_start_method(method, force=True)  # starting a child fixes it as a side effect
            for name, value in changed.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
