"""One logged run, as all ranks recorded it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbkit.display import Block
from nbkit.monitor.metrics.curve import Curve, Floats
from nbkit.monitor.metrics.panel import Charted
from nbkit.monitor.metrics.record import Faults, Logged, Record, average, by_metric
from nbkit.monitor.metrics.table import MetricTable


class Series(NamedTuple):
    """A metric's curve. Past 512 steps, each point is the mean over a stretch of steps."""

    steps: Floats
    values: Floats


class Run(Charted):
    """What one logger recorded on all ranks. It displays as its last table; ``run["loss"]`` is a curve."""

    _faults: Faults = ()

    def __init__(self, name: str, frames: Mapping[int, Record], faults: Faults = ()) -> None:
        self.name = name
        self._frames, self._faults = frames, faults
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
        return {name: average(readings) for name, readings in self._metrics.items()}

    def series(self, metric: str, *, rank: int | None = None) -> Series:
        """A metric's curve on one rank, or its weighted mean over all. NaN and inf are left out."""
        if metric not in self._metrics:
            raise KeyError(f"The run {self.name!r} has no metric {metric!r}. Choose from {self.metrics}.")
        readings = self._metrics[metric]
        if rank is not None and rank not in readings:
            raise KeyError(f"Rank {rank} did not log {metric!r}. Choose from ranks {list(readings)}.")
        curves = [reading.curve for owner, reading in readings.items() if rank in (None, owner)]
        return Series(*Curve.pooled(curves).points())

    def __getitem__(self, metric: str) -> Series:
        return self.series(metric)

    def blocks(self) -> Sequence[Block]:
        return MetricTable(self._logged()).blocks()

    def parts(self) -> tuple[Sequence[Block], Sequence[Block]]:
        return MetricTable(self._logged()).around_charts()

    def chartable(self) -> tuple[list[Logged], list[str]]:
        return [self._logged()], [self.name]

    def _logged(self) -> Logged:
        return Logged(self.name, self._frames, self._faults)
