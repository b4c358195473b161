"""``MetricLogger``: named meters, and a live table of them around a loop."""

import copy
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from nbkit.display import Block, Layout, get_sink, is_live, show
from nbkit.display.live import FRAME_INTERVAL_S, cell_state
from nbkit.display.sinks import LOG_INTERVAL_S, StreamSink
from nbkit.distributed import all_gather, get_rank, get_world_size
from nbkit.distributed.step_hooks import loop_boundaries
from nbkit.monitor.memory.usage import device_in_use, peak_bytes
from nbkit.monitor.metrics.buffer import BufferedMeters, Clock
from nbkit.monitor.metrics.curve import Curve
from nbkit.monitor.metrics.frames import MetricFrame
from nbkit.monitor.metrics.headers import Header, is_held_out, without_changed_numbers
from nbkit.monitor.metrics.history import MetricHistory
from nbkit.monitor.metrics.journal import Journal, OnLog
from nbkit.monitor.metrics.lineage import Branch, Lineage, Validation
from nbkit.monitor.metrics.lines import progress_line, total_line
from nbkit.monitor.metrics.loop import LiveTable, Loop, kernel_remote, running_loops
from nbkit.monitor.metrics.meter import BATCH, SmoothedValue, as_weight
from nbkit.monitor.metrics.record import Pass, by_metric
from nbkit.monitor.metrics.scalars import as_scalar
from nbkit.monitor.metrics.succession import Trainer, earlier_epochs, run_of_validator
from nbkit.monitor.metrics.table import alerts
from nbkit.monitor.metrics.track import Track
from nbkit.tensors.readback import Scalar

T = TypeVar("T")

# Above this many ranks, whole curves travel only in a loop's last frame.
_MANY_RANKS, _POINTS_FROM_MANY = 16, 64
# Attributes as version 0.1 pickled them.
_RENAMED = {"_inbox": "_meters", "_board_key": "_table_key"}


