"""The table that one or many ranks' records make. Its height does not depend on the number of ranks."""

from collections.abc import Mapping, Sequence

from nbkit.display import (
    Block,
    Cell,
    Line,
    Table,
    bar,
    format_bytes,
    format_duration,
    format_number,
    rank_label,
    sparkline,
)
from nbkit.display.cells import while_live
from nbkit.display.table import side_by_side
from nbkit.display.units import column_format, needs_exponent
from nbkit.monitor.metrics.headers import Header, is_rate
from nbkit.monitor.metrics.records import (
    LoopProgress,
    LoopSummary,
    RunRecords,
    StatsByRank,
    average,
    by_metric,
    latest,
    pooled,
    smoothed,
)

MAX_ROWS = 30
_TREND_POINTS = 64
_ALERTS_SHOWN = 5
_COLUMNS = ["metric", "value", "smoothed", "average", "over ranks", "trend"]


def alerts(metrics: Mapping[str, StatsByRank]) -> list[str]:
    """Return a sentence for each of the first few metrics that were ever NaN or infinite."""
    found = []
    for name, stats in metrics.items():
        if bad := [(r.nonfinite[0], rank, *r.nonfinite[1:]) for rank, r in stats.items() if r.nonfinite]:
            step, rank, value, _ = min(bad)
            times = sum(entry[3] for entry in bad)
            more = (
                f" ({times:,} such values on {_brief_rank_label([e[1] for e in bad])})" if times > 1 else ""
            )
            found.append((step, f"{name} was {value} on rank {rank} at step {step:,}{more}"))
    others = [f"and so were {len(found) - _ALERTS_SHOWN} more metrics"] * (len(found) > _ALERTS_SHOWN)
    return [alert for _, alert in sorted(found)[:_ALERTS_SHOWN]] + others


