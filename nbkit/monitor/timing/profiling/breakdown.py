"""The figures of a profile, from all its lanes, and the sentence that sums them up."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkit.display import rank_label
from nbkit.monitor.timing.profiling.lanes import PYTHON, Kind, Lane, Times, usual_place
from nbkit.monitor.timing.profiling.meetings import Wait, waits_by_rank

Floats = NDArray[np.float64]
NOTABLE = 0.2
"""The share of the time from which waiting is a finding."""
_NOTABLE_S = 0.02  # less is within the noise of a scheduler
_DOMINANT = 0.5


class RankTime(NamedTuple):
    """One rank's seconds. They add up to the profile's."""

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
    """Whether other lines have a part in it too."""
    mean_seconds: float


def _recorded_together(ours: list[tuple[int, int]], theirs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The overlaps of two ranks' stretches, where each is longer than the time between their beginnings.

    If one rank stops recording as the other starts, that moment of overlap must not stand for a whole gap.
    """
    return [(max(a, c), min(b, d)) for a, b in ours for c, d in theirs if abs(a - c) < min(b, d) - max(a, c)]


class Clock:
    """The stretches that all ranks recorded. Each but the first also stands for the gap before it."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.start, end = min(lane.start for lane in lanes), max(lane.end for lane in lanes)
        self.seconds = (end - self.start) / 1e9
        # Before and after its own block, a rank is idle.
        by_rank = [
            [(self.start if a == lane.start else a, end if b == lane.end else b) for a, b in lane.stretches]
            for lane in lanes
        ]
        self.stretches = shared = functools.reduce(_recorded_together, by_rank)
        self._edges = (np.array(shared).reshape(-1) - self.start) / 1e9
        self._recorded = np.repeat(np.cumsum([0, *((b - a) / 1e9 for a, b in shared)]), 2)[1:-1]
        self._weighted = np.repeat([0, *self._edges[1:-1:2], self.seconds], 2)[1:-1]
        self.recorded_s = float(self._recorded[-1])

    def recorded(self, times: Times) -> Floats:
        """The recorded seconds before each moment."""
        return np.asarray(np.interp((times - self.start) / 1e9, self._edges, self._recorded))

    def weighted(self, times: Times) -> Floats:
        """The seconds of the whole block that those stand for."""
        return np.asarray(np.interp((times - self.start) / 1e9, self._edges, self._weighted))


def _with_waits(lane: Lane, waits: list[Wait], clock: Clock) -> tuple[Lane, Times]:
    """The lane from the first rank's start to the last one's end, and whom each piece waits for, or -1."""
    bounds = np.array([wait[:2] for wait in waits], dtype=np.int64).reshape(-1, 2)
    whole = clock.start, clock.start + round(clock.seconds * 1e9)
    edges = np.unique(np.concatenate([lane.edges, bounds.reshape(-1), whole]))
    source = np.searchsorted(lane.edges, edges[:-1], "right")  # the first and last are outside the lane
    kinds = np.pad(lane.kinds, 1, constant_values=Kind.IDLE)[source]
    peers = np.full(len(kinds), -1)
    for wait, (first, last) in zip(waits, np.searchsorted(edges, bounds), strict=True):
        peers[first:last] = wait.peer
    peers[kinds != Kind.COMMUNICATION] = -1  # a rank that computes meanwhile loses nothing
    kinds[peers >= 0] = Kind.WAITING
    names, places = np.pad(lane.names, 1)[source], np.pad(lane.places, 1)[source]
    return replace(lane, edges=edges, kinds=kinds, names=names, places=places), peers


class Breakdown:
    """Holistic Trace Analysis's temporal breakdown, with waiting told from communication and from idling."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.clock = Clock(lanes)
        self.lanes: dict[int, Lane] = {}
        self.peers: dict[int, Times] = {}
        self._lengths: dict[int, Floats] = {}
        self.waits: dict[tuple[int, int], float] = {}
        self.ranks: list[RankTime] = []
        for lane, waits in zip(lanes, waits_by_rank(lanes).values(), strict=True):
            rank = lane.rank
            self.lanes[rank], peers = _with_waits(lane, waits, self.clock)
            lengths = self._lengths[rank] = np.diff(self.clock.weighted(self.lanes[rank].edges))
            self.peers[rank] = peers
            self.ranks.append(
                RankTime(rank, *np.bincount(self.lanes[rank].kinds, lengths, len(Kind)).tolist())
            )
            by_peer = np.bincount(peers + 1, lengths)[1:].tolist()
            self.waits |= {(rank, peer): seconds for peer, seconds in enumerate(by_peer) if seconds}
        self.operations = self._operations()

    def _operations(self) -> list[Operation]:
        by_name: dict[str, dict[int, tuple[float, int]]] = defaultdict(dict)
        for rank, lane in self.lanes.items():
            working = lane.kinds != Kind.WAITING
            for word, seconds in enumerate(np.bincount(lane.names[working], self._lengths[rank][working])):
                if word and seconds:
                    by_name[lane.words[word]][rank] = float(seconds), word
        operations = []
        for name, by_rank in by_name.items():
            rank = max(by_rank, key=by_rank.__getitem__)
            lane, (seconds, word) = self.lanes[rank], by_rank[rank]
            chosen = (lane.names == word) & (lane.kinds != Kind.WAITING)
            mean = sum(each for each, _ in by_rank.values()) / len(self.lanes)
            operations.append(
                Operation(name, seconds, rank, *usual_place(lane, chosen, self._lengths[rank]), mean)
            )
        return sorted(operations, key=lambda operation: -operation.seconds)

    def finding(self) -> tuple[str, bool]:
        """The sentence, and whether it names something that is wrong."""
        if accusation := self._straggler() or self._starved() or self._taking_turns():
            return accusation, True
        shares = np.mean([times[1:] for times in self.ranks], axis=0) / self.clock.seconds
        top = Kind(int(shares.argmax()))
        calm = "Nothing waits long for data" if len(self.ranks) == 1 else "No rank is held up"
        goes = {Kind.IDLE: "is spent outside torch's operations", Kind.COMMUNICATION: "goes to communication"}
        top = top if top in goes and shares[top] >= _DOMINANT else Kind.COMPUTE
        rank = max(self.ranks, key=lambda times: times[1 + top]).rank
        most = self._most_of(rank, self.lanes[rank].kinds == top)
        use = goes.get(top, "is compute") + (most and f", led by {most}")
        return f"{calm}: {shares[top]:.0%} of the time {use}.", False

    def _is_notable(self, seconds: float) -> bool:
        return seconds >= max(NOTABLE * self.clock.seconds, _NOTABLE_S)

    def _straggler(self) -> str | None:
        # Net, since ranks that are equally fast take turns at being last.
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
        victims = [rank for rank, peer in held if peer == slow]
        share = np.mean([self.waits[rank, slow] for rank in victims]) / self.clock.seconds
        # What the slow rank does more of than its victim, as it may be waited for in work that both do.
        cause = self._excess(slow, max(victims, key=lambda rank: held[rank, slow]))
        return (
            f"{rank_label(victims)} wait{'s' * (len(victims) == 1)} {share:.0%} of the time for rank {slow}"
            f"{cause and ', which spends it in ' + cause}."
        )

    def _excess(self, slow: int, victim: int) -> str:
        lane, other = self.lanes[slow], self.lanes[victim]
        ours, theirs = self._by_name(slow), self._by_name(victim)
        name = max(ours, key=lambda each: ours[each] - theirs.get(each, 0), default="")
        if not name:
            return ""
        chosen = lane.names == lane.words.index(name)
        seen = np.bincount(lane.places[chosen], self._lengths[slow][chosen])
        by_place = {lane.words[word]: seconds for word, seconds in enumerate(seen) if word and seconds}
        if name in theirs:
            chosen = other.names == other.words.index(name)
            for word, seconds in enumerate(np.bincount(other.places[chosen], self._lengths[victim][chosen])):
                if other.words[word] in by_place:
                    by_place[other.words[word]] -= seconds
        return _at(name, max(by_place, key=by_place.__getitem__, default=""))

    def _by_name(self, rank: int) -> dict[str, float]:
        lane = self.lanes[rank]
        busy = ~np.isin(lane.kinds, (Kind.WAITING, Kind.COMMUNICATION))
        totals = np.bincount(lane.names[busy], self._lengths[rank][busy]).tolist()
        return {lane.words[word]: seconds for word, seconds in enumerate(totals) if word and seconds}

    def _most_of(self, rank: int, chosen: NDArray[np.bool_]) -> str:
        lane, lengths = self.lanes[rank], self._lengths[rank]
        totals = np.bincount(lane.names[chosen], lengths[chosen], minlength=2)[1:]
        if not totals.any():
            return ""
        word = totals.argmax() + 1
        return _at(lane.words[word], usual_place(lane, chosen & (lane.names == word), lengths)[0])

    def _starved(self) -> str | None:
        if not (starved := [times for times in self.ranks if self._is_notable(times.data)]):
            return None
        share = np.mean([times.data for times in starved]) / self.clock.seconds
        lane = self.lanes[rank := max(starved, key=lambda times: times.data).rank]
        place = usual_place(lane, lane.kinds == Kind.DATA, self._lengths[rank])[0]
        who = rank_label(times.rank for times in starved)
        return f"{who} wait{'s' * (len(starved) == 1)} {share:.0%} of the time for {_at('data', place)}."

    def _taking_turns(self) -> str | None:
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
