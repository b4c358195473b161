"""Bringing a call's ranks to one step boundary, for a pause or a timed snapshot."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Set

from nbkit.display import rank_label
from nbkit.display.ranks import joined
from nbkit.errors import briefly
from nbkit.group.controller.diagnosis import Scene
from nbkit.group.controller.events import Ended, Note, Order, Send, Tell
from nbkit.group.controller.lookout import ANSWER_S
from nbkit.group.controller.state import Attempt
from nbkit.group.protocol import holds
from nbkit.group.protocol.holds import Positions
from nbkit.group.protocol.ledger import Status

PAUSE_NOTE_S = 2.0
SNAPSHOT_PATIENCE_S = 10.0
"""How long a timed snapshot may keep some ranks waiting for the others."""
_rounds = itertools.count(1)
_TRIES_AT_ONE_SITE = 5


class Pause:
    """The wish for a pause, and the orders that wait for it to land."""

    def __init__(self) -> None:
        self.wanted = False
        self.waiters: dict[Order, str] = {}
        """Each with what it was last told of where the ranks are."""

    def want(self, waiter: Order | None) -> None:
        self.wanted = True
        self.waiters |= {waiter: ""} if waiter else {}

    def landed(self, error: BaseException | None = None) -> list[Tell]:
        waiters, self.waiters = self.waiters, {}
        return [Tell(waiter, Ended({}, error)) for waiter in waiters]

    def end(self, error: BaseException | None) -> list[Tell]:
        self.wanted = False
        return self.landed(error)

    def withdraw(self, waiter: Order) -> list[Tell]:
        said = self.waiters.pop(waiter)
        self.wanted = bool(self.waiters)
        error = briefly(KeyboardInterrupt(f"The run was not paused, and goes on. {said}".rstrip()))
        return [Tell(waiter, Ended({}, error))]

    def explain(self, whereabouts: str) -> list[Tell]:
        advice = "Loops over log_every or data_loader have them, as has any that steps an optimizer."
        note = Note(f"nbkit: waiting for the run to pause. {whereabouts} {advice} Interrupt to stop waiting.")
        told = [Tell(waiter, note) for waiter, said in self.waiters.items() if not said]
        self.waiters = dict.fromkeys(self.waiters, whereabouts)
        return told


def late_for_snapshot(ranks: Set[int]) -> str:
    return (
        f"nbkit: a timed snapshot was put off, as {rank_label(ranks)} came to no step boundary within "
        f"{SNAPSHOT_PATIENCE_S:.0f} s of the others."
    )


class Hold:
    """In each round the ranks say how far they are, and then stop at the next boundary of the furthest.

    A round fails if those that have stopped are needed by the others, as when one rank validates alone.
    """

    def __init__(self, call: int, attempt: Attempt, now: float, *, whole: bool) -> None:
        self.whole, self.began = whole, now
        self.reached: dict[int, holds.Reached] = {}
        self.waited_since = math.inf
        """When the first rank stopped."""
        self._call, self._attempt = call, attempt
        self._round, self._decide_at = 0, math.inf
        self._passed: dict[int, Positions] = {}
        self._failures: Counter[int] = Counter()

    def hear(self, rank: int, message: holds.Passed | holds.Reached, now: float) -> None:
        if message.round != self._round:
            return
        if isinstance(message, holds.Passed):
            self._passed[rank] = message.positions
        else:
            self.reached[rank], self.waited_since = message, min(self.waited_since, now)

    def beyond(self, positions: Iterable[Positions]) -> holds.HoldAt:
        """Skip the asking, for ranks whose positions are known."""
        self._round, self._decide_at = self._round or next(_rounds), math.inf
        known = list(positions)
        sites = {site for each in known for site in each}
        furthest = {site: max(each.get(site, (0, 0)) for each in known) for site in sites}
        shunned = [
            site
            for site, count in self._failures.items()
            if count >= (_TRIES_AT_ONE_SITE if all(site in each for each in known) else 1)
        ]
        return holds.HoldAt(self._call, self._round, furthest, self.whole, shunned)

    def advance(self, pending: Set[int], now: float) -> list[Send]:
        if pending <= self.reached.keys() and not self.has_landed(pending):
            self._fail()
        if not self._round:
            self._round, self._decide_at, self._passed = next(_rounds), now + ANSWER_S, {}
            return [Send(sorted(pending), holds.HoldLoops(self._call, self._round))]
        if self._decide_at < math.inf and (pending <= self._passed.keys() or now >= self._decide_at):
            finished = (done.positions for done in self._attempt.outcomes.values())
            return [Send(sorted(pending), self.beyond([*self._passed.values(), *finished]))]
        return []

    def has_landed(self, pending: Set[int]) -> bool:
        """Ranks that run different loops may stop in different ones, if no collective is left open."""
        if not pending <= self.reached.keys():
            return False
        stops = {(each.site, each.position) for each in self.reached.values()}
        return len(stops) == len(dict(stops)) and not self._scene({}).verdict()

    def look(self, statuses: Mapping[int, Status]) -> None:
        """Try again further on, if a rank that is running needs one that has stopped."""
        if self.reached and (scene := self._scene(statuses)).verdict(scene):
            self._fail()

    def whereabouts(self, pending: Set[int], statuses: Mapping[int, Status]) -> str:
        scene = self._attempt.scene(statuses)
        said = {
            rank: "wait{s} at one"
            if rank in self.reached
            else scene.describe(rank)
            if rank in statuses
            else "give{s} no answer"
            for rank in pending
        }
        return f"It has come to no step boundary yet: {joined(said)}."

    def _fail(self) -> None:
        self._failures.update({each.site for each in self.reached.values()})
        self._round, self.reached = 0, {}

    def _scene(self, statuses: Mapping[int, Status]) -> Scene:
        running = {rank: status for rank, status in statuses.items() if rank not in self.reached}
        scene = self._attempt.scene(running)
        stopped = {rank: each.ledger for rank, each in self.reached.items()}
        return Scene({**scene.finished, **stopped}, running, scene.absent)
