"""``MetricHistory``: the runs that a group has logged, kept in the kernel."""

import json
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from nbkit import storage
from nbkit._stored import Storable
from nbkit.display import Block, Layout, View
from nbkit.display.live import display_live
from nbkit.monitor.metrics.comparison import Comparison
from nbkit.monitor.metrics.log_branches import RankLog, Source, branches_of
from nbkit.monitor.metrics.log_files import read_records
from nbkit.monitor.metrics.records import Faults, MetricRecord, RunRecords
from nbkit.monitor.metrics.runs import Run
from nbkit.monitor.metrics.spreadsheet import to_csv
from nbkit.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FAULTS_KEPT = 100
# How far ranks may start apart, and how far one may trail the others, and still be taken for one run.
_SKEW_S = 1.0
_LAG_S = 60.0


@dataclass(eq=False)
class _RunEntry:
    """One run in a history: each rank's latest record, and when each rank was first heard from."""

    name: str
    began: float
    updated: float = 0.0
    records: dict[int, MetricRecord] = field(default_factory=dict)
    joined: dict[int, float] = field(default_factory=dict)
    faults: Faults = ()
    title: str | None = None

    def plain_state(self) -> dict[str, Any]:
        """Return the fields by name, for a history's pickle. Those names are part of the stored format."""
        records = {rank: record.plain_state() for rank, record in self.records.items()}
        return vars(self) | {"records": records, "joined": dict(self.joined)}

    @classmethod
    def from_plain_state(cls, state: dict[str, Any]) -> "_RunEntry":
        records = {rank: MetricRecord.from_plain_state(each) for rank, each in state["records"].items()}
        return replace(cls(**state), records=records)


_histories: "weakref.WeakSet[MetricHistory]" = weakref.WeakSet()
_histories_lock = threading.Lock()


def history_with(records: Iterable[MetricRecord]) -> "MetricHistory | None":
    """Return the history that holds the run of one of these records. Of several, the last updated."""
    with _histories_lock:
        histories = list(_histories)
    found = [(entry.updated, each) for each in histories if (entry := each._entry_of(records))]
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _first_time(path: str) -> float:
    return next((line.timestamp for line in read_records(path)), 0.0)


def _labels(sources: Iterable[Source]) -> dict[Source, str]:
    """Give each metric a label. A validation metric whose name is taken gets its loop's name in front.

    >>> list(_labels([("val", "loss"), ("val", "top1"), (None, "loss")]).values())
    ['loss', 'val loss', 'top1']
    """
    taken: dict[str, Source] = {}
    for source in sorted(dict.fromkeys(sources), key=lambda source: source[0] is not None):
        validation, label = source
        while label in taken:
            label = f"{validation} {label}"
        taken[label] = source
    return {source: label for label, source in taken.items()}


