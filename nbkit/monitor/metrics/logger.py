"""``MetricLogger``: named meters, and a live table of them around a loop."""

import contextlib
import functools
import os
import sys
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from time import perf_counter
from typing import Any, Literal, TypeVar

import numpy as np

from nbkit import _migration
from nbkit._stored import STATE_KEY, Storable
from nbkit.display import Block, Layout, get_sink, is_live, show
from nbkit.display.live import FRAME_INTERVAL_S, cell_state
from nbkit.display.progress import ProgressLog
from nbkit.display.sinks import StreamSink
from nbkit.distributed import all_gather, get_rank, get_world_size
from nbkit.distributed.loader import RankLoader
from nbkit.distributed.step_hooks import loop_boundaries
from nbkit.monitor.memory.usage import device_in_use, peak_bytes
from nbkit.monitor.metrics import steering
from nbkit.monitor.metrics.buffer import BufferedMeters, MetricStepCounter
from nbkit.monitor.metrics.headers import Header, is_held_out, without_changed_numbers
from nbkit.monitor.metrics.history import MetricHistory
from nbkit.monitor.metrics.live_view import MetricFrame
from nbkit.monitor.metrics.log_files import MetricWriter, OnLog
from nbkit.monitor.metrics.loops import (
    LiveTable,
    Loop,
    kernel_remote,
    progress_line,
    running_loops,
    send_to_history,
    total_line,
)
from nbkit.monitor.metrics.meter import BATCH, SmoothedValue, as_scalar, as_weight
from nbkit.monitor.metrics.records import RunMark, by_metric
from nbkit.monitor.metrics.run_matching import TrainingLogger, earlier_epochs, run_of_validator
from nbkit.monitor.metrics.run_state import RunState, ValidationHistory
from nbkit.monitor.metrics.table import alerts
from nbkit.monitor.metrics.tracker import MetricTracker
from nbkit.tensors.readback import Scalar

T = TypeVar("T")

# Above this many ranks, whole curves travel only in a loop's last frame.
_MANY_RANKS, _POINTS_FROM_MANY = 16, 64


