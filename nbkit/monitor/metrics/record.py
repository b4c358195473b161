"""What one rank has logged at one moment, and sums of that over the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nbkit.monitor.metrics.curve import Curve
from nbkit.monitor.metrics.track import Reading

Readings = Mapping[int, Reading]
Faults = tuple[tuple[int, str], ...]


class Progress(NamedTuple):
    """How far a loop has come. The times are means per step."""

    header: str
    done: int
    total: int | None
    elapsed_s: float
    step_s: float | None
    data_s: float | None
    ended: bool
    #: What the epochs after this one will take, if their number is known.
    later_s: float | None = None

    @property
    def eta_s(self) -> float | None:
        if self.total is None or self.step_s is None:
            return None
        return max(self.total - self.done, 0) * self.step_s

    @property
    def position(self) -> str:
        return f"{self.done:,}/{self.total:,}" if self.total is not None else f"{self.done:,} steps"

    @property
    def stopped_early(self) -> bool:
        return self.ended and self.total is not None and self.done < self.total


class Pass(NamedTuple):
    """A loop, such as an epoch: its number among those like it, and each metric's samples and total."""

    number: int
    header: str
    sums: dict[str, tuple[float, float]]
    #: Its name, if it is a validation loop.
    validation: str | None = None
    stopped_early: bool = False


@dataclass(repr=False, eq=False)
class Record:
    """One rank's logger at one moment. Each record is complete, so none depends on an earlier one."""

    rank: int
    run_id: str
    run_name: str
    step: int
    readings: dict[str, Reading]
    progress: Progress | None = None
    #: The latest loops that have ended.
    passes: tuple[Pass, ...] = ()
    peak_bytes: int | None = None
    memory_kind: str = "resident"
    #: The loop that ``progress`` is of.
    current: Pass | None = None
    earlier_passes: int = 0
    #: The call in which the ranks made this logger.
    call: int | None = None
    #: A better name for the run, found after it began.
    title: str | None = None
    #: What other loggers have measured between this one's epochs, and their runs' ids.
    validation: dict[str, Reading] | None = None
    validators: tuple[str, ...] = ()
    #: Whether this run is such a one, which another's charts show.
    is_validator: bool = False
    #: The ids of runs to compare it with: the one that it branched from, and the cell's earlier ones.
    beside: tuple[str, ...] = ()


class Logged(NamedTuple):
    """A run's name, each rank's latest record, and the steps and words of the faults that it met."""

    name: str
    records: Mapping[int, Record]
    faults: Faults = ()

    @property
    def steps(self) -> int:
        return max(record.step for record in self.records.values())


def by_metric(records: Mapping[int, Record], *, validation: bool = False) -> dict[str, dict[int, Reading]]:
    """The readings that hold values, by metric and then rank. ``validation`` adds other loggers'."""
    metrics: dict[str, dict[int, Reading]] = {}
    for rank, record in sorted(records.items()):
        others = (record.validation or {}) if validation else {}
        for name, reading in (record.readings | others).items():
            if reading.samples:
                metrics.setdefault(name, {})[rank] = reading
    return metrics


def pooled(readings: Readings) -> Curve:
    return Curve.pooled([reading.curve for reading in readings.values()])


def average(readings: Readings) -> float:
    return sum(r.total for r in readings.values()) / sum(r.samples for r in readings.values())


def smoothed(readings: Readings) -> float:
    return sum(r.median for r in readings.values()) / len(readings)


def latest(readings: Readings) -> float:
    """The last value, averaged over ranks. For validation, the last loop's mean over all its samples."""
    weights = [reading.weight for reading in readings.values()]
    return sum(r.value * weight for r, weight in zip(readings.values(), weights, strict=True)) / sum(weights)
