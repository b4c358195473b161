"""Finding each collective in the other ranks' lanes, and so whom a rank was waiting for."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbkit.monitor.timing.profiling.lanes import Exchange, Lane

_OPPOSITE = {"recv": "send", "recvAnySource": "send", "SendRecv": "SendRecv"}


class Wait(NamedTuple):
    """From a rank's joining an exchange until ``peer``, the last to come, joins it too."""

    start: int
    end: int
    peer: int


def waits_by_rank(lanes: Sequence[Lane]) -> dict[int, list[Wait]]:
    """Each rank's waits, the earliest last."""
    alike: dict[tuple[str, str], dict[int, list[Exchange]]] = defaultdict(lambda: defaultdict(list))
    for lane in lanes:
        for exchange in lane.exchanges:
            # NCCL does not count transfers, so their group is never known.
            for group in ("",) if exchange.name == "SendRecv" else exchange.groups:
                alike[group, exchange.name][lane.rank].append(exchange)
    waits: dict[int, list[Wait]] = {lane.rank: [] for lane in lanes}
    for (group, name), by_rank in alike.items():
        if name in _OPPOSITE:
            meetings = _transfers(by_rank, alike.get((group, _OPPOSITE[name]), {}))
        else:
            meetings = _collectives({} if name == "send" else by_rank)
        for meeting in meetings:
            last = max(meeting, key=lambda rank: meeting[rank].start)
            for rank, exchange in meeting.items():
                if rank != last:
                    waits[rank].append(Wait(exchange.start, min(meeting[last].start, exchange.end), last))
    for rank, wait in _cut_short(lanes):
        waits[rank].append(wait)
    return {rank: sorted(found, reverse=True) for rank, found in waits.items()}


def _cut_short(lanes: Sequence[Lane]) -> Iterator[tuple[int, Wait]]:
    """A peer that had not joined when it stopped recording has no event to show, and was waited for."""
    by_rank = {lane.rank: lane for lane in lanes}
    cuts = sorted((end, lane.rank) for lane in lanes for _, end in lane.stretches if end != lane.end)

    @functools.cache
    def joined(rank: int, peer: int, name: str, groups: frozenset[str]) -> set[Exchange]:
        ours, theirs = (
            [each for each in by_rank[whose].exchanges if each.name == wanted and each.groups & groups]
            for whose, wanted in ((rank, name), (peer, _OPPOSITE.get(name, name)))
        )
        return {ours[index] for index, _ in _pairs(ours, theirs)}

    for lane in lanes:
        for exchange in lane.exchanges:
            start, end, name, groups = exchange
            within = cuts[bisect.bisect(cuts, (start,)) : bisect.bisect(cuts, (end,))]
            if not within or not groups or name == "send":
                continue
            peers = {other.rank for other in lanes if other is not lane and groups <= other.groups}
            if name in _OPPOSITE and len(peers) > 1:  # the transfer may be with any of them
                continue
            for cut, peer in within:
                if peer in peers and exchange not in joined(lane.rank, peer, name, groups):
                    yield lane.rank, Wait(start, cut, peer)


def _collectives(by_rank: dict[int, list[Exchange]]) -> Iterator[dict[int, Exchange]]:
    """The profiler does not number collectives. But those of one meeting overlap, and meetings keep order."""
    if len(by_rank) > 1:
        first, *others = by_rank
        meetings = [{first: exchange} for exchange in by_rank[first]]
        for rank in others:
            for index, theirs in _pairs(by_rank[first], by_rank[rank]):
                meetings[index][rank] = theirs
        yield from meetings


def _pairs(ours: list[Exchange], theirs: list[Exchange]) -> Iterator[tuple[int, Exchange]]:
    here = there = 0
    while here < len(ours) and there < len(theirs):
        if ours[here].end < theirs[there].start:
            here += 1
        elif theirs[there].end < ours[here].start:
            there += 1
        else:
            yield here, theirs[there]
            here, there = here + 1, there + 1


def _transfers(
    receives: dict[int, list[Exchange]], sends: dict[int, list[Exchange]]
) -> Iterator[dict[int, Exchange]]:
    """Nor does it name a transfer's peer. Of those that overlap, the two that end closest are a pair."""
    candidates = [
        (abs(ours[index].end - sent.end), receiver, ours[index], sender, sent)
        for receiver, ours in receives.items()
        for sender, theirs in sends.items()
        if sender != receiver
        for index, sent in _overlaps(ours, theirs)
    ]
    taken: set[tuple[int, Exchange]] = set()
    for _, receiver, received, sender, sent in sorted(candidates, key=lambda each: each[0]):
        meeting = {receiver: received, sender: sent}
        if taken.isdisjoint(meeting.items()):
            taken.update(meeting.items())
            yield meeting


def _overlaps(ours: list[Exchange], theirs: list[Exchange]) -> Iterator[tuple[int, Exchange]]:
    first = 0
    for index, own in enumerate(ours):
        while first < len(theirs) and theirs[first].end < own.start:
            first += 1
        for position in range(first, len(theirs)):
            if theirs[position].start > own.end:
                break
            if theirs[position].end >= own.start:
                yield index, theirs[position]
