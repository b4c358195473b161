"""Running a sweep's trials: restore, call, score and snapshot, round after round."""

import contextlib
import copy
import itertools
import math
import reprlib
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import Any, Protocol

from nbkit.display import Live
from nbkit.display.panels import Remote
from nbkit.errors import GroupClosedError, GroupError, NoRoomForSnapshot, fault_of
from nbkit.group.following import end_cell_quietly
from nbkit.group.snapshot.history import host_bytes
from nbkit.group.snapshot.record import TRIALS_MODEL, Snapshot
from nbkit.group.snapshots import Snapshots, branch_from
from nbkit.group.sweep.results import Sweep, Trial
from nbkit.monitor import MetricHistory
from nbkit.monitor.metrics.meter import as_scalar
from nbkit.monitor.metrics.steering import Branch

Settings = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

MOST_TRIALS = 10_000
_MOST_NAMED = 8
_MEMORY_SHARE = 0.5
"""What the trials' snapshots may take of the memory that a host would have free without them."""
_views = itertools.count(1)


class Ranks(Protocol):
    """What a sweep needs of a group."""

    @property
    def alive(self) -> bool: ...
    @property
    def snapshots(self) -> Snapshots: ...
    @property
    def metrics(self) -> MetricHistory: ...
    def snapshot(self, name: str) -> Snapshot: ...
    def _start(self) -> None: ...
    def _restore(self, snapshot: Snapshot, branch: Branch | None, *, quietly: bool) -> list[str]: ...
    def _run_trial(
        self, fn: Callable[..., Any], *, kwargs: dict[str, Any], redraw: Callable[[Remote | None], None]
    ) -> list[Any]: ...


