"""The figures of a profile, from all ranks' timelines, and the sentence that sums them up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkit.display import rank_label
from nbkit.display.axes import Floats
from nbkit.monitor.timing.profiling.collective_matching import Wait, waits_by_rank
from nbkit.monitor.timing.profiling.gaps import shared_stretches, with_gaps_filled
from nbkit.monitor.timing.profiling.rank_timeline import PYTHON, Activity, RankTimeline, Times, usual_place

NOTABLE = 0.2
"""Waiting is reported as a problem once it takes this share of the time."""
_NOTABLE_S = 0.02  # a shorter wait is within the noise of the system's scheduler
_DOMINANT = 0.5


class RankTime(NamedTuple):
    """The seconds that one rank spent on each activity. They add up to the profile's length."""

    rank: int
    compute: float
    communication: float
    waiting: float
    data: float
    idle: float


class Operation(NamedTuple):
    """An operation's seconds on the rank where it takes longest, and the line that most of them are on."""

    name: str
    seconds: float
    rank: int
    place: str
    elsewhere: bool
    """Whether a tenth or more of the time was spent on other lines."""
    mean_seconds: float


class Clock:
    """The span of a profile over all ranks, and the ``stretches`` of it that all their profilers recorded."""

    def __init__(self, timelines: Sequence[RankTimeline]) -> None:
        self.start, self.end = min(each.start for each in timelines), max(each.end for each in timelines)
        self.seconds = (self.end - self.start) / 1e9
        self.stretches = shared_stretches(timelines)
        self.recorded_s = sum(end - start for start, end in self.stretches) / 1e9


def _with_waits(timeline: RankTimeline, waits: list[Wait], clock: Clock) -> tuple[RankTimeline, Times]:
    """Extend a timeline to the whole profile, and mark its waits.

    The second result has, for each piece, the rank that it waits for, or -1.
    """
    bounds = np.array([wait[:2] for wait in waits], dtype=np.int64).reshape(-1, 2)
    whole = clock.start, clock.end
    edges = np.unique(np.concatenate([timeline.edges, bounds.reshape(-1), whole]))
    # The first and the last index fall outside the timeline, where the padding makes the rank idle.
    source = np.searchsorted(timeline.edges, edges[:-1], "right")
    kinds = np.pad(timeline.kinds, 1, constant_values=Activity.IDLE)[source]
    peers = np.full(len(kinds), -1)
    for wait, (first, last) in zip(waits, np.searchsorted(edges, bounds), strict=True):
        peers[first:last] = wait.peer
    peers[kinds != Activity.COMMUNICATION] = -1  # a rank that computes meanwhile loses nothing
    kinds[peers >= 0] = Activity.WAITING
    names, places = np.pad(timeline.names, 1)[source], np.pad(timeline.places, 1)[source]
    return replace(timeline, edges=edges, kinds=kinds, names=names, places=places), peers


