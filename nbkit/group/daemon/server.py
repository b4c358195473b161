"""The daemon: the process that owns a lingering group's ranks, and serves one kernel at a time."""

import contextlib
import copy
import functools
import io
import math
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from nbkit.display import View
from nbkit.group.controller import events
from nbkit.group.controller.events import Notification, Request
from nbkit.group.controller.state import GroupState
from nbkit.group.daemon import listing, records
from nbkit.group.daemon.replay import ReplayBuffer
from nbkit.group.daemon.requests import AttachReply, KernelEnvironment, Notified, Printed
from nbkit.group.hosts import handshake
from nbkit.group.options import StartOptions
from nbkit.group.owner import LocalOwner
from nbkit.group.protocol.link import GroupLayout
from nbkit.group.protocol.messages import Envelope, SwitchNotebook
from nbkit.group.protocol.wire import Channel, encode
from nbkit.monitor import MetricHistory

_ROUND_S = 0.1
_RESTART_S = 10.0  # Jupyter kills a kernel that has not ended 5 s after the interrupt
_FAREWELL_S = 2.0  # for a kernel that is just ending, before its successor is refused


class _Kernel(io.TextIOBase):
    """The connection to the process that is attached. What is written to it is printed there."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(connection, [str(os.getpid()).encode()], [theirs.fileno()])
        self.requests, self.notifications = Channel[Envelope](connection), Channel[Envelope](ours)
        self.pid, self.listens = pid, False
        self.gone = threading.Event()

    def write(self, text: str) -> int:
        self.notifications.post(encode(Envelope(0, Printed(text))))
        return len(text)


class Daemon(LocalOwner):
    """An owner whose notifications go to the attached kernel, and into a replay buffer for the next one.

    Its main thread starts and ends ranks, and watches the time. SIGTERM ends the group.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, self._observe)
        self._kernel: _Kernel | None = None
        self._lock = threading.Lock()  # for the replay buffer, the metrics, and who is attached
        self._replay, self._metrics = ReplayBuffer(), MetricHistory()
        self._for_main_thread: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._options: StartOptions | None = None
        self._is_pause_brief = self._is_starting = False
        self._wanted_at = time.monotonic()
        self._stopped_at, self._was_stopped = -math.inf, False  # as by the interrupt before a restart

    def serve(self, connection: socket.socket, pid: int) -> NoReturn:
        os.set_inheritable(connection.fileno(), False)
        signal.signal(signal.SIGTERM, _exit)
        try:
            with records.published(self.name) as (record, listener):
                try:
                    kernel = self._kernel = _Kernel(connection, pid)
                    kernel.listens = True
                    _in_thread(self._serve_kernel, kernel)
                    _in_thread(self._admit_all, listener, record.secret)
                    while self._seconds_left() > 0:
                        with contextlib.suppress(queue.Empty):
                            self._for_main_thread.get(timeout=_ROUND_S)()
                        if self._kernel is None:
                            self._go_on_alone()
                finally:
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                    self.close()
        finally:
            os._exit(0)

    # What a kernel calls, besides the methods of any owner

    def start_ranks_in(self, environment: KernelEnvironment, options: StartOptions) -> GroupLayout:
        os.chdir(environment.directory)
        os.environ.clear()
        os.environ.update(environment.variables)
        sys.path[:], sys.argv[:] = environment.path, environment.argv
        self._options, self._is_starting = options, True
        try:
            with contextlib.redirect_stdout(self._kernel):
                return self.start_ranks(options)
        finally:
            self._is_starting = False

    def attach(self) -> AttachReply:
        """A new kernel's first request. Notifications flow to it from then on."""
        self.take_receipts()  # they speak of another notebook's values
        with self._lock:
            assert self._kernel
            assert self._options
            (missed, serial), self._kernel.listens = self._replay.missed(), True
            metrics, replay = pickle.dumps(self._metrics), self._replay
            return AttachReply(
                self._options,
                self.layout,
                metrics,
                missed,
                serial,
                replay.cells,
                replay.dropped,
                self._was_stopped,
            )

    def mark_seen(self, serial: int, ended_only: bool) -> None:
        """Note that the notifications up to this number have been shown: all, or those of ended calls."""
        with self._lock:
            self._replay.mark_seen(serial, ended_only=ended_only)

    # Where it differs from an owner in the kernel

    def state(self) -> GroupState:
        with self._started().lock:  # the controller goes on changing the original while the reply is sent
            return copy.deepcopy(super().state())

    def handle(self, event: events.UserEvent) -> bool:
        if isinstance(event, events.Submitted):
            self._stopped_at = -math.inf
            with self._lock:
                self._replay.open(event.request)
        elif isinstance(event, events.Interrupt) and event.request and self._started().controller.execution:
            self._stopped_at = time.monotonic()
        elif isinstance(event, events.PauseRequested):
            self._is_pause_brief = event.brief
        return super().handle(event)

    def _notify(self, request: Request | None, news: Notification) -> None:
        number = request.number if request else None
        with self._lock:
            serial = self._replay.add(number, news)
            if self._kernel and self._kernel.listens:
                self._kernel.notifications.post(encode(Envelope(serial, Notified(number, news))))

    def _backlog(self, request: Request | None) -> int:
        return kernel.notifications.backlog if (kernel := self._kernel) else 0

    def _observe(self, rank: int, view: View) -> None:
        with self._lock:
            self._metrics.observe(rank, view)

    # Living without a kernel

    def _seconds_left(self) -> float:
        """How long the group may still linger. A paused run counts as idle, since it may be forgotten."""
        driver, now = self.driver, time.monotonic()
        if self._kernel or (driver and (driver.controller.execution or driver.controller.busy)):
            self._wanted_at = now
        linger = self._options.linger if self._options and driver else None
        return max(linger or 0, _ROUND_S) - (now - self._wanted_at)

    def _go_on_alone(self) -> None:
        """End whatever waits for a kernel that has gone."""
        if driver := self.driver:
            if self._is_pause_brief:
                self._is_pause_brief = False
                driver.handle(events.ResumeRequested())
            if (execution := driver.controller.execution) and execution.prompting:
                driver.handle(events.PromptAnswered(EOFError("The kernel has gone, so nobody will answer.")))

    # Connections

    def _admit_all(self, listener: socket.socket, secret: str) -> None:
        while True:
            try:
                _in_thread(self._admit, listener.accept()[0], secret)
            except OSError:  # such as too many open files
                time.sleep(_ROUND_S)

    def _admit(self, connection: socket.socket, secret: str) -> None:
        with connection, contextlib.suppress(handshake.Refused, OSError):
            handshake.prove(connection, secret, as_server=True)
            note = handshake.read_note(connection)
            if note["want"] != "attach":
                row = listing.row(self if self.driver else None, self._kernel_pid(), self._seconds_left())
                return handshake.send_note(connection, row)
            if any(note.get(name) != version for name, version in handshake.versions().items()):
                return handshake.send_note(connection, {"versions": handshake.versions()})
            if earlier := self._kernel:
                earlier.gone.wait(_FAREWELL_S)
            with self._lock:
                handshake.send_note(connection, {"kernel": self._kernel_pid()})
                if self._kernel:
                    return None
                kernel = self._kernel = _Kernel(connection, note["pid"])
            self._serve_kernel(kernel)

    def _kernel_pid(self) -> int | None:
        return kernel.pid if (kernel := self._kernel) else None

    def _serve_kernel(self, kernel: _Kernel) -> None:
        """Answer a kernel's requests until it has gone. Only the quick ones run on this thread."""
        try:
            while True:
                envelope = kernel.requests.receive()
                reply = functools.partial(self._reply, kernel, envelope)
                if envelope.content.method in ("start_ranks_in", "end_ranks", "attach"):
                    self._for_main_thread.put(reply)
                elif envelope.content.method in ("ask", "export"):
                    _in_thread(reply)
                else:
                    reply()
                del envelope, reply  # they may hold a large value
        except (EOFError, OSError):
            pass
        finally:
            kernel.requests.close()
            kernel.notifications.close()
            if self._is_starting and not self._index.snapshots:
                os.kill(
                    os.getpid(), signal.SIGTERM
                )  # there is nothing to keep, and a launcher may never come
            if driver := self.driver:
                driver.ask(driver.controller.health.living, SwitchNotebook(0), timeout=0)
            self._go_on_alone()
            self._kernel, self._was_stopped = None, time.monotonic() < self._stopped_at + _RESTART_S
            self._stopped_at = -math.inf
            kernel.gone.set()

    def _reply(self, kernel: _Kernel, envelope: Envelope) -> None:
        try:
            result = getattr(self, envelope.content.method)(*envelope.content.args)
            pieces = encode(Envelope(envelope.number, result))
        except Exception as error:
            pieces = encode(Envelope(envelope.number, error))
        kernel.requests.post(pieces)


def _exit(*_: object) -> NoReturn:
    raise SystemExit


def _in_thread(function: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()
