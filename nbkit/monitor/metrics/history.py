"""``MetricHistory``: the runs that a group has logged, kept in the kernel."""

import json
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from nbkit import storage
from nbkit._stored import Storable
from nbkit.display import Block, Layout, View
from nbkit.display.live import display_live
from nbkit.display.panels import Remote
from nbkit.monitor.metrics.comparison import Comparison
from nbkit.monitor.metrics.log_branches import read_runs
from nbkit.monitor.metrics.records import MARKS_KEPT, MetricRecord, RunMark, RunRecords
from nbkit.monitor.metrics.runs import Run
from nbkit.monitor.metrics.spreadsheet import to_csv
from nbkit.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(eq=False)
class _RunEntry:
    """One run in a history: each rank's latest record, and the faults that the kernel has seen."""

    name: str
    updated: float = 0.0
    records: dict[int, MetricRecord] = field(default_factory=dict)
    faults: tuple[RunMark, ...] = ()
    #: The name that the run last asked for, which ``name`` makes unique.
    title: str | None = None

    def marks(self) -> tuple[RunMark, ...]:
        """Return the faults and the ranks' marks by step. A mark that several ranks have is listed once."""
        marks = dict.fromkeys(mark for record in list(self.records.values()) for mark in record.marks)
        return tuple(sorted([*self.faults, *marks], key=lambda mark: mark.step))

    def plain_state(self) -> dict[str, Any]:
        """Return the fields by name, for a history's pickle. Those names are part of the stored format."""
        records = {rank: record.plain_state() for rank, record in self.records.items()}
        return vars(self) | {"records": records, "faults": [tuple(each) for each in self.faults]}

    @classmethod
    def from_plain_state(cls, state: dict[str, Any]) -> "_RunEntry":
        records = {rank: MetricRecord.from_plain_state(each) for rank, each in state["records"].items()}
        return replace(cls(**state), records=records, faults=tuple(RunMark(*e) for e in state["faults"]))


_histories: "weakref.WeakSet[MetricHistory]" = weakref.WeakSet()
_histories_lock = threading.Lock()


def history_with(records: Iterable[MetricRecord]) -> "MetricHistory | None":
    """Return the history that holds the run of one of these records. Of several, the last updated."""
    with _histories_lock:
        histories = list(_histories)
    found = [(entry.updated, each) for each in histories if (entry := each._entry_of(records))]
    return max(found, key=lambda pair: pair[0])[1] if found else None


