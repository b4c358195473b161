"""The frame that a logger sends to be drawn, and the live view that one or many ranks' frames make."""

import functools
from collections.abc import Mapping, Sequence
from typing import Self

from nbkit.display import Block, View
from nbkit.monitor.metrics.comparison import experiments
from nbkit.monitor.metrics.history import MetricHistory, history_with
from nbkit.monitor.metrics.panel import ChartedView
from nbkit.monitor.metrics.records import MetricRecord, RunRecords
from nbkit.monitor.metrics.table import MetricTable

_RUNS_COMPARED = 7

in_this_kernel = MetricHistory()
"""The runs of the kernel's own loggers, so that their charts too can show earlier runs and faults."""


class _LiveRunView(ChartedView):
    """Draws some ranks' latest frames. The run's name, its faults and other runs come from its history."""

    @property
    def _records(self) -> Mapping[int, MetricRecord]:
        raise NotImplementedError

    @property
    def has_buttons(self) -> bool:
        """False for a run that validates another, since that run's view has the charts and buttons."""
        return not all(record.is_validator for record in self._records.values())

    def blocks(self) -> Sequence[Block]:
        return self._table().blocks()

    def parts(self) -> tuple[Sequence[Block], Sequence[Block]]:
        return self._table().around_charts()

    def log_line(self) -> str | None:
        return self._table().log_line()

    def runs_to_chart(self) -> tuple[list[RunRecords], list[str]]:
        records, own = self._records.values(), self._run()
        if not self.has_buttons:
            return [], []
        history = history_with(records)
        known = [] if history is None else experiments(history._logged())
        others = [run for run in reversed(known) if run.name != own.name]
        shown = [run.name for run in others if self.is_about(run)]
        return [own, *others], [own.name, *shown[:_RUNS_COMPARED]]

    def is_about(self, run: RunRecords) -> bool:
        run_id = next(iter(run.records.values())).run_id
        return any(run_id in (own.run_id, *own.compare_with) for own in self._records.values())

    def call_ended(self, fault: str, *, latest: bool) -> None:
        records = self._records.values()
        was_cut_off = any(r.progress and (r.progress.stopped_early or not r.progress.ended) for r in records)
        if fault and (latest or was_cut_off) and (history := history_with(records)) is not None:
            history._note_fault(records, fault)

    def _table(self) -> MetricTable:
        return MetricTable(self._run())

    def _run(self) -> RunRecords:
        records = self._records
        history, first = history_with(records.values()), next(iter(records.values()))
        entry = None if history is None else history._entry_of(records.values())
        if not entry:
            return RunRecords(first.title or first.run_name, records, first.marks)
        return RunRecords(entry.name, records, entry.marks())


class MetricFrame(MetricRecord, _LiveRunView):
    """A record that draws itself."""

    @property
    def _records(self) -> Mapping[int, MetricRecord]:
        return {self.rank: self}

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "remote"}

    @classmethod
    def merge(cls, by_rank: Mapping[int, Self]) -> View:
        return MergedFrames(by_rank)


class MergedFrames(_LiveRunView):
    """All ranks' frames as one view."""

    def __init__(self, frames: Mapping[int, MetricFrame]) -> None:
        self._frames = dict(frames)

    @functools.cached_property
    def _records(self) -> Mapping[int, MetricRecord]:
        """The newest run's frames. Ranks that are still in an older run are left out of its figures."""
        if len({frame.run_id for frame in self._frames.values()}) < 2:
            return self._frames
        history = history_with(self._frames.values())
        newest = history and history._entry_of(self._frames.values())
        return dict(newest.records) if newest else self._frames
