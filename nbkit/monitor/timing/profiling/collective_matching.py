"""Matching each collective with the other ranks' side of it, to find whom a rank was waiting for."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbkit.monitor.timing.profiling.rank_timeline import CommOp, RankTimeline

_OPPOSITE = {"recv": "send", "recvAnySource": "send", "SendRecv": "SendRecv"}


class Wait(NamedTuple):
    """The time from a rank's joining an operation until ``peer``, the last to come, joins it too."""

    start: int
    end: int
    peer: int


def waits_by_rank(timelines: Sequence[RankTimeline]) -> dict[int, list[Wait]]:
    """Return each rank's waits, the earliest last."""
    alike: dict[tuple[str, str], dict[int, list[CommOp]]] = defaultdict(lambda: defaultdict(list))
    for timeline in timelines:
        for op in timeline.comm_ops:
            # NCCL does not count transfers, so their group is never known.
            for group in ("",) if op.name == "SendRecv" else op.groups:
                alike[group, op.name][timeline.rank].append(op)
    waits: dict[int, list[Wait]] = {timeline.rank: [] for timeline in timelines}
    for (group, name), by_rank in alike.items():
        if name in _OPPOSITE:
            matches = _transfers(by_rank, alike.get((group, _OPPOSITE[name]), {}))
        else:
            matches = _collectives({} if name == "send" else by_rank)
        for match in matches:
            last = max(match, key=lambda rank: match[rank].start)
            for rank, op in match.items():
                if rank != last:
                    waits[rank].append(Wait(op.start, min(match[last].start, op.end), last))
    for rank, wait in _cut_short(timelines):
        waits[rank].append(wait)
    return {rank: sorted(found, reverse=True) for rank, found in waits.items()}


def _cut_short(timelines: Sequence[RankTimeline]) -> Iterator[tuple[int, Wait]]:
    """Yield waits for a peer that stopped recording before it joined, and so has no event to match."""
    by_rank = {timeline.rank: timeline for timeline in timelines}
    cuts = sorted(
        (end, timeline.rank) for timeline in timelines for _, end in timeline.stretches if end != timeline.end
    )

    @functools.cache
    def joined(rank: int, peer: int, name: str, groups: frozenset[str]) -> set[CommOp]:
        ours, theirs = (
            [each for each in by_rank[whose].comm_ops if each.name == wanted and each.groups & groups]
            for whose, wanted in ((rank, name), (peer, _OPPOSITE.get(name, name)))
        )
        return {ours[index] for index, _ in _pairs(ours, theirs)}

    for timeline in timelines:
        for op in timeline.comm_ops:
            start, end, name, groups = op
            within = cuts[bisect.bisect(cuts, (start,)) : bisect.bisect(cuts, (end,))]
            if not within or not groups or name == "send":
                continue
            peers = {other.rank for other in timelines if other is not timeline and groups <= other.groups}
            if name in _OPPOSITE and len(peers) > 1:  # the transfer may be with any of them
                continue
            for cut, peer in within:
                if peer in peers and op not in joined(timeline.rank, peer, name, groups):
                    yield timeline.rank, Wait(start, cut, peer)


def _collectives(by_rank: dict[int, list[CommOp]]) -> Iterator[dict[int, CommOp]]:
    """Yield each collective's operations by rank. They have no number, so overlap and order match them."""
    if len(by_rank) > 1:
        first, *others = by_rank
        matches = [{first: op} for op in by_rank[first]]
        for rank in others:
            for index, theirs in _pairs(by_rank[first], by_rank[rank]):
                matches[index][rank] = theirs
        yield from matches


def _pairs(ours: list[CommOp], theirs: list[CommOp]) -> Iterator[tuple[int, CommOp]]:
    """Pair overlapping operations in order. Yield the index of ours, and theirs."""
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
    receives: dict[int, list[CommOp]], sends: dict[int, list[CommOp]]
) -> Iterator[dict[int, CommOp]]:
    """Yield sends matched with receives. The profiler names no peer, so those that end closest are paired."""
    candidates = [
        (abs(ours[index].end - sent.end), receiver, ours[index], sender, sent)
        for receiver, ours in receives.items()
        for sender, theirs in sends.items()
        if sender != receiver
        for index, sent in _overlaps(ours, theirs)
    ]
    taken: set[tuple[int, CommOp]] = set()
    for _, receiver, received, sender, sent in sorted(candidates, key=lambda each: each[0]):
        match = {receiver: received, sender: sent}
        if taken.isdisjoint(match.items()):
            taken.update(match.items())
            yield match


def _overlaps(ours: list[CommOp], theirs: list[CommOp]) -> Iterator[tuple[int, CommOp]]:
    """Yield every two operations that overlap, as the index of ours, and theirs."""
    first = 0
    for index, own in enumerate(ours):
        while first < len(theirs) and theirs[first].end < own.start:
            first += 1
        for position in range(first, len(theirs)):
            if theirs[position].start > own.end:
                break
            if theirs[position].end >= own.start:
                yield index, theirs[position]