class MetricHistory(Storable, Layout):
    """The latest ``max_runs`` runs, by name or position. ``group.metrics`` is one.

    It displays as a comparison of the runs. Memory does not grow with the number of steps.

    Args:
        max_runs: How many runs to keep. The one that has been idle longest is dropped first.

    Raises:
        ValueError: ``max_runs`` is less than 1.
    """

    __module__ = "nbkit.monitor"
    _STORED_AS = "MetricHistory"
    _INTERNAL = ("_max_runs", "_entries", "_name_counts", "_lock", "_controls")

    def __init__(self, *, max_runs: int = 100) -> None:
        if max_runs < 1:
            raise ValueError(f"max_runs={max_runs!r} would keep nothing. Pass 1 or more.")
        self._max_runs = max_runs
        self._entries: dict[str, _RunEntry] = {}  # by the run's id, oldest first
        self._name_counts: dict[str, int] = {}
        self._register()

    def observe(self, rank: int, view: View | MetricRecord) -> None:
        """Take note of a live frame from a rank. Any thread may call it.

        Args:
            rank: The rank that sent the frame.
            view: The frame. It is ignored unless a ``MetricLogger`` made it.
        """
        if isinstance(view, MetricRecord):
            view.keep_single_values()
            with self._lock:
                title = view.title or view.run_name
                entry = self._entries.get(view.run_id) or self._new_entry(view.run_id, title)
                before = entry.records.get(rank)
                entry.records[rank], entry.updated = view, monotonic()
                if before and title not in (entry.title, before.title or before.run_name):
                    entry.name, entry.title = self._unique_name(title), title

    @classmethod
    def read(cls, *paths: PathLike) -> "MetricHistory":
        """Load files that ``MetricLogger(log_file=...)`` wrote, for example after a crash.

        Args:
            *paths: Local paths or fsspec URLs. Damaged lines in them are skipped with a warning.

        Returns:
            A history with one run for each run name in the files, and one more for each branch.
        """
        runs = read_runs([os.fspath(path) for path in paths])
        history = cls(max_runs=max(len(runs), 100))
        for records in runs:
            for record in records:
                history.observe(record.rank, record)
        return history

    @property
    def runs(self) -> list[Run]:
        """The runs as they stand now, oldest first."""
        return [Run(*run) for run in self._logged()]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __contains__(self, name: object) -> bool:
        return any(run.name == name for run in self.runs)

    def __getitem__(self, run: str | int) -> Run:
        runs = self.runs
        for position, candidate in enumerate(runs):
            if run in (candidate.name, position, position - len(runs)):
                return candidate
        raise KeyError(f"There is no run {run!r}. The runs are {[one.name for one in runs]}.")

    def clear(self) -> None:
        """Forget every run."""
        with self._lock:
            self._entries, self._name_counts = {}, {}

    def plot(self, *metrics: str, runs: Sequence[str | int] | None = None, log: bool = False) -> "Figure":
        """Plot a panel for each metric, with a line for each run and a band for the ranks' spread.

        Args:
            *metrics: The metrics to plot. By default, all.
            runs: The names or positions of the runs to plot. By default, all.
            log: Use a logarithmic scale for the values.

        Returns:
            A matplotlib figure.

        Raises:
            ValueError: Nothing has been logged yet.
            KeyError: There is no such run or metric.
        """
        from nbkit.monitor.metrics.plots import plot_runs

        chosen = (
            self.runs if runs is None else [self[run] for run in ([runs] if isinstance(runs, str) else runs)]
        )
        known = list(dict.fromkeys(name for run in chosen for name in run.metrics))
        if not known:
            raise ValueError("No metrics have been logged yet. Loop over MetricLogger.log_every first.")
        if unknown := [name for name in metrics if name not in known]:
            raise KeyError(f"No run has a metric {unknown[0]!r}. Choose from {known}.")
        return plot_runs(chosen, metrics or known, log=log)

    def records(self) -> list[dict[str, Any]]:
        """Return every point as a dict of run, rank, metric, step and value, for ``pandas.DataFrame``."""
        return [
            {"run": run.name, "rank": rank, "metric": name, "step": round(step, 1), "value": value}
            for run in self.runs
            for name, stats in run._metrics.items()
            for rank, stat in stats.items()
            for step, value in zip(*(row.tolist() for row in stat.curve.points()), strict=True)
            if math.isfinite(value)
        ]

    def export(self, path: PathLike) -> PathLike:
        """Write ``records()`` to a ``.csv`` or ``.json`` file, and return the path.

        Args:
            path: A local path or an fsspec URL. Its suffix chooses the format.

        Returns:
            The path.

        Raises:
            ValueError: The path has another suffix.
        """
        suffix = os.path.splitext(path)[1].lower()
        if suffix == ".csv":
            data = to_csv(["run", "rank", "metric", "step", "value"], self.records())
        elif suffix == ".json":
            data = json.dumps(self.records()).encode()
        else:
            raise ValueError(f"The format of {os.fspath(path)!r} is not known. End it in .csv or .json.")
        with storage.atomic_write(path) as file:
            file.write(data)
        return path

    def blocks(self) -> Sequence[Block]:
        return Comparison(self._logged()).blocks()

    def html(self) -> str:
        return Comparison(self._logged()).html()

    def bundle(self) -> dict[str, Any]:
        return Comparison(self._logged()).bundle()

    def _ipython_display_(self) -> None:
        display_live(Comparison.following(self._logged, self._controls and self._controls()))

    def _plain_state(self) -> dict[str, Any]:
        with self._lock:
            return {
                "max_runs": self._max_runs,
                "runs": {run_id: entry.plain_state() for run_id, entry in self._entries.items()},
                "name_counts": dict(self._name_counts),
            }

    def _load_plain_state(self, state: dict[str, Any]) -> None:
        self._max_runs, self._name_counts = state["max_runs"], state["name_counts"]
        self._entries = {run_id: _RunEntry.from_plain_state(each) for run_id, each in state["runs"].items()}
        self._register()

    def _register(self) -> None:
        """Give this history its lock, and let ``history_with`` find it."""
        self._lock = threading.Lock()
        #: A group sets this. It returns the buttons of the calls that are running, which a display follows.
        self._controls: Callable[[], Remote | None] | None = None
        with _histories_lock:
            _histories.add(self)

    def _logged(self) -> list[RunRecords]:
        with self._lock:
            return [RunRecords(e.name, dict(e.records), e.marks()) for e in self._entries.values()]

    def _entry_of(self, records: Iterable[MetricRecord]) -> _RunEntry | None:
        """Return the run of these records. If they are of several, return the one that began last."""
        ids = {record.run_id for record in records}
        newest = next(filter(ids.__contains__, reversed(list(self._entries))), "")
        return self._entries.get(newest)

    def _note_fault(self, records: Iterable[MetricRecord], text: str) -> None:
        with self._lock:
            if entry := self._entry_of(records):
                step = min(record.step for record in records)
                entry.faults = (*entry.faults, RunMark(step, "fault", text))[-MARKS_KEPT:]

    def _updated_since(self, moment: float) -> list[str]:
        """Return the ids of the runs that have logged since a time of the monotonic clock."""
        with self._lock:
            return [run_id for run_id, entry in self._entries.items() if entry.updated >= moment]

    def _note_fault_since(self, moment: float, text: str) -> None:
        for entry in filter(None, map(self._entries.get, self._updated_since(moment))):
            self._note_fault(list(entry.records.values()), text)

    def _new_entry(self, run_id: str, title: str) -> _RunEntry:
        if len(self._entries) >= self._max_runs:
            del self._entries[min(self._entries, key=lambda each: self._entries[each].updated)]
        entry = self._entries[run_id] = _RunEntry(self._unique_name(title), title=title)
        return entry

    def _unique_name(self, name: str) -> str:
        while True:
            number = self._name_counts[name] = self._name_counts.get(name, 0) + 1
            found = name if number == 1 else f"{name} ({number})"
            if all(entry.name != found for entry in self._entries.values()):
                return found
