"""Turns some runs into charts: which metrics share a chart, and its lines, scale and marks."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from nbkit.display.cells import ALERT
from nbkit.display.chart import Mark, Span, chart, charts_html
from nbkit.display.table import Sentence
from nbkit.display.traces import DASHES, Trace
from nbkit.errors import STOPPED
from nbkit.monitor.metrics.colours import run_colours
from nbkit.monitor.metrics.headers import better_direction, is_held_out, is_rate, quantity
from nbkit.monitor.metrics.points import points_of
from nbkit.monitor.metrics.records import RunMark, RunRecords, StatsByRank, by_metric

CHARTS_SHOWN = 12
_FEW_POINTS = 24
_MARKS_LISTED, _NAMES_LISTED = 5, 12
_SHARED_MARK = "#888"
_EXPLODED = 1e6
# How many times higher than the other runs one must go to be an outlier: for a loss, and for other metrics.
_OUTLYING = {"lower": 3.0, None: 100.0}


class ChartOptions(NamedTuple):
    """What the chart controls have set."""

    runs: tuple[str, ...]
    metrics: tuple[str, ...] | None = None
    log: bool = False
    smoothing: float = 0.6
    #: The steps that all charts are zoomed to, and by title the values that one is zoomed to.
    steps: Span | None = None
    values: Mapping[str, Span] = MappingProxyType({})
    ignores_outliers: bool = True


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
    def is_validation(self) -> bool:
        return bool(next(iter(self.stats.values())).held_out) or is_held_out(self.metric)


def _sources_by_title(runs: Sequence[RunRecords]) -> dict[str, list[_Source]]:
    """Return what each chart shows. Its title is the first spelling of its quantity."""
    titles: dict[str, str] = {}
    found: dict[str, list[_Source]] = {}
    for run in runs:
        for each in by_metric(run.records, validation=True).items():
            name = (source := _Source(run, *each)).quantity
            found.setdefault(titles.setdefault(name.casefold(), name), []).append(source)
    return found


def quantities(runs: Sequence[RunRecords]) -> list[str]:
    """Return the titles of the charts that these runs can have."""
    return list(_sources_by_title(runs))


def draw_charts(runs: Sequence[RunRecords], options: ChartOptions, left_out: Sequence[str] = ()) -> str:
    """Return HTML with a chart for each chosen quantity, in which the chosen runs share one scale.

    ``left_out`` names the runs that a reader would expect in the charts, and that are not chosen.
    """
    colours = run_colours(runs)
    runs = [run for run in runs if run.name in options.runs]
    known = _sources_by_title(runs)
    chosen = list(known)[:CHARTS_SHOWN] if options.metrics is None else options.metrics
    steps = options.steps or (0, max((run.steps for run in runs), default=0))
    charts, lacks_detail = [], False
    for title, sources in known.items():
        if title in chosen:
            traces, is_coarse = _traces(title, sources, colours, options, has_run_names=len(runs) > 1)
            lacks_detail |= is_coarse
            marks = _marks(sources, traces, has_run_names=len(runs) > 1)
            log = options.log or _has_exploded([trace for trace in traces if not trace.is_outlier])
            charts.append(chart(title, traces, marks, steps, options.values.get(title), log=log))
    notes = _listed_marks(runs)
    if hidden := [title for title in known if title not in chosen]:
        notes.append(f"not charted: {len(hidden)} of {len(known)} metrics ({named(hidden)})")
    if left_out:
        notes.append(f"runs not charted: {named(left_out)}")
    if lacks_detail:
        notes.append("Not all single steps of this range were kept, so some points are means of several.")
    return charts_html(charts) + "".join(Sentence(note).html() for note in notes)


def named(names: Sequence[str]) -> str:
    """List the first few names, and count the rest."""
    more = len(names) - _NAMES_LISTED
    return "; ".join(names[:_NAMES_LISTED]) + f"; and {more} more" * (more > 0)


def _traces(
    title: str,
    sources: Sequence[_Source],
    colours: Mapping[str, str],
    options: ChartOptions,
    *,
    has_run_names: bool,
) -> tuple[list[Trace], bool]:
    """Return a line for each source, and whether any lacks detail. A run's lines differ in their dashes."""
    traces: list[Trace] = []
    taken: dict[str, set[str]] = {}
    lacks_detail = False
    for source in sources:
        label, name = source.metric, source.run.name
        if has_run_names:
            label = name if label == title else f"{name}, {label}"
        used = taken.setdefault(name, set())
        dashes = next((each for each in DASHES[source.is_validation :] if each not in used), DASHES[-1])
        used.add(dashes)
        (steps, values, low, high, *ranks), is_coarse = points_of(source.stats, options.steps)
        lacks_detail |= is_coarse
        dots = len(steps) <= _FEW_POINTS or any(stat.by_loop for stat in source.stats.values())
        smoothing = 0 if dots or is_rate(title) else options.smoothing
        spread = ranks[0], ranks[1]
        traces.append(
            Trace(label, colours[name], steps, values, (low, high), spread, smoothing, dots, dashes)
        )
    if options.ignores_outliers:
        outliers = _outliers(title, sources, traces)
        traces = [t._replace(is_outlier=s.run.name in outliers) for s, t in zip(sources, traces, strict=True)]
    return traces, lacks_detail