class MetricTable:
    """Lays out one run's progress, figures and loop averages as blocks."""

    def __init__(self, run: RunRecords) -> None:
        self._name, self._records = run.name, run.records
        self._metrics = by_metric(run.records)
        self._slowest = min(run.records.values(), key=lambda record: (record.step, record.rank))
        self._progress = progress = self._slowest.progress
        self._loops = [self._slowest.current] if self._slowest.current else []
        # A run that ends with a validation loop is summed up by its training.
        if progress and progress.ended and not progress.stopped_early and self._slowest.trained:
            last_of_each_kind = {each.validation: each for each in self._slowest.summaries}
            self._progress, self._loops = self._slowest.trained, list(last_of_each_kind.values())

    def blocks(self) -> list[Block]:
        """Return the blocks for the text form, in which a sparkline takes the place of each chart."""
        return [*self._now(trend=True), *self._loop_averages(), *self._alerts()]

    def around_charts(self) -> tuple[list[Block], list[Block]]:
        """Return the blocks for a page: those above the charts, and those below."""
        return [*self._now(trend=False), *self._alerts()], self._loop_averages()

    def log_line(self) -> str:
        progress = self._slowest.progress
        values = [
            f"{name}: {format_number(latest(stats) if is_rate(name) else smoothed(stats))}"
            for name, stats in self._metrics.items()
        ]
        where = [progress.header, f"[{progress.position}]"] if progress else [f"step {self._slowest.step}"]
        pace = [self._pace(progress).text] if progress else []
        return "  ".join(filter(None, [*where, *values, *pace, *alerts(self._metrics)]))

    def progress(self) -> list[Block]:
        """Return the lines that say how far the run has come, and how fast."""
        pace = [Line(self._pace(self._progress), name="pace")] if self._progress else []
        return [self._heading(), *pace]

    def _alerts(self) -> list[Block]:
        return [Line(Cell(alert, "alert")) for alert in alerts(self._metrics)]

    def _now(self, *, trend: bool) -> list[Block]:
        blocks = self.progress()
        means = {loop.validation: self._means(loop) for loop in self._loops}
        figures = {name: self._figures(name, means) for name in list(self._metrics)[:MAX_ROWS]}
        # A column has one number format. Metrics that need an exponent, such as a learning rate, get a table
        # of their own, so that the loss is not shown with one.
        for apart in (False, True):
            if rows := {name: row for name, row in figures.items() if needs_exponent(row) == apart}:
                blocks.append(self._table(rows, trend))
        if len(self._metrics) > MAX_ROWS:
            blocks.append(Line(Cell(f"and {len(self._metrics) - MAX_ROWS} more metrics", "muted")))
        return blocks

    def _heading(self) -> Line:
        progress = self._progress
        ranks = Cell(_brief_rank_label(list(self._records)) if list(self._records) != [0] else "", "muted")
        if progress is None:
            return Line(Cell(self._name, "strong"), f"step {self._slowest.step:,}", ranks)
        header = Cell(progress.header, "strong")
        is_evident = self._name in ("run", Header.of(progress.header).name)
        name = Cell("" if is_evident else f"run: {self._name}", "muted")
        if progress.total is None:
            return Line(header, progress.position, ranks, name)
        filled = bar(progress.done / progress.total if progress.total else 1, chars=20, pixels=180)
        stopped = Cell("stopped early" * progress.stopped_early, "muted")
        return Line(header, filled, progress.position, ranks, stopped, name)

    def _pace(self, progress: LoopProgress) -> Cell:
        total_s = max(self._slowest.elapsed_s, progress.elapsed_s)
        has_others = bool(self._slowest.summaries[progress.ended :] or self._slowest.validators)
        elapsed, eta, parts = f"elapsed {format_duration(total_s)}{' in all' * has_others}", "", [""]
        if not progress.ended and progress.total is not None:
            own = format_duration(progress.eta_s)
            if progress.later_s and progress.eta_s is not None:
                eta = f" · ETA {format_duration(progress.eta_s + progress.later_s)} (this epoch {own})"
            else:
                more_may_come = progress.later_s is None and Header.of(progress.header).epoch is not None
                eta = f" · ETA {own}{' for this epoch' * more_may_come}"
        if progress.step_s:
            waits = [r.progress.data_s or 0.0 for r in self._records.values() if r.progress]
            parts.append(f"{format_number(1 / progress.step_s)} it/s")
            parts.append(f"step {format_duration(progress.step_s)}")
            parts.append(f"data {format_duration(max(waits))}")
        fullest = max(self._records.values(), key=lambda record: record.peak_bytes or 0)
        if fullest.peak_bytes is not None:
            parts.append(f"peak {fullest.memory_kind} {format_bytes(fullest.peak_bytes)}")
        rest = " · ".join(parts)
        markup = f'<span style="opacity:0.65">{elapsed}{while_live(eta).html() if eta else ""}{rest}</span>'
        return Cell(elapsed + eta + rest, "muted", markup)

    def _means(self, loop: LoopSummary) -> dict[str, float]:
        """Return each metric's mean in a loop, over the ranks that are in that loop or have finished it."""
        sums: dict[str, tuple[float, float]] = {}
        for record in self._records.values():
            for one in (record.current, *reversed(record.summaries)):
                if one and one[:2] == loop[:2]:
                    for name, (samples, total) in one.sums.items():
                        before = sums.get(name, (0.0, 0.0))
                        sums[name] = (before[0] + samples, before[1] + total)
                    break
        return {name: total / samples for name, (samples, total) in sums.items()}

    def _figures(self, name: str, means: Mapping[str | None, Mapping[str, float]]) -> list[float | None]:
        """Return a metric's value, smoothed value, loop's average, and lowest and highest rank.

        ``means`` has the averages of the loops that are shown, by the validation's name or None for training.
        """
        stats = self._metrics[name]
        source, metric = next(iter(stats.values())).held_out or (None, name)
        mean = means.get(source, {}).get(metric) if means else average(stats)
        medians = [stat.median for stat in stats.values()]
        differ = len(set(medians)) > 1 and all(median == median for median in medians)
        ends = [min(medians), max(medians)] if differ else [None, None]
        is_exact = is_rate(name) or any(stat.by_loop for stat in stats.values())
        return [latest(stats), None if is_exact else smoothed(stats), mean, *ends]

    def _table(self, figures: Mapping[str, Sequence[float | None]], trend: bool) -> Table:
        exponent = needs_exponent(next(iter(figures.values())))
        values, smooth, means, lows, highs = zip(*figures.values(), strict=True)
        as_value, as_smooth, as_mean, as_end = (
            column_format(column, exponent=exponent) for column in (values, smooth, means, lows + highs)
        )
        rows = []
        for name, (value, median, mean, low, high) in figures.items():
            stats = self._metrics[name]
            spread = self._no_spread(stats) if low is None else f"{as_end(low)} … {as_end(high)}"
            points = pooled(stats).thinned(_TREND_POINTS).points()[1].tolist() if trend else []
            rows.append(
                [
                    Cell(name, "alert" if any(r.nonfinite for r in stats.values()) else "plain"),
                    Cell(as_value(value)),
                    Cell(as_smooth(median), "strong"),
                    Cell(as_mean(mean)),
                    Cell(spread, "muted"),
                    sparkline(points),
                ]
            )
        return Table(_COLUMNS, rows, "<>>>><")

    def _no_spread(self, stats: StatsByRank) -> str:
        """Return what the "over ranks" column says for a metric that has no range to show."""
        if len(self._records) == 1:
            return ""
        if len(stats) == 1:
            return f"{rank_label(stats)} only"
        lost = [rank for rank, stat in stats.items() if stat.median != stat.median]
        return f"nan on {_brief_rank_label(lost)}" if lost else "equal"

    def _loop_averages(self) -> list[Block]:
        record = self._slowest
        shown = record.summaries
        if not shown or (len(shown) == 1 and record.progress and record.progress.ended):
            return []
        means = [self._means(one) for one in shown]
        names = list(dict.fromkeys(name for each in means for name in each))
        headers = [one.header for one in shown]
        labels = [
            (
                f"{one.header} #{one.number}".strip()
                if not one.header or headers.count(one.header) > 1
                else one.header
            )
            + " (stopped early)" * one.stopped_early
            for one in shown
        ]
        columns = {}
        for name in names[:MAX_ROWS]:
            column = [each.get(name) for each in means]
            columns[name] = list(map(column_format(column), column))
        hidden = [f"{record.earlier_loops:,} earlier loops"] * bool(record.earlier_loops)
        hidden += [f"{len(names) - MAX_ROWS} more metrics"] * (len(names) > MAX_ROWS)
        note = [Line(Cell(f"not listed: {' and '.join(hidden)}", "muted"))] if hidden and names else []
        return [*side_by_side("average of", labels, [[each] for each in columns.items()]), *note]


def _brief_rank_label(ranks: list[int]) -> str:
    label = rank_label(ranks)
    return label if len(label) <= 30 else f"{len(ranks)} ranks"
