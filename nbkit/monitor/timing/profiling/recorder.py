"""Running the profiler on one rank: all of a short block, and stretches of a long one."""

import _thread
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nbkit._torch.kineto import Event, Kineto
from nbkit._torch.optimizers import is_in_backward
from nbkit.distributed import get_device
from nbkit.distributed.step_hooks import Stage, Step, on_step
from nbkit.monitor.timing.profiling.event_memory import EventMemoryEstimator
from nbkit.monitor.timing.profiling.sampler import SAMPLE_S, Sampler, StackSample
from nbkit.monitor.timing.timers import wait_for_device

FIRST_S, LATER_S, MOST_STRETCHES = 2.0, 0.15, 24
FIRST_BYTES, LATER_BYTES = 2**24, 2**20
"""A stretch ends sooner once its events take this much. Reading them takes eight times as much."""
_SPACING = 1.5  # of the times at which stretches begin, so that the last is after about an hour
_STEP_PATIENCE_S = 10.0
_SIGNAL = signal.SIGVTALRM  # only simulated, so it cuts no system call short


class RankRecording(NamedTuple):
    """All that one rank has noted, by its own clock."""

    start: int
    end: int
    stretches: list[tuple[int, int]]
    events: list[Event]
    samples: list[StackSample]
    thread: int
    groups: frozenset[str] = frozenset()
    """The process groups that the rank is in."""


class Recorder:
    """Records one rank.

    The profiler says what ran, and a side thread says on which line. torch's own stacks cost far more. That
    thread goes on between the stretches.

    Stretches begin and end after an optimizer's step, so that they hold whole steps. If none comes, the side
    thread has the main one switch wherever it is.
    """

    def __init__(self, shift: int) -> None:
        """``shift`` leads from this rank's clock to the common one."""
        self._gpu = get_device().type == "cuda"
        self._kineto = Kineto(gpu=self._gpu)
        self._thread = threading.current_thread()
        self._stopped = threading.Event()
        self._side_thread = threading.Thread(target=self._watch, name="nbkit-profile", daemon=True)
        self._edges: list[int] = []  # on, off, on, ...
        self._sampler = Sampler(self._thread, shift)
        self._step_s = 0.0
        self._growth = EventMemoryEstimator()
        self._filled = (0, 0.0)  # the number of edges at which a stretch was last found full, and when
        self._switching = False
        self._old_handler: Any = None

    def start(self, meet: Callable[[], object]) -> None:
        """``meet`` waits for the peers, whose profilers may take a second longer to start."""
        self._kineto.start()
        try:
            meet()
        except BaseException:
            self._kineto.stop()
            raise
        self._edges.append(time.time_ns())
        self._sampler.restart()
        self._began = self._last_step = time.monotonic()
        self._due = self._began + FIRST_S
        self._hook = on_step(Stage.AFTER_UPDATE, self._after_step)
        if self._thread is threading.main_thread():
            self._old_handler = signal.signal(_SIGNAL, self._switch_if_due)
        self._side_thread.start()

    def stop(self) -> RankRecording:
        self._stopped.set()
        self._hook.remove()
        try:
            self._side_thread.join()
            if self._old_handler is not None:
                signal.signal(_SIGNAL, self._old_handler)
            if self._gpu:
                wait_for_device()
        finally:
            end = time.time_ns()
            if len(self._edges) % 2 == 0:
                self._kineto.switch(True)  # or a GPU's collection would stay off for the next profiler
            events = [event for event in self._kineto.stop() if event.start >= self._edges[0]]
        samples = self._sampler.samples(end)
        stretches = list(zip(self._edges[::2], [*self._edges[1::2], end], strict=False))
        thread = self._thread.native_id or 0
        return RankRecording(
            self._edges[0], end, stretches, events, samples, thread, frozenset(self._sampler.issued)
        )

    def _after_step(self, _: Step) -> None:
        if threading.current_thread() is self._thread:
            now = time.monotonic()
            self._step_s, self._last_step = now - self._last_step, now
            self._switch_if_due()

    def _switch_if_due(self, *_: object) -> None:
        if torch.compiler.is_compiling() or self._switching or self._stopped.is_set():
            return
        # The end of a backward pass would undo the switch.
        if time.monotonic() < self._due_at() or is_in_backward():
            return
        self._switching = True
        try:
            if self._gpu:
                wait_for_device()  # so that a stretch holds the same steps on the GPU as on the host
            turning_on = len(self._edges) % 2 == 0
            self._kineto.switch(turning_on)
            self._edges.append(time.time_ns())
            now = time.monotonic()
            # Fixed times, so that all ranks record the same stretches without a word between them.
            starts = (self._began + FIRST_S * _SPACING**n for n in range(-4, MOST_STRETCHES - 5))
            following = next((start for start in starts if start > now), float("inf"))
            self._due = now + LATER_S if turning_on else following
        finally:
            self._switching = False

    def _due_at(self) -> float:
        edges, when = self._filled
        return min(self._due, when) if edges == len(self._edges) else self._due

    def _watch(self) -> None:
        watched = 0
        while not self._stopped.wait(SAMPLE_S):
            edges = len(self._edges)
            self._sampler.look(is_recording=edges % 2 == 1)
            if edges % 2:
                if edges != watched:
                    watched = edges
                    self._growth.restart()
                most = FIRST_BYTES if edges == 1 else LATER_BYTES
                if self._filled[0] != edges and self._growth.nbytes() > most:
                    self._filled = edges, time.monotonic()
            patience = min(3 * self._step_s, _STEP_PATIENCE_S)
            if self._old_handler is not None and time.monotonic() > self._due_at() + patience:
                _thread.interrupt_main(_SIGNAL)
