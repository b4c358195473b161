"""What a logger sends to be drawn, and the table that one or many ranks' frames make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from nbkit.display import (
    Block,
    Cell,
    Layout,
    Line,
    Table,
    View,
    bar,
    format_bytes,
    format_duration,
    format_number,
    rank_label,
    sparkline,
)
from nbkit.monitor.metrics.curve import Curve

SPARKLINE_POINTS = 64
MAX_ROWS = 30
MAX_PASS_COLUMNS = 6


class Reading(NamedTuple):
    """One metric on one rank. ``nonfinite`` is the first NaN or inf's step and value, and how many came."""

    value: float
    median: float
    samples: float
    total: float
    curve: Curve
    nonfinite: tuple[int, float, int] | None


class Progress(NamedTuple):
    """How far a loop has come. The times are means per step."""

    header: str
    done: int
    total: int | None
    elapsed_s: float
    step_s: float | None
    data_s: float | None
    ended: bool

    @property
    def eta_s(self) -> float | None:
        if self.total is None or self.step_s is None:
            return None
        return max(self.total - self.done, 0) * self.step_s

    @property
    def position(self) -> str:
        return f"{self.done:,}/{self.total:,}" if self.total is not None else f"{self.done:,} steps"


class Pass(NamedTuple):
    """A finished loop, such as an epoch: its number in the cell, and each metric's samples and total."""

    number: int
    header: str
    sums: dict[str, tuple[float, float]]


@dataclass(repr=False, eq=False)
class MetricFrame(Layout):
    """One rank's logger at one moment. Each frame is complete, so none depends on an earlier one."""

    rank: int
    run_id: str
    run_name: str
    step: int
    readings: dict[str, Reading]
    progress: Progress | None = None
    passes: tuple[Pass, ...] = ()
    peak_bytes: int | None = None
    memory_kind: str = "resident"

    def blocks(self) -> Sequence[Block]:
        return MetricTable({self.rank: self}).blocks()

    @classmethod
    def merge(cls, by_rank: Mapping[int, Self]) -> View:
        return MetricTable(by_rank)


def by_metric(frames: Mapping[int, MetricFrame]) -> dict[str, dict[int, Reading]]:
    """The readings that hold values, by metric and then rank."""
    metrics: dict[str, dict[int, Reading]] = {}
    for rank in sorted(frames):
        for name, reading in frames[rank].readings.items():
            if reading.samples:
                metrics.setdefault(name, {})[rank] = reading
    return metrics


def average(readings: Mapping[int, Reading]) -> float:
    return sum(r.total for r in readings.values()) / sum(r.samples for r in readings.values())


def smoothed(readings: Mapping[int, Reading]) -> float:
    return sum(r.median for r in readings.values()) / len(readings)


def trend(readings: Mapping[int, Reading]) -> Cell:
    curve = Curve.pooled([reading.curve for reading in readings.values()])
    return sparkline(curve.thinned(SPARKLINE_POINTS).points()[1].tolist())


