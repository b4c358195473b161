"""Reducing one rank's recording to what it was doing at each moment."""

import bisect
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkit._torch import kineto
from nbkit._torch.kineto import Event
from nbkit.monitor.timing.profiling.recorder import RankRecording
from nbkit.monitor.timing.profiling.sampler import StackSample

Times = NDArray[np.int64]
MOST_TRACED = 50_000
PYTHON, LOADER, UNRECORDED = "Python", "the data loader", "unrecorded operations"


class Activity(IntEnum):
    """What a rank does at a moment. Telling waiting from communication takes the other ranks' timelines."""

    COMPUTE = 0
    COMMUNICATION = 1
    WAITING = 2
    DATA = 3
    IDLE = 4


class CommOp(NamedTuple):
    """A collective, a send or a receive, while it is in flight."""

    start: int
    end: int
    name: str
    groups: frozenset[str]
    """The process groups that the operation may belong to. The profiler does not say which."""


class _ActivitySpan(NamedTuple):
    """A stretch of time that is spent on one operation."""

    start: int
    end: int
    name: str
    place: str | None = None
    """The source line, if it is not the one that the host is running meanwhile, as for a GPU's kernel."""


class SampleColumns(NamedTuple):
    """A rank's samples, as an array for each field of ``StackSample``."""

    times: Times
    places: Times
    loading: NDArray[np.bool_]
    states: Times
    issued: dict[str, Times]
    """By process group, how many operations the rank has issued since the block began."""


@dataclass(repr=False)
class RankTimeline:
    """One rank's time, in nanoseconds on the common clock, cut into pieces at ``edges``.

    Each piece has an ``Activity`` in ``kinds``, an operation in ``names`` and a source line in ``places``.
    """

    rank: int
    world_size: int
    host: str
    start: int
    end: int
    stretches: list[tuple[int, int]]
    edges: Times
    kinds: Times
    names: Times
    places: Times
    """Like ``names``, these are indices in ``strings``. Index 0 is empty, for a piece without a sample."""
    strings: list[str]
    comm_ops: list[CommOp]
    traced: Times
    """A row for each event that an export shows: start, end, name and track."""
    untraced: int
    on_gpu: bool
    groups: frozenset[str]
    samples: SampleColumns


class _Samples:
    """A recording's samples, to be looked up by time."""

    def __init__(self, samples: list[StackSample]) -> None:
        self.all = samples
        self._times = [sample.time for sample in samples]
        self._issuing = [sample for sample in samples if sample.groups]
        self._issued = [sample.time for sample in self._issuing]

    def place_within(self, start: int, end: int) -> str:
        index = bisect.bisect_left(self._times, start)
        return self.all[index].place if index < len(self.all) and self._times[index] < end else ""

    def columns(self, strings: dict[str, int], shift: int) -> SampleColumns:
        issued = {
            group: np.array([each.issued.get(group, 0) for each in self.all]) for group in self.all[-1].issued
        }
        return SampleColumns(
            np.array(self._times) + shift,
            np.array([strings[each.place] for each in self.all]),
            np.array([each.loading for each in self.all]),
            np.array([each.state for each in self.all]),
            {group: counts - counts[0] for group, counts in issued.items()},
        )

    def groups_near(self, moment: int) -> frozenset[str]:
        """Return the process groups used between the samples around a moment, or else the last ones used."""
        after = min(bisect.bisect_left(self._times, moment), len(self._times) - 1)
        last = bisect.bisect_right(self._issued, self._times[after])
        return frozenset(self._issuing[last - 1].groups if last else ())