class MetricLogger(Storable, Layout):
    """Keeps named metrics, and shows them live for all ranks. A drop-in for the DETR and MAE class.

    Args:
        delimiter: Separates the fields of ``str()`` and of the printed lines of progress.
        window: How many recent values each meter smooths over.
        log_file: A JSON Lines file to append every logged value to. ``{rank}`` in it is filled in.
        on_log: Called with a dict of ``step`` and the values of each ``update`` or ``add``.
        name: The run's name in ``group.metrics``. By default, the loops' header without its epoch.
        epochs: The number of epochs, for the ETA. A header such as "epoch 3/10" gives it too.

    Raises:
        ValueError: ``window`` or ``epochs`` is not a count.

    Examples:
        >>> log = MetricLogger(delimiter="  ")
        >>> log.update(loss=0.5, lr=1e-7)
        >>> log.add("accuracy", 1.0, n=30); log.add("accuracy", 0.0, n=10)
        >>> print(log)
        loss: 0.5000 (0.5000)  lr: 1.0000e-07 (1.0000e-07)  accuracy: 0.5000 (0.7500)
    """

    __module__ = "nbkit.monitor"
    _STORED_AS = "MetricLogger"
    _INTERNAL = (
        *("_run_state", "_meters", "_name", "_is_named", "_epochs", "_log_file", "_metric_writer"),
        *("_step_counter", "_loop", "_last_loop", "_table_key", "_alerted"),
    )

    def __init__(
        self,
        delimiter: str = "\t",
        *,
        window: int = 20,
        log_file: str | os.PathLike[str] | None = None,
        on_log: OnLog | None = None,
        name: str | None = None,
        epochs: int | None = None,
    ) -> None:
        if epochs is not None and (not isinstance(epochs, Integral) or epochs < 0):
            raise ValueError(f"epochs={epochs!r} is not a number of epochs. Pass an int, or leave it out.")
        SmoothedValue(window)  # this refuses a bad window now, and not at the first update
        self.delimiter = delimiter
        self.window = window
        self._run_state = RunState()
        self._meters = BufferedMeters(window, self.add, self._run_state.trackers)
        self._name, self._is_named, self._epochs = name, bool(name), epochs
        self._log_file = None if log_file is None else os.fspath(log_file)
        self._metric_writer = MetricWriter(self._log_file, on_log) if log_file or on_log is not None else None
        self._step_counter = MetricStepCounter()
        self._loop: Loop | None = None
        self._last_loop: Loop | None = None
        self._table_key: str | None = None
        self._alerted = False
        self._set_loop(None)
        if name:
            vars(self)["name"] = name

    @property
    def name(self) -> Any:
        """The name that the run was given, or None. Set it to name the run, as after a restore."""
        return vars(self).get("name")

    @name.setter
    def name(self, name: Any) -> None:
        vars(self)["name"] = name
        # A subclass may set it before it calls __init__.
        if (run := vars(self).get("_run_state")) and name:
            if self._metric_writer is not None:
                self._metric_writer.note_renamed()
            run.name = str(name)
            if run.has_begun and self._table_key is not None:
                send_to_history(self._frame())

    def update(self, /, **values: Any) -> None:
        """Log numbers or one-element tensors by name, without waiting for a GPU.

        Args:
            **values: Each metric's value in this step. None is skipped.
        """
        # This runs in every step, and each attribute of a class with __getattr__ is slow to reach.
        meters, counter = self._meters, self._step_counter
        for value in values.values():
            if type(value) is not float:
                values = {name: as_scalar(name, v) for name, v in values.items() if v is not None}
                meters.has_tensors |= any(type(v) is not float for v in values.values())
                break
        if counter.counting:
            counter.count(values)
        meters.rows.append(values)
        meters.steps.append(counter.step)
        if meters.foreign or len(meters.rows) >= BATCH:
            meters.deliver()
        if counter.followed:
            self._notify(values, 1.0)

    def add(self, name: str, value: Any, *, n: float = 1) -> None:
        """Log a value that is the mean of ``n`` samples, so that uneven batches average rightly.

        Args:
            name: The metric's name.
            value: A number or a one-element tensor. None is skipped.
            n: The number of samples behind the value, which is its weight in averages.
        """
        if value is None:
            return
        weight, scalar = as_weight(name, n), as_scalar(name, value)
        if self._step_counter.counting:
            self._step_counter.count({name: scalar})
        self._meters.deliver()
        self._meters.push(name, scalar, weight, self._step_counter.step)
        self._notify({name: scalar}, weight)

    @property
    def meters(self) -> dict[str, SmoothedValue]:
        """The meters by name. Asking for a new name makes its meter."""
        self._meters.deliver()
        return self._meters

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        """Use ``meter`` for ``name``, to give that metric a window or format of its own.

        Args:
            name: The metric's name.
            meter: A ``SmoothedValue``. Any other object with ``update`` is fed and printed, but not charted.
        """
        self.meters[name] = meter

    def log_every(
        self,
        iterable: Iterable[T],
        print_freq: int | None = None,
        header: str | None = None,
        *,
        total: int | None = None,
        validation: bool | None = None,
    ) -> Iterator[T]:
        """Yield from ``iterable`` under a live table of progress and metrics.

        Args:
            iterable: The batches. Each item of a training loop is one step.
            print_freq: The steps between lines when output goes to a file. By default, a line is printed
                every ten seconds.
            header: The loop's title, such as "epoch 3/10".
            total: The number of items, for an iterable that has no length.
            validation: Whether this is a validation loop, whose mean is one point on the training's charts.
                By default it is one if its header has a word such as "val" or "test".

        Returns:
            An iterator over the same items.

        Raises:
            ValueError: ``print_freq`` or ``total`` is not a count.
            TypeError: ``validation`` is not a flag.
        """
        if print_freq is not None and (isinstance(print_freq, str) or print_freq < 1):
            raise ValueError(
                f"print_freq={print_freq!r} is not a step count. Pass 1 or more; a title goes in header=."
            )
        if total is not None and total < 0:
            raise ValueError(f"total={total!r} is not a number of steps. Pass 0 or more, or leave it out.")
        if validation not in (None, True, False):
            raise TypeError(
                f"validation={validation!r:.80} is not a flag. Pass True or False, or leave it out."
            )
        if total is None and isinstance(iterable, RankLoader):
            total = iterable.batch_sampler.steps_left
        elif total is None:
            try:
                total = len(iterable)  # type: ignore[arg-type]
            except (TypeError, NotImplementedError):
                total = None
        return self._iterate(iterable, print_freq, "" if header is None else str(header), total, validation)

    def show(self) -> None:
        """Open the live table for a loop that does not use ``log_every``. A script prints it once."""
        if isinstance(get_sink(), StreamSink):
            show(self._frame())
        else:
            self._table_key = self._table_key or LiveTable.key_for(self._name or "")
            self._set_loop(self._loop)
            self._changed_outside_loop(self._table_key)

    def synchronize_between_processes(self) -> None:
        """Make every meter's ``global_avg`` cover all ranks, whatever each logged. All must call it."""
        ours = self._meters.own()
        by_rank = all_gather({name: meter._own_totals() for name, meter in ours.items()})
        for name in dict.fromkeys(name for totals in by_rank for name in totals):
            self.meters[name]._adopt_totals([totals.get(name, (0.0, 0.0)) for totals in by_rank])
        for name in sorted(self.meters.keys() - self._meters.own().keys()):
            self.meters[name].synchronize_between_processes()
        self.flush()

    def flush(self) -> None:
        """Wait for values still on a GPU, and hand them to ``log_file`` and ``on_log``."""
        if self._metric_writer is not None:
            self._metric_writer.drain(wait=True)

    @property
    def history(self) -> MetricHistory:
        """This process's curves, to plot or export. ``group.metrics`` has those of all ranks."""
        history = MetricHistory()
        history.observe(get_rank(), self._frame())
        return history

    def state_dict(self) -> dict[str, Any]:
        """Return the step and all meters, as plain Python values."""
        self.flush()
        return {
            "step": self._next_step() if self._loop else self._step_counter.step,
            "names_this_step": sorted(self._step_counter.names),
            "meters": {name: meter.state_dict() for name, meter in self._meters.own().items()},
            "validations": {name: each.state_dict() for name, each in self._run_state.validations.items()},
        } | ({"log_branch": self._metric_writer.place} if self._log_file and self._metric_writer else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state. Going back to an earlier step starts a new run.

        Args:
            state: What ``state_dict`` returned, in this release or an earlier one.
        """
        state, run, counter = _migration.upgrade_logger_state_dict(state), self._run_state, self._step_counter
        if goes_back := state["step"] < self._step:  # the curve that went further stays, as a run of its own
            run.renew()
            run.marks = tuple(mark for mark in run.marks if mark.step < state["step"])
            run.reached, run.validated = state["step"], (-1, Counter())
            run.summaries.clear()
            run.validators.clear()
            self._last_loop, run.earlier_loops = None, 0
        counter.step, counter.names = state["step"], dict.fromkeys(state["names_this_step"])
        self._mark_resumed(state.get("log_branch"))
        for meter in self._meters.own().values():
            meter.reset()
        for tracker in run.trackers.values():
            tracker.reset()
        self._meters.last_step = -1
        run.validations = {
            name: ValidationHistory.from_state_dict(each) for name, each in state["validations"].items()
        }
        for name, meter_state in state["meters"].items():
            self.meters[name].load_state_dict(meter_state)
        if goes_back:
            run.begin_branch(counter.step)

    def blocks(self) -> Sequence[Block]:
        return self._frame().blocks()

    def html(self) -> str:
        return self._frame().html()

    def bundle(self) -> dict[str, Any]:
        return self._frame().bundle()

    def __getattr__(self, name: str) -> SmoothedValue:
        meters = self.meters if "_meters" in self.__dict__ else {}
        if name in meters:
            return meters[name]
        raise AttributeError(f"This MetricLogger has no attribute or meter {name!r}. Meters: {list(meters)}")

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())

    def _plain_state(self) -> dict[str, Any]:
        self.flush()
        self._meters.fold()
        run = self._run_state
        return {
            "name": self._name,
            "is_named": self._is_named,
            "epochs": self._epochs,
            "log_file": self._log_file,
            "alerted": self._alerted,
            "log_branch": self._metric_writer and self._metric_writer.place,
            "step": self._step,
            "names_this_step": list(self._step_counter.names),
            "meters": dict(self.meters),
            "last_loop": self._last_loop and self._last_loop.plain_state(),
            "run": run.plain_state(self._meters.own()),
        }

    def _load_plain_state(self, state: dict[str, Any]) -> None:
        self._name, self._is_named, self._epochs = state["name"], state["is_named"], state["epochs"]
        self._log_file, self._alerted = state["log_file"], state["alerted"]
        on_log = state.get("on_log")  # only a snapshot keeps it
        self._metric_writer = (
            MetricWriter(self._log_file, on_log) if self._log_file or on_log is not None else None
        )
        self._step_counter = MetricStepCounter()
        self._step_counter.step = state["step"]
        self._step_counter.names = dict.fromkeys(state["names_this_step"])
        if state["step"]:
            self._mark_resumed(state["log_branch"])
        if self._is_named:
            vars(self).setdefault("name", self._name)
        self._last_loop = state["last_loop"] and Loop.from_plain_state(state["last_loop"])
        self._table_key = None
        self._run_state = RunState.from_plain_state(state["run"])
        if state.get("is_snapshot"):
            steering.restored_loggers[id(self)] = self
        else:  # each copy is a run of its own, so that none can overwrite another's curves
            self._run_state.renew()
        self._meters = BufferedMeters(self.window, self.add, self._run_state.trackers)
        for name, meter in state["meters"].items():
            self._meters[name] = meter
        self._set_loop(None)

    def _snapshot_state(self) -> dict[str, Any]:
        """Return the state for a snapshot. It keeps ``on_log``, and the restore decides on the run."""
        stored, on_log = self.__getstate__(), self._metric_writer and self._metric_writer.on_log
        stored[STATE_KEY] |= {"on_log": on_log, "is_snapshot": True}
        return stored

    def _enter_branch(self, branch: steering.Branch) -> None:
        """Go on as a new run that has a copy of the curves so far, unless the run is of that branch."""
        run, step = self._run_state, self._next_step()
        if run.branch_id == branch.id:
            return
        self._meters.fold()
        has_logged = bool(run.stats(None, {}))
        run.renew(branch.id)
        run.begin_branch(step)
        if branch.name and not run.is_validator:
            vars(self)["name"] = run.name = branch.name
        if has_logged:
            run.add_mark(mark := RunMark(step, "restore", branch.code))
            if self._metric_writer is not None:
                self._metric_writer.note_resumed(step, self._metric_writer.place, mark)

    def _add_mark(self, kind: Literal["visit", "restore"], code: str) -> None:
        """Mark the curves at the present step, in the history and in the log file."""
        self._run_state.add_mark(mark := RunMark(self._next_step(), kind, code))
        if self._metric_writer is not None:
            self._metric_writer.record_mark(self._run_name, mark)
        if self._table_key is not None:
            send_to_history(self._frame())

    def _mark_resumed(self, saved_at: Sequence[str | None] | None) -> None:
        if self._metric_writer is not None:
            step = self._step_counter.step + bool(self._step_counter.names)
            self._metric_writer.note_resumed(step, saved_at)

    @property
    def _run_name(self) -> str:
        return self._run_state.name or self._name or "run"

    @property
    def _step(self) -> int:
        """The training step, which stands still during validation."""
        loop = self._loop
        return loop.at_step if loop and loop.validation else self._step_counter.step

    def _next_step(self) -> int:
        """Return the first training step under which nothing has been logged."""
        self._meters.deliver()
        if self._loop and self._loop.validation:
            return self._loop.at_step
        return self._step_counter.step + (self._meters.last_step == self._step_counter.step)

    def _note_active(self) -> None:
        """Note that the run is under way. The first time, it gets its id and its name."""
        run, active = self._run_state, steering.active_loggers()
        if active.get(run) is self and run.has_begun:
            return
        branch_name = steering.name_for_new_runs()
        run.name = str(self.name) if self.name else run.name
        if not run.has_begun:
            run.name = run.name or (None if run.is_validator else branch_name)
            run.branch_id = branch.id if (branch := steering.present_branch()) else None
            run.begin(self._run_name)
            for other in [] if run.is_validator else [r for r, log in active.items() if not log._loop]:
                del active[other]
        active[run] = self

    def _set_loop(self, loop: Loop | None) -> None:
        """Make ``loop`` the running one, and send later values to its trackers if it has its own."""
        self._loop = loop
        self._meters.route(self._run_state.trackers, loop.trackers if loop else None)
        self._step_counter.counting = loop is None
        self._step_counter.followed = self._metric_writer is not None or (
            loop is None and self._table_key is not None
        )

    def _notify(self, values: dict[str, Scalar], weight: float) -> None:
        """Pass an update on to the log file, to ``on_log``, and to a table that ``show`` opened."""
        if self._metric_writer is not None and values:
            self._note_active()
            validation = self._loop.validation if self._loop else None
            trained = self._names_in_training() if validation else ()
            self._metric_writer.record(self._run_name, self._step, values, weight, validation, trained)
        if self._loop is None and self._table_key is not None:
            self._changed_outside_loop(self._table_key)

    def _names_in_training(self) -> Container[str]:
        """The metrics of the training that this logger's validation loop belongs to."""
        if self._run_state.is_validator and (training := TrainingLogger.of_this_cell()):
            return training.run.trackers
        return [name for name, tracker in self._run_state.trackers.items() if tracker.samples]

    def _frame(self) -> MetricFrame:
        """Sum up all that this logger knows now. Within a loop, values still on a GPU are left out."""
        run, running = self._run_state, self._loop
        self._meters.fold(wait=running is None)
        run.reached = max(run.reached, self._step)
        stats = run.stats(running.validation if running else None, self._meters.validation_trackers or {})
        if running and get_world_size() > _MANY_RANKS:
            stats = {
                name: r._replace(
                    curve=r.curve.thinned(_POINTS_FROM_MANY), own=r.own and r.own.thinned(_POINTS_FROM_MANY)
                )
                for name, r in stats.items()
            }
        loop, device = running or self._last_loop, device_in_use()
        by_batch = run.is_one_validation(running=bool(running and running.validation))
        return MetricFrame(
            get_rank(),
            run.run_id,
            self._name or "run",
            loop.done if loop and by_batch else max(self._step, run.validated[0]),
            stats,
            loop.progress() if loop else None,
            tuple(run.summaries),
            peak_bytes(device),
            "resident" if device.type == "cpu" else "GPU memory",
            current=loop.so_far(run.trackers) if loop else None,
            earlier_loops=run.earlier_loops,
            title=run.name or (str(self.name) if self.name else run.title),
            validation=run.validator_stats(stats),
            validators=tuple(other.run_id for other in run.shown_validators().values()),
            is_validator=run.is_validator,
            compare_with=run.compare_with,
            marks=run.marks,
            first_step=run.first_step,
            elapsed_s=run.elapsed_s
            + (perf_counter() - (running.within or running).started if running else 0),
            trained=run.trained if loop and loop.validation else None,
        )

    def _table(self, key: str) -> LiveTable:
        self._note_active()
        if self._metric_writer is not None:
            self._metric_writer.is_charted = True
        table = LiveTable.of_this_cell(key)
        table.set_source(self._frame)
        return table

    def _changed_outside_loop(self, key: str) -> None:
        if not isinstance(get_sink(), StreamSink):
            table = self._table(key)
            table.stale = True
            table.live.touch()
            if self._last_loop is None and not is_held_out(self._name or ""):
                self._mark_as_training(key)
            table.live.tick()
            if remote := kernel_remote():
                remote.obey()

    def _mark_as_training(self, key: str) -> None:
        TrainingLogger(self._run_state, self._next_step, functools.partial(self._redraw, key)).remember()

    def _redraw(self, key: str) -> None:
        if not isinstance(get_sink(), StreamSink):
            self._table(key).live.refresh()

    def _join(self, run: RunState) -> None:
        """Log to ``run`` from now on. It is an earlier logger's run, or a new one."""
        if run is not self._run_state:
            self._meters.fold()
            # the values logged before the first loop
            early = {} if self._last_loop else self._run_state.trackers
            self._step_counter.step = max(self._step_counter.step, run.reached)
            self._run_state = run
            self._set_loop(self._loop)
            for name, tracker in early.items():
                if tracker.samples:
                    point = np.array(
                        [[tracker.total / tracker.samples], [tracker.samples], [self._step_counter.step]]
                    )
                    run.trackers.setdefault(name, MetricTracker(self.window)).absorb(*point)

    def _begin(self, text: str, total: int | None, validation: bool | None) -> tuple[Loop, str]:
        """Start a loop, and choose its run and its table. Return the loop and the table's key."""
        header, loop = Header.of(text), Loop(text, total)
        self._name = self._name or header.name or None
        if self._table_key not in cell_state():
            self._table_key = LiveTable.key_for(text or self._name or "")
        assert self._table_key is not None
        table = LiveTable.of_this_cell(self._table_key)
        loop.is_loggers_first = self._last_loop is None and self._loop is None and not self._step_counter.step
        if loop.is_loggers_first and table.source:
            # Drawing the table's previous logger brings its run up to date, as this one may join it.
            table.source()
        if validation is None:
            validation = is_held_out(header.name or (self._is_named and self._name) or "")
        if validation:
            self._begin_validation(loop, header, table)
            table.validated = loop, self._run_state, self._name
        else:
            self._begin_training(loop, header, table)
            self._mark_as_training(self._table_key)
            table.trained = loop, self._run_state, self._name
        loop.number = self._run_state.number_for(text)
        running_loops().append(loop)
        return loop, self._table_key

    def _begin_validation(self, loop: Loop, header: Header, table: LiveTable) -> None:
        name = header.name or (self._is_named and self._name) or ""
        # A log tells the names of validation loops by their words.
        loop.validation, loop.trackers = name if is_held_out(name) else f"val {name}".strip(), {}
        training = TrainingLogger.of_this_cell()
        trains = self._run_state.epochs or (training and training.run is self._run_state)
        if not trains and (loop.is_loggers_first or self._run_state.validations):
            self._join(run_of_validator(self._run_state, table, header, self._name or "", training))
        run = self._run_state
        loop.at_step = training.step() if training and run.is_validator else self._next_step()
        if not loop.at_step and (earlier := run.validations.get(loop.validation)):
            loop.at_step = earlier.loops  # where no steps are counted, each loop gets a place of its own

    def _begin_training(self, loop: Loop, header: Header, table: LiveTable) -> None:
        if loop.is_loggers_first and (earlier := earlier_epochs(table, header, self._name)):
            self._join(earlier)
        elif self._run_state.is_validator and len(self._run_state.summaries) > 1:
            self._join(RunState())
        elif loop.is_loggers_first:
            self._join(steering.run_for_new_logger(self._name, self._run_state))
        run = self._run_state
        if not self._is_named and self._last_loop and (name := run.title or self._name):
            was_validation = self._last_loop.validation and not run.epochs
            run.title = header.name if was_validation else without_changed_numbers(name, header.name)
        run.is_validator = False
        run.epochs += 1
        run.counts_from_0 |= header.epoch == 0
        outer = [each for each in running_loops() if each.total is not None]
        if (epochs := header.epochs or self._epochs) is not None:
            done = run.epochs if header.epoch is None else header.epoch + run.counts_from_0
            loop.epochs_left = max(epochs - done, 0)
        elif outer:
            loop.epochs_left = max((outer[-1].total or 0) - outer[-1].done - 1, 0)
        if table.trained and table.trained[1] is run and (ended := table.trained[0].ended):
            loop.between_s = loop.started - ended
        self._meters.fold()
        loop.begin(run.trackers)

    def _end(self, loop: Loop) -> None:
        """Add a loop's averages to its run. A validation loop also becomes one point of its curves."""
        run = self._run_state
        self._meters.fold()
        run.add_summary(loop.end(run.trackers))
        self._last_loop = loop
        if loop in running_loops():
            running_loops().remove(loop)
        progress, training = loop.progress(), TrainingLogger.of_this_cell()
        run.elapsed_s += 0 if loop.within else progress.elapsed_s
        run.trained = run.trained if loop.validation else progress
        if run.is_validator and training and not running_loops():
            training.run.elapsed_s += progress.elapsed_s
        if loop.validation and loop.trackers is not None:
            run.validations.setdefault(loop.validation, ValidationHistory()).add(loop.trackers, loop.at_step)
            run.turn_of(loop.validation, loop.at_step)
            loop.trackers = None
        else:  # a loop that was left early has not counted its last item
            run.reached = self._step_counter.step = self._next_step()
            self._step_counter.names = {}

    @contextlib.contextmanager
    def _counting_batches(self) -> Iterator[None]:
        """Span a validation loop, in which the step counter counts batches. Afterwards it is as before."""
        self._meters.deliver()
        before = self._step_counter.step, self._meters.last_step
        self._step_counter.step = 0
        try:
            yield
        finally:
            self._meters.deliver()
            self._step_counter.step, self._meters.last_step = before

    def _iterate(
        self,
        iterable: Iterable[T],
        print_freq: int | None,
        header: str,
        total: int | None,
        validation: bool | None,
    ) -> Iterator[T]:
        outer = self._loop
        loop, key = self._begin(header, total, validation)
        loop.within = outer and (outer.within or outer)
        in_script, remote = isinstance(get_sink(), StreamSink), kernel_remote()
        # Under a launcher all ranks share one terminal, so only rank 0 prints progress.
        speaks = not in_script or get_rank() == 0
        plain = in_script and not (sys.stdout.isatty() and is_live())
        self._set_loop(loop)
        lines, every = ProgressLog(first_at_once=True), print_freq if plain else None

        def make_line() -> str:
            return progress_line(loop.progress(), str(self), self.delimiter)

        def report() -> None:
            if speaks and not plain:
                self._table(key).live.refresh()
                return
            if speaks:
                lines.offer(make_line, force=every is not None)
            self._print_alert()

        try:
            table = self._table(key)
            if not plain:
                report()
            due, asked = 0.0, perf_counter()
            with (
                self._counting_batches() if loop.validation else contextlib.nullcontext(),
                loop_boundaries() as gap,
            ):
                for item in iterable:
                    loop.data_s += perf_counter() - asked
                    yield item
                    loop.done += 1
                    self._step_counter.step += 1
                    stepped = perf_counter()
                    gap()
                    if remote:
                        remote.obey()
                    if (asked := perf_counter()) > stepped + FRAME_INTERVAL_S:
                        for held in running_loops():
                            held.leave_out(asked - stepped)
                    if ((loop.done - 1) % every == 0 or loop.done == total) if every else asked >= due:
                        report()
                        asked = perf_counter()
                        due = asked + (lines if plain else table).interval_s
        finally:
            self._end(loop)
            if self._loop is loop:
                self._set_loop(outer if outer and not outer.ended else None)
            self.flush()
            if not speaks or plain:
                if speaks:
                    print(total_line(loop.progress()), flush=True)
                self._print_alert()
            elif key in cell_state():  # else the loop was abandoned, and its cell has ended
                self._table(key).live.finish()
                if self._run_state.is_validator and (training := TrainingLogger.of_this_cell()):
                    training.redraw()

    def _print_alert(self) -> None:
        """Print which metrics have been NaN or infinite, the first time that any has."""
        if not self._alerted and (found := alerts(by_metric({get_rank(): self._frame()}))):
            self._alerted = True
            print("\n".join(found), file=sys.stderr, flush=True)
