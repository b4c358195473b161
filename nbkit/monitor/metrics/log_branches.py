"""Parting one run's lines in a log into branches, wherever the run went back to an earlier step.

A rank has gone back when it logs a training metric under an earlier step than that metric has reached, or
when a line says that it resumed at a step that has been logged. As in the live history, the branch that
begins there has a copy of the curves before that step.
"""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbkit.monitor.metrics.log_files import LogLine
from nbkit.monitor.metrics.meter import SmoothedValue
from nbkit.monitor.metrics.tracker import MetricStats

Source = tuple[str | None, str]
"""A metric as it was logged: in which validation loop, if any, and under what name."""


class RankBranch(NamedTuple):
    """What one rank has in one branch."""

    steps: int
    stats: dict[Source, MetricStats]


class _Rewind(NamedTuple):
    """The first of a rank's lines after it went back, and the step that it went back to."""

    line: int
    step: int


class RankLog:
    """One rank's lines of one run, in the order in which it wrote them."""

    def __init__(self) -> None:
        self.steps, self.times, self._weights = array("d"), array("d"), array("d")
        self.rewinds: list[_Rewind] = []
        self._columns: dict[Source, tuple[array[int], array[float]]] = {}  # line numbers and values
        self._reached: dict[Source, int] = {}
        self._trains = False

    def add(self, line: LogLine) -> None:
        sources = [(line.validation, name) for name in line.values]
        # Beside training, validation may come from another logger, with steps of its own.
        counts = line.validation is None or not self._trains
        self._trains |= line.validation is None
        if line.resumed_at is not None and line.resumed_at <= max(self._reached.values(), default=-1):
            self._rewind(min(line.resumed_at, line.step), len(self.steps))
        elif counts and any(line.step < self._reached.get(source, 0) for source in sources):
            first = len(self.steps)  # Lines of rarer metrics may have come since it went back.
            while first and self.steps[first - 1] <= line.step:
                first -= 1
            self._rewind(line.step, first)
        for source, value in zip(sources, line.values.values(), strict=True):
            if source not in self._columns:
                self._columns[source] = array("q"), array("d")
            self._columns[source][0].append(len(self.steps))
            self._columns[source][1].append(value)
            self._reached[source] = line.step
        self.steps.append(line.step)
        self.times.append(line.timestamp)
        self._weights.append(line.weight)

    def _rewind(self, step: int, line: int) -> None:
        self.rewinds.append(_Rewind(line, step))
        self._reached = {source: min(reached, step - 1) for source, reached in self._reached.items()}

    def branches(self, forks: "list[_Fork]", rank: int) -> Iterator[RankBranch | None]:
        """Yield this rank's part of the first branch and of each fork's, or None where it has no line."""
        steps, times = np.array(self.steps), np.array(self.times)
        starts = [len(steps)]
        for fork in reversed(forks):
            if (start := fork.lines.get(rank)) is None:
                # This rank had not come as far as the fork's step, or it took no part afterwards.
                later = np.flatnonzero((steps >= fork.step) & (times > fork.time))
                start = int(later[0]) if len(later) else len(steps)
            starts.insert(0, min(start, starts[0]))
        chosen = np.zeros(len(steps), bool)
        for step, start, end in zip([0, *(fork.step for fork in forks)], [0, *starts], starts, strict=False):
            chosen &= steps < step
            chosen[start:end] = True
            yield self._summary(chosen, steps) if chosen.any() else None

    def _summary(self, chosen: np.ndarray, steps: np.ndarray) -> RankBranch:
        weights, stats = np.array(self._weights), {}
        for source, (numbers, values) in self._columns.items():
            lines = np.array(numbers)
            if (kept := chosen[lines] & (weights[lines] > 0)).any():
                meter = SmoothedValue()
                meter._absorb(np.array(values)[kept], weights[lines[kept]], steps[lines[kept]])
                stats[source] = meter._tracker.stats()
        return RankBranch(int(steps[chosen].max()) + 1, stats)


@dataclass
class _Fork:
    """One going back of the whole run. ``lines`` has the first line after it, of each rank that shows it."""

    step: int
    time: float
    """A moment between the last abandoned line and the first new one."""
    lines: dict[int, int] = field(default_factory=dict)


def branches_of(ranks: Mapping[int, RankLog]) -> list[dict[int, RankBranch]]:
    """Return a run's branches by rank, oldest first."""
    forks: list[_Fork] = []
    for rank, log in sorted(ranks.items(), key=lambda item: -len(item[1].rewinds)):
        place = 0
        for line, step in log.rewinds:
            before, after = log.times[line - 1], log.times[line]
            time = (before + after) / 2
            if alike := [index for index in range(place, len(forks)) if forks[index].step == step]:
                place = min(alike, key=lambda index: abs(forks[index].time - time))
            else:
                place += sum(fork.time < time for fork in forks[place:])
                forks.insert(place, _Fork(step, time))
            forks[place].lines[rank] = line
            place += 1
    by_rank = [log.branches(forks, rank) for rank, log in ranks.items()]
    return [
        {rank: part for rank, part in zip(ranks, parts, strict=True) if part is not None}
        for parts in zip(*by_rank, strict=True)
    ]
