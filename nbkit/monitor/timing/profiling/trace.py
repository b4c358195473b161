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
from nbkit.monitor.timing.profiling.lanes import Kind, Lane, Times
from nbkit.monitor.timing.profiling.timeline import LABELS


def write_trace(breakdown: Breakdown, finding: str, path: storage.PathLike) -> None:
    events = [
        event
        for rank, lane in breakdown.lanes.items()
        for event in _events(lane, breakdown.peers[rank], breakdown.clock.start)
    ]
    left_out = {f"rank {rank}": lane.untraced for rank, lane in breakdown.lanes.items() if lane.untraced}
    notes = {"finding": finding, "shortest events left out": left_out}
    data = json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": notes}).encode()
    with storage.atomic_write(path) as file:
        file.write(gzip.compress(data, 3) if str(path).endswith(".gz") else data)


def _events(lane: Lane, peers: Times, origin: int) -> Iterator[dict[str, Any]]:
    def note(name: str, track: int, /, **args: Any) -> dict[str, Any]:
        return {"ph": "M", "name": name, "pid": lane.rank, "tid": track, "args": args}

    def span(name: str, track: int, start: int, end: int) -> dict[str, Any]:
        times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
        return {"ph": "X", "name": name, "pid": lane.rank, "tid": track, **times}

    yield note("process_name", 0, name=f"rank {lane.rank} on {lane.host}")
    yield note("process_sort_index", 0, sort_index=lane.rank)
    # The tracks of events are numbered by their words, from 1.
    waits, recorded = len(lane.words) + 1, len(lane.words) + 2
    rows = list(_nesting(lane.traced.tolist(), recorded))
    tracks = {track: lane.words[track % recorded] for *_, track in rows}
    for track, name in (tracks | {waits: "waiting", recorded: "recorded stretches"}).items():
        yield note("thread_name", track, name=name)
    for start, end in lane.stretches:
        yield span("recorded", recorded, start, end)
    causes = np.where(lane.kinds == Kind.DATA, -2, peers)
    cuts = [0, *(np.flatnonzero(np.diff(causes)) + 1).tolist(), len(causes)]
    for first, last in pairwise(cuts):
        if (cause := causes[first]) != -1:
            name = LABELS[Kind.DATA] if cause == -2 else f"waiting for rank {cause}"
            yield span(name, waits, int(lane.edges[first]), int(lane.edges[last]))
    for start, end, word, track in rows:
        yield span(lane.words[word], track, start, end)


def _nesting(rows: list[list[int]], shift: int) -> Iterator[tuple[int, int, int, int]]:
    """Perfetto drops an event that only partly overlaps another, so it moves to a further track.

    >>> [track for *_, track in _nesting([[0, 5, 0, 1], [1, 2, 0, 1], [3, 9, 0, 1]], 10)]
    [1, 1, 11]
    """
    open_ends: dict[int, list[int]] = defaultdict(list)
    for start, end, word, track in sorted(rows, key=lambda row: (row[0], -row[1])):
        while True:
            ends = open_ends[track]
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or end <= ends[-1]:
                break
            track += shift
        ends.append(end)
        yield start, end, word, track