class Breakdown:
    """Holistic Trace Analysis's temporal breakdown, with waiting told from communication and from idling."""

    def __init__(self, timelines: Sequence[RankTimeline]) -> None:
        self.clock = Clock(timelines)
        self.timelines: dict[int, RankTimeline] = {}
        self.recorded: dict[int, tuple[RankTimeline, Times]] = {}
        """Each rank's timeline before its gaps were filled, and whom each piece of it waits for."""
        self._lengths: dict[int, Floats] = {}
        self.waits: dict[tuple[int, int], float] = {}
        self.ranks: list[RankTime] = []
        for timeline, waits in zip(timelines, waits_by_rank(timelines).values(), strict=True):
            rank = timeline.rank
            self.recorded[rank] = _with_waits(timeline, waits, self.clock)
            self.timelines[rank], peers = with_gaps_filled(*self.recorded[rank], timelines)
            lengths = self._lengths[rank] = np.diff(self.timelines[rank].edges) / 1e9
            self.ranks.append(
                RankTime(rank, *np.bincount(self.timelines[rank].kinds, lengths, len(Activity)).tolist())
            )
            by_peer = np.bincount(peers + 1, lengths)[1:].tolist()
            self.waits |= {(rank, peer): seconds for peer, seconds in enumerate(by_peer) if seconds}
        self.operations = self._operations()

    def _operations(self) -> list[Operation]:
        by_name: dict[str, dict[int, tuple[float, int]]] = defaultdict(dict)
        for rank, timeline in self.timelines.items():
            working = timeline.kinds != Activity.WAITING
            for index, seconds in enumerate(
                np.bincount(timeline.names[working], self._lengths[rank][working])
            ):
                if index and seconds:
                    by_name[timeline.strings[index]][rank] = float(seconds), index
        operations = []
        for name, by_rank in by_name.items():
            rank = max(by_rank, key=by_rank.__getitem__)
            timeline, (seconds, index) = self.timelines[rank], by_rank[rank]
            chosen = (timeline.names == index) & (timeline.kinds != Activity.WAITING)
            mean = sum(each for each, _ in by_rank.values()) / len(self.timelines)
            operations.append(
                Operation(name, seconds, rank, *usual_place(timeline, chosen, self._lengths[rank]), mean)
            )
        return sorted(operations, key=lambda operation: -operation.seconds)

    def finding(self) -> tuple[str, bool]:
        """Return the sentence that sums up the profile, and whether it names a problem."""
        if problem := self._straggler() or self._waiting_for_data() or self._uneven_steps():
            return problem, True
        shares = np.mean([times[1:] for times in self.ranks], axis=0) / self.clock.seconds
        top = Activity(int(shares.argmax()))
        calm = "Nothing waits long for data" if len(self.ranks) == 1 else "No rank is held up"
        goes = {
            Activity.IDLE: "is spent outside torch's operations",
            Activity.COMMUNICATION: "goes to communication",
        }
        top = top if top in goes and shares[top] >= _DOMINANT else Activity.COMPUTE
        rank = max(self.ranks, key=lambda times: times[1 + top]).rank
        most = self._most_of(rank, self.timelines[rank].kinds == top)
        use = goes.get(top, "is compute") + (most and f", led by {most}")
        return f"{calm}: {shares[top]:.0%} of the time {use}.", False

    def _is_notable(self, seconds: float) -> bool:
        return seconds >= max(NOTABLE * self.clock.seconds, _NOTABLE_S)

    def _straggler(self) -> str | None:
        # Waits in the two directions cancel, since ranks that are equally fast take turns at being last.
        net = {
            (rank, peer): seconds - self.waits.get((peer, rank), 0)
            for (rank, peer), seconds in self.waits.items()
        }
        held = {pair: seconds for pair, seconds in net.items() if self._is_notable(seconds)}
        if not held:
            return None
        # In a chain of ranks that wait for each other, the cause is the one that waits least.
        waiting = {times.rank: times.waiting for times in self.ranks}
        slow = min({peer for _, peer in held}, key=waiting.__getitem__)
        delayed = [rank for rank, peer in held if peer == slow]
        share = np.mean([self.waits[rank, slow] for rank in delayed]) / self.clock.seconds
        # Name what the slow rank does more of than the delayed one, and not work that both do.
        cause = self._excess(slow, max(delayed, key=lambda rank: held[rank, slow]))
        return (
            f"{rank_label(delayed)} wait{'s' * (len(delayed) == 1)} {share:.0%} of the time for rank {slow}"
            f"{cause and ', which spends it in ' + cause}."
        )

    def _excess(self, slow: int, peer: int) -> str:
        """Name the operation and line on which the slow rank spends most time beyond what ``peer`` does."""
        timeline, other = self.timelines[slow], self.timelines[peer]
        ours, theirs = self._by_name(slow), self._by_name(peer)
        name = max(ours, key=lambda each: ours[each] - theirs.get(each, 0), default="")
        if not name:
            return ""
        chosen = timeline.names == timeline.strings.index(name)
        seen = np.bincount(timeline.places[chosen], self._lengths[slow][chosen])
        by_place = {
            timeline.strings[index]: seconds for index, seconds in enumerate(seen) if index and seconds
        }
        if name in theirs:
            chosen = other.names == other.strings.index(name)
            for index, seconds in enumerate(np.bincount(other.places[chosen], self._lengths[peer][chosen])):
                if other.strings[index] in by_place:
                    by_place[other.strings[index]] -= seconds
        return _at(name, max(by_place, key=by_place.__getitem__, default=""))

    def _by_name(self, rank: int) -> dict[str, float]:
        timeline = self.timelines[rank]
        busy = ~np.isin(timeline.kinds, (Activity.WAITING, Activity.COMMUNICATION))
        totals = np.bincount(timeline.names[busy], self._lengths[rank][busy]).tolist()
        return {timeline.strings[index]: seconds for index, seconds in enumerate(totals) if index and seconds}

    def _most_of(self, rank: int, chosen: NDArray[np.bool_]) -> str:
        """Name the operation, with its line, that takes most of the chosen pieces' time."""
        timeline, lengths = self.timelines[rank], self._lengths[rank]
        totals = np.bincount(timeline.names[chosen], lengths[chosen], minlength=2)[1:]
        if not totals.any():
            return ""
        index = totals.argmax() + 1
        return _at(
            timeline.strings[index],
            usual_place(timeline, chosen & (timeline.names == index), lengths)[0],
        )

    def _waiting_for_data(self) -> str | None:
        if not (starved := [times for times in self.ranks if self._is_notable(times.data)]):
            return None
        share = np.mean([times.data for times in starved]) / self.clock.seconds
        timeline = self.timelines[rank := max(starved, key=lambda times: times.data).rank]
        place = usual_place(timeline, timeline.kinds == Activity.DATA, self._lengths[rank])[0]
        who = rank_label(times.rank for times in starved)
        return f"{who} wait{'s' * (len(starved) == 1)} {share:.0%} of the time for {_at('data', place)}."

    def _uneven_steps(self) -> str | None:
        seconds = float(np.mean([times.waiting for times in self.ranks]))
        if not self._is_notable(seconds):
            return None
        return (
            f"The ranks wait {seconds / self.clock.seconds:.0%} of the time for each other, and no single "
            "one is the cause: their steps take uneven times."
        )


def _at(name: str, place: str) -> str:
    name = "Python code" if name == PYTHON else name
    return f"{name} ({place})" if place else name
