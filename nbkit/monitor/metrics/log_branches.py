"""Making runs of a log's lines. A run parts into branches wherever it went on from a saved state.

A rank begins a branch at a line that links to earlier lines, at one that resumes at a step that has been
logged, and when it logs a training metric under an earlier step than that metric has reached. As in the live
history, a branch has a copy of its parent's curves before that step. A linked branch that leaves nothing of
its parent behind is that run going on, unless it says that it is new.
"""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbkit.display.axes import Floats
from nbkit.monitor.metrics.log_files import LogBranch, LogLine, read_records
from nbkit.monitor.metrics.records import MetricRecord, RunMark
from nbkit.monitor.metrics.tracker import MetricStats, MetricTracker

Source = tuple[str | None, str]
"""A metric as it was logged: in which validation loop, if any, and under what name."""
_WINDOW = 20


class _Rewind(NamedTuple):
    """The first of a rank's lines after it went back, and the step that it went back to."""

    line: int
    step: int
    link: LogBranch | None


@dataclass
class _Fork:
    """The start of a branch on all ranks. ``lines`` has the first line of each rank that shows it."""

    step: int
    time: float
    """A moment between the last line before it and the first new one."""
    lines: dict[int, int] = field(default_factory=dict)
    links: list[LogBranch] = field(default_factory=list)


class _Lines(NamedTuple):
    """Which of a rank's lines a branch has, and which of those are not copies from another run."""

    chosen: np.ndarray
    own: np.ndarray


class _RankLog:
    """One rank's lines of one run and its branches, in the order in which it wrote them."""

    def __init__(self) -> None:
        self.steps, self.times, self._weights = array("d"), array("d"), array("d")
        self.rewinds: list[_Rewind] = []
        self._names: list[str] = []
        self._marks: dict[int, RunMark] = {}
        self._columns: dict[Source, tuple[array[int], array[float]]] = {}  # line numbers and values
        self._reached: dict[Source, int] = {}
        self._trains = False

    def add(self, line: LogLine) -> None:
        sources, number = [(line.validation, name) for name in line.values], len(self.steps)
        # Beside training, validation may come from another logger, with steps of its own.
        counts = line.validation is None or not self._trains
        self._trains |= line.validation is None and bool(sources)
        reached = max(self._reached.values(), default=-1) if line.resumed_at is not None else -1
        if line.resumed_at is not None and number and (line.branch or line.resumed_at <= reached):
            self._rewind(_Rewind(number, min(line.resumed_at, line.step + bool(line.branch)), line.branch))
        elif counts and any(line.step < self._reached.get(source, 0) for source in sources):
            first = number  # Lines of rarer metrics may have come since it went back.
            while first and self.steps[first - 1] <= line.step:
                first -= 1
            self._rewind(_Rewind(first, line.step, None))
        for source, value in zip(sources, line.values.values(), strict=True):
            if source not in self._columns:
                self._columns[source] = array("q"), array("d")
            self._columns[source][0].append(number)
            self._columns[source][1].append(value)
            self._reached[source] = line.step
        if line.mark:
            self._marks[number] = line.mark
        self._names.append(self._names[-1] if self._names[-1:] == [line.run] else line.run)
        self.steps.append(line.step)
        self.times.append(line.timestamp)
        self._weights.append(line.weight)

    def _rewind(self, rewind: _Rewind) -> None:
        self.rewinds.append(rewind)
        self._reached = {source: min(reached, rewind.step - 1) for source, reached in self._reached.items()}

    def spans(self, forks: Sequence[_Fork], rank: int) -> list[slice]:
        """Return the lines that this rank wrote before the first fork, and after each."""
        steps, times = np.asarray(self.steps), np.asarray(self.times)
        starts = [len(steps)]
        for fork in reversed(forks):
            if (start := fork.lines.get(rank)) is None:
                # This rank had not come as far as the fork's step, or it took no part afterwards.
                later = np.flatnonzero((steps >= fork.step) & (times > fork.time))
                start = int(later[0]) if len(later) else len(steps)
            starts.insert(0, min(start, starts[0]))
        return list(map(slice, [0, *starts], starts))

    def lines_before(self, fork: _Fork) -> np.ndarray:
        """Return which lines lie before a fork. A validation or a mark comes before its step."""
        before: np.ndarray = np.asarray(self.steps) < fork.step
        if fork.links:
            trained = np.zeros(len(before), bool)
            for (validation, _), (numbers, _) in self._columns.items():
                trained[np.asarray(numbers)] |= validation is None
            before |= ~trained & (np.asarray(self.steps) == fork.step)
        return before

    def record(self, rank: int, run_id: str, lines: _Lines, first_step: int) -> MetricRecord:
        steps, weights, stats, reached = np.asarray(self.steps), np.asarray(self._weights), {}, 0
        columns = {
            source: (numbers[kept], np.asarray(values)[kept])
            for source, (listed, values) in self._columns.items()
            if (kept := lines.chosen[numbers := np.asarray(listed)] & (weights[numbers] > 0)).any()
        }
        # As in a live view, a run that is one validation loop is shown batch by batch.
        by_batch = all(loop for loop, _ in columns) and not np.ptp(steps[lines.chosen])
        for source, (numbers, values) in columns.items():
            at = np.arange(len(numbers), dtype=np.float64) if by_batch else steps[numbers]
            stats[source] = _stats(source, np.array([values, weights[numbers], at]), lines.own[numbers])
            reached = max(reached, int(at.max()) + (by_batch or not source[0]))
        labels = _labels(stats)
        return MetricRecord(
            rank,
            run_id,
            self._names[np.flatnonzero(lines.chosen)[-1]],
            reached,
            {labels[source]: each for source, each in stats.items()},
            marks=tuple(mark for number, mark in self._marks.items() if lines.chosen[number]),
            first_step=first_step,
        )