def _outliers(title: str, sources: Sequence[_Source], traces: Sequence[Trace]) -> set[str]:
    """Return the runs that climb far above where any run began, and above all that the others reach."""
    lines = [(s.run.name, trace) for s, trace in zip(sources, traces, strict=True) if len(trace.steps)]
    factor = _OUTLYING.get(better_direction(title))
    if factor is None or is_rate(title) or not lines:
        return set()
    peaks: dict[str, float] = {}
    starts: dict[str, float] = {}
    for name, trace in lines:
        peaks[name] = max(peaks.get(name, 0.0), float(trace.reach[1].max()))
        starts.setdefault(name, abs(float(trace.reach[0][0])))
    ceiling = max(*starts.values(), min(peaks.values()))
    for peak in sorted(peaks.values()):
        if peak / factor <= ceiling or not ceiling:
            ceiling = max(ceiling, peak)
    return {name for name, peak in peaks.items() if peak > ceiling}


def _has_exploded(traces: Sequence[Trace]) -> bool:
    """Whether a line has grown so much that, on a linear scale, its start would be flat."""
    lines = [trace for trace in traces if len(trace.steps)]
    if not lines or min(trace.reach[0].min() for trace in lines) <= 0:
        return False
    first = max(trace.reach[1][0] for trace in lines)
    return bool(max(trace.reach[1].max() for trace in lines) / _EXPLODED > first)


def _marks(sources: Sequence[_Source], traces: Sequence[Trace], *, has_run_names: bool) -> list[Mark]:
    marks = [
        Mark(step, f"NaN or inf in {trace.label}", "nan")
        for source, trace in zip(sources, traces, strict=True)
        for step in sorted({step for stat in source.stats.values() for step in stat.bad_steps})
    ]
    colours = {source.run.name: trace.colour for source, trace in zip(sources, traces, strict=True)}
    for mark, names in _runs_by_mark([source.run for source in sources]).items():
        colour = colours[names[0]] if len(names) == 1 else _SHARED_MARK
        is_error = mark.kind == "fault" and mark.text != STOPPED
        marks.append(
            Mark(mark.step, _words(mark, names * has_run_names), colour=ALERT if is_error else colour)
        )
    return marks


def _runs_by_mark(runs: Sequence[RunRecords]) -> dict[RunMark, list[str]]:
    """Return the names of the runs that have each mark. All branches of one snapshot have the same."""
    found: dict[RunMark, list[str]] = {}
    for run in {run.name: run for run in runs}.values():
        for mark in dict.fromkeys(run.marks):
            found.setdefault(mark, []).append(run.name)
    return found


def _words(mark: RunMark, names: Sequence[str]) -> str:
    whose = f" of {len(names)} runs" if len(names) > 2 else f" of {' and '.join(names)}" * bool(names)
    where, text = f"at step {mark.step:,}{whose}", mark.text.strip()
    if mark.kind == "fault" and text == STOPPED:
        return f"stopped {where}"
    gap = "\n" if "\n" in text else " "
    return f"{mark.kind} {where}:{gap}{text}".removesuffix(": ")


def _listed_marks(runs: Sequence[RunRecords]) -> list[str]:
    """Return a line for each of the last marks. Code of several lines is whole only on hover."""
    marks = sorted(_runs_by_mark(runs).items(), key=lambda item: item[0].step)
    earlier = len(marks[:-_MARKS_LISTED])
    lines = [f"{earlier} earlier mark{'s' * (earlier > 1)}: hover over ▼"] * bool(earlier)
    for mark, names in marks[-_MARKS_LISTED:]:
        first, _, rest = mark.text.strip().partition("\n")
        lines.append(_words(mark._replace(text=first + " …" * bool(rest)), names * (len(runs) > 1)))
    return lines
