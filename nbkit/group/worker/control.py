"""A rank's control thread, which answers the owner even while the main thread is blocked."""

import builtins
import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, assert_never

import torch

from nbkit._torch import c10d, waits
from nbkit._torch.waits import RELEASED
from nbkit.distributed.rendezvous import KEY_PREFIX
from nbkit.group.codec.results import pack_result
from nbkit.group.protocol import holds, messages, stack_frames
from nbkit.group.protocol.comm_log import Status
from nbkit.group.protocol.messages import Output, Prompt, StoreCall, StoreSnapshot
from nbkit.group.protocol.wire import Channel, PendingReplies
from nbkit.group.sync.namespace import Namespace
from nbkit.group.worker.comm_logger import CommLogger
from nbkit.group.worker.failure import failure_of
from nbkit.group.worker.interrupts import Interrupts
from nbkit.group.worker.reserve import Reserve
from nbkit.group.worker.steps import StepCoordinator
from nbkit.runtime.headroom import host_headroom, untouched_pages

_THREAD_BYTES = 16 << 20


class Control:
    """The control socket, and all that the two threads share."""

    def __init__(
        self, connection: socket.socket, namespace: Namespace, device: torch.device, park: Callable[[], None]
    ) -> None:
        self.channel = Channel[messages.Control](connection)
        self.comm_logger, self.interrupts = CommLogger(), Interrupts()
        self.steps = StepCoordinator(self.channel.send, self.comm_logger, self.interrupts, park)
        self.reserve = Reserve()
        self.pid = os.getpid()
        self._namespace, self._device = namespace, device
        self._replies = PendingReplies()
        self._groups = threading.Lock()  # held while backends are swapped, or used from a side thread
        self._stopping, self._completing = threading.Lock(), threading.Lock()
        self._finished = 0  # the number of the last call that ended; a late request to stop it is ignored
        self._connected_by = 0  # likewise for the call that last connected, and a late request to release
        self._last_counts: list[int] = []

    def ask(self, about: StoreCall | Prompt | StoreSnapshot | Output, timeout: float | None = None) -> Any:
        """Put a question to the owner, from any thread, and wait for the answer."""
        if os.getpid() != self.pid:
            if isinstance(about, StoreCall | Prompt):
                raise RuntimeError("A process forked from a rank cannot use the notebook's store or input.")
            return None
        # A rendezvous never blocks in the store, and is exact only if the store answers it during a repair.
        is_exempt = isinstance(about, StoreCall) and any(KEY_PREFIX in key for key in about.keys)
        with self._replies.open(None if is_exempt else about) as (number, future):
            if isinstance(about, StoreCall) and not is_exempt and waits.is_released():
                raise RuntimeError(RELEASED)
            self.channel.send(messages.RankRequest(number, about))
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
            if waits.is_released() or call < self._connected_by:
                return
            waits.release()
            for number in self._replies.waiting(StoreCall):
                self._replies.answer(number, RuntimeError(RELEASED))
            with contextlib.suppress(RuntimeError):  # the GPU may be lost
                self.steps.fence.before_abort()
            c10d.release()

    def reconnect(self, call: int, swap_backends: Callable[[], None]) -> None:
        with self._groups:
            self._connected_by = call
            self.comm_logger.reset()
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
        """Handle one message. Whatever may be slow gets a thread, so that it cannot hold up an interrupt."""
        match message:
            case messages.Answer(number, value):
                self._replies.answer(number, value)
            case messages.Query():
                _in_thread(self._answer, message)
            case messages.AskStatus(call):
                _in_thread(lambda: self.channel.send(messages.StatusReply(call, self._status())))
            case messages.Release(call):
                self.reserve.release_for_control()
                _in_thread(self.release, call)
            case holds.AskPosition(call, number):
                self.steps.receive(message)
                _in_thread(self.channel.send, holds.AtPosition(number, self.steps.positions(call)))
            case holds.RunUntil() | holds.GoOn() | holds.Park():
                self.steps.receive(message)
            case messages.InterruptJob(call):
                self.reserve.release_for_control()
                with self._stopping:
                    if call > self._finished:
                        self.interrupts.request()
                        self.steps.stop_waiting(call)
            case _:
                assert_never(message)

    def _answer(self, query: messages.Query) -> None:
        answer: Any
        try:
            match query.about:
                case messages.Probe(payload):
                    if self._device.type == "cuda":
                        torch.cuda.set_device(self._device)  # the current device is a setting of each thread
                    function, args = payload.load()
                    answer = pack_result(function(*args), "result", "alone")
                case messages.Complete() | messages.Inspect():
                    answer = self._ask_shell(query.about)
                case messages.StepCount():
                    answer = self.steps.step_count()
                case messages.Stack():
                    frames = stack_frames.main_stack() if self.interrupts.armed else []
                    answer = stack_frames.render(frames) or "  idle"
                case messages.SwitchNotebook(notebook):
                    answer = self._namespace.adopt(notebook)
                case messages.ExportImage():
                    raise LookupError("A rank keeps no images.")
                case _:
                    assert_never(query.about)
        except Exception as error:
            answer = failure_of(error)
        self.channel.send(messages.Answer(query.number, answer))

    def _ask_shell(self, about: messages.Complete | messages.Inspect) -> Any:
        with self._completing:  # jedi cannot serve two threads
            own = vars(builtins)["get_ipython"]()
            from nbkit.group.worker import shell

            if isinstance(about, messages.Inspect):
                return shell.help_on(own, about.name, about.detail_level)
            return shell.completions(own, about.code, about.cursor, use_jedi=about.use_jedi)

    def _status(self) -> Status | None:
        frames = stack_frames.main_stack()
        # A half-made process group raises; the owner waits for an answer before it asks again.
        with contextlib.suppress(Exception):
            with self._groups:
                comm_log, connected_by = self.comm_logger.comm_log(), self._connected_by
            if self.comm_logger.transferring:
                return None
            # The flight recorder takes milliseconds to read, so a rank that is making progress is spared.
            # It asks the driver about its events, which may not answer until an abort: so not under the lock.
            is_stalled = comm_log.counts == self._last_counts and not waits.is_released()
            recorded = c10d.recorded_collectives() if is_stalled else {}
            self._last_counts = comm_log.counts
            if connected_by == self._connected_by:
                waits_in_store = bool(self._replies.waiting(StoreCall))
                status = Status(
                    comm_log,
                    recorded,
                    stack_frames.place(frames),
                    stack_frames.blocking_call(frames),
                    waits_in_store,
                    self.steps.total,
                    host_headroom(),
                )
                self.steps.votes.publish_status(status, is_held=self.steps.is_waiting)
                return status
        return None


def _in_thread(function: Callable[..., None], *args: Any) -> None:
    """Run a function on a new thread, or at once if memory is short.

    Python waits for ever for a thread that has no memory to start in.
    """
    if untouched_pages(_THREAD_BYTES):
        threading.Thread(target=function, args=args, daemon=True).start()
    else:
        function(*args)
