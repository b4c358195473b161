"""The view of a history, which compares its runs in one table and on shared charts."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nbkit.display import Block, Cell, Line
from nbkit.display.panels import Remote
from nbkit.display.table import Column, Sentence, side_by_side
from nbkit.display.units import column_format
from nbkit.monitor.metrics.charts import named
from nbkit.monitor.metrics.headers import better_direction, meaning
from nbkit.monitor.metrics.panel import ChartedView
from nbkit.monitor.metrics.records import RunRecords, StatsByRank, by_metric, latest
from nbkit.monitor.metrics.table import MetricTable
from nbkit.monitor.metrics.tracker import Curve

_RUNS_LISTED, _METRICS_LISTED, _RUNS_CHARTED = 20, 30, 8


def experiments(runs: Sequence[RunRecords]) -> list[RunRecords]:
    """Return the runs that do not validate another. The validated run's records include those figures."""
    folded = {run_id for run in runs for record in run.records.values() for run_id in record.validators}
    return [run for run in runs if any(record.run_id not in folded for record in run.records.values())]


class Comparison(ChartedView):
    """A table with a row for each run, which gives each metric's last and best value."""

    def __init__(self, runs: Sequence[RunRecords]) -> None:
        self._all = runs
        self._runs = [run for run in experiments(runs) if by_metric(run.records, validation=True)]
        self._read: Callable[[], Sequence[RunRecords]] | None = None

    @classmethod
    def following(cls, read: Callable[[], Sequence[RunRecords]], remote: Remote | None) -> "Comparison":
        """Return a comparison that reads its runs anew for as long as ``remote`` is running."""
        view = cls(read())
        view._read, view.remote = read, remote
        return view

    def refreshed(self) -> "Comparison | None":
        return self.following(self._read, self.remote) if self._read and self.remote else None

    def runs_to_chart(self) -> tuple[list[RunRecords], list[str]]:
        return self._runs, [run.name for run in self._runs[-_RUNS_CHARTED:]]

    def parts(self) -> tuple[Sequence[Block], Sequence[Block]]:
        is_running = self.remote and self.remote.running
        unfinished = [run for run in self._runs[-1:] if is_running and _is_in_a_loop(run)]
        return [*(line for run in unfinished for line in MetricTable(run).progress()), *self.blocks()], []

    def blocks(self) -> Sequence[Block]:
        runs = self._runs[-_RUNS_LISTED:]
        if not runs:
            return [
                Line(Cell("No metrics yet: they come from a MetricLogger's table or a tracker.", "muted"))
            ]
        metrics = _under_one_spelling([by_metric(run.records, validation=True) for run in runs])
        names = list(dict.fromkeys(name for each in metrics for name in each))
        measured = [meaning(name)[1] for name in names]
        names.sort(key=lambda name: (not better_direction(name), measured.index(meaning(name)[1])))
        groups: list[Sequence[Column]] = [[("steps", [f"{run.steps:,}" for run in runs])]]
        groups += [_columns(name, [each.get(name) for each in metrics]) for name in names[:_METRICS_LISTED]]
        older = [run.name for run in reversed(self._runs[:-_RUNS_LISTED])]
        hidden = [f"{len(older)} older runs ({named(older)})"] * bool(older)
        hidden += [f"{len(names) - _METRICS_LISTED} more metrics"] * (len(names) > _METRICS_LISTED)
        notes = [f"not listed: {' and '.join(hidden)}"] * bool(hidden)
        if any(_best_is_approximate(stats) for each in metrics for stats in each.values()):
            notes.append("Past 512 steps, best is the mean of each rank's best within a stretch of steps.")
        tables = side_by_side("run", [self._label(run) for run in runs], groups)
        return [*tables, *map(Sentence, notes)]

    def _label(self, run: RunRecords) -> str:
        ids = {run_id for record in run.records.values() for run_id in record.validators}
        others = [each.name for each in self._all if any(r.run_id in ids for r in each.records.values())]
        return " + ".join([run.name, *others])


def _is_in_a_loop(run: RunRecords) -> bool:
    return any(record.progress and not record.progress.ended for record in run.records.values())


def _under_one_spelling(by_run: Sequence[Mapping[str, StatsByRank]]) -> list[dict[str, StatsByRank]]:
    """Rename the runs' metrics so that those of one meaning have the name that it first came under."""
    spellings: dict[tuple[str, str], str] = {}
    renamed: list[dict[str, StatsByRank]] = []
    for metrics in by_run:
        renamed.append({})
        for name, stats in metrics.items():
            first = spellings.setdefault(meaning(name), name)
            is_taken = first in metrics or first in renamed[-1]  # a run that has both keeps both
            renamed[-1][name if is_taken else first] = stats
    return renamed


def _columns(name: str, by_run: Sequence[StatsByRank | None]) -> list[Column]:
    """Return a metric's columns: last and best, or last, lowest and highest if its direction is unknown."""
    last = [latest(stats) if stats else None for stats in by_run]
    curves = [[stat.own or stat.curve for stat in (stats or {}).values()] for stats in by_run]
    spans = [Curve.ends(each) if each else (np.zeros(0), np.zeros(0)) for each in curves]
    ends = {
        "lowest": [float(low.min()) if len(low) else None for low, _ in spans],
        "highest": [float(high.max()) if len(high) else None for _, high in spans],
    }
    if way := better_direction(name):
        ends = {"best": ends["lowest" if way == "lower" else "highest"]}
    shown = column_format([*last, *(value for column in ends.values() for value in column)])
    known = [value for value in ends.get("best", []) if value is not None]
    winner = (min if way == "lower" else max)(known) if len(known) > 1 else np.nan
    columns: list[Column] = [(f"last {name}", list(map(shown, last)))]
    for heading, column in ends.items():
        columns.append((heading, [Cell(shown(v), "strong" if v == winner else "plain") for v in column]))
    return columns


def _best_is_approximate(stats: StatsByRank) -> bool:
    """Whether the ranks differ, and so may have had their best values at different steps of one bucket."""
    curves = [stat.own or stat.curve for stat in stats.values()]
    if len(curves) == 1 or all(curve.width == 1 or np.array_equal(*curve.extremes()) for curve in curves):
        return False
    return not np.array_equal(*Curve.spread(curves))