class SweepRunner:
    """One sweep. Making it checks the arguments, and changes nothing."""

    def __init__(
        self, group: Ranks, fn: Callable[..., Any], settings: Settings, mode: str, rounds: int
    ) -> None:
        if not callable(fn):
            raise TypeError(
                f"fn={fn!r:.80} is not a function. Pass one that trains with a setting and returns a score. "
                "For one that was defined on the ranks, pass `lambda **setting: train(**setting)`."
            )
        if mode not in ("min", "max"):
            raise ValueError(
                f'mode={mode!r:.80} is not known. Pass "min" for a loss, or "max" for an accuracy.'
            )
        if type(rounds) is not int or rounds < 1:
            raise ValueError(f"rounds={rounds!r:.80} is not a number of rounds. Pass 1 or more.")
        self._group, self._fn, self._rounds = group, fn, rounds
        self._sweep = Sweep(_trials_of(settings), mode, rounds, group.metrics)
        self._live = Live(f"sweep:{next(_views)}", lambda: copy.copy(self._sweep))
        taken = {name.partition(":")[0] for name in group.snapshots}
        self._name = next(name for n in itertools.count(1) if (name := f"sweep {n}") not in taken)
        self._branches: dict[Trial, Branch] = {}
        self._held: Trial | None = None  # the trial whose last finished round the ranks hold
        self._without_model: set[Trial] = set()
        self._start: Snapshot

    def run(self, start: Snapshot | str | None) -> Sweep:
        group, sweep, stop = self._group, self._sweep, None
        own_start = group.snapshot(f"{self._name}: start") if start is None else None
        self._start = own_start or group.snapshots._chosen(start, None)
        if unkept := [name for name in self._start.skipped if name != TRIALS_MODEL]:
            names = ", ".join(f"`{name}`" for name in unkept[:_MOST_NAMED])
            more = f" and {len(unkept) - _MOST_NAMED} more" if unkept[_MOST_NAMED:] else ""
            sweep._warnings[
                f"Not put back between trials: {names}{more}. If the function draws batches from one of "
                "these, each trial gets other data. Then make that iterator inside the function."
            ] = None
        try:
            try:
                self._run_rounds()
            except KeyboardInterrupt as interrupt:
                stop = interrupt
                sweep._stopped = None if sweep._running is self._held else sweep._running
                self._keep_stopped_trial()
            finally:
                sweep._running = sweep.remote = None
                sweep._status = "was cut short."
            sweep._status = ("was stopped. " if stop else "has ended. ") + self._settle(may_train=not stop)
        finally:
            self._live.finish()
        if stop:  # the sweep is returned, so that it is assigned
            print("nbkit: the sweep was stopped. It has the trials that had finished.", file=sys.stderr)
            end_cell_quietly(stop)
        return sweep

    def _run_rounds(self) -> None:
        sweep, entrants = self._sweep, self._sweep.trials
        for number in range(1, self._rounds + 1):
            for place, trial in enumerate(entrants, 1):
                which_round = f"round {number} of {self._rounds}, " * (self._rounds > 1)
                sweep._running, sweep._status = trial, f"{which_round}trial {place} of {len(entrants)}"
                self._live.refresh()
                self._run_round_of(trial)
            scored = [each for each in sweep._ranked() if each.rounds == number and each.score is not None]
            entrants = scored[: math.ceil(len(entrants) / 2)]

    def _run_round_of(self, trial: Trial) -> None:
        replayed = self._go_to(trial)
        try:
            for _ in range(replayed):
                self._call(trial)
            score = _score_of(self._call(trial))
        except GroupClosedError:
            raise
        except (GroupError, NoScoreError) as error:
            trial.score, trial.error = None, error
            return
        trial.score, trial.rounds, self._held = score, trial.rounds + 1, trial
        self._keep(trial)

    def _go_to(self, trial: Trial | None) -> int:
        """Restore a trial, or else the start. Return how many of the trial's rounds must be run again."""
        if not self._group.alive:
            self._group._start()
        snapshot, self._held = (trial and trial.snapshot) or self._start, None
        if trial and not trial.snapshot:
            call = f"group.sweep(..., start={snapshot.name!r})"
            self._branches[trial] = branch_from(snapshot, call, trial.name)
        notes = self._group._restore(snapshot, self._branches[trial] if trial else None, quietly=True)
        self._sweep._notes |= dict.fromkeys(notes)
        return trial.rounds if trial and not trial.snapshot else 0

    def _call(self, trial: Trial) -> list[Any]:
        history, began = self._group.metrics, monotonic()

        def redraw(remote: Remote | None) -> None:
            trial._run_ids |= dict.fromkeys(history._updated_since(began))
            self._sweep.remote = remote
            self._live.tick()

        try:
            return self._group._run_trial(self._fn, kwargs=trial.settings, redraw=redraw)
        except BaseException as error:
            history._note_fault_since(began, fault_of(error))
            raise
        finally:
            redraw(None)

    def _keep(self, trial: Trial) -> None:
        """Take a trial's snapshot. Where memory is short, the worst trials' snapshots give way."""
        self._drop(trial)  # that of its last round
        trial._was_dropped = False
        worse = self._sweep._ranked()[::-1]
        while trial.snapshot is None:
            try:
                trial.snapshot = self._group.snapshot(f"{self._name}: {trial.name}")
            except NoRoomForSnapshot:
                if not (victim := next((e for e in worse[: worse.index(trial)] if e.snapshot), None)):
                    trial._was_dropped = True
                    return
                self._drop(victim)
            except GroupError as error:
                self._sweep._notes[f"{trial.name}: {error}"] = None
                return
        if TRIALS_MODEL in trial.snapshot.skipped:
            self._without_model.add(trial)
            self._sweep._warnings[
                "No variable holds the model that the function trains, so it is not kept"
                + ", and each round begins it again" * (self._rounds > 1)
                + ". Build it on the ranks before the sweep, or assign it to a global variable."
            ] = None
        room = _MEMORY_SHARE * (self._group.snapshots._index.headroom + self._held_bytes())
        for victim in worse[:-1]:
            if self._held_bytes() <= room:
                break
            self._drop(victim)

    def _held_bytes(self) -> int:
        own = [each.snapshot for each in self._sweep.trials if each.snapshot]
        return max(host_bytes(own, [self._start]).values(), default=0)

    def _drop(self, trial: Trial) -> None:
        if snapshot := trial.snapshot:
            trial.snapshot, trial._was_dropped = None, True
            del self._group.snapshots[snapshot.name]

    def _keep_stopped_trial(self) -> None:
        """What a trial had trained when stop was pressed may be hours of work."""
        if (trial := self._sweep._running) and self._group.alive:
            with contextlib.suppress(GroupError):
                if trial is self._held:  # it was stopped between its score and its snapshot
                    self._keep(trial)
                else:
                    name = self._group.snapshot(f"{self._name}: {trial.name} (stopped)").name
                    self._sweep._notes[f"The trial that was stopped is in the snapshot {name!r}."] = None

    def _settle(self, *, may_train: bool) -> str:
        """Leave the ranks with the best trial, and return a sentence that says what they hold."""
        best = self._sweep.best
        if best is None or not (best.snapshot or may_train or best is self._held):
            self._go_to(None)
            why = "No trial has a score" if best is None else "The best trial's snapshot was dropped"
            return f"{why}, so the ranks are back at the start."
        if best is not self._held:
            self._branches[best] = self._branches[best]._replace(name=None)  # later runs are no trials
            for _ in range(self._go_to(best)):
                self._call(best)
            if best.snapshot:  # taken again, it is the latest, which a bare restore() or recover() means
                with contextlib.suppress(NoRoomForSnapshot):
                    best.snapshot = self._group.snapshot(best.snapshot.name)
        if best in self._without_model:
            return f"The best trial is {best.name}, but its model was not kept."
        return f"The ranks hold the best trial, {best.name}."