class MetricHistory(Storable, Layout):
    """The latest ``max_runs`` runs, by name or position. ``group.metrics`` is one.

    It displays as a comparison of the runs. Memory does not grow with the number of steps.

    Args:
        max_runs: How many runs to keep. The one that has been idle longest is dropped first.
    """

    __module__ = "nbkit.monitor"
    _STORED_AS = "MetricHistory"
    _INTERNAL = ("_max_runs", "_entries", "_owners", "_name_counts", "_lock")

    def __init__(self, *, max_runs: int = 100) -> None:
        if max_runs < 1:
            raise ValueError(f"max_runs={max_runs!r} would keep nothing. Pass 1 or more.")
        self._max_runs = max_runs
        self._entries: list[_RunEntry] = []
        self._owners: dict[tuple[int, str], _RunEntry] = {}
        self._name_counts: dict[str, int] = {}
        self._register()

    def observe(self, rank: int, view: View) -> None:
        """Take note of a live frame from a rank. Any thread may call it.

        Args:
            rank: The rank that sent the frame.
            view: The frame. It is ignored unless a ``MetricLogger`` made it.
        """
        if isinstance(view, MetricRecord):
            with self._lock:
                entry = self._owners.get((rank, view.run_id)) or self._match_run(rank, view)
                entry.records[rank], entry.updated = view, monotonic()
                if view.title and view.title != (entry.title or view.run_name):
                    entry.name, entry.title = self._unique_name(view.title), view.title

    @classmethod
    def read(cls, *paths: PathLike) -> "MetricHistory":
        """Load files that ``MetricLogger(log_file=...)`` wrote, for example after a crash.

        Args:
            *paths: Local paths or fsspec URLs. Damaged lines in them are skipped with a warning.

        Returns:
            A history with one run for each run name in the files, and one more, such as "train (2)", for each
            time that it went back to an earlier step.
        """
        logs: dict[str, dict[int, RankLog]] = {}
        files = [os.fspath(path) for path in paths]
        for path in sorted(files, key=_first_time) if files[1:] else files:
            for line in read_records(path):
                if line.rank not in (by_rank := logs.setdefault(line.run, {})):
                    by_rank[line.rank] = RankLog()
                by_rank[line.rank].add(line)
        branches = [
            (run, branch) for run, by_rank in logs.items() for branch in branches_of(by_rank) if branch
        ]
        history = cls(max_runs=max(len(branches), 100))
        for run, branch in branches:
            entry = history._new_entry(run)
            labels = _labels(source for own in branch.values() for source in own.stats)
            for rank, own in branch.items():
                stats = {
                    labels[source]: stat._replace(held_out=(loop, source[1]) if (loop := source[0]) else None)
                    for source, stat in own.stats.items()
                }
                entry.records[rank] = MetricRecord(rank, entry.name, run, own.steps, stats)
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
            self._entries, self._owners, self._name_counts = [], {}, {}

    def plot(self, *metrics: str, runs: Sequence[str | int] | None = None, log: bool = False) -> "Figure":
        """Plot a panel for each metric, with a line for each run and a band for the ranks' spread.

        Args:
            *metrics: The metrics to plot. By default, all.
            runs: The names or positions of the runs to plot. By default, all.
            log: Use a logarithmic scale for the values.

        Returns:
            A matplotlib figure.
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
        display_live(Comparison(self._logged()))

    def _plain_state(self) -> dict[str, Any]:
        with self._lock:
            positions = {entry: position for position, entry in enumerate(self._entries)}
            return {
                "max_runs": self._max_runs,
                "runs": [entry.plain_state() for entry in self._entries],
                "owners": {key: positions[entry] for key, entry in self._owners.items()},
                "name_counts": dict(self._name_counts),
            }

    def _load_plain_state(self, state: dict[str, Any]) -> None:
        self._max_runs, self._name_counts = state["max_runs"], state["name_counts"]
        self._entries = [_RunEntry.from_plain_state(each) for each in state["runs"]]
        self._owners = {key: self._entries[position] for key, position in state["owners"].items()}
        self._register()

    def _register(self) -> None:
        """Give this history its lock, and let ``history_with`` find it."""
        self._lock = threading.Lock()
        with _histories_lock:
            _histories.add(self)

    def _logged(self) -> list[RunRecords]:
        with self._lock:
            return [
                RunRecords(entry.name, dict(entry.records), entry.faults)
                for entry in self._entries
                if entry.records
            ]

    def _entry_of(self, records: Iterable[MetricRecord]) -> _RunEntry | None:
        return next(filter(None, (self._owners.get((each.rank, each.run_id)) for each in records)), None)

    def _note_fault(self, records: Iterable[MetricRecord], text: str) -> None:
        with self._lock:
            if entry := self._entry_of(records):
                step = min(record.step for record in records)
                entry.faults = (*entry.faults, (step, text))[-_FAULTS_KEPT:]

    def _match_run(self, rank: int, frame: MetricRecord) -> _RunEntry:
        """Find the run of a new logger. Ranks share no run id, so they are matched by call, name and time."""
        now = monotonic()
        kind = frame.run_name, frame.call
        alike = [e for e in self._entries if any((f.run_name, f.call) == kind for f in e.records.values())]
        taken = max((i for i, entry in enumerate(alike) if rank in entry.records), default=-1)
        if taken + 1 < len(alike):
            entry = alike[taken + 1] if taken >= 0 and now - alike[taken + 1].updated < _LAG_S else alike[-1]
        else:
            entry = self._new_entry(frame.run_name)
            # A rank that sat out the previous run, and spoke first in this one, was put in the wrong run.
            previous = alike[-1] if alike else _RunEntry("", now)
            for other, joined in list(previous.joined.items()):
                if (
                    joined > previous.joined.get(rank, now)
                    and now - joined < joined - previous.began - _SKEW_S
                ):
                    moved = entry.records[other] = previous.records.pop(other)
                    entry.joined[other] = previous.joined.pop(other)
                    self._owners[other, moved.run_id] = entry
        entry.joined[rank] = now
        self._owners[rank, frame.run_id] = entry
        return entry

    def _new_entry(self, name: str) -> _RunEntry:
        if len(self._entries) >= self._max_runs:
            oldest = min(self._entries, key=lambda entry: entry.updated)
            self._entries.remove(oldest)
            self._owners = {key: entry for key, entry in self._owners.items() if entry is not oldest}
        entry = _RunEntry(self._unique_name(name), monotonic())
        self._entries.append(entry)
        return entry

    def _unique_name(self, name: str) -> str:
        while True:
            number = self._name_counts[name] = self._name_counts.get(name, 0) + 1
            found = name if number == 1 else f"{name} ({number})"
            if all(entry.name != found for entry in self._entries):
                return found
