"""``Sweep`` and ``Trial``, and the view that ranks the trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbkit.display import Block, Cell, Line, Table
from nbkit.display.units import column_format
from nbkit.errors import fault_of
from nbkit.group.snapshot.record import Snapshot
from nbkit.monitor import MetricHistory
from nbkit.monitor.metrics.comparison import experiments
from nbkit.monitor.metrics.panel import ChartedView
from nbkit.monitor.metrics.records import RunRecords

_TRIALS_LISTED, _TRIALS_CHARTED = 30, 8


@dataclass(eq=False)
class Trial:
    """One setting of a sweep, and what came of it."""

    settings: dict[str, Any]
    name: str
    """Its settings as text. Its run in ``group.metrics`` has this name."""
    score: float | None = None
    """The score of its last round, or None if it failed or has not run."""
    snapshot: Snapshot | None = None
    """The state after the last round that it finished, or None if there is none or no room for it."""
    error: BaseException | None = None
    """What it raised, or why its result is no score."""
    rounds: int = 0
    """The rounds that it has finished."""
    _was_dropped: bool = field(default=False, repr=False)
    _run_ids: dict[str, None] = field(default_factory=dict, repr=False)


class Sweep(ChartedView):
    """What ``Group.sweep`` returns. It displays as the ranking of the trials, with their curves."""

    def __init__(self, trials: list[Trial], mode: str, rounds: int, history: MetricHistory) -> None:
        self.trials = trials
        """The trials, in the order of their settings."""
        self._sign, self._rounds, self._history = 1 if mode == "min" else -1, rounds, history
        self._running: Trial | None = None
        self._stopped: Trial | None = None
        self._status = ""
        self._notes: dict[str, None] = {}
        self._warnings: dict[str, None] = {}

    @property
    def best(self) -> Trial | None:
        """The trial with the best score among those that came furthest, or None if none has a score."""
        return next((each for each in self._ranked() if each.score is not None), None)

    def _ranked(self) -> list[Trial]:
        """Return the trials, best first. Scores of different rounds are never compared."""

        def order(trial: Trial) -> tuple[int, int, float]:
            if trial.score is None:
                return 1 if trial is self._running else 2 + bool(trial.error), 0, 0
            return 0, -trial.rounds, self._sign * trial.score

        return sorted(self.trials, key=order)

    def blocks(self) -> Sequence[Block]:
        ranked, best = self._ranked(), self.best
        listed = [
            each for place, each in enumerate(ranked) if place < _TRIALS_LISTED or each is self._running
        ]
        as_score = column_format([each.score for each in listed])
        rows: list[list[str | Cell]] = [
            [
                str(ranked.index(each) + 1) if each.score is not None else "",
                Cell(each.name, "strong" if each is best else "plain"),
                Cell(as_score(each.score), "strong" if each is best else "plain"),
                f"{each.rounds} of {self._rounds}" * (self._rounds > 1),
                self._state_of(each),
            ]
            for each in listed
        ]
        heading = f"score ({'lower' if self._sign > 0 else 'higher'} is better)"
        notes = [f"not listed: {len(ranked) - len(listed)} more trials"] * (len(listed) < len(ranked))
        if dropped := [each.name for each in ranked if each._was_dropped]:
            notes.append(f"To spare memory, these snapshots were dropped: {'; '.join(dropped)}.")
        return [
            Line(Cell("Sweep", "strong"), self._status),
            Table(["place", "trial", heading, "rounds", "state"], rows, "><>><"),
            *(Line(Cell(f"{each.name}: {fault_of(each.error)}", "alert")) for each in listed if each.error),
            *(Line(warning) for warning in self._warnings),
            *(Line(Cell(note, "muted")) for note in (*notes, *self._notes)),
        ]

    def _state_of(self, trial: Trial) -> Cell:
        if trial is self._running:
            return Cell("running", "strong")
        if trial.error:
            return Cell("failed", "alert")
        if trial is self._stopped:
            return Cell("stopped", "muted")
        return Cell("done" if trial.rounds else "waiting" if self._running else "not run", "muted")

    def parts(self) -> tuple[Sequence[Block], Sequence[Block]]:
        return self.blocks(), []

    def runs_to_chart(self) -> tuple[list[RunRecords], list[str]]:
        known = {r.run_id: run for run in experiments(self._history._logged()) for r in run.records.values()}
        runs = {trial: [known[each] for each in trial._run_ids if each in known] for trial in self.trials}
        shown = {*self._ranked()[: _TRIALS_CHARTED - bool(self._running)], self._running}
        names = [run.name for trial, own in runs.items() if trial in shown for run in own]
        return list({run.name: run for own in runs.values() for run in own}.values()), names

    def log_line(self) -> str:
        return f"Sweep: {self._status}"
