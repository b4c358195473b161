"""The owner's side of a stop, a pause and a timed snapshot: bringing all ranks to one position.

A ``Hold`` carries out the protocol in ``protocol/holds.py``. ``PauseWaiters`` remembers who waits for a
pause, and ``Stop`` falls back on rougher means if a hold does not stop the ranks.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Set

from nbkit.display import rank_label
from nbkit.display.ranks import joined
from nbkit.errors import briefly
from nbkit.group.controller.events import Finished, Note, Notify, Request, Send
from nbkit.group.controller.hangs import ANSWER_S, CollectiveState
from nbkit.group.controller.state import Execution
from nbkit.group.protocol import holds
from nbkit.group.protocol.comm_log import Status
from nbkit.group.protocol.holds import Action, Positions, steps_begun
from nbkit.group.protocol.messages import InterruptJob, Release

ALIGN_S = 0.5  # in a stop, for training loops to reach the same optimizer step
RELEASE_S = 0.15  # after the interrupt, before connections are broken
PAUSE_NOTE_S = 2.0
SNAPSHOT_PATIENCE_S = 10.0
"""How long a timed snapshot may keep some ranks waiting for the others."""
_rounds = itertools.count(1)
_TRIES_AT_ONE_SITE = 5


class PauseWaiters:
    """Whether the user wants a pause, and the requests that wait for it to take effect."""

    def __init__(self) -> None:
        self.wanted = False
        self.waiters: dict[Request, str] = {}
        """Each waiting request, with what it was last told of where the ranks are."""
        self._only_for: int | None = None

    def want(self, waiter: Request | None, only_for: int | None = None) -> None:
        """Ask for a pause of the request with the number ``only_for``, or else of whichever is running."""
        if only_for is None or not self.wanted:
            self._only_for = only_for
        self.wanted = True
        self.waiters |= {waiter: ""} if waiter else {}

    def run_ended(self, number: int) -> None:
        if number == self._only_for:
            self.wanted, self._only_for = False, None

    def landed(self, error: BaseException | None = None) -> list[Notify]:
        waiters, self.waiters = self.waiters, {}
        return [Notify(waiter, Finished({}, error)) for waiter in waiters]

    def end(self, error: BaseException | None) -> list[Notify]:
        self.wanted = False
        return self.landed(error)

    def withdraw(self, waiter: Request) -> list[Notify]:
        said = self.waiters.pop(waiter)
        self.wanted = bool(self.waiters)
        error = briefly(KeyboardInterrupt(f"The run was not paused, and goes on. {said}".rstrip()))
        return [Notify(waiter, Finished({}, error))]

    def explain(self, whereabouts: str) -> list[Notify]:
        advice = "Loops over log_every or data_loader have them, as has any that steps an optimizer."
        note = Note(f"nbkit: waiting for the run to pause. {whereabouts} {advice} Interrupt to stop waiting.")
        told = [Notify(waiter, note) for waiter, said in self.waiters.items() if not said]
        self.waiters = dict.fromkeys(self.waiters, whereabouts)
        return told


def late_for_snapshot(ranks: Set[int]) -> str:
    return (
        f"nbkit: a timed snapshot was put off, as {rank_label(ranks)} came to no step boundary within "
        f"{SNAPSHOT_PATIENCE_S:.0f} s of the others."
    )


class Hold:
    """Brings the ranks to one position, in rounds. In each, they run until just beyond the furthest of them.

    A round fails if those that have stopped are needed by the others, as when one rank validates alone.
    """

    def __init__(self, call: int, execution: Execution, now: float, action: Action) -> None:
        self.action, self.began = action, now
        self.target: holds.RunUntil | None = None
        """Where the ranks were last told to run to."""
        self.reached: dict[int, holds.Reached] = {}
        self.waited_since = math.inf
        """When the first rank stopped."""
        self._call, self._execution = call, execution
        self._round, self._decide_at = 0, math.inf
        self._passed: dict[int, Positions] = {}
        self._failures: Counter[int] = Counter()

    def receive(self, rank: int, message: holds.AtPosition | holds.Reached, now: float) -> None:
        if message.round != self._round:
            return
        if isinstance(message, holds.AtPosition):
            self._passed[rank] = message.positions
        else:
            self.reached[rank], self.waited_since = message, min(self.waited_since, now)

    def run_beyond(self, positions: Iterable[Positions]) -> holds.RunUntil:
        """Make the message that has all ranks run until just beyond the furthest of these positions."""
        self._round, self._decide_at = self._round or next(_rounds), math.inf
        known = list(positions)
        sites = {site for each in known for site in each}
        furthest = {site: max(each.get(site, (0, 0)) for each in known) for site in sites}
        skipped_sites = [
            site
            for site, count in self._failures.items()
            if count >= (_TRIES_AT_ONE_SITE if all(site in each for each in known) else 1)
        ]
        self.target = holds.RunUntil(self._call, self._round, self.action, furthest, skipped_sites)
        return self.target

    def advance(self, pending: Set[int], now: float) -> list[Send]:
        if pending <= self.reached.keys() and not self.has_landed(pending):
            self._fail()
        if not self._round:
            self._round, self._decide_at, self._passed = next(_rounds), now + ANSWER_S, {}
            return [Send(sorted(pending), holds.AskPosition(self._call, self._round, self.action))]
        if self._decide_at < math.inf and (pending <= self._passed.keys() or now >= self._decide_at):
            finished = (done.positions for done in self._execution.outcomes.values())
            return [Send(sorted(pending), self.run_beyond([*self._passed.values(), *finished]))]
        return []

    def has_landed(self, pending: Set[int]) -> bool:
        """Whether all ranks wait at a boundary where they can be parked.

        Ranks that run different loops may stop in different ones, if no collective is left open.
        """
        if not pending <= self.reached.keys():
            return False
        stops = {(each.site, each.position) for each in self.reached.values()}
        return len(stops) == len(dict(stops)) and not self._collectives({}).verdict()

    def check_deadlock(self, statuses: Mapping[int, Status]) -> None:
        """Start a new round further on, if a rank that is still running needs one that is waiting."""
        if self.reached and (collectives := self._collectives(statuses)).verdict(collectives):
            self._fail()

    def whereabouts(self, pending: Set[int], statuses: Mapping[int, Status]) -> str:
        collectives = self._execution.collectives(statuses)
        said = {
            rank: "wait{s} at one"
            if rank in self.reached
            else collectives.describe(rank)
            if rank in statuses
            else "give{s} no answer"
            for rank in pending
        }
        return f"It has come to no step boundary yet: {joined(said)}."

    def _fail(self) -> None:
        self._failures.update({each.site for each in self.reached.values()})
        self._round, self.reached = 0, {}

    def _collectives(self, statuses: Mapping[int, Status]) -> CollectiveState:
        running = {rank: status for rank, status in statuses.items() if rank not in self.reached}
        collectives = self._execution.collectives(running)
        stopped = {rank: each.comm_log for rank, each in self.reached.items()}
        return CollectiveState({**collectives.finished, **stopped}, running, collectives.absent)


class Stop:
    """Stopping a call's ranks, from the gentlest means to the roughest.

    With a ``hold``, they first get a moment to reach the same optimizer step. Then they are interrupted, and
    at last their connections are broken.
    """

    def __init__(self, call: int, execution: Execution, now: float, hold: Hold | None) -> None:
        self.interrupted = self.released = False
        self._call, self._execution, self._hold = call, execution, hold
        self._interrupt_at, self._release_at = math.inf if hold else now, math.inf

    def advance(self, pending: Set[int], now: float) -> list[Send]:
        sends, ranks = [], sorted(pending)
        if (hold := self._hold) and not hold.target:
            sends += hold.advance(pending, now)
        if hold and hold.target:
            self._interrupt_at = hold.began + (ALIGN_S if steps_begun(hold.target.furthest) else 0)
        if not self.interrupted and now >= self._interrupt_at:
            self.interrupted, self._release_at = True, now + (0 if self._execution.verdict else RELEASE_S)
            sends.append(Send(ranks, InterruptJob(self._call)))
        if not self.released and now >= self._release_at:
            self.released = True
            sends.append(Send(self._execution.health.living, Release(self._call)))
        return sends