class NoScoreError(ValueError):
    """What a trial has returned is not a finite number."""


def _score_of(results: list[Any]) -> float:
    try:
        scores = [float(as_scalar("the result", each)) for each in results if each is not None]
    except (TypeError, ValueError):
        scores = []
    if not (scores and all(map(math.isfinite, scores))):
        raise NoScoreError(f"The ranks returned {reprlib.repr(results)}, but a score is one finite number.")
    return statistics.fmean(scores)


def _trials_of(settings: Any) -> list[Trial]:
    example = 'Pass a dict of lists, such as {"lr": [1e-3, 1e-4]}, or a list of dicts.'
    if isinstance(settings, Mapping):
        for name, values in settings.items():
            if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
                raise TypeError(f"The setting {name!r} is {values!r:.80}, not a list. Put it in brackets.")
        columns = [list(itertools.islice(each, MOST_TRIALS + 1)) for each in settings.values()]
        keys, rows = list(settings), itertools.product(*columns) if columns else ()
        settings = (dict(zip(keys, row, strict=True)) for row in rows)
    elif isinstance(settings, str) or not isinstance(settings, Iterable):
        raise TypeError(f"settings={settings!r:.80} is not understood. {example}")
    trials, names = [], Counter[str]()
    for each in itertools.islice(settings, MOST_TRIALS + 1):
        if not (isinstance(each, Mapping) and all(isinstance(name, str) for name in each)):
            raise TypeError(f"The setting {each!r:.80} is not a dict of arguments by name. {example}")
        name = ", ".join(f"{key}={_brief(value)}" for key, value in each.items()) or "defaults"
        names[name] += 1
        trials.append(Trial(dict(each), name + f" ({names[name]})" * (names[name] > 1)))
    if not trials:
        raise ValueError(f"There are no settings to try. {example}")
    if len(trials) > MOST_TRIALS:
        raise ValueError(f"These settings make over {MOST_TRIALS:,} trials. Try fewer, or let Optuna choose.")
    return trials


def _brief(value: Any) -> str:
    """Return a setting's value as it stands in the trial's name."""
    if isinstance(value, float) or (getattr(value, "ndim", None) == 0 and hasattr(value, "item")):
        number = value if isinstance(value, float) else value.item()
        return f"{number:.4g}" if isinstance(number, float) else str(number)
    return value[:40] if isinstance(value, str) else getattr(value, "__name__", None) or reprlib.repr(value)