def build_timeline(recording: RankRecording, rank: int, world_size: int, shift: int) -> RankTimeline:
    """Reduce a recording to a timeline. ``shift`` is added to the rank's times to get the common clock's."""
    samples = _Samples(recording.samples)
    events = sorted(recording.events, key=lambda event: (event.start, -event.end))
    threads = defaultdict(list)
    for event in events:
        if not event.on_gpu:
            threads[event.track].append(event)
    loading = [
        _ActivitySpan(*each[:2], LOADER) for each in threads[recording.thread] if kineto.LOADING in each.name
    ]
    kernels = [event for event in events if event.on_gpu and not event.is_range]
    if kernels:
        in_flight = [event for event in kernels if event.name.startswith(kineto.NCCL)]
        in_flight += [event for event in events if event.name.startswith(kineto.GLOO) and not event.on_gpu]
        computing = list(_kernel_spans(kernels, threads, samples))
        layers = [
            (Activity.DATA, loading),
            (Activity.COMMUNICATION, _spans(in_flight)),
            (Activity.COMPUTE, computing),
        ]
    else:
        in_flight = [event for event in events if event.name.startswith(kineto.GLOO)]
        computing, around, issuing = _operations(threads[recording.thread])
        layers = [
            (Activity.COMPUTE, around),
            (Activity.COMMUNICATION, issuing),
            (Activity.COMMUNICATION, _spans(in_flight)),
        ]
        layers += [(Activity.COMPUTE, computing), (Activity.DATA, loading)]
    strings = _StringTable()
    edges, kinds, names, places = _paint(recording, layers, strings)
    comm_ops = [
        CommOp(e.start + shift, e.end + shift, _short(e.name), samples.groups_near(e.launched or e.start))
        for e in sorted(in_flight)
    ]
    longest = sorted(events, key=lambda event: event.start - event.end)[:MOST_TRACED]
    traced = [
        (e.start + shift, e.end + shift, strings[e.name], strings[_track(e, recording)]) for e in longest
    ]
    return RankTimeline(
        rank,
        world_size,
        socket.gethostname(),
        recording.start + shift,
        recording.end + shift,
        [(start + shift, end + shift) for start, end in recording.stretches],
        edges + shift,
        kinds,
        names,
        places,
        list(strings),
        comm_ops,
        np.array(traced, dtype=np.int64).reshape(-1, 4),
        len(events) - len(longest),
        bool(kernels),
        recording.groups,
        samples.columns(strings, shift),
    )


class _StringTable(dict[str, int]):
    """Gives each string a number when it is first looked up."""

    def __init__(self) -> None:
        super().__init__({"": 0, PYTHON: 1, LOADER: 2, UNRECORDED: 3})

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def _track(event: Event, recording: RankRecording) -> str:
    if event.on_gpu:
        return f"GPU stream {event.track}{', ranges' * event.is_range}"
    if event.name.startswith(kineto.GLOO):  # a transfer overlaps the operations of the thread that began it
        return f"gloo, thread {event.track}"
    return "main thread" if event.track == recording.thread else f"thread {event.track}"


def _short(name: str) -> str:
    """Return an event's name as a user knows it.

    >>> [_short(name) for name in ("aten::mm", "gloo:all_reduce", "ncclDevKernel_AllGather_RING_LL(Args)")]
    ['mm', 'all_reduce', 'AllGather']
    """
    if name.startswith(kineto.NCCL) and "_" in name:
        return name.partition("(")[0].split("_")[1]
    return name.removeprefix("aten::").removeprefix(kineto.GLOO).removeprefix("torch::autograd::")


def _spans(events: Iterable[Event]) -> list[_ActivitySpan]:
    return [_ActivitySpan(event.start, event.end, _short(event.name)) for event in events]


