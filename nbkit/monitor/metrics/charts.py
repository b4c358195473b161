"""Turns some runs into charts: which metrics share a chart, and its lines, colours and marks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkit.display import Cell, Line
from nbkit.display.chart import COLOURS, Mark, Trace, chart, charts_html
from nbkit.monitor.metrics.headers import is_held_out, quantity
from nbkit.monitor.metrics.records import RunRecords, StatsByRank, by_metric
from nbkit.monitor.metrics.tracker import Curve

CHARTS_SHOWN = 12
_FEW_POINTS = 24
_FAULTS_SHOWN = 3
_EXPLODED = 1e6


class ChartOptions(NamedTuple):
    """What the chart controls have set. ``span`` is the part of the steps that is shown, in percent."""

    runs: tuple[str, ...]
    metrics: tuple[str, ...] | None = None
    log: bool = False
    smoothing: float = 0.6
    span: tuple[float, float] = (0, 100)


class _Source(NamedTuple):
    """One metric of one run."""

    run: RunRecords
    metric: str
    stats: StatsByRank

    @property
    def quantity(self) -> str:
        held_out = next(iter(self.stats.values())).held_out
        return quantity(held_out[1] if held_out else self.metric)

    @property
    def kind(self) -> tuple[str, str]:
        """The run and the data split. Lines of one kind have the same colour in all charts."""
        held_out = next(iter(self.stats.values())).held_out
        return self.run.name, held_out[0] if held_out else "val" * is_held_out(self.metric)


def _sources(runs: Sequence[RunRecords]) -> list[_Source]:
    return [_Source(run, *each) for run in runs for each in by_metric(run.records, validation=True).items()]


def quantities(runs: Sequence[RunRecords]) -> list[str]:
    """Return the titles of the charts that these runs can have."""
    return list(dict.fromkeys(source.quantity for source in _sources(runs)))


def draw_charts(runs: Sequence[RunRecords], options: ChartOptions, *, saved: bool = True) -> str:
    """Return HTML with a chart for each chosen quantity, in which the chosen runs share one scale."""
    runs = [run for run in runs if run.name in options.runs]
    sources, known = _sources(runs), quantities(runs)
    titles = known[:CHARTS_SHOWN] if options.metrics is None else [m for m in known if m in options.metrics]
    colours = dict(zip(dict.fromkeys(source.kind for source in sources), itertools.cycle(COLOURS)))
    last = max((run.steps for run in runs), default=0)
    steps = last * options.span[0] / 100, last * options.span[1] / 100
    charts, crowded = [], 0
    for title in titles:
        own = [source for source in sources if source.quantity == title]
        crowded += len(own[len(COLOURS) :])
        traces: list[Trace] = []
        marks: list[Mark] = []
        for source in own[: len(COLOURS)]:
            label = source.metric
            if len(runs) > 1:
                label = source.run.name if label == title else f"{source.run.name}, {label}"
            taken = {trace.colour for trace in traces}
            colour = next(each for each in (colours[source.kind], *COLOURS) if each not in taken)
            traces.append(_trace(source, label, colour, options.smoothing))
            if bad := sorted({step for stat in source.stats.values() for step in stat.bad_steps}):
                marks.append(Mark(bad, f"NaN or inf in {label}"))
        faults = {step for source in own for step, kind, _ in source.run.marks if kind == "fault"}
        marks.append(Mark(sorted(faults), "fault", is_fault=True))
        log = options.log or _has_exploded(traces)
        charts.append(chart(title, traces, marks, steps, log=log, saved=saved))
    hidden = [f"{len(known) - len(titles)} of {len(known)} metrics"] * (len(titles) < len(known))
    hidden += [f"{crowded} lines, as a chart has at most {len(COLOURS)}"] * bool(crowded)
    notes = [line for run in runs for line in _faults(run, f" of {run.name}" * (len(runs) > 1))]
    notes += [f"not charted: {'; '.join(hidden)}"] * bool(hidden)
    return charts_html(charts) + "".join(Line(Cell(note, "muted")).html() for note in notes)


def _trace(source: _Source, label: str, colour: str, smoothing: float) -> Trace:
    curves = [stat.curve for stat in source.stats.values()]
    curve = Curve.pooled(curves)
    spread = Curve.spread(curves) if len(curves) > 1 else ()
    with np.errstate(all="ignore"):
        rows = np.array([*curve.points(), *curve.extremes(), *spread])
    rows[1:] = np.nan_to_num(rows[1:])  # a sum of huge values can overflow
    rows[1], rows[4:] = rows[1].clip(rows[2], rows[3]), rows[4:].clip(rows[2], rows[3])
    steps, values, low, high, *ranks = rows[:, rows[0].argsort(kind="stable")]
    dots = len(steps) <= _FEW_POINTS or any(stat.by_loop for stat in source.stats.values())
    band = (ranks[0], ranks[1]) if ranks else None
    return Trace(label, colour, steps, values, (low, high), band, 0 if dots else smoothing, dots)


def _has_exploded(traces: Sequence[Trace]) -> bool:
    """Whether a line has grown so much that, on a linear scale, it would flatten all others."""
    lines = [trace for trace in traces if len(trace.steps)]
    if not lines or min(trace.reach[0].min() for trace in lines) <= 0:
        return False
    first = max(trace.reach[1][0] for trace in lines)
    return bool(max(trace.reach[1].max() for trace in lines) / _EXPLODED > first)


def _faults(run: RunRecords, whose: str) -> list[str]:
    faults = [mark for mark in run.marks if mark.kind == "fault"]
    earlier = len(faults[:-_FAULTS_SHOWN])
    lines = [f"fault at step {step:,}{whose}: {text}" for step, _, text in faults[-_FAULTS_SHOWN:]]
    return [f"{earlier} earlier fault{'s' * (earlier > 1)}{whose}"] * bool(earlier) + lines
