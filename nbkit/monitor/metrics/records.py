"""What one rank has logged at one moment, and figures that combine several ranks' records."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from nbkit.monitor.metrics.tracker import Curve, MetricStats

StatsByRank = Mapping[int, MetricStats]
MARKS_KEPT = 100


class RunMark(NamedTuple):
    """Something that happened to a run just before a step. The text is a fault's message, or else code."""

    step: int
    kind: Literal["fault", "visit", "restore"]
    text: str


class LoopProgress(NamedTuple):
    """How far a loop has come. ``step_s`` and ``data_s`` are means per step."""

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


class LoopSummary(NamedTuple):
    """One loop, such as an epoch: its number among those like it, and each metric's samples and total."""

    number: int
    header: str
    sums: dict[str, tuple[float, float]]
    #: The loop's name, if it is a validation loop.
    validation: str | None = None
    stopped_early: bool = False


@dataclass(repr=False, eq=False)
class MetricRecord:
    """One rank's logger at one moment. Each record is complete, so none depends on an earlier one."""

    rank: int
    #: The same on all ranks that take part in the run: see ``run_ids.py``.
    run_id: str
    run_name: str
    step: int
    stats: dict[str, MetricStats]
    progress: LoopProgress | None = None
    #: The latest loops that have ended.
    summaries: tuple[LoopSummary, ...] = ()
    peak_bytes: int | None = None
    memory_kind: str = "resident"
    #: The sums of the loop that ``progress`` describes.
    current: LoopSummary | None = None
    earlier_loops: int = 0
    #: A better name for the run, found after it began.
    title: str | None = None
    #: What other loggers have measured between this one's epochs, and their runs' ids.
    validation: dict[str, MetricStats] = field(default_factory=dict)
    validators: tuple[str, ...] = ()
    #: Whether this run validates another, and so is shown on that run's charts.
    is_validator: bool = False
    #: The ids of runs to compare it with: the one that it branched from, and the cell's earlier ones.
    compare_with: tuple[str, ...] = ()
    #: The latest visits and restores.
    marks: tuple[RunMark, ...] = ()
    #: The step at which this run branched from another. The curves before it are copies.
    first_step: int = 0
    #: The time in all of the run's loops so far, and in those that validate it.
    elapsed_s: float = 0.0
    #: The last training loop, if ``progress`` describes a validation loop.
    trained: LoopProgress | None = None

    def keep_single_values(self) -> None:
        """Keep the values that came with this record, for charts that are zoomed in. See ``detail.py``."""
        for stat in self.stats.values():
            if stat.tail:
                stat.tail.keep()

    def plain_state(self) -> dict[str, Any]:
        """Return the fields by name, for a history's pickle. Those names are part of the stored format."""
        return {each.name: getattr(self, each.name) for each in fields(MetricRecord)} | {
            "stats": {name: stat.plain_state() for name, stat in self.stats.items()},
            "validation": {name: stat.plain_state() for name, stat in self.validation.items()},
            "progress": self.progress and tuple(self.progress),
            "trained": self.trained and tuple(self.trained),
            "summaries": [tuple(each) for each in self.summaries],
            "current": self.current and tuple(self.current),
            "marks": [tuple(each) for each in self.marks],
        }

    @staticmethod
    def from_plain_state(state: dict[str, Any]) -> "MetricRecord":
        parts: dict[str, Any] = {
            "stats": {name: MetricStats.from_plain_state(stat) for name, stat in state["stats"].items()},
            "validation": {
                name: MetricStats.from_plain_state(stat) for name, stat in state["validation"].items()
            },
            "progress": state["progress"] and LoopProgress(*state["progress"]),
            "trained": (trained := state.get("trained")) and LoopProgress(*trained),
            "summaries": tuple(LoopSummary(*each) for each in state["summaries"]),
            "current": state["current"] and LoopSummary(*state["current"]),
            "marks": tuple(RunMark(*each) for each in state["marks"]),
        }
        return MetricRecord(**state | parts)


class RunRecords(NamedTuple):
    """A run's name, each rank's latest record, and its faults, visits and restores by step."""

    name: str
    records: Mapping[int, MetricRecord]
    marks: tuple[RunMark, ...] = ()

    @property
    def first_step(self) -> int:
        return min(record.first_step for record in self.records.values())

    @property
    def steps(self) -> int:
        return max(record.step for record in self.records.values())


def by_metric(
    records: Mapping[int, MetricRecord], *, validation: bool = False
) -> dict[str, dict[int, MetricStats]]:
    """Return the figures that hold values, by metric and then rank. ``validation`` adds the validators'."""
    metrics: dict[str, dict[int, MetricStats]] = {}
    for rank, record in sorted(records.items()):
        others = record.validation if validation else {}
        for name, stat in (record.stats | others).items():
            if stat.samples:
                metrics.setdefault(name, {})[rank] = stat
    return metrics


def pooled(stats: StatsByRank) -> Curve:
    return Curve.pooled([stat.curve for stat in stats.values()])


def average(stats: StatsByRank) -> float:
    return sum(r.total for r in stats.values()) / sum(r.samples for r in stats.values())


def smoothed(stats: StatsByRank) -> float:
    return sum(r.median for r in stats.values()) / len(stats)


def latest(stats: StatsByRank) -> float:
    """Return the last value, averaged over ranks. For validation, it is the last loop's mean."""
    weights = [stat.weight for stat in stats.values()]
    return sum(r.value * weight for r, weight in zip(stats.values(), weights, strict=True)) / sum(weights)
