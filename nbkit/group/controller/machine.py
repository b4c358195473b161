"""Seeing one job through on the ranks: relaying output, spotting faults, and stopping everyone after one."""

import _signal  # type: ignore[import-not-found, unused-ignore]
import contextlib
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from nbkit.display import rank_label
from nbkit.group.controller.diagnosis import Scene, joined
from nbkit.group.controller.driver import Crew
from nbkit.group.output.cell import CellOutput
from nbkit.group.protocol.wire import Message
from nbkit.group.worker.failure import Failure
from nbkit.group.worker.loop import Outcome, Status

GRACE_S = 0.7  # for a rank that is still computing when another fails
ALIGN_S = 0.5  # for training loops to reach the same optimizer step
RELEASE_S = 0.15  # after the interrupt, before connections are broken
STUCK_S = 1.5  # after the stop began, before a rank is called stuck
SLOW_NOTE_S = 5.0
_TICK_S = 0.05
_ANSWER_S = 0.25


class StopButton:
    """The user's interrupts during one call."""

    def __init__(self) -> None:
        self.pressed_at: float | None = None
        self.again = False
        """Pressed once more, late enough to be meant: a double click must not cost the model."""
        self.on_again: Any = None

    def press(self, *_: Any) -> None:
        if self.pressed_at is None:
            self.pressed_at = time.monotonic()
        elif time.monotonic() - self.pressed_at > STUCK_S:
            self.again = True
            if self.on_again:
                self.on_again()

    @contextlib.contextmanager
    def handling(self, handler: Any = None) -> Iterator[None]:
        """Take over SIGINT, since a KeyboardInterrupt could land in the middle of a message."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # Not signal.signal, whose search for an enum member is a tenth of a small call.
        previous = _signal.signal(signal.SIGINT, handler or self.press)
        try:
            yield
        finally:
            _signal.signal(signal.SIGINT, previous)


class Supervisor:
    def __init__(self, crew: Crew, output: CellOutput, button: StopButton) -> None:
        self._crew, self._output, self._button = crew, output, button
        self.pending: set[int] = set()
        self.outcomes: dict[int, Outcome] = {}
        self.causes: dict[int, Failure] = {}
        """Failures that came before any rank was stopped, and so are not our own doing."""
        self.verdict: str | None = None
        self._last_scene: Scene | None = None
        self.stopped_at: float | None = None
        self.released = False
        self.communicated = False
        self._absent: frozenset[int] = frozenset()
        self._deaths_before = len(crew.deaths)
        self._failed_at = math.inf
        self._next_look = math.inf
        self._interrupt_at = self._release_at = self._stuck_at = math.inf
        self._stalled_since = 0.0
        self._heard: set[int] = set()  # since the last look; a flood of output can hold up a rank's answer
        self._prompts: deque[tuple[int, int, str]] = deque()
        self._floor = -1, 0.0  # the rank last prompted, and until when the others let it ask again

    @property
    def died(self) -> bool:
        return len(self._crew.deaths) > self._deaths_before

    @property
    def uneventful(self) -> bool:
        """Whether all ranks finished by themselves, without an error and without using a process group."""
        busy = any(outcome.failure or outcome.ledger for outcome in self.outcomes.values())
        return not (busy or self.stopped_at or self.died)

    def begin(self, jobs: Mapping[tuple[int, ...], Message]) -> None:
        self.pending = {rank for ranks in jobs for rank in ranks}
        self._absent = frozenset(rank for ranks, job in jobs.items() if job[0] == "idle" for rank in ranks)
        self._button.on_again = self._kill_pending
        self._crew.send(jobs)
        self._stalled_since = time.monotonic()
        self._next_look = self._stalled_since + 0.3

    def wait(self) -> None:
        """Return when every rank has finished the user's job, been stopped, or died."""
        while self._take_events():
            now = time.monotonic()
            self._output.flush()
            if self.stopped_at is not None:
                self._go_on_stopping(now)
            elif self._button.pressed_at or self.died:
                self._stop(align=True)
            elif self._prompts:
                self._prompt(now)
            elif now >= self._failed_at + GRACE_S:
                self._stop(align=True)
            elif now >= self._next_look and self._look(now):
                self._stop(align=False)
        self._output.transient("waiting", "")
        if self.stopped_at is None and not (self._crew.deaths or self._crew.broken):
            self.verdict = self.final_verdict()

    def final_verdict(self) -> str | None:
        """Once all have finished: anything left over that could pair with a later call's collective."""
        return self._scene({}).verdict() if self.communicated else None

    def wait_for_upkeep(self, timeout: float, *, interruptible: bool = False) -> str | None:
        """Wait for one of nbkit's own jobs. Returns what went wrong, if anything did."""
        deadline = time.monotonic() + timeout
        while self._take_events() and not self.causes and not self.died:
            if interruptible and self._button.pressed_at:
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                return f"{rank_label(self.pending)} did not answer within {timeout:.0f} s"
        if self.causes:
            rank, failure = min(self.causes.items(), key=lambda item: item[1].transport)
            return f"rank {rank} raised {failure.summary}"
        return "a rank died" if self.died else None

    def _take_events(self) -> bool:
        """Handle what arrives within a tick. Returns whether any rank is still at work."""
        deadline = time.monotonic() + _TICK_S
        while self.pending and (left := deadline - time.monotonic()) > 0:
            if (event := self._crew.events.get(timeout=left)) is None:
                self.pending -= self._crew.deaths.keys()
                continue
            rank, (kind, *args) = event
            if kind == "done":
                self._finish(rank, *args)
            elif kind == "exit":
                self.pending.discard(rank)
            elif kind == "input":
                self._prompts.append((rank, args[0], args[1]))
            else:
                self._heard.add(rank)
                getattr(self._output, kind)(rank, *args)
        return bool(self.pending)

    def _finish(self, rank: int, number: int, outcome: Outcome) -> None:
        if number != self._crew.number:  # from a repair that was given up
            return
        self.pending.discard(rank)
        self.outcomes[rank] = outcome
        if ledger := outcome.ledger:
            before = self._crew.ledgers.get(rank)
            self.communicated |= bool(ledger.last) or (before and before.counts) != ledger.counts
            self._crew.ledgers[rank] = ledger
        now = time.monotonic()
        self._next_look = min(self._next_look, now + _TICK_S)
        failure = outcome.failure
        # Until the signal is sent, only the gate before an optimizer step interrupts a rank.
        undisturbed = self.stopped_at is None or (self._interrupt_at < math.inf and not self.released)
        if failure and undisturbed and not (failure.interrupted and self.stopped_at):
            self.causes[rank] = failure
            self._failed_at = min(self._failed_at, now)

    def _statuses(self) -> dict[int, Status]:
        answers = self._crew.ask(sorted(self.pending), "status", timeout=_ANSWER_S)
        return {rank: status for rank, status in answers.items() if isinstance(status, Status)}

    def _scene(self, running: Mapping[int, Status]) -> Scene:
        crew = self._crew
        finished = {r: crew.ledgers[r] for r in crew.living if r not in self.pending and r in crew.ledgers}
        return Scene(finished, running, self._absent)

    def _look(self, now: float) -> bool:
        """Ask the ranks where they are. Returns whether the call can no longer end by itself."""
        if self._crew.deaths or self._crew.broken:  # connections are released, so nothing can wait
            self._next_look = math.inf
            return False
        earlier, scene = self._last_scene, self._scene(self._statuses())
        self._last_scene = scene
        # Answers are not simultaneous, so a verdict has to hold twice.
        verdict, suspected = scene.verdict(earlier), earlier is not None and earlier.verdict(scene)
        if verdict and suspected:
            self.verdict = verdict
            return True
        before = {rank: status.ledger for rank, status in earlier.running.items()} if earlier else {}
        silent, self._heard = self.pending - scene.running.keys() - self._heard, set()
        moved = any(before.get(rank) != scene.running[rank].ledger for rank in scene.waiting)
        if moved or not (scene.waiting or silent):
            self._stalled_since = now
        slow = now - self._stalled_since
        self._output.transient("waiting", _waiting_note(scene, silent, slow) if slow >= SLOW_NOTE_S else "")
        self._next_look = now + (_TICK_S if verdict or self.causes else 0.6)
        return False

    def _stop(self, *, align: bool) -> None:
        self.stopped_at = now = time.monotonic()
        self._stuck_at = now + STUCK_S
        self._interrupt_at = now
        if align:
            steps = self._crew.ask(self.pending, "steps", self._crew.number, timeout=_ANSWER_S)
            most = max([*steps.values(), *(outcome.steps for outcome in self.outcomes.values())], default=0)
            self._crew.stop(self.pending, "stop_after", most)
            if most:
                self._interrupt_at = now + ALIGN_S
        self._go_on_stopping(now)

    def _go_on_stopping(self, now: float) -> None:
        while self._prompts:
            rank, number, _ = self._prompts.popleft()
            self._crew.answer(rank, number, EOFError("The call is being stopped."))
        if now >= self._interrupt_at:
            self._crew.stop(self.pending, "request")
            self._interrupt_at, self._release_at = math.inf, now + (0 if self.verdict else RELEASE_S)
        if now >= self._release_at:
            self._crew.stop(self._crew.living, "release")
            self._release_at, self.released = math.inf, True
        if now >= self._stuck_at:
            self._stuck_at = math.inf
            statuses = self._statuses()
            where = {r: f"(at {statuses[r].place})" if r in statuses else "(no answer)" for r in self.pending}
            again = "again" if self._button.pressed_at else "twice"
            self._output.note(
                f"nbkit: not stopped yet, probably stuck in C code: {joined(where)}. Waiting keeps the "
                f"state. Interrupt {again} to end {rank_label(self.pending)}."
            )

    def _kill_pending(self) -> None:
        self._crew.killed |= self.pending
        for rank in list(self.pending):
            self._crew.links[rank].kill()

    def _prompt(self, now: float) -> None:
        """Serve one prompt. A rank in the debugger keeps the floor until it stops asking."""
        rank, until = self._floor
        prompt = next((each for each in self._prompts if each[0] == rank), None)
        if prompt is None and now < until:
            return
        rank, number, text = prompt = prompt or min(self._prompts)
        self._prompts.remove(prompt)
        answer: str | BaseException
        try:
            with self._button.handling(signal.default_int_handler):
                answer = self._output.read_line(text)
        except KeyboardInterrupt:
            self._button.press()
            answer = EOFError("Interrupted.")
            self._stop(align=False)
        except Exception as error:
            answer = EOFError(f"Nobody can answer a prompt here: {error}")
        self._crew.answer(rank, number, answer)
        self._floor = rank, time.monotonic() + 0.5
        self._failed_at = max(self._failed_at, time.monotonic())


def _waiting_note(scene: Scene, silent: set[int], seconds: float) -> str:
    said = {
        rank: scene.describe(rank)
        + (f" for {rank_label(scene.waiting[rank])}" if rank in scene.waiting else "")
        for rank in scene.running
    } | dict.fromkeys(silent, "give{s} no answer, as when C code holds the GIL")
    return f"For {seconds:.0f} s: {joined(said)}."
