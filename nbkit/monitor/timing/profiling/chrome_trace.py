"""All ranks' events as one trace in Chrome's format, which Perfetto opens."""

import gzip
import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from nbkit import storage
from nbkit.monitor.timing.profiling.breakdown import Breakdown
from nbkit.monitor.timing.profiling.rank_timeline import Activity, RankTimeline, Times
from nbkit.monitor.timing.profiling.timeline_chart import LABELS


def write_trace(breakdown: Breakdown, finding: str, path: storage.PathLike) -> None:
    events = [
        event
        for timeline, peers in breakdown.recorded.values()
        for event in _events(timeline, peers, breakdown.clock.start)
    ]
    left_out = {
        f"rank {rank}": timeline.untraced
        for rank, timeline in breakdown.timelines.items()
        if timeline.untraced
    }
    notes = {"finding": finding, "shortest events left out": left_out}
    data = json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": notes}).encode()
    with storage.atomic_write(path) as file:
        file.write(gzip.compress(data, 3) if str(path).endswith(".gz") else data)


def _events(timeline: RankTimeline, peers: Times, origin: int) -> Iterator[dict[str, Any]]:
    def note(name: str, track: int, /, **args: Any) -> dict[str, Any]:
        return {"ph": "M", "name": name, "pid": timeline.rank, "tid": track, "args": args}

    def span(name: str, track: int, start: int, end: int) -> dict[str, Any]:
        times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
        return {"ph": "X", "name": name, "pid": timeline.rank, "tid": track, **times}

    yield note("process_name", 0, name=f"rank {timeline.rank} on {timeline.host}")
    yield note("process_sort_index", 0, sort_index=timeline.rank)
    # An event's track is numbered by the index of the track's name, so these two numbers are free.
    waits, recorded = len(timeline.strings) + 1, len(timeline.strings) + 2
    rows = list(_nesting(timeline.traced.tolist(), recorded))
    tracks = {track: timeline.strings[track % recorded] for *_, track in rows}
    for track, name in (tracks | {waits: "waiting", recorded: "recorded stretches"}).items():
        yield note("thread_name", track, name=name)
    for start, end in timeline.stretches:
        yield span("recorded", recorded, start, end)
    causes = np.where(timeline.kinds == Activity.DATA, -2, peers)
    cuts = [0, *(np.flatnonzero(np.diff(causes)) + 1).tolist(), len(causes)]
    for first, last in pairwise(cuts):
        if (cause := causes[first]) != -1:
            name = LABELS[Activity.DATA] if cause == -2 else f"waiting for rank {cause}"
            yield span(name, waits, int(timeline.edges[first]), int(timeline.edges[last]))
    for start, end, index, track in rows:
        yield span(timeline.strings[index], track, start, end)


def _nesting(rows: list[list[int]], shift: int) -> Iterator[tuple[int, int, int, int]]:
    """Move each event that only partly overlaps another to a further track, since Perfetto would drop it.

    >>> [track for *_, track in _nesting([[0, 5, 0, 1], [1, 2, 0, 1], [3, 9, 0, 1]], 10)]
    [1, 1, 11]
    """
    open_ends: dict[int, list[int]] = defaultdict(list)
    for start, end, index, track in sorted(rows, key=lambda row: (row[0], -row[1])):
        while True:
            ends = open_ends[track]
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or end <= ends[-1]:
                break
            track += shift
        ends.append(end)
        yield start, end, index, track
