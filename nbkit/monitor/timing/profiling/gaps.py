"""Filling in the time between the profiler's stretches from the samples, which cover the whole block.

The samples measure how long a rank was on each line and in each state: loading data, stalled, or ahead of a
peer in its collectives. Such time is shared out among activities and operations as the profiler saw it on the
same line and in the same state. Where it never saw that state, the state alone decides.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nbkit.monitor.timing.profiling.rank_timeline import (
    LOADER,
    PYTHON,
    UNRECORDED,
    Activity,
    RankTimeline,
    Times,
)
from nbkit.monitor.timing.profiling.sampler import ThreadState

Mask = NDArray[np.bool_]
Stretches = list[tuple[int, int]]
_LEAST_SEEN_NS = 5_000_000
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, however few they are


def shared_stretches(timelines: Sequence[RankTimeline]) -> Stretches:
    """Return the stretches that all ranks recorded. Before and after its own block, a rank is idle."""
    start, end = min(each.start for each in timelines), max(each.end for each in timelines)
    by_rank = [
        [
            (start if a == timeline.start else a, end if b == timeline.end else b)
            for a, b in timeline.stretches
        ]
        for timeline in timelines
    ]
    return functools.reduce(_overlaps, by_rank)


def _overlaps(ours: Stretches, theirs: Stretches) -> Stretches:
    return [(max(a, c), min(b, d)) for a, b in ours for c, d in theirs if max(a, c) < min(b, d)]


def with_gaps_filled(
    timeline: RankTimeline, peers: Times, everyone: Sequence[RankTimeline]
) -> tuple[RankTimeline, Times]:
    """Return a timeline, and whom each piece waits for, with the pieces between the stretches filled in."""
    shared, middles = shared_stretches(everyone), timeline.edges[:-1] + np.diff(timeline.edges) // 2
    is_in_block = (timeline.start <= middles) & (middles < timeline.end)
    is_known = _within(middles, shared) & is_in_block
    # What a rank has recorded alone holds too, but for its collectives, which may have been waits.
    is_own = _within(middles, timeline.stretches) & (timeline.kinds != Activity.COMMUNICATION)
    is_open = is_in_block & ~is_known & ~is_own
    if not is_open.any():
        return timeline, peers
    samples, nearest = timeline.samples, _nearest(timeline.samples.times, middles)
    by_sample = [samples.places, samples.loading, samples.states, _slowest_peers(timeline, everyone)]
    keys, numbers = np.unique(np.stack(by_sample, axis=1), axis=0, return_inverse=True)
    around = np.pad(numbers.reshape(-1), 1, "edge")
    numbers, lengths = around[nearest + 1], np.diff(timeline.edges)
    is_inner = (around[nearest] == numbers) & (numbers == around[nearest + 2])
    # On the CPU, the samples alone say when data is loaded. A GPU may compute meanwhile.
    is_usable = is_known & (timeline.on_gpu | (timeline.kinds != Activity.DATA))
    kinds, names, peers = timeline.kinds.copy(), timeline.names.copy(), peers.copy()
    is_later = middles >= shared[0][1] if shared else is_known
    is_running = ~(samples.loading | (samples.states & ThreadState.STALLED > 0))[nearest]
    lines, in_python = samples.places[nearest], (samples.states & ThreadState.IN_PYTHON)[nearest]

    def is_enough(pieces: Mask) -> bool:
        return bool(lengths[pieces].sum() >= _LEAST_SEEN_NS)

    for number in np.unique(numbers[is_open]):
        place, loading, state, peer = keys[number].tolist()
        chosen = np.flatnonzero(is_open & (numbers == number))
        alike = is_usable & (numbers == number)
        if state & ThreadState.LASTING:  # at its ends, such a visit shares its pieces with other work
            alike &= is_inner
        # A brief stall is as likely to be the system's scheduler, so it is taken for the line's usual work.
        is_waiting = state & ThreadState.STALLED and (state & ThreadState.LASTING or peer >= 0)
        if not (is_enough(alike) or loading or is_waiting):
            on_line = is_running & (lines == place)
            if state & ThreadState.STALLED and on_line.any():
                state = ThreadState.IN_PYTHON * bool(
                    np.average(in_python > 0, weights=lengths * on_line) > 0.5
                )
            alike = is_usable & on_line & (in_python == state & ThreadState.IN_PYTHON)
        if is_enough(alike & is_later):  # the first stretch holds what happens only once, such as compiling
            alike &= is_later
        if is_enough(alike) and (timeline.on_gpu or not loading):
            donors = np.flatnonzero(alike)
            so_far = np.cumsum(lengths[donors])
            drawn = donors[np.searchsorted(so_far, (np.arange(len(chosen)) * _GOLDEN + 0.5) % 1 * so_far[-1])]
            kinds[chosen], names[chosen], peers[chosen] = kinds[drawn], names[drawn], peers[drawn]
        else:
            kind, name = _judged(bool(loading), state, peer)
            kinds[chosen], names[chosen] = kind, timeline.strings.index(name)
            peers[chosen] = peer if kind is Activity.WAITING else -1
    return replace(timeline, kinds=kinds, names=names), peers


def _judged(loading: bool, state: int, peer: int) -> tuple[Activity, str]:
    """Return the activity and operation of a thread in a state that the profiler never saw."""
    if loading:
        return Activity.DATA, LOADER
    if state & ThreadState.STALLED and state & ThreadState.MAY_COMMUNICATE:
        return (Activity.WAITING if peer >= 0 else Activity.COMMUNICATION), UNRECORDED
    if state & (ThreadState.STALLED | ThreadState.IN_PYTHON):
        return Activity.IDLE, PYTHON
    if peer >= 0 and state & ThreadState.LASTING and state & ThreadState.MAY_COMMUNICATE:
        return Activity.WAITING, UNRECORDED  # a host that waits for its GPU keeps spinning
    return Activity.COMPUTE, UNRECORDED


def _slowest_peers(timeline: RankTimeline, everyone: Sequence[RankTimeline]) -> Times:
    """Return for each sample the peer that is furthest behind in a process group's collectives, or -1."""
    ours = timeline.samples
    peers, leads = np.full(len(ours.times), -1), np.zeros(len(ours.times), dtype=np.int64)
    # gloo counts sends and receives too, and ranks make different numbers of those.
    uneven = {
        group
        for each in everyone
        for op in each.comm_ops
        if op.name.startswith(("send", "recv"))
        for group in op.groups
    }
    for other in everyone:
        if other.rank != timeline.rank:
            then = _nearest(other.samples.times, ours.times)
            for group in (ours.issued.keys() & other.samples.issued.keys()) - uneven:
                lead = ours.issued[group] - other.samples.issued[group][then]
                peers[lead > leads], leads = other.rank, np.maximum(lead, leads)
    return peers


def _nearest(times: Times, moments: Times) -> Times:
    return np.searchsorted(times[:-1] + np.diff(times) // 2, moments, "right")


def _within(moments: Times, stretches: Stretches) -> Mask:
    is_inside: Mask = (
        np.searchsorted(np.array(stretches, dtype=np.int64).reshape(-1), moments, "right") % 2 == 1
    )
    return is_inside