class MetricLogger(Layout):
    """Keeps named metrics, and shows them live for all ranks. A drop-in for the DETR and MAE class.

    Args:
        delimiter: Separates the fields of ``str()`` and of the lines in a log file.
        window: How many recent values each meter smooths over.
        log_file: A JSON Lines file to append every logged value to. ``{rank}`` in it is filled in.
        on_log: Called with a dict of ``step`` and the values of each ``update`` or ``add``.
        name: The run's name in ``group.metrics``. By default, the loops' header without its epoch.
        epochs: How many there will be, for the time left. A header like "epoch 3/10" says it too.

    >>> log = MetricLogger(delimiter="  ")
    >>> log.update(loss=0.5, lr=1e-7)
    >>> log.add("accuracy", 1.0, n=30); log.add("accuracy", 0.0, n=10)
    >>> print(log)
    loss: 0.5000 (0.5000)  lr: 1.0000e-07 (1.0000e-07)  accuracy: 0.5000 (0.7500)
    """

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
        SmoothedValue(window)  # refuses a bad window now, not at the first update
        self.delimiter = delimiter
        self.window = window
        self._lineage = Lineage()
        self._meters = BufferedMeters(window, self.add, self._lineage.tracks)
        self._name, self._is_named, self._epochs = name, bool(name), epochs
        self._log_file = None if log_file is None else os.fspath(log_file)
        self._journal = Journal(self._log_file, on_log) if log_file or on_log is not None else None
        self._clock = Clock()
        self._loop: Loop | None = None
        self._last_loop: Loop | None = None
        self._table_key: str | None = None
        self._alerted = False
        self._set_loop(None)

    def update(self, /, **values: Any) -> None:
        """Log numbers or one-element tensors by name, skipping None. It never waits for a GPU."""
        # This runs in every step, and each attribute of a class with __getattr__ is slow to reach.
        meters, clock = self._meters, self._clock
        for value in values.values():
            if type(value) is not float:
                values = {name: as_scalar(name, v) for name, v in values.items() if v is not None}
                meters.has_tensors |= any(type(v) is not float for v in values.values())
                break
        if clock.counting:
            clock.count(values)
        meters.rows.append(values)
        meters.steps.append(clock.step)
        if meters.foreign or len(meters.rows) >= BATCH:
            meters.deliver()
        if clock.followed:
            self._announce(values, 1.0)

    def add(self, name: str, value: Any, *, n: float = 1) -> None:
        """Log a value that is the mean of ``n`` samples, so that uneven batches average rightly."""
        if value is None:
            return
        weight, scalar = as_weight(name, n), as_scalar(name, value)
        if self._clock.counting:
            self._clock.count({name: scalar})
        self._meters.deliver()
        self._meters.push(name, scalar, weight, self._clock.step)
        self._announce({name: scalar}, weight)

    @property
    def meters(self) -> dict[str, SmoothedValue]:
        """The meters by name. Asking for a new name makes its meter."""
        self._meters.deliver()
        return self._meters

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        """Use ``meter`` for ``name``, to give it a window or format of its own."""
        self.meters[name] = meter

    def log_every(
        self,
        iterable: Iterable[T],
        print_freq: int | None = None,
        header: str | None = None,
        *,
        total: int | None = None,
    ) -> Iterator[T]:
        """Yield from ``iterable`` under a live table of progress and metrics.

        When output goes to a file, a line is printed every ``print_freq`` steps, or else every ten
        seconds. ``total`` gives the length of an iterable that has none.
        """
        if print_freq is not None and (isinstance(print_freq, str) or print_freq < 1):
            raise ValueError(
                f"print_freq={print_freq!r} is not a step count. Pass 1 or more; a title goes in header=."
            )
        if total is not None and total < 0:
            raise ValueError(f"total={total!r} is not a number of steps. Pass 0 or more, or leave it out.")
        if total is None:
            try:
                total = len(iterable)  # type: ignore[arg-type]
            except (TypeError, NotImplementedError):
                total = None
        return self._iterate(iterable, print_freq, "" if header is None else str(header), total)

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
        if self._journal is not None:
            self._journal.drain(wait=True)

    @property
    def history(self) -> MetricHistory:
        """This process's curves, to plot or export. ``group.metrics`` has those of all ranks."""
        history = MetricHistory()
        history.observe(get_rank(), self._frame())
        return history

    def state_dict(self) -> dict[str, Any]:
        """The step and all meters, as plain Python values."""
        self.flush()
        return {
            "step": self._next_step() if self._loop else self._clock.step,
            "names_this_step": sorted(self._clock.names),
            "meters": {name: meter.state_dict() for name, meter in self._meters.own().items()},
            "validations": {name: each.state_dict() for name, each in self._lineage.validations.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what ``state_dict`` returned."""
        if state["step"] < self._clock.step:  # the curve that went further stays, as a run of its own
            self._lineage.branch()
            self._lineage.passes.clear()
            self._lineage.validators.clear()
            self._last_loop, self._lineage.earlier_passes = None, 0
        self._clock.step, self._clock.names = state["step"], dict.fromkeys(state["names_this_step"])
        for meter in self._meters.own().values():
            meter.reset()
        for track in self._lineage.tracks.values():
            track.reset()
        self._meters.last_step = -1
        saved = state.get("validations", {})
        self._lineage.validations = {name: Validation.loaded(each) for name, each in saved.items()}
        for name, meter_state in state["meters"].items():
            self.meters[name].load_state_dict(meter_state)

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

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        self._meters.fold()
        lineage = self._lineage.without_tracks(self._meters.own())
        is_unused = self._table_key is None and not any(t.samples for t in self._lineage.tracks.values())
        return self.__dict__ | {
            "_meters": dict(self.meters),
            "_clock": copy.copy(self._clock),
            "_journal": None,
            "_loop": None,
            # Each copy of a blank logger, as ranks get one from the notebook, begins a run of its own.
            "_lineage": Branch(lineage) if is_unused else lineage,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_is_named": True, "_epochs": None} | {_RENAMED.get(k, k): v for k, v in state.items()}
        lineage = state["_lineage"]
        if isinstance(lineage, Branch):  # copy.copy does not go through it
            lineage = lineage._trunk.branch()
        meters = BufferedMeters(state["window"], self.add, lineage.tracks)
        self.__dict__.update(state, _meters=meters, _lineage=lineage, _table_key=None)
        for name, meter in state["_meters"].items():
            self.meters[name] = meter
        if "curves" in vars(lineage):
            self._continue_from_version_1(vars(lineage).pop("step"), vars(lineage).pop("curves"))
        on_log = self.__dict__.pop("_on_log", None)
        if self._log_file or on_log is not None:
            self._journal = Journal(self._log_file, on_log)
        self._set_loop(None)

    def _continue_from_version_1(self, offset: int, curves: Mapping[str, Curve]) -> None:
        """It counted its steps from 0, and kept the curves of earlier epochs' loggers beside its own."""
        self._clock.step += offset
        for name, track in self._lineage.tracks.items() if offset else ():
            track.curve = Curve.pooled([curves.get(name, Curve()), track.curve.shifted(offset)])
        if self._last_loop:
            self._last_loop.result = Pass(0, self._last_loop.header, {})

    def _snapshot_state(self) -> dict[str, Any]:
        """What a group's snapshot keeps: ``on_log`` too, and a new run each time that it is restored."""
        state, on_log = self.__getstate__(), self._journal and self._journal._on_log
        lineage = state["_lineage"]
        return state | {
            "_on_log": on_log,
            "_lineage": lineage if isinstance(lineage, Branch) else Branch(lineage),
        }

    def _next_step(self) -> int:
        """The first step under which nothing has been logged."""
        self._meters.deliver()
        return self._clock.step + (self._meters.last_step == self._clock.step)

    def _set_loop(self, loop: Loop | None) -> None:
        self._loop = loop
        self._meters.route(self._lineage.tracks, loop.tracks if loop else None)
        self._clock.counting = loop is None
        self._clock.followed = self._journal is not None or (loop is None and self._table_key is not None)

    def _announce(self, values: dict[str, Scalar], weight: float) -> None:
        if self._journal is not None and values:
            validation = self._loop.validation if self._loop else None
            self._journal.record(self._name or "run", self._clock.step, values, weight, validation)
        if self._loop is None and self._table_key is not None:
            self._changed_outside_loop(self._table_key)

    def _frame(self) -> MetricFrame:
        lineage, running = self._lineage, self._loop
        self._meters.fold(wait=running is None)
        lineage.reached = max(lineage.reached, self._clock.step)
        readings = lineage.readings(running.validation if running else None, self._meters.diverted or {})
        if running and get_world_size() > _MANY_RANKS:
            readings = {
                name: r._replace(curve=r.curve.thinned(_POINTS_FROM_MANY)) for name, r in readings.items()
            }
        loop, device = running or self._last_loop, device_in_use()
        return MetricFrame(
            get_rank(),
            lineage.run_id,
            self._name or "run",
            self._clock.step,
            readings,
            loop.progress() if loop else None,
            tuple(lineage.passes),
            peak_bytes(device),
            "resident" if device.type == "cpu" else "GPU memory",
            current=loop.so_far(lineage.tracks) if loop else None,
            earlier_passes=lineage.earlier_passes,
            call=lineage.call,
            title=lineage.title,
            validation=lineage.validation_readings(readings),
            validators=tuple(other.run_id for other in lineage.shown_validators().values()),
            is_validator=lineage.is_validator,
            beside=lineage.beside,
        )

    def _table(self, key: str) -> LiveTable:
        table = LiveTable.of_this_cell(key)
        table.give_to(self._frame)
        return table

    def _changed_outside_loop(self, key: str) -> None:
        if not isinstance(get_sink(), StreamSink):
            table = self._table(key)
            table.stale = True
            table.live.touch()
            if self._last_loop is None and not is_held_out(self._name or ""):
                self._announce_training(key)
            table.live.tick()
            if remote := kernel_remote():
                remote.obey()

    def _announce_training(self, key: str) -> None:
        Trainer(self._lineage, self._next_step, functools.partial(self._redraw, key)).announce()

    def _redraw(self, key: str) -> None:
        if not isinstance(get_sink(), StreamSink):
            self._table(key).live.refresh()

    def _join(self, lineage: Lineage) -> None:
        """Go on with another logger's run, or begin a new one."""
        if lineage is not self._lineage:
            self._meters.fold()
            early = {} if self._last_loop else self._lineage.tracks  # logged before the first loop
            self._clock.step = max(self._clock.step, lineage.reached)
            self._lineage = lineage
            self._set_loop(self._loop)
            for name, track in early.items():
                if track.samples:
                    point = np.array([[track.total / track.samples], [track.samples], [self._clock.step]])
                    lineage.tracks.setdefault(name, Track(self.window)).absorb(*point)

    def _begin(self, text: str, total: int | None) -> tuple[Loop, str]:
        """Choose the table and the run for a loop."""
        header, loop = Header.of(text), Loop(text, total)
        self._name = self._name or header.name or None
        if self._table_key not in cell_state():
            self._table_key = LiveTable.key_for(text or self._name or "")
        assert self._table_key is not None
        table = LiveTable.of_this_cell(self._table_key)
        loop.is_loggers_first = self._last_loop is None and self._loop is None and not self._clock.step
        if loop.is_loggers_first and table.source:
            table.source()  # so that its run has all that it logged
        if is_held_out(header.name or (self._is_named and self._name) or ""):
            self._begin_validation(loop, header, table)
            table.validated = loop, self._lineage, self._name
        else:
            self._begin_training(loop, header, table)
            self._announce_training(self._table_key)
            table.trained = loop, self._lineage, self._name
        loop.number = self._lineage.number_for(text)
        running_loops().append(loop)
        return loop, self._table_key

    def _begin_validation(self, loop: Loop, header: Header, table: LiveTable) -> None:
        loop.validation, loop.tracks = header.name or self._name, {}
        trainer = Trainer.of_this_cell()
        trains = self._lineage.epochs or (trainer and trainer.lineage is self._lineage)
        if not trains and (loop.is_loggers_first or self._lineage.validations):
            self._join(run_of_validator(self._lineage, table, header, self._name or "", trainer))

    def _begin_training(self, loop: Loop, header: Header, table: LiveTable) -> None:
        if loop.is_loggers_first and (earlier := earlier_epochs(table, header, self._name)):
            self._join(earlier)
        elif self._lineage.is_validator and len(self._lineage.passes) > 1:
            self._join(Lineage())
        lineage = self._lineage
        if not self._is_named and self._last_loop and (name := lineage.title or self._name):
            was_validation = self._last_loop.validation and not lineage.epochs
            lineage.title = header.name if was_validation else without_changed_numbers(name, header.name)
        lineage.is_validator = False
        lineage.epochs += 1
        lineage.counts_from_0 |= header.epoch == 0
        outer = [each for each in running_loops() if each.total is not None]
        if (epochs := header.epochs or self._epochs) is not None:
            done = lineage.epochs if header.epoch is None else header.epoch + lineage.counts_from_0
            loop.epochs_left = max(epochs - done, 0)
        elif outer:
            loop.epochs_left = max((outer[-1].total or 0) - outer[-1].done - 1, 0)
        if table.trained and table.trained[1] is lineage and (ended := table.trained[0].ended):
            loop.between_s = loop.started - ended
        self._meters.fold()
        loop.begin(lineage.tracks)

    def _end(self, loop: Loop, first_step: int) -> None:
        lineage, trainer = self._lineage, Trainer.of_this_cell()
        self._meters.fold()
        lineage.add_pass(loop.end(lineage.tracks))
        lineage.reached = self._clock.step = self._next_step()  # one left early has not counted its last item
        self._last_loop, self._clock.names = loop, {}
        if loop in running_loops():
            running_loops().remove(loop)
        if loop.validation and loop.tracks is not None:
            step = trainer.step() if trainer and lineage.is_validator else first_step
            lineage.validations.setdefault(loop.validation, Validation()).add(loop.tracks, step)
            lineage.turn_of(loop.validation, self._clock.step)
            loop.tracks = None

    def _iterate(
        self, iterable: Iterable[T], print_freq: int | None, header: str, total: int | None
    ) -> Iterator[T]:
        outer = self._loop
        loop, key = self._begin(header, total)
        in_script, first_step, remote = isinstance(get_sink(), StreamSink), self._clock.step, kernel_remote()
        # Under a launcher all ranks share one terminal, so the first speaks for them.
        speaks = not in_script or get_rank() == 0
        plain = in_script and not (sys.stdout.isatty() and is_live())
        self._set_loop(loop)
        report: Callable[[], None] = (
            self._print_alert
            if not speaks
            else functools.partial(self._print_line, loop)
            if plain
            else lambda: self._table(key).live.refresh()
        )
        every = print_freq if plain else None
        try:
            table = self._table(key)
            if not plain:
                report()
            due, asked = 0.0, perf_counter()
            with loop_boundaries() as gap:
                for item in iterable:
                    loop.data_s += perf_counter() - asked
                    yield item
                    loop.done += 1
                    self._clock.step += 1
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
                        due = asked + (LOG_INTERVAL_S if plain else table.interval_s)
        finally:
            self._end(loop, first_step)
            if self._loop is loop:
                self._set_loop(outer if outer and not outer.ended else None)
            self.flush()
            if not speaks or plain:
                if speaks:
                    print(total_line(loop.progress()), flush=True)
                self._print_alert()
            elif key in cell_state():  # else the loop was abandoned, and its cell has ended
                self._table(key).live.finish()
                if self._lineage.is_validator and (trainer := Trainer.of_this_cell()):
                    trainer.redraw()

    def _print_line(self, loop: Loop) -> None:
        print(progress_line(loop.progress(), str(self), self.delimiter), flush=True)
        self._print_alert()

    def _print_alert(self) -> None:
        if not self._alerted and (found := alerts(by_metric({get_rank(): self._frame()}))):
            self._alerted = True
            print("\n".join(found), file=sys.stderr, flush=True)