def _stats(source: Source, points: Floats, is_own: np.ndarray) -> MetricStats:
    """Sum up rows of values, weights and steps. The batches of a validation loop become one point."""
    tracker, (loop, name) = MetricTracker(_WINDOW), source
    parts = [_by_step(part) if loop else part for part in (points[:, ~is_own], points[:, is_own])]
    both, copied = np.concatenate(parts, axis=1), parts[0].shape[1]
    by_loop = both.shape[1] < points.shape[1]
    slots = np.arange(both.shape[1], dtype=np.float64) if loop else both[2]
    if copied:
        tracker.absorb(parts[0][0], parts[0][1], parts[0][2], slots[:copied])
        tracker.begin_branch(int(slots[copied:].min(initial=slots.max())))
    if parts[1].size:
        tracker.absorb(parts[1][0], parts[1][1], parts[1][2], slots[copied:])
    stats = tracker.stats()
    return (
        stats._replace(held_out=(loop, name), by_loop=by_loop, weight=float(both[1, -1])) if loop else stats
    )


def _by_step(points: Floats) -> Floats:
    """Return the weighted mean, the weight and the step of the values at each step."""
    steps, places = np.unique(points[2], return_inverse=True)
    weights = np.bincount(places, points[1])
    with np.errstate(all="ignore"):
        return np.array([np.bincount(places, points[0] * points[1]) / weights, weights, steps])


def _labels(sources: Iterable[Source]) -> dict[Source, str]:
    """Give each metric a label. A validation metric whose name is taken gets its loop's name in front.

    >>> list(_labels([("val", "loss"), ("val", "top1"), (None, "loss")]).values())
    ['loss', 'val loss', 'top1']
    """
    taken: dict[str, Source] = {}
    for source in sorted(dict.fromkeys(sources), key=lambda source: source[0] is not None):
        validation, label = source
        while label in taken:
            label = f"{validation} {label}"
        taken[label] = source
    return {source: label for label, source in taken.items()}


def _forks_of(ranks: Mapping[int, _RankLog]) -> list[_Fork]:
    """Match the ranks' rewinds with each other, by their steps and then by their times."""
    forks: list[_Fork] = []
    for rank, log in sorted(ranks.items(), key=lambda item: -len(item[1].rewinds)):
        place = 0
        for line, step, link in log.rewinds:
            time = (log.times[line - 1] + log.times[line]) / 2
            if alike := [index for index in range(place, len(forks)) if forks[index].step == step]:
                place = min(alike, key=lambda index: abs(forks[index].time - time))
            else:
                place += sum(fork.time < time for fork in forks[place:])
                forks.insert(place, _Fork(step, time))
            forks[place].lines[rank] = line
            forks[place].links += [link] if link else []
            place += 1
    return forks


def _branches_of(name: str, ranks: Mapping[int, _RankLog]) -> Iterator[list[MetricRecord]]:
    """Yield the ranks' records for each branch of a run, oldest first."""
    forks = [_Fork(0, 0.0), *_forks_of(ranks)]
    spans = {rank: log.spans(forks[1:], rank) for rank, log in ranks.items()}
    branches: list[dict[int, _Lines]] = []
    shown: dict[int, tuple[int, int]] = {}  # by the run's first branch: its last branch, and its first step
    by_link: dict[str | None, int] = {}  # None stands for the last branch that began without a link
    for index, fork in enumerate(forks):
        parent = by_link.get(fork.links[0].parent, index - 1) if fork.links else index - 1
        earlier = branches[parent] if index else {}
        kept = {rank: lines.chosen & ranks[rank].lines_before(fork) for rank, lines in earlier.items()}
        run = next((first for first, (last, _) in shown.items() if last == parent), None)
        goes_on = bool(fork.links) and not fork.links[0].is_new and run is not None
        goes_on = goes_on and all(np.array_equal(kept[rank], earlier[rank].chosen) for rank in kept)
        branches.append({})
        for rank, log in ranks.items():
            own = earlier[rank].own.copy() if goes_on else np.zeros(len(log.steps), bool)
            own[spans[rank][index]] = True
            branches[-1][rank] = _Lines(own | kept.get(rank, False), own)
        if goes_on and run is not None:
            shown[run] = index, shown[run][1]
        else:
            shown[index] = index, fork.step
        by_link |= dict.fromkeys([link.id for link in fork.links] or [None], index)
    for index, first_step in shown.values():
        parts = [(rank, lines) for rank, lines in branches[index].items() if lines.chosen.any()]
        yield [ranks[rank].record(rank, f"{name}/{index}", lines, first_step) for rank, lines in parts]


def read_runs(paths: Sequence[str]) -> list[list[MetricRecord]]:
    """Return the ranks' records for each run and branch in these logs."""
    logs: dict[str, dict[int, _RankLog]] = {}
    origins: dict[tuple[int, str], str] = {}  # by a rank and a branch's name, the run that it comes from
    for path in sorted(paths, key=_first_time) if paths[1:] else paths:
        for line in read_records(path):
            if line.branch:
                parent = line.branch.parent_run
                origins[line.rank, line.run] = origins.get((line.rank, parent), parent)
            by_rank = logs.setdefault(origins.get((line.rank, line.run), line.run), {})
            if line.rank not in by_rank:
                by_rank[line.rank] = _RankLog()
            by_rank[line.rank].add(line)
    return [records for name, by_rank in logs.items() for records in _branches_of(name, by_rank) if records]


def _first_time(path: str) -> float:
    return next((line.timestamp for line in read_records(path)), 0.0)