class MetricTable(Layout):
    """All ranks' frames as one table, whose height does not depend on the number of ranks."""

    def __init__(self, frames: Mapping[int, MetricFrame]) -> None:
        self._frames = dict(frames)
        self._metrics = by_metric(frames)
        self._slowest = min(self._frames.values(), key=lambda frame: (frame.step, frame.rank))

    def blocks(self) -> Sequence[Block]:
        blocks: list[Block] = [self._heading()]
        if self._slowest.progress:
            blocks.append(Line(Cell(self._pace(self._slowest.progress), "muted"), name="pace"))
        if self._metrics:
            rows = [self._row(*metric) for metric in list(self._metrics.items())[:MAX_ROWS]]
            columns = ["metric", "value", "smoothed", "average", "over ranks", "trend"]
            blocks.append(Table(columns, rows, "<>>>><"))
        if len(self._metrics) > MAX_ROWS:
            blocks.append(Line(Cell(f"and {len(self._metrics) - MAX_ROWS} more metrics", "muted")))
        return [*blocks, *self._passes(), *(Line(Cell(alert, "alert")) for alert in self.alerts())]

    def log_line(self) -> str | None:
        progress = self._slowest.progress
        values = [f"{name}: {format_number(smoothed(readings))}" for name, readings in self._metrics.items()]
        where = [progress.header, f"[{progress.position}]"] if progress else [f"step {self._slowest.step}"]
        pace = [self._pace(progress)] if progress else []
        return "  ".join(filter(None, [*where, *values, *pace, *self.alerts()]))

    def alerts(self) -> list[str]:
        """A sentence for each of the first few metrics that were ever NaN or infinite."""
        found = []
        for name, readings in self._metrics.items():
            if bad := [
                (r.nonfinite[0], rank, *r.nonfinite[1:]) for rank, r in readings.items() if r.nonfinite
            ]:
                step, rank, value, _ = min(bad)
                times = sum(entry[3] for entry in bad)
                more = f" ({times:,} such values on {_few([e[1] for e in bad])})" if times > 1 else ""
                found.append((step, f"{name} was {value} on rank {rank} at step {step:,}{more}"))
        return [alert for _, alert in sorted(found)[:5]]

    def _heading(self) -> Line:
        frame, progress = self._slowest, self._slowest.progress
        ranks = Cell(_few(list(self._frames)) if list(self._frames) != [0] else "", "muted")
        if progress is None:
            return Line(Cell(frame.run_name, "strong"), f"step {frame.step:,}", ranks)
        if progress.total is None:
            return Line(Cell(progress.header, "strong"), progress.position, ranks)
        filled = bar(progress.done / progress.total if progress.total else 1, chars=20, pixels=220)
        stopped = Cell("stopped early" if progress.ended and progress.done < progress.total else "", "muted")
        return Line(Cell(progress.header, "strong"), filled, progress.position, ranks, stopped)

    def _pace(self, progress: Progress) -> str:
        parts = [f"elapsed {format_duration(progress.elapsed_s)}"]
        if not progress.ended and progress.total is not None:
            parts.append(f"ETA {format_duration(progress.eta_s)}")
        if progress.step_s:
            waits = [f.progress.data_s or 0.0 for f in self._frames.values() if f.progress]
            parts.append(f"{format_number(1 / progress.step_s)} it/s")
            parts.append(f"step {format_duration(progress.step_s)}")
            parts.append(f"data {format_duration(max(waits))}")
        fullest = max(self._frames.values(), key=lambda frame: frame.peak_bytes or 0)
        if fullest.peak_bytes is not None:
            parts.append(f"peak {fullest.memory_kind} {format_bytes(fullest.peak_bytes)}")
        return " · ".join(parts)

    def _row(self, name: str, readings: Mapping[int, Reading]) -> list[str | Cell]:
        medians = [reading.median for reading in readings.values()]
        if len(self._frames) == 1:
            spread = ""
        elif len(readings) == 1:
            spread = f"{rank_label(readings)} only"
        elif lost := [rank for rank, reading in readings.items() if reading.median != reading.median]:
            spread = f"nan on {_few(lost)}"
        elif min(medians) == max(medians):
            spread = "equal"
        else:
            spread = f"{format_number(min(medians))} … {format_number(max(medians))}"
        return [
            Cell(name, "alert" if any(reading.nonfinite for reading in readings.values()) else "plain"),
            format_number(sum(reading.value for reading in readings.values()) / len(readings)),
            Cell(format_number(smoothed(readings)), "strong"),
            format_number(average(readings)),
            Cell(spread, "muted"),
            trend(readings),
        ]

    def _passes(self) -> list[Block]:
        shown = self._slowest.passes
        if not shown or (len(shown) == 1 and self._slowest.progress and self._slowest.progress.ended):
            return []
        sums: dict[int, dict[str, tuple[float, float]]] = {one.number: {} for one in shown}
        for frame in self._frames.values():
            for one in frame.passes:
                if (pooled := sums.get(one.number)) is not None:
                    for name, (samples, total) in one.sums.items():
                        before = pooled.get(name, (0.0, 0.0))
                        pooled[name] = (before[0] + samples, before[1] + total)
        names = list(dict.fromkeys(name for pooled in sums.values() for name in pooled))[:MAX_PASS_COLUMNS]
        rows = []
        for one in shown:
            means = {name: total / samples for name, (samples, total) in sums[one.number].items()}
            repeated = not one.header or sum(other.header == one.header for other in shown) > 1
            label = f"{one.header} #{one.number}".strip() if repeated else one.header
            rows.append([label, *(format_number(means.get(name)) for name in names)])
        return [Table(["average of", *names], rows, "<" + ">" * len(names))] if names else []


def _few(ranks: list[int]) -> str:
    label = rank_label(ranks)
    return label if len(label) <= 30 else f"{len(ranks)} ranks"
