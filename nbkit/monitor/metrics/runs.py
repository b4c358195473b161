"""``Run``: one run of a history, as users read it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbkit.display import Block
from nbkit.display.axes import Floats
from nbkit.monitor.metrics.panel import ChartedView
from nbkit.monitor.metrics.records import MetricRecord, RunMark, RunRecords, average, by_metric
from nbkit.monitor.metrics.table import MetricTable
from nbkit.monitor.metrics.tracker import Curve


class Series(NamedTuple):
    """A metric's curve. Past 512 steps, each point is the mean over a stretch of steps."""

    steps: Floats
    values: Floats


class Run(ChartedView):
    """What one logger recorded on all ranks. It displays as its last table; ``run["loss"]`` is a curve."""

    def __init__(self, name: str, frames: Mapping[int, MetricRecord], marks: Sequence[RunMark] = ()) -> None:
        self.name = name
        self.marks = list(marks)
        """Its faults, restores, and the visits that changed it. Each has ``step``, ``kind`` and ``text``."""
        self._frames = frames
        self._metrics = by_metric(frames)

    @property
    def metrics(self) -> list[str]:
        """The names that were logged."""
        return list(self._metrics)

    @property
    def ranks(self) -> list[int]:
        """The ranks that took part."""
        return sorted(self._frames)

    @property
    def steps(self) -> int:
        """The step that the furthest rank reached."""
        return max(frame.step for frame in self._frames.values())

    @property
    def averages(self) -> dict[str, float]:
        """Each metric's mean over all ranks, weighted by count."""
        return {name: average(stats) for name, stats in self._metrics.items()}

    def series(self, metric: str, *, rank: int | None = None) -> Series:
        """Return a metric's curve, without NaN and inf.

        Args:
            metric: The metric's name.
            rank: The rank whose curve it is. By default, the curve is the weighted mean over all ranks.
        """
        if metric not in self._metrics:
            raise KeyError(f"The run {self.name!r} has no metric {metric!r}. Choose from {self.metrics}.")
        stats = self._metrics[metric]
        if rank is not None and rank not in stats:
            raise KeyError(f"Rank {rank} did not log {metric!r}. Choose from ranks {list(stats)}.")
        curves = [stat.curve for owner, stat in stats.items() if rank in (None, owner)]
        return Series(*Curve.pooled(curves).points())

    def __getitem__(self, metric: str) -> Series:
        return self.series(metric)

    def blocks(self) -> Sequence[Block]:
        return MetricTable(self._logged()).blocks()

    def parts(self) -> tuple[Sequence[Block], Sequence[Block]]:
        return MetricTable(self._logged()).around_charts()

    def runs_to_chart(self) -> tuple[list[RunRecords], list[str]]:
        return [self._logged()], [self.name]

    def _logged(self) -> RunRecords:
        return RunRecords(self.name, self._frames, tuple(self.marks))
