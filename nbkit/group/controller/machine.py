"""The state machine of a group's life. It does no I/O and reads no clock, so every race is a unit test."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import assert_never

from nbkit.display import rank_label
from nbkit.errors import GroupError, briefly
from nbkit.group.controller import events, losses, repair, reports
from nbkit.group.controller.events import Ended, Instruction, News, Note, Order, Send, Tell
from nbkit.group.controller.holding import PAUSE_NOTE_S, SNAPSHOT_PATIENCE_S, Hold, Pause, late_for_snapshot
from nbkit.group.controller.lookout import SLOW_NOTE_S, Lookout
from nbkit.group.controller.shelf import TIMED, Saving, Shelf
from nbkit.group.controller.state import Attempt, Death, Health, Phase
from nbkit.group.controller.stopping import Stop
from nbkit.group.controller.store import Meeting, Store
from nbkit.group.protocol import holds, messages
from nbkit.group.protocol.jobs import (
    Connect,
    Debug,
    Execute,
    Reconnect,
    Resume,
    TakeSnapshot,
    runs_for_keeps,
)
from nbkit.group.protocol.messages import Answer, Done, Interrupt, Release, Work
from nbkit.group.protocol.shipment import Shipment

CONNECT_TIMEOUT_S = 300.0
GRACE_S = 0.7  # for a rank that is still computing when another fails
STUCK_S = 1.5  # after a stop began, before a rank is called stuck; two presses closer than this are one
LEAVE_S = 0.5  # for a repair to end after an interrupt, before it is left to go on alone


class Controller:
    """Takes orders one at a time. Each ends with the ranks in step, or with an error and a repaired group."""

    def __init__(self, hosts: Sequence[str], shelf: Shelf | None = None) -> None:
        self.health = Health(hosts, shelf or Shelf())
        self.phase = Phase.IDLE
        self.attempt: Attempt | None = None
        self.held: Attempt | None = None
        """A run that is paused. Any ``attempt`` is then a visit to it."""
        self.queue: list[Order] = []
        self._pause = Pause()
        self._now = 0.0
        self._out: list[Instruction] = []
        self._everyone = frozenset(range(len(hosts)))
        self._store = Store()
        self._tails: list[deque[str]] = [deque(maxlen=40) for _ in hosts]
        # By rank and order number, the shipments of orders that never began. Later ones build on them.
        self._skipped: list[dict[int, Shipment]] = [{} for _ in hosts]
        self._unanswered: set[int] = set()  # a rank that holds the GIL is asked for its status only once
        # The job that is out: the user's, or one of a repair.
        self._call, self._sent_at = 0, 0.0
        self._pending: set[int] = set()
        self._done: dict[int, Done] = {}
        self._lookout = Lookout(0)
        self._meeting = Meeting(())
        self._hold: Hold | None = None
        self._saving: Saving | None = None
        self._stop: Stop | None = None
        self._repair: repair.Repair | None = None

    @property
    def busy(self) -> bool:
        """Whether somebody waits for an order. A paused run, and those behind it, do not count."""
        waiting = any(order.visit for order in self.queue) if self.paused else self.queue or self.held
        return bool(waiting or (self.attempt and self.attempt.followed))

    @property
    def paused(self) -> bool:
        return self.held is not None and self._pause.wanted and not self.held.must_stop

    @property
    def waiting(self) -> list[int]:
        """The numbers of the orders that have not begun."""
        return [order.number for order in self.queue]

    @property
    def followed(self) -> list[int]:
        """Likewise of those that have, and whose end somebody awaits. A visit comes before its run."""
        return [each.order.number for each in (self.attempt, self.held) if each and each.followed]

    @property
    def is_idle(self) -> bool:
        return not (self.attempt or self.held or self.queue)

    def handle(self, event: events.Event, now: float) -> list[Instruction]:
        """Take in one event, and return what is to be done, in order."""
        self._now = now
        match event:
            case events.Heard(rank, message):
                self._hear(rank, message)
            case events.Submitted(order, pressed):
                self.queue.insert(
                    sum(each.visit for each in self.queue) if order.visit else len(self.queue), order
                )
                if pressed:
                    self._press(order, ())
                elif self.attempt and not self.attempt.followed:
                    self._tell(Note(reports.waiting_behind(self.phase, self._pending)))
            case events.Cancelled(order):
                if order in self.queue:
                    self._skip(order, CancelledError())
            case events.Pressed(order, transferring):
                self._press(order, transferring)
            case events.PauseWanted(waiter):
                self._pause.want(waiter)
            case events.ResumeWanted():
                self._out += self._pause.end(GroupError("The run was resumed before it had paused."))
            case events.Forget(name):
                self.health.shelf.snapshots.pop(name, None)
                self._send(sorted(self._everyone), messages.KeepOnly(self._numbers_in_use()))
            case events.Typed(value):
                if self.attempt and self.attempt.prompting:
                    self._answer_prompt(self.attempt, value)
            case events.Closing():
                self.health.closed = True
                self._cut_loose()
                self._send(self.health.living, messages.Dismiss())
            case events.Derailed(error):
                self._break(f"nbkit lost track of a call that was still running. {losses.RESTART}")
                if self.attempt:
                    self._end(self.attempt, error)
                if self.held:
                    self.attempt, self.held = self.held, None
                    self._end(self.attempt, error)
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
        attempt, before = self.attempt, (self.phase, self._call)
        if attempt is None:
            return self._idling()
        if self.phase is Phase.CONNECTING:
            self._connecting(attempt)
        elif self.phase is Phase.REPAIRING:
            self._repairing(attempt)
        elif self._saving:
            self._save(attempt, self._saving)
        elif self.phase is Phase.PARKING:
            self._parking(attempt)
        elif not self._pending:
            self._conclude(attempt)
        elif self._stop:
            self._stopping(attempt, self._stop)
        else:
            self._running(attempt)
        return before != (self.phase, self._call)

    def _idling(self) -> bool:
        if self.held and not self.health.whole:
            self.held.pressed_at = min(self.held.pressed_at, self._now)  # it can only be stopped
        if self.queue and (not self.held or (self.queue[0].visit and not self.held.must_stop)):
            self._begin(self.queue[0])
        elif self.held and not self.paused:
            self.attempt, self.held = self.held, None
            self._tell(Note("", passing=True))
            self._tell(events.Began())
            self._resume(self.attempt)
        else:
            if self._pause.wanted:
                self._out += self._pause.landed() if self.held else self._pause.end(None)
            return False
        return True

    # What ranks say

    def _hear(self, rank: int, message: messages.FromRank) -> None:
        match message:
            case Done():
                if self.attempt and message.call == self._call:  # else its job was given up
                    self._take(self.attempt, rank, message)
            case messages.Text() | messages.Display() | messages.Clear() | messages.Frame():
                if isinstance(message, messages.Text):
                    self._tails[rank].append(message.text[-2000:])
                self._lookout.heard.add(rank)
                self._tell(events.Said(rank, message))
            case messages.Request(number, about):
                if isinstance(about, messages.StoreCall):
                    self._out += self._store.serve(rank, number, about)
                elif isinstance(about, messages.Meet):
                    self._out += self._meeting.join(rank, number, about.value)
                elif isinstance(about, messages.Deposit):
                    pass  # the rank's parent has taken it
                elif not isinstance(about, messages.Prompt):
                    self._hear(rank, about)
                    self._send([rank], Answer(number, None))
                elif self.attempt and self.phase in (Phase.RUNNING, Phase.STOPPING):
                    self.attempt.prompts.append((rank, number, about.text))
                else:
                    self._send([rank], Answer(number, EOFError("No cell is running to answer input().")))
            case messages.Sighting(call, status):
                self._unanswered.discard(rank)
                if call == self._call:
                    self._lookout.hear(rank, status)
            case messages.Held(call, steps):
                if self._stop and call == self._call:
                    self._stop.steps[rank] = steps
            case holds.Passed() | holds.Reached():
                if self._hold:
                    self._hold.hear(rank, message, self._now)
            case messages.Exit(status, crash):
                if status is None and not self.health.closed:
                    self.health.shelf.lose()
                    self._send(sorted(self._everyone), messages.KeepOnly([]))
                self.health.deaths[rank] = Death(status, crash, "".join(self._tails[rank]))
                self._pending.discard(rank)
                # Only the first, or a job that is cancelled would flood the cell. The next call names all.
                if not (self.attempt or self.held or self.health.closed) and len(self.health.deaths) == 1:
                    self._cut_loose()
                    self._tell(Note(f"nbkit: {losses.death_error(self.health)}"))
            case Answer():
                pass  # to a query, which passes the controller by
            case _:
                assert_never(message)

    def _take(self, attempt: Attempt, rank: int, done: Done) -> None:
        self._pending.discard(rank)
        (attempt.parked if done.parked else self._done)[rank] = done
        if ledger := done.ledger:
            before = self.health.ledgers.get(rank)
            attempt.communicated |= bool(ledger.last) or (before and before.counts) != ledger.counts
            self.health.ledgers[rank] = ledger
        if self.phase is Phase.RUNNING and not self._lookout.is_open:
            self._lookout.due = min(self._lookout.due, self._now + 0.05)
        if not done.failure or self.phase in (Phase.REPAIRING, Phase.SAVING):
            return
        # Until the signal is sent, only the gate before an optimizer step interrupts a rank.
        if not (self._stop and (self._stop.interrupted or done.failure.interrupted)):
            attempt.causes[rank] = done.failure
            attempt.grace_ends = min(attempt.grace_ends, self._now + GRACE_S)

    # What the user does

    def _press(self, order: Order | None, transferring: Collection[int]) -> None:
        attempt = self.attempt
        if order and order in self.queue:
            self._skip(order, briefly(KeyboardInterrupt("The call had not begun, so nothing ran.")))
        elif order and order in self._pause.waiters:
            self._out += self._pause.withdraw(order)
        elif self.held and (order is self.held.order or not (order or attempt)):
            self.held.pressed_at = min(self.held.pressed_at, self._now)
        elif attempt and order in (None, attempt.order):
            attempt.pressed_at = min(attempt.pressed_at, self._now)
            if 0 < self._now - attempt.pressed_at <= STUCK_S:
                return  # a double click must not cost the model
            if self.phase is Phase.REPAIRING and attempt.followed:
                attempt.leave_at = min(attempt.leave_at, self._now + LEAVE_S)
            elif self.phase is Phase.REPAIRING:
                self._give_up(attempt, "you interrupted it twice")
            elif self.phase in (Phase.STOPPING, Phase.SAVING) and self._now > attempt.pressed_at:
                # A rank that is still being sent its job, or sending its result, is not stuck in it.
                stuck = self._pending.difference(transferring if attempt.followed else ())
                self.health.killed |= stuck
                self._send(sorted(stuck), messages.Kill())
                if stuck != self._pending:
                    self._leave(attempt)

    def _answer_prompt(self, attempt: Attempt, value: str | BaseException) -> None:
        rank, number, _ = attempt.prompts.popleft()
        self._send([rank], Answer(number, value))
        attempt.prompting, attempt.floor = False, (rank, self._now + 0.5)
        attempt.grace_ends = max(attempt.grace_ends, self._now + GRACE_S)

    def _drop_prompts(self, attempt: Attempt) -> None:
        while attempt.prompts:
            self._answer_prompt(attempt, EOFError("The call is over, so nobody will answer."))

    # The phases

    def _begin(self, order: Order) -> None:
        if refusal := losses.refusal(self.health, order.ranks, order.by_number):
            self._skip(order, refusal)
            return
        self.queue.remove(order)
        self.attempt = Attempt(order, self.health, len(self.health.deaths))
        self.phase = Phase.CONNECTING if isinstance(order.job, Connect) else Phase.RUNNING
        self._lookout = Lookout(self._now)
        if isinstance(order.job, TakeSnapshot):
            self._begin_saving(order.job.name)
        else:
            self._dispatch(order, self._first_hold(self.attempt, ()))
            self._done = self.attempt.outcomes
        if isinstance(order.job, Execute):
            self.health.labels[order.job.filename] = order.job.label
        self._tell(events.Began())

    def _connecting(self, attempt: Attempt) -> None:
        error: BaseException
        if attempt.pressed:
            error = KeyboardInterrupt()
        elif self.health.deaths:
            error = losses.death_error(self.health, starting=True)
        elif problem := self._problem(CONNECT_TIMEOUT_S):
            error = GroupError(f"The group could not start: {problem}\n{losses.DOCTOR}")
        else:
            if not self._pending:
                self.health.pids = [done.value for _, done in sorted(attempt.outcomes.items())]
                self.health.shelf.postpone(self._now)
                self.health.shelf.is_orphaned = True
                self._end(attempt, None)
            return
        self._break(f"The ranks failed to start. {losses.RESTART}")
        self._end(attempt, error)

    def _running(self, attempt: Attempt) -> None:
        lookout = self._lookout
        if self._holding(attempt):
            return
        if self.health.closed:
            self._begin_stop(attempt, align=False)
        elif attempt.pressed or attempt.died:
            self._begin_stop(attempt, align=not attempt.prompts)
        elif attempt.prompts:
            self._offer_prompt(attempt)
        elif self._now >= attempt.grace_ends:
            self._begin_stop(attempt, align=True)
        elif self._now >= lookout.due and self.health.whole:  # else all is released, and nothing can wait
            self._look()
        elif (statuses := lookout.close(self._pending, self._now)) is not None:
            scene = attempt.scene(statuses)
            attempt.verdict, note = lookout.judge(scene, self._pending, self._now, hurry=bool(attempt.causes))
            self._tell(Note(note, passing=True))
            if attempt.verdict:
                self._begin_stop(attempt, align=False)
            elif hold := self._hold:
                hold.look(statuses)
                if not hold.whole and self._now > hold.began + PAUSE_NOTE_S:
                    self._out += self._pause.explain(hold.whereabouts(self._pending, statuses))

    def _holding(self, attempt: Attempt) -> bool:
        """Work towards a step boundary, if anything wants one. Returns whether the ranks are at one."""
        shelf, hold = self.health.shelf, self._hold
        if hold and hold.whole and self._now > hold.waited_since + SNAPSHOT_PATIENCE_S:
            shelf.postpone(self._now, 10 * SNAPSHOT_PATIENCE_S)
            if shelf.is_news(" late"):
                self._tell(Note(late_for_snapshot(self._pending - hold.reached.keys())))
        possible = self._is_a_run(attempt) and not (attempt.must_stop or attempt.prompts)
        whole = not self._pause.wanted
        if not possible or (whole and self._now < shelf.due_at):
            if hold:
                self._hold = None
                self._send(sorted(self._pending), holds.GoOn(self._call))
            return False
        if not hold or hold.whole != whole:
            hold = self._hold = Hold(self._call, attempt, self._now, whole=whole)
        if hold.has_landed(self._pending):
            self.phase = Phase.PARKING
            self._send(sorted(self._pending), holds.Park(self._call))
            return True
        self._out += hold.advance(self._pending, self._now)
        if hold.reached and not self._lookout.is_open:
            self._lookout.due = min(self._lookout.due, self._now + 0.1)
        return False

    def _is_a_run(self, attempt: Attempt) -> bool:
        return runs_for_keeps(attempt.order.job) and not self.held and self.health.whole

    def _parking(self, attempt: Attempt) -> None:
        if self._pending:
            return
        self._settle(attempt)
        hold, self._hold = self._hold, None
        if hold and hold.whole and not attempt.must_stop and self.health.whole:
            self._begin_saving(TIMED)
        else:
            self._pause_or_resume(attempt)

    def _pause_or_resume(self, attempt: Attempt) -> None:
        if attempt.must_stop or not self._pause.wanted:
            return self._resume(attempt)
        self._tell(events.Began(paused=True))
        self.phase, self.attempt, self.held = Phase.IDLE, None, attempt

    def _resume(self, attempt: Attempt) -> None:
        parked, attempt.parked = attempt.parked, {}
        job, hold = Resume(stop=attempt.must_stop), self._first_hold(attempt, parked.values())
        self.phase, self._lookout = Phase.RUNNING, Lookout(self._now)
        self._dispatch(Order(job, {tuple(sorted(parked.keys() - self.health.deaths.keys())): None}), hold)
        self._done = attempt.outcomes
        if job.stop:
            self._begin_stop(attempt, align=False)

    def _first_hold(self, attempt: Attempt, parked: Iterable[Done]) -> holds.HoldAt | None:
        """To go out with the next job, if a timed snapshot is due."""
        is_due = self._now >= self.health.shelf.due_at
        if not is_due or attempt.must_stop or self._pause.wanted or not self._is_a_run(attempt):
            return None
        self._hold = Hold(self._call + 1, attempt, self._now, whole=True)
        return self._hold.beyond(done.positions for done in [*parked, *attempt.outcomes.values()])

    def _begin_saving(self, name: str | None) -> None:
        self.phase, self._saving = Phase.SAVING, Saving(self.health.shelf, name)
        self._dispatch(Order(self._saving.job, {tuple(self.health.living): None}))

    def _save(self, attempt: Attempt, saving: Saving) -> None:
        failed = any(done.failure for done in self._done.values())
        if (failed or attempt.must_stop) and not saving.called_off:
            saving.called_off = True
            self._out += self._meeting.call_off()
            self._send(sorted(self._pending), Interrupt(self._call))
        if self._pending:
            return
        self._saving = None
        outcome, notes = saving.conclude(self._done, len(self._everyone), self._now)
        self._send(sorted(self._everyone), messages.KeepOnly(self._numbers_in_use()))
        for note in notes:
            self._tell(Note(note))
        if not self.health.whole:
            self._cut_loose()
        if attempt.parked:
            self._pause_or_resume(attempt)
        elif attempt.must_stop:
            self._end(attempt, reports.error_of(attempt, "Their variables are intact."))
        elif not isinstance(attempt.order.job, TakeSnapshot):
            self._end(attempt, None)
        elif isinstance(outcome, GroupError):
            self._end(attempt, outcome)
        else:
            attempt.outcomes[0] = Done(self._call, outcome)
            self._end(attempt, None)

    def _numbers_in_use(self) -> list[int]:
        return self.health.shelf.numbers + ([self._saving.job.number] if self._saving else [])

    def _succeed(self, attempt: Attempt) -> None:
        is_due = self.health.shelf.is_due_after(attempt.order.job, self._now)
        if is_due and self.health.whole and not (self.held or attempt.must_stop):
            self._stop = self._repair = None
            self._begin_saving(TIMED)
        else:
            self._end(attempt, None)

    def _settle(self, attempt: Attempt) -> None:
        dones = {**attempt.outcomes, **attempt.parked}
        if receipts := {rank: done.receipt for rank, done in dones.items() if done.receipt}:
            self._out.append(events.Settle(receipts))
            for done in dones.values():
                done.receipt = None

    def _offer_prompt(self, attempt: Attempt) -> None:
        """One at a time. A rank in the debugger keeps the floor until it stops asking."""
        rank, until = attempt.floor
        prompt = next((each for each in attempt.prompts if each[0] == rank), None)
        if not attempt.prompting and (prompt or self._now >= until):
            attempt.prompts.remove(prompt := prompt or min(attempt.prompts))
            attempt.prompts.appendleft(prompt)
            attempt.prompting = True
            self._tell(messages.Prompt(prompt[2]))

    def _look(self) -> None:
        self._lookout.open(self._now)
        self._send(sorted(self._pending - self._unanswered), messages.AskStatus(self._call))
        self._unanswered |= self._pending

    def _begin_stop(self, attempt: Attempt, *, align: bool) -> None:
        self.phase, self._stop = Phase.STOPPING, Stop(self._call, attempt, self._now, align=align)
        self._out += self._meeting.call_off()
        if self._hold:
            self._hold = None
            self._send(sorted(self._pending), holds.GoOn(self._call))
        self._lookout = Lookout(self._now)
        self._lookout.due = self._now + STUCK_S
        self._tell(Note("", passing=True))

    def _stopping(self, attempt: Attempt, stop: Stop) -> None:
        self._out += stop.advance(self._pending, self._now)
        if stop.interrupted:
            self._drop_prompts(attempt)
        if self._now >= self._lookout.due:
            self._look()
        elif (statuses := self._lookout.close(self._pending, self._now)) is not None:
            self._tell(Note(reports.not_stopped(self._pending, statuses, pressed=attempt.pressed)))

    def _conclude(self, attempt: Attempt) -> None:
        """Every rank has finished the user's job, been stopped, or died."""
        health, failures = self.health, attempt.failures
        self._drop_prompts(attempt)
        self._settle(attempt)
        self._hold = None
        if not isinstance(attempt.order.job, Debug):
            health.failed = sorted(failures, key=lambda rank: (rank not in attempt.causes, rank))
        if lost := [rank for rank, failure in failures.items() if failure.device_lost]:
            self._break(losses.device_lost(health, lost))
        if not health.whole:
            self._cut_loose()
            self._end(attempt, reports.error_of(attempt, health.broken or losses.dead(health)))
        elif self._stop or failures or attempt.pressed or any(d.ledger for d in attempt.outcomes.values()):
            if attempt.communicated and not self._stop:  # anything left over could pair with a later call's
                attempt.verdict = attempt.scene({}).verdict()
            self.phase, self._repair, self._done = Phase.REPAIRING, repair.Repair(attempt, self._stop), {}
        else:
            self._succeed(attempt)

    def _repairing(self, attempt: Attempt) -> None:
        assert self._repair
        if attempt.died or self.health.closed:
            self._give_up(attempt, "a rank died")
        elif problem := self._problem(repair.TIMEOUT_S):
            self._give_up(attempt, problem)
        elif self._pending:
            if attempt.followed and self._now >= attempt.leave_at:
                self._leave(attempt)
            elif self._now >= self._sent_at + SLOW_NOTE_S:
                self._tell(Note(reports.waiting_behind(self.phase, self._pending), passing=True))
        elif self._repair.jobs:
            if isinstance(job := self._repair.jobs.pop(0), Reconnect):
                self._store = Store()
            self._dispatch(Order(job, {tuple(self.health.living): None}))
        else:
            results = {rank: done.value for rank, done in self._done.items()}
            if error := reports.error_of(attempt, self._repair.report(results)):
                self._end(attempt, error)
            else:
                self._succeed(attempt)

    def _problem(self, timeout: float) -> str | None:
        """What has gone wrong with one of nbkit's own jobs, if anything has."""
        if failures := [(rank, done.failure) for rank, done in self._done.items() if done.failure]:
            rank, failure = min(failures, key=lambda pair: pair[1].transport)
            return f"rank {rank} raised {failure.summary}"
        if self._pending and self._now > self._sent_at + timeout:
            return f"{rank_label(self._pending)} did not answer within {timeout:.0f} s"
        return None

    # The ways out of a phase

    def _skip(self, order: Order, error: BaseException) -> None:
        self.queue.remove(order)
        for ranks, shipment in order.shipments.items():
            for rank in ranks:
                self._skipped[rank] |= {order.number: shipment} if shipment else {}
        self._out.append(Tell(order, Ended({}, error)))

    def _leave(self, attempt: Attempt) -> None:
        """Give the user their cell back, and go on without them."""
        self._tell(Ended({}, reports.left_behind(attempt, self.phase, self._pending - self.health.killed)))
        attempt.followed, attempt.leave_at = False, math.inf

    def _give_up(self, attempt: Attempt, problem: str) -> None:
        self._break(reason := losses.not_repaired(self.health, problem))
        self._end(attempt, reports.error_of(attempt, reason) or GroupError(reason))

    def _break(self, reason: str) -> None:
        self.health.broken = reason
        self._cut_loose()

    def _cut_loose(self) -> None:
        """Make sure that no rank waits for another."""
        self._send(sorted(self._pending), Interrupt(self._call))
        self._send(self.health.living, Release(self._call))

    def _end(self, attempt: Attempt, error: BaseException | None) -> None:
        if attempt.followed:
            values = {} if error else {rank: done.value for rank, done in attempt.outcomes.items()}
            self._tell(Ended(values, error))
        elif not self.health.closed:
            self._tell(Note(f"nbkit: the call that you left has ended. {error}"))
        self.phase, self.attempt, self._stop, self._repair = Phase.IDLE, None, None, None
        self._pending, self._done, self._hold, self._saving = set(), {}, None, None

    # Instructions

    def _dispatch(self, order: Order, hold: holds.HoldAt | None = None) -> None:
        self._call, self._sent_at, self._done = self._call + 1, self._now, {}
        self._pending.update(order.ranks)
        self._meeting = Meeting(order.ranks)
        # A visit was packed as if the orders that it overtakes, and all after them, had not been.
        limit = min([order.number, *(each.number for each in self.queue if order.visit)])
        for ranks, shipment in order.shipments.items():
            own = [shipment] if shipment else []
            work = Work(self._call, order.job, own, sorted(self._everyone - self._pending), hold)
            self._send_work([rank for rank in ranks if not (own and self._skipped[rank])], work)
            for rank in ranks if own else ():
                if skipped := self._skipped[rank]:
                    earlier = [skipped.pop(number) for number in sorted(skipped) if number < limit]
                    self._send_work([rank], replace(work, shipments=earlier + own))

    def _send_work(self, ranks: list[int], work: Work) -> None:
        for rank in ranks:
            self._tails[rank].clear()
        for shipment in work.shipments:
            for filename, (label, _) in shipment.sources.items():
                self.health.labels[filename] = label
        self._send(ranks, work)

    def _send(self, ranks: Sequence[int], message: messages.ToRank) -> None:
        if ranks:
            self._out.append(Send(ranks, message))

    def _tell(self, news: News) -> None:
        """To the order in hand. If the user has left that, to the next one, which waits for it."""
        attempt = self.attempt or self.held
        follows = attempt.order if attempt and attempt.followed else None
        self._out.append(Tell(follows or (self.queue[0] if self.queue else None), news))