def _operations(events: list[Event]) -> tuple[list[_ActivitySpan], list[_ActivitySpan], list[_ActivitySpan]]:
    """Sort one thread's events into three lists of spans.

    They are the outermost plain operations, those that only wrap others or a collective, and the calls that
    issue collectives.
    """
    events = [event for event in events if not event.is_range]
    issued = [event.start for event in events if event.name.startswith(kineto.ISSUING)]
    plain, around, issuing, covered = [], [], [], 0
    for event in events:
        if event.start < covered:
            continue
        following = bisect.bisect_left(issued, event.start)
        if event.name.startswith(kineto.ISSUING):
            issuing.append(event._replace(name="issuing collectives"))
            covered = event.end
        elif event.name.startswith(kineto.WRAPPING):
            name = (
                "compiled code" if event.name.startswith(kineto.COMPILED) else event.name.rpartition(": ")[2]
            )
            around.append(event._replace(name=name))
        elif following < len(issued) and issued[following] < event.end:
            around.append(event)
        else:
            plain.append(event)
            covered = event.end
    return _spans(plain), _spans(around), _spans(issuing)


def _kernel_spans(
    kernels: list[Event], threads: dict[int, list[Event]], samples: _Samples
) -> Iterator[_ActivitySpan]:
    """Yield a GPU's kernels, each under the name and line of the operation that launched it."""
    operations = {thread: _operations(events)[0] for thread, events in threads.items()}
    for kernel in kernels:
        if not kernel.name.startswith(kineto.NCCL):
            theirs = operations.get(kernel.launcher, [])
            index = bisect.bisect_right(theirs, kernel.launched, key=lambda span: span.start) - 1
            if index >= 0 and kernel.launched <= (origin := theirs[index]).end:
                yield _ActivitySpan(*kernel[:2], origin.name, samples.place_within(origin.start, origin.end))
            else:
                yield _ActivitySpan(*kernel[:2], kernel.name.partition("<")[0], "")


def _paint(
    recording: RankRecording, layers: list[tuple[Activity, list[_ActivitySpan]]], strings: _StringTable
) -> tuple[Times, Times, Times, Times]:
    """Lay each layer of spans over those before it. What none covers is idle.

    The result is the ``edges``, ``kinds``, ``names`` and ``places`` of a ``RankTimeline``.
    """
    sample_times = np.array([sample.time for sample in recording.samples], dtype=np.int64)
    cuts = [moment for _, spans in layers for span in spans for moment in span[:2]]
    halfway = (
        sample_times[:-1] + np.diff(sample_times) // 2
    )  # these cuts share a long piece out among its samples
    cuts += [*halfway, *(moment for stretch in recording.stretches for moment in stretch)]
    edges = np.unique(np.array([recording.start, recording.end, *cuts]).clip(recording.start, recording.end))
    count = len(edges) - 1
    kinds, names = np.full(count, Activity.IDLE), np.full(count, strings[PYTHON])
    places, loading = np.zeros(count, dtype=np.int64), np.zeros(count, dtype=bool)
    met = (np.searchsorted(edges, sample_times, "right") - 1).clip(0, count - 1)
    places[met] = [strings[sample.place] for sample in recording.samples]
    loading[met] = [sample.loading for sample in recording.samples]
    kinds[loading], names[loading] = (
        Activity.DATA,
        strings[LOADER],
    )  # Samples also mark data loading, since the profiler misses the start of a loader's workers.
    for kind, spans in layers:
        bounds = np.searchsorted(edges, np.array([span[:2] for span in spans], dtype=np.int64)).tolist()
        for span, (first, last) in zip(spans, bounds, strict=True):
            kinds[first:last], names[first:last] = kind, strings[span.name]
            if span.place is not None:
                places[first:last] = strings[span.place]
    return edges, kinds, names, places


def usual_place(
    timeline: RankTimeline, chosen: NDArray[np.bool_], lengths: NDArray[np.float64]
) -> tuple[str, bool]:
    """Return the line with most of the chosen pieces' time, and whether a tenth or more was elsewhere."""
    seen = np.bincount(timeline.places[chosen], lengths[chosen], minlength=2)[1:]
    return (
        (timeline.strings[seen.argmax() + 1], bool(seen.max() < 0.9 * seen.sum()))
        if seen.any()
        else ("", False)
    )
