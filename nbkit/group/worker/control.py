"""A rank's control thread, which answers the owner even while the main thread is blocked."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, assert_never

import torch

from nbkit import parallel
from nbkit._torch import c10d
from nbkit._torch.step_fence import StepFence
from nbkit._torch.waits import RELEASED
from nbkit.group.protocol import holds, messages, places
from nbkit.group.protocol.ledger import Status
from nbkit.group.protocol.messages import Deposit, Meet, Output, Prompt, StoreCall
from nbkit.group.protocol.requests import Requests
from nbkit.group.protocol.wire import Channel
from nbkit.group.serialization.results import pack_result
from nbkit.group.worker.boundaries import Boundaries
from nbkit.group.worker.failure import failure_of
from nbkit.group.worker.interrupts import Interrupts
from nbkit.group.worker.ledger import Bookkeeper
from nbkit.group.worker.namespace import Namespace
from nbkit.group.worker.reserve import Reserve
from nbkit.group.worker.votes import Votes
from nbkit.runtime.headroom import untouched_pages

_THREAD_BYTES = 16 << 20


class Control:
    """The control socket, and all that the two threads share."""

    def __init__(
        self, connection: socket.socket, namespace: Namespace, device: torch.device, park: Callable[[], None]
    ) -> None:
        self.channel = Channel[messages.Control](connection)
        self.fence = StepFence()  # first, so that a step which it refuses is not counted
        self.books = Bookkeeper()
        self.votes = Votes(self.books.ledger, lambda: self._released)
        self.interrupts = Interrupts(lambda optimizer: self.votes.cast(parallel.step_peers(optimizer)))
        self.boundaries = Boundaries(self.channel.send, self.books.ledger, park)
        self.reserve = Reserve()
        self.pid = os.getpid()
        self._namespace, self._device = namespace, device
        self._requests = Requests()
        self._groups = threading.Lock()  # held while backends are swapped, or used from a side thread
        self._stopping = threading.Lock()
        self._finished = 0  # the number of the last call that ended; a late request to stop it is ignored
        self._connected_by = 0  # likewise for the call that last connected, and a late request to release
        self._released = False
        self._last_counts: list[int] = []

    def ask(self, about: StoreCall | Prompt | Meet | Deposit | Output, timeout: float | None = None) -> Any:
        """Put a question to the owner, from any thread, and wait for the answer."""
        if os.getpid() != self.pid:
            if isinstance(about, StoreCall | Prompt):
                raise RuntimeError("A process forked from a rank cannot use the notebook's store or input.")
            return None
        with self._requests.open(about) as (number, future):
            if isinstance(about, StoreCall) and self._released:
                raise RuntimeError(RELEASED)
            self.channel.send(messages.Request(number, about))
            answer = future.result(timeout)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def finish(self, done: messages.Done) -> None:
        with self._stopping:
            self._finished = done.call
            self.interrupts.reset()
        self.channel.send(done)

    def release(self, call: int = sys.maxsize) -> None:
        """Break every connection to other ranks, unless a later call has made them anew."""
        with self._groups:
            if self._released or call < self._connected_by:
                return
            self._released = True
            for number in self._requests.waiting(StoreCall):
                self._requests.answer(number, RuntimeError(RELEASED))
            with contextlib.suppress(RuntimeError):  # the GPU may be lost
                self.fence.before_abort()
            c10d.release()

    def reconnect(self, call: int, swap_backends: Callable[[], None]) -> None:
        with self._groups:
            self._released, self._connected_by = False, call
            self.books.reset()
            c10d.forget_recorded_collectives()
            swap_backends()

    def serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        sys.settrace(None)  # in Python 3.11 a traced thread can spin for good while a signal is pending
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._obey(self.channel.receive())
        os.killpg(self.pid, signal.SIGKILL)

    def _obey(self, message: messages.Control) -> None:
        """Whatever may be slow gets a thread, so that it cannot hold up an interrupt."""
        match message:
            case messages.Answer(number, value):
                self._requests.answer(number, value)
            case messages.Query():
                _aside(self._answer, message)
            case messages.AskStatus(call):
                _aside(lambda: self.channel.send(messages.Sighting(call, self._status())))
            case messages.Release(call):
                self.reserve.release_for_control()
                _aside(self.release, call)
            case messages.HoldSteps(call):
                with self._stopping:
                    steps = self.interrupts.hold() if call > self._finished else 0
                _aside(self.channel.send, messages.Held(call, steps))
            case messages.StopAfter(call, steps):
                with self._stopping:
                    if call > self._finished:
                        self.interrupts.stop_after(steps)
            case holds.HoldLoops(call, number):
                self.boundaries.hear(message)
                _aside(self.channel.send, holds.Passed(number, self.boundaries.positions(call)))
            case holds.HoldAt() | holds.GoOn() | holds.Park():
                self.boundaries.hear(message)
            case messages.Interrupt(call):
                self.reserve.release_for_control()
                with self._stopping:
                    if call > self._finished:
                        self.interrupts.request()
            case _:
                assert_never(message)

    def _answer(self, query: messages.Query) -> None:
        answer: Any
        try:
            match query.about:
                case messages.Probe(parcel):
                    if self._device.type == "cuda":
                        torch.cuda.set_device(self._device)  # the current device is a setting of each thread
                    function, args = parcel.load()
                    answer = pack_result(function(*args), "result", "alone")
                case messages.Attributes(path):
                    answer = dir(functools.reduce(getattr, path[1:], self._namespace.names[path[0]]))
                case messages.Stack():
                    answer = (self.interrupts.armed and places.render(_main_frames())) or "  idle"
                case messages.Adopt(notebook):
                    answer = self._namespace.adopt(notebook)
                case _:
                    assert_never(query.about)
        except Exception as error:
            answer = failure_of(error)
        self.channel.send(messages.Answer(query.number, answer))

    def _status(self) -> Status | None:
        frames = _main_frames()
        # A half-made process group raises; the owner waits for an answer before it asks again.
        with contextlib.suppress(Exception):
            with self._groups:
                ledger, connected_by = self.books.ledger(), self._connected_by
            if self.books.transferring:
                return None
            # The flight recorder takes milliseconds to read, so a rank that is making progress is spared.
            # It asks the driver about its events, which may not answer until an abort: so not under the lock.
            is_stalled = ledger.counts == self._last_counts and not self._released
            recorded = c10d.recorded_collectives() if is_stalled else {}
            self._last_counts = ledger.counts
            if connected_by == self._connected_by:
                waits_in_store = bool(self._requests.waiting(StoreCall))
                status = Status(
                    ledger, recorded, places.place(frames), places.blocking_call(frames), waits_in_store
                )
                self.votes.show(status, held=self.boundaries.waiting)
                return status
        return None


def _main_frames() -> list[places.Frame]:
    return places.stack_of(sys._current_frames().get(threading.main_thread().ident or 0))


def _aside(function: Callable[..., None], *args: Any) -> None:
    """Where memory is short it runs at once: Python waits for good for a thread that fails to get going."""
    if untouched_pages(_THREAD_BYTES):
        threading.Thread(target=function, args=args, daemon=True).start()
    else:
        function(*args)
