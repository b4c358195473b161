"""The state machine of a group's life. It does no I/O and reads no clock, so every race is a unit test."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import assert_never

from nbkit.display import rank_label
from nbkit.errors import GroupError, briefly
from nbkit.group.controller import events, repair, reports
from nbkit.group.controller.events import Finished, Instruction, Note, Notification, Notify, Request, Send
from nbkit.group.controller.hangs import SLOW_NOTE_S, HangDetector
from nbkit.group.controller.hold import (
    PAUSE_NOTE_S,
    SNAPSHOT_PATIENCE_S,
    Hold,
    PauseWaiters,
    Stop,
    late_for_snapshot,
)
from nbkit.group.controller.kv_store import KeyValueStore
from nbkit.group.controller.state import Death, Execution, GroupState, Health, Phase
from nbkit.group.protocol import holds, messages
from nbkit.group.protocol.comm_log import CommLog
from nbkit.group.protocol.deltas import NamespaceDelta
from nbkit.group.protocol.holds import Action
from nbkit.group.protocol.jobs import (
    Align,
    CallFunction,
    Connect,
    Debug,
    Execute,
    Reconnect,
    Restore,
    Resume,
    TakeSnapshot,
    is_user_run,
)
from nbkit.group.protocol.leftovers import Leftover
from nbkit.group.protocol.messages import Answer, Done, InterruptJob, Release, Work
from nbkit.group.snapshot.index import LAST_ATTEMPT, TIMED, PendingSnapshot, SnapshotIndex
from nbkit.group.snapshot.record import Snapshot

CONNECT_TIMEOUT_S = 300.0
GRACE_S = 0.7  # for a rank that is still computing when another fails
STUCK_S = 1.5  # until a stopping rank is called stuck; two interrupts this close count as one
_THINNING_S = 0.25
LEAVE_S = 0.5  # for a repair to end after an interrupt, before it is left to go on alone


class Controller:
    """Runs requests one at a time. Each ends with the ranks in step, or with an error and a repair."""

    def __init__(self, hosts: Sequence[str], snapshot_index: SnapshotIndex | None = None) -> None:
        self.health = Health(hosts, snapshot_index or SnapshotIndex())
        self._index = self.health.snapshot_index
        self.phase = Phase.IDLE
        self.execution: Execution | None = None
        self.held: Execution | None = None
        """The run that is paused, if there is one. Any ``execution`` is then a visit to it."""
        self.queue: list[Request] = []
        self._pause = PauseWaiters()
        self._now = 0.0
        self._out: list[Instruction] = []
        self._everyone = frozenset(range(len(hosts)))
        self._store = KeyValueStore()
        self._comm_logs: dict[int, CommLog] = {}  # each rank's, as it stood when it last finished a job
        self._labels: dict[str, str] = {}  # file name -> "cell 7", for all code that the ranks were given
        self._tails: list[deque[str]] = [deque(maxlen=40) for _ in hosts]
        # By rank and request number, the deltas of requests that never began. Later ones build on them.
        self._skipped: list[dict[int, NamespaceDelta]] = [{} for _ in hosts]
        self._steps = [0] * len(hosts)  # that each rank is known to have taken
        self._idle_steps: list[int] = []  # the same, when a snapshot last failed between calls
        self._thinned_at = -math.inf
        self._unanswered: set[int] = set()  # a rank that holds the GIL is asked for its status only once
        # The job that is out: the user's, or one of a repair.
        self._call, self._sent_at = 0, 0.0
        self._pending: set[int] = set()
        self._done: dict[int, Done] = {}
        self._hang_detector = HangDetector(0)
        self._hold: Hold | None = None
        self._saving: PendingSnapshot | None = None
        self._stop: Stop | None = None
        self._repair: repair.Repair | None = None

    @property
    def busy(self) -> bool:
        """Whether somebody waits for a request. A paused run, and those behind it, do not count."""
        waiting = any(request.visit for request in self.queue) if self.paused else self.queue or self.held
        return bool(waiting or (self.execution and self.execution.followed))

    @property
    def paused(self) -> bool:
        return self.held is not None and self._pause.wanted and not self.held.must_stop

    @property
    def awaits_snapshot(self) -> bool:
        """Whether the idle ranks have steps that are to be saved once a snapshot is due."""
        index, is_tried = self._index, self._steps == self._idle_steps
        wanted = index.every == "auto" and index.has_unsaved_steps and index.left_apart is None
        return wanted and not is_tried and self.health.whole

    def state(self) -> GroupState:
        if not ((self.execution and not self.execution.is_own) or self.held or self.queue):
            return GroupState(self.health)
        waiting = [request.number for request in self.queue]
        followed = [each.request.number for each in (self.execution, self.held) if each and each.followed]
        obstacle = reports.drifted_apart(self.held) if self.held else ""
        return GroupState(
            self.health,
            self.phase,
            False,
            self.busy,
            self.paused,
            waiting,
            followed,
            obstacle,
            self._pause.wanted,
        )

    def handle(self, event: events.Event, now: float) -> list[Instruction]:
        """Take in one event, and return what is to be done, in order."""
        self._now = now
        match event:
            case events.Received(rank, message):
                self._receive(rank, message)
            case events.Submitted(request, interrupted):
                self.queue.insert(
                    sum(each.visit for each in self.queue) if request.visit else len(self.queue), request
                )
                if interrupted:
                    self._interrupt(request, ())
                elif self.execution and not (self.execution.followed or self.execution.is_own):
                    self._notify(Note(reports.waiting_behind(self.phase, self._pending)))
            case events.Cancelled(request):
                if request in self.queue:
                    self._skip(request, CancelledError())
            case events.Interrupt(request, transferring):
                self._interrupt(request, transferring)
            case events.PauseRequested(waiter, _, run):
                if run is None or run in self.state().followed:
                    self._pause.want(waiter, run)
            case events.ResumeRequested() if self.held and (obstacle := reports.drifted_apart(self.held)):
                self._out.append(Notify(self.held.request, Note(f"nbkit: {obstacle}")))
            case events.ResumeRequested(keep):
                if self.held:
                    self.held.keeps_visits = keep
                self._out += self._pause.end(GroupError("The run was resumed before it had paused."))
            case events.DeleteSnapshot(name):
                self._index.delete(name)
                self._send(sorted(self._everyone), messages.KeepOnly(self._numbers_in_use()))
            case events.PromptAnswered(value):
                if self.execution and self.execution.prompting:
                    self._answer_prompt(self.execution, value)
            case events.Closing():
                self.health.closed = True
                self._release_ranks()
                self._send(self.health.living, messages.Shutdown())
            case events.ControllerFailed(error):
                self._break(f"nbkit lost track of a call that was still running. {reports.RESTART}")
                if self.execution:
                    self._end(self.execution, error)
                if self.held:
                    self.execution, self.held = self.held, None
                    self._end(self.execution, error)
            case events.Tick():
                pass
            case _:
                assert_never(event)
        while self._advance():
            pass
        out, self._out = self._out, []
        return out

    def _advance(self) -> bool:
        """Do what the phase and the time call for. Returns whether there may be more to do."""
        execution, before = self.execution, (self.phase, self._call)
        if execution is None:
            return self._idle()
        if self.phase is Phase.CONNECTING:
            self._connecting(execution)
        elif self.phase is Phase.REPAIRING:
            self._repairing(execution)
        elif self._saving:
            self._save(execution, self._saving)
        elif self.phase is Phase.PARKING:
            self._parking(execution)
        elif not self._pending:
            self._conclude(execution)
        elif self._stop:
            self._stopping(execution, self._stop)
        else:
            self._running(execution)
        return before != (self.phase, self._call)

    def _idle(self) -> bool:
        if self.held and not self.health.whole:
            self.held.interrupted_at = min(self.held.interrupted_at, self._now)  # it can only be stopped
        if self.queue and (not self.held or (self.queue[0].visit and not self.held.must_stop)):
            self._begin(self.queue[0])
        elif self.held and not self.paused:
            self.execution, self.held = self.held, None
            self._notify(Note("", passing=True))
            self._notify(events.Started())
            self._resume(self.execution)
        elif not (self.held or self._pause.wanted) and self.awaits_snapshot and self._index.is_due(self._now):
            request = Request(TakeSnapshot(TIMED), {tuple(self.health.living): None})
            self.execution = Execution(request, self.health, self._comm_logs, 0, followed=False, is_own=True)
            self.execution.is_sent = True
            self._begin_saving(TIMED, is_automatic=True)
        else:
            if self._pause.wanted:
                self._out += self._pause.landed() if self.held else self._pause.end(None)
            return False
        return True

    # What ranks say

    def _receive(self, rank: int, message: messages.FromRank) -> None:
        match message:
            case Done():
                if self.execution and message.call == self._call:  # else its job was given up
                    self._take(self.execution, rank, message)
            case messages.Text() | messages.Display() | messages.Clear() | messages.Frame():
                if isinstance(message, messages.Text):
                    self._tails[rank].append(message.text[-2000:])
                self._hang_detector.heard.add(rank)
                self._notify(events.RankOutput(rank, message))
            case messages.RankRequest(number, about):
                if isinstance(about, messages.StoreCall):
                    self._out += self._store.serve(rank, number, about)
                elif isinstance(about, messages.StoreSnapshot):
                    pass  # the rank's parent has taken it
                elif not isinstance(about, messages.Prompt):
                    self._receive(rank, about)
                    self._send([rank], Answer(number, None))
                elif self.execution and self.phase in (Phase.RUNNING, Phase.STOPPING):
                    self.execution.prompts.append((rank, number, about.text))
                else:
                    self._send([rank], Answer(number, EOFError("No cell is running to answer input().")))
            case messages.StatusReply(call, status):
                self._unanswered.discard(rank)
                if call == self._call:
                    self._hang_detector.receive(rank, status)
                if status:
                    self._note_steps(rank, status.steps)
                    self._spare_memory(status.headroom)
            case holds.AtPosition() | holds.Reached():
                if self._hold:
                    self._hold.receive(rank, message, self._now)
            case messages.Exit(status, crash):
                if status is None and not self.health.closed:
                    self._index.lose()
                    self._send(sorted(self._everyone), messages.KeepOnly([]))
                site = reports.crash_site(crash, self._labels)
                self.health.deaths[rank] = Death(status, site, "".join(self._tails[rank]))
                self._pending.discard(rank)
                # Only the first, or a job that is cancelled would flood the cell. The next call names all.
                if not (self.execution or self.held or self.health.closed) and len(self.health.deaths) == 1:
                    self._release_ranks()
                    self._notify(Note(f"nbkit: {reports.death_error(self.health)}"))
            case Answer():
                pass  # to a query, which passes the controller by
            case _:
                assert_never(message)

    def _note_steps(self, rank: int, steps: int) -> None:
        if steps > self._steps[rank]:
            self._steps[rank], job = steps, self.execution and self.execution.request.job
            if not (isinstance(job, CallFunction) and job.is_trial):
                self._index.note_steps()
            if self.execution:
                self.execution.has_stepped = True

    def _spare_memory(self, headroom: float) -> None:
        """Have the history of snapshots give way to a run that needs more and more memory."""
        if self._index.snapshots and not self._saving and self._now >= self._thinned_at + _THINNING_S:
            self._thinned_at = self._now
            if any(self._index.thin(headroom)):
                self._send(sorted(self._everyone), messages.KeepOnly(self._numbers_in_use()))

    def _take(self, execution: Execution, rank: int, done: Done) -> None:
        self._note_steps(rank, done.steps)
        self._pending.discard(rank)
        (execution.parked if done.parked else self._done)[rank] = done
        if done.drift and self.held:
            self.held.drifts[rank] = done.drift
        if done.scope:
            self.health.scopes[rank] = done.scope
        if comm_log := done.comm_log:
            before = self._comm_logs.get(rank)
            execution.communicated |= bool(comm_log.last) or (before and before.counts) != comm_log.counts
            self._comm_logs[rank] = comm_log
        if self.phase is Phase.RUNNING and not self._hang_detector.is_open:
            self._hang_detector.due = min(self._hang_detector.due, self._now + 0.05)
        if not done.failure or self.phase in (Phase.REPAIRING, Phase.SAVING):
            return
        # Until the signal is sent, only a step's COMMIT stage interrupts a rank.
        if not (self._stop and (self._stop.interrupted or done.failure.interrupted)):
            execution.causes[rank] = done.failure
            execution.grace_ends = min(execution.grace_ends, self._now + GRACE_S)

    # What the user does

    def _interrupt(self, request: Request | None, transferring: Collection[int]) -> None:
        execution = self.execution
        if execution and execution.is_own:  # the user knows nothing of that, and means what waits behind it
            execution, request = None, request or next(iter(self.queue), None)
        if request and request in self.queue:
            self._skip(request, briefly(KeyboardInterrupt("The call had not begun, so nothing ran.")))
        elif request and request in self._pause.waiters:
            self._out += self._pause.withdraw(request)
        elif self.held and (request == self.held.request or not (request or execution)):
            self.held.interrupted_at = min(self.held.interrupted_at, self._now)
        elif execution and request in (None, execution.request):
            execution.interrupted_at = min(execution.interrupted_at, self._now)
            if 0 < self._now - execution.interrupted_at <= STUCK_S:
                return  # a double click must not cost the model
            if self.phase is Phase.REPAIRING and execution.followed:
                execution.leave_at = min(execution.leave_at, self._now + LEAVE_S)
            elif self.phase is Phase.REPAIRING:
                self._give_up(execution, "you interrupted it twice")
            elif self.phase in (Phase.STOPPING, Phase.SAVING) and self._now > execution.interrupted_at:
                # A rank that is still being sent its job, or sending its result, is not stuck in it.
                stuck = self._pending.difference(transferring if execution.followed else ())
                self.health.killed |= stuck
                self._send(sorted(stuck), messages.Kill())
                if stuck != self._pending:
                    self._leave(execution)

    def _answer_prompt(self, execution: Execution, value: str | BaseException) -> None:
        rank, number, _ = execution.prompts.popleft()
        self._send([rank], Answer(number, value))
        execution.prompting, execution.last_prompted = False, (rank, self._now + 0.5)
        execution.grace_ends = max(execution.grace_ends, self._now + GRACE_S)

    def _drop_prompts(self, execution: Execution) -> None:
        while execution.prompts:
            self._answer_prompt(execution, EOFError("The call is over, so nobody will answer."))

    # The phases

    def _begin(self, request: Request) -> None:
        if refusal := reports.refusal(self.health, request.ranks, request.by_number):
            self._skip(request, refusal)
            return
        self.queue.remove(request)
        self.execution = Execution(request, self.health, self._comm_logs, len(self.health.deaths))
        self.phase = Phase.CONNECTING if isinstance(request.job, Connect) else Phase.RUNNING
        self._hang_detector = HangDetector(self._now)
        leftovers = self._leftovers_in_the_way(request)
        self.execution.giving_way = sorted({each.call for each in leftovers})
        if isinstance(request.job, TakeSnapshot):
            self.execution.is_sent = True
            self._begin_saving(request.job.name)
        elif any(each.needs_saving for each in leftovers):
            self._begin_saving(LAST_ATTEMPT)
        elif self._index.is_due_before(request.replaces) and self.health.whole and not self.held:
            self._begin_saving(TIMED, is_automatic=True)
        else:
            self._send_request(self.execution)
        if isinstance(request.job, Execute):
            self._labels[request.job.filename] = request.job.label
        self._notify(events.Started())

    def _leftovers_in_the_way(self, request: Request) -> list[Leftover]:
        """What is kept of earlier attempts at this very code. Without a snapshot, it could not be dropped."""
        if not (request.mentions and self.health.whole) or self.held:
            return []
        kept = [
            each
            for rank in request.ranks
            if rank in self.health.scopes
            for each in self.health.scopes[rank].leftovers
        ]
        staying = {each.call for each in kept if not each.names.isdisjoint(request.mentions.names)}
        return [each for each in kept if each.is_run_again_by(request.mentions) and each.call not in staying]

    def _send_request(self, execution: Execution) -> None:
        self._dispatch(execution.request, self._first_hold(execution, ()), execution.giving_way)
        self._done, execution.is_sent = execution.outcomes, True

    def _send_after_saving(
        self, execution: Execution, name: str | None, outcome: Snapshot | GroupError
    ) -> None:
        """Begin the call that had to wait until what it replaces was saved."""
        if execution.must_stop or not self.health.whole:
            self._note_skipped(execution.request)
            error = reports.error_of(execution, "The call had not begun, so nothing ran.")
            return self._end(execution, error or reports.refusal(self.health, execution.request.ranks, False))
        if isinstance(outcome, GroupError) and name == LAST_ATTEMPT:
            execution.giving_way = ()
            self._notify(Note(reports.not_saved(outcome)))
        elif isinstance(outcome, Snapshot) and name == LAST_ATTEMPT:
            execution.saved_step = outcome.step
        self.phase, self._hang_detector = Phase.RUNNING, HangDetector(self._now)
        self._send_request(execution)

    def _connecting(self, execution: Execution) -> None:
        error: BaseException
        if execution.interrupted:
            error = KeyboardInterrupt()
        elif self.health.deaths:
            error = reports.death_error(self.health, starting=True)
        elif problem := self._problem(CONNECT_TIMEOUT_S):
            error = GroupError(f"The group could not start: {problem}\n{reports.DOCTOR}")
        else:
            if not self._pending:
                self.health.pids = [done.value for _, done in sorted(execution.outcomes.items())]
                self._index.begin_ranks(self._now)
                self._end(execution, None)
            return
        self._break(f"The ranks failed to start. {reports.RESTART}")
        self._end(execution, error)

    def _running(self, execution: Execution) -> None:
        detector = self._hang_detector
        may_hold = self._hold or self._pause.wanted or self._index.is_due(self._now)
        if may_hold and self._holding(execution):
            return
        if self.health.closed:
            self._begin_stop(execution, align=False)
        elif execution.interrupted or execution.died:
            self._begin_stop(execution, align=not execution.prompts)
        elif execution.prompts:
            self._offer_prompt(execution)
        elif self._now >= execution.grace_ends:
            self._begin_stop(execution, align=True)
        elif self._now >= detector.due and self.health.whole:  # else all is released, and nothing can wait
            self._poll_status()
        elif (statuses := detector.close(self._pending, self._now)) is not None:
            collectives = execution.collectives(statuses)
            execution.verdict, note = detector.judge(
                collectives, self._pending, self._now, hurry=bool(execution.causes)
            )
            self._notify(Note(note, passing=True))
            if execution.verdict:
                self._begin_stop(execution, align=False)
            elif hold := self._hold:
                hold.check_deadlock(statuses)
                if hold.action is Action.PAUSE and self._now > hold.began + PAUSE_NOTE_S:
                    self._out += self._pause.explain(hold.whereabouts(self._pending, statuses))

    def _holding(self, execution: Execution) -> bool:
        """Work towards a step boundary, if anything wants one. Returns whether the ranks are at one."""
        snapshot_index, hold = self.health.snapshot_index, self._hold
        if hold and hold.action is Action.SNAPSHOT and self._now > hold.waited_since + SNAPSHOT_PATIENCE_S:
            snapshot_index.postpone(self._now, 10 * SNAPSHOT_PATIENCE_S)
            if snapshot_index.is_first_mention("late"):
                self._notify(Note(late_for_snapshot(self._pending - hold.reached.keys())))
        possible = self._is_a_run(execution) and not (execution.must_stop or execution.prompts)
        action = Action.PAUSE if self._pause.wanted else Action.SNAPSHOT
        if not possible or (action is Action.SNAPSHOT and not snapshot_index.is_due(self._now)):
            if hold:
                self._hold = None
                self._send(sorted(self._pending), holds.GoOn(self._call))
            return False
        if not hold or hold.action is not action:
            hold = self._hold = Hold(self._call, execution, self._now, action)
        if hold.has_landed(self._pending):
            self.phase = Phase.PARKING
            self._send(sorted(self._pending), holds.Park(self._call))
            return True
        self._out += hold.advance(self._pending, self._now)
        if hold.reached and not self._hang_detector.is_open:
            self._hang_detector.due = min(self._hang_detector.due, self._now + 0.1)
        return False

    def _is_a_run(self, execution: Execution) -> bool:
        return is_user_run(execution.request.job) and not self.held and self.health.whole

    def _parking(self, execution: Execution) -> None:
        if self._pending:
            return
        self._apply_receipts(execution)
        hold, self._hold = self._hold, None
        if hold and hold.action is Action.SNAPSHOT and not execution.must_stop and self.health.whole:
            self._begin_saving(TIMED, is_automatic=True, since=hold.waited_since)
        else:
            self._pause_or_resume(execution)

    def _pause_or_resume(self, execution: Execution) -> None:
        if execution.must_stop or not self._pause.wanted:
            return self._resume(execution)
        if not execution.has_paused and (news := reports.within_reach(execution.parked)):
            self._out += [Notify(waiter, Note(f"nbkit: {news}")) for waiter in self._pause.waiters]
        execution.has_paused = True
        self._notify(events.Started(paused=True))
        self.phase, self.execution, self.held = Phase.IDLE, None, execution

    def _resume(self, execution: Execution) -> None:
        parked, execution.parked, execution.drifts = execution.parked, {}, {}
        job, hold = (
            Resume(execution.must_stop, execution.keeps_visits),
            self._first_hold(execution, parked.values()),
        )
        self.phase, self._hang_detector, execution.keeps_visits = (
            Phase.RUNNING,
            HangDetector(self._now),
            False,
        )
        self._dispatch(Request(job, {tuple(sorted(parked.keys() - self.health.deaths.keys())): None}), hold)
        self._done = execution.outcomes
        if job.stop:
            self._begin_stop(execution, align=False)

    def _first_hold(self, execution: Execution, parked: Iterable[Done]) -> holds.RunUntil | None:
        """The hold to send along with the next job, if a timed snapshot is already due."""
        is_due = self._index.is_due(self._now)
        if not is_due or execution.must_stop or self._pause.wanted or not self._is_a_run(execution):
            return None
        self._hold = Hold(self._call + 1, execution, self._now, Action.SNAPSHOT)
        return self._hold.run_beyond(done.positions for done in [*parked, *execution.outcomes.values()])

    def _begin_saving(self, name: str | None, *, is_automatic: bool = False, since: float = math.inf) -> None:
        self.phase = Phase.SAVING
        self._saving = PendingSnapshot(self._index, name, min(since, self._now), is_automatic=is_automatic)
        self._dispatch(Request(self._saving.job, {tuple(self.health.living): None}))

    def _save(self, execution: Execution, saving: PendingSnapshot) -> None:
        failed = any(done.failure for done in self._done.values())
        if (failed or execution.must_stop) and not saving.called_off:
            saving.called_off = True
            self._send(sorted(self._pending), InterruptJob(self._call))
        if self._pending:
            return
        self._saving = None
        if not execution.must_stop and saving.makes_room(self._done):
            self._send(sorted(self._everyone), messages.KeepOnly(self._numbers_in_use()))
            return self._begin_saving(
                saving.job.name, is_automatic=saving.job.is_automatic, since=saving.since
            )
        outcome, notes = saving.conclude(self._done, len(self._everyone), self._now)
        self._send(sorted(self._everyone), messages.KeepOnly(self._numbers_in_use(), saving.keeps_spare))
        for note in notes:
            self._notify(Note(note))
        if not self.health.whole:
            self._release_ranks()
        if execution.is_own:
            self._idle_steps = [] if isinstance(outcome, Snapshot) else list(self._steps)
            self._end(execution, None)
            if execution.died and not self.health.closed:
                self._notify(Note(f"nbkit: {reports.death_error(self.health)}"))
        elif not execution.is_sent:
            self._send_after_saving(execution, saving.job.name, outcome)
        elif execution.parked:
            self._pause_or_resume(execution)
        elif execution.must_stop:
            self._end(execution, reports.error_of(execution, "Their variables are intact."))
        elif not isinstance(execution.request.job, TakeSnapshot):
            self._end(execution, None)
        elif isinstance(outcome, GroupError):
            self._end(execution, outcome)
        else:
            execution.outcomes[0] = Done(self._call, outcome)
            self._end(execution, None)

    def _numbers_in_use(self) -> list[int]:
        return self._index.numbers + ([self._saving.job.number] if self._saving else [])

    def _succeed(self, execution: Execution) -> None:
        if isinstance(job := execution.request.job, Align):
            self._index.left_apart = None
        elif self._index.left_apart is not None and execution.has_stepped:
            self._index.left_apart = None  # the user has gone on as things are
        elif isinstance(job, Restore):
            self._index.note_restored(job.key)
            if self.held:
                self.held.drifts.clear()
        is_due = self._index.is_due_after(job, self._now)
        if is_due and self.health.whole and not (self.held or execution.must_stop):
            self._stop = self._repair = None
            self._begin_saving(TIMED, is_automatic=True)
        else:
            self._end(execution, None)

    def _apply_receipts(self, execution: Execution) -> None:
        dones = {**execution.outcomes, **execution.parked}
        if receipts := {rank: done.receipt for rank, done in dones.items() if done.receipt}:
            self._out.append(events.ApplyReceipts(receipts))
            for done in dones.values():
                done.receipt = None

    def _offer_prompt(self, execution: Execution) -> None:
        """Show the next ``input()`` prompt. A rank in the debugger keeps its turn until it stops asking."""
        rank, until = execution.last_prompted
        prompt = next((each for each in execution.prompts if each[0] == rank), None)
        if not execution.prompting and (prompt or self._now >= until):
            execution.prompts.remove(prompt := prompt or min(execution.prompts))
            execution.prompts.appendleft(prompt)
            execution.prompting = True
            self._notify(messages.Prompt(prompt[2]))

    def _poll_status(self) -> None:
        self._hang_detector.open(self._now)
        self._send(sorted(self._pending - self._unanswered), messages.AskStatus(self._call))
        self._unanswered |= self._pending

    def _begin_stop(self, execution: Execution, *, align: bool) -> None:
        if self._hold and not align:
            self._send(sorted(self._pending), holds.GoOn(self._call))
        self._hold = Hold(self._call, execution, self._now, Action.STOP) if align else None
        self.phase, self._stop = Phase.STOPPING, Stop(self._call, execution, self._now, self._hold)
        self._hang_detector = HangDetector(self._now)
        self._hang_detector.due = self._now + STUCK_S
        self._notify(Note("", passing=True))

    def _stopping(self, execution: Execution, stop: Stop) -> None:
        self._out += stop.advance(self._pending, self._now)
        if stop.interrupted:
            self._drop_prompts(execution)
        if self._now >= self._hang_detector.due:
            self._poll_status()
        elif (statuses := self._hang_detector.close(self._pending, self._now)) is not None:
            self._notify(
                Note(reports.not_stopped(self._pending, statuses, interrupted=execution.interrupted))
            )

    def _conclude(self, execution: Execution) -> None:
        """End the call or begin its repair, now that every rank has finished, stopped or died."""
        health, failures = self.health, execution.failures
        self._drop_prompts(execution)
        self._apply_receipts(execution)
        self._hold = None
        if not isinstance(execution.request.job, Debug):
            health.failed = sorted(failures, key=lambda rank: (rank not in execution.causes, rank))
        if lost := [rank for rank, failure in failures.items() if failure.device_lost]:
            self._break(reports.device_lost(health, lost))
        if not health.whole:
            self._release_ranks()
            self._end(execution, reports.error_of(execution, health.broken or reports.dead(health)))
        elif (
            self._stop
            or failures
            or execution.interrupted
            or any(d.comm_log for d in execution.outcomes.values())
        ):
            if execution.communicated and not self._stop:  # anything left over could pair with a later call's
                execution.verdict = execution.collectives({}).verdict()
            self.phase, self._repair, self._done = Phase.REPAIRING, repair.Repair(execution, self._stop), {}
        else:
            self._succeed(execution)

    def _repairing(self, execution: Execution) -> None:
        assert self._repair
        if execution.died or self.health.closed:
            self._give_up(execution, "a rank died")
        elif problem := self._problem(repair.TIMEOUT_S):
            self._give_up(execution, problem)
        elif self._pending:
            if execution.followed and self._now >= execution.leave_at:
                self._leave(execution)
            elif self._now >= self._sent_at + SLOW_NOTE_S:
                self._notify(Note(reports.waiting_behind(self.phase, self._pending), passing=True))
        elif self._repair.jobs:
            if isinstance(job := self._repair.jobs.pop(0), Reconnect):
                self._store.forget_connections()
            self._dispatch(Request(job, {tuple(self.health.living): None}))
        else:
            results = {rank: done.value for rank, done in self._done.items()}
            if error := reports.error_of(execution, self._repair.report(results)):
                self._end(execution, error)
            else:
                self._succeed(execution)

    def _problem(self, timeout: float) -> str | None:
        """What has gone wrong with one of nbkit's own jobs, if anything has."""
        if failures := [(rank, done.failure) for rank, done in self._done.items() if done.failure]:
            rank, failure = min(failures, key=lambda pair: pair[1].transport)
            return f"rank {rank} raised {failure.summary}"
        if self._pending and self._now > self._sent_at + timeout:
            return f"{rank_label(self._pending)} did not answer within {timeout:.0f} s"
        return None

    # The ways out of a phase

    def _skip(self, request: Request, error: BaseException) -> None:
        request = self.queue.pop(self.queue.index(request))  # an event may name it by a copy without values
        self._note_skipped(request)
        self._out.append(Notify(request, Finished({}, error)))

    def _note_skipped(self, request: Request) -> None:
        for ranks, delta in request.deltas.items():
            for rank in ranks:
                self._skipped[rank] |= {request.number: delta} if delta else {}

    def _leave(self, execution: Execution) -> None:
        """Give the user their cell back, while the stop or the repair goes on."""
        self._notify(
            Finished({}, reports.abandoned_error(execution, self.phase, self._pending - self.health.killed))
        )
        execution.followed, execution.leave_at = False, math.inf

    def _give_up(self, execution: Execution, problem: str) -> None:
        self._break(reason := reports.not_repaired(self.health, problem))
        self._end(execution, reports.error_of(execution, reason) or GroupError(reason))

    def _break(self, reason: str) -> None:
        self.health.broken = reason
        self._release_ranks()

    def _release_ranks(self) -> None:
        """Make sure that no rank waits for another."""
        self._send(sorted(self._pending), InterruptJob(self._call))
        self._send(self.health.living, Release(self._call))

    def _end(self, execution: Execution, error: BaseException | None) -> None:
        if execution.followed:
            values = {} if error else {rank: done.value for rank, done in execution.outcomes.items()}
            self._notify(Finished(values, error))
        elif not (self.health.closed or execution.is_own):
            self._notify(Note(f"nbkit: the call that you left has ended. {error}"))
        self._pause.run_ended(execution.request.number)
        self.phase, self.execution, self._stop, self._repair = Phase.IDLE, None, None, None
        self._pending, self._done, self._hold, self._saving = set(), {}, None, None

    # Instructions

    def _dispatch(
        self, request: Request, hold: holds.RunUntil | None = None, giving_way: Sequence[int] = ()
    ) -> None:
        self._call, self._sent_at, self._done = self._call + 1, self._now, {}
        self._pending.update(request.ranks)
        # A visit's delta does not build on queued requests, so it needs only skipped deltas older than them.
        limit = min([request.number, *(each.number for each in self.queue if request.visit)])
        for ranks, delta in request.deltas.items():
            own = [delta] if delta else []
            work = Work(
                self._call, request.job, own, sorted(self._everyone - self._pending), hold, giving_way
            )
            self._send_work([rank for rank in ranks if not (own and self._skipped[rank])], work)
            for rank in ranks if own else ():
                if skipped := self._skipped[rank]:
                    earlier = [skipped.pop(number) for number in sorted(skipped) if number < limit]
                    self._send_work([rank], replace(work, deltas=earlier + own))

    def _send_work(self, ranks: list[int], work: Work) -> None:
        for rank in ranks:
            self._tails[rank].clear()
        for delta in work.deltas:
            for filename, (label, _) in delta.sources.items():
                self._labels[filename] = label
        self._send(ranks, work)

    def _send(self, ranks: Sequence[int], message: messages.ToRank) -> None:
        if ranks:
            self._out.append(Send(ranks, message))

    def _notify(self, news: Notification) -> None:
        """Notify the running request, or the next one if the user has stopped waiting for that."""
        execution = self.execution or self.held
        follows = execution.request if execution and execution.followed else None
        self._out.append(Notify(follows or (self.queue[0] if self.queue else None), news))
