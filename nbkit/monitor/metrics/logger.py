"""``MetricLogger``: named meters, and a live table of them around a loop."""

import copy
import functools
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, TypeVar

from nbkit.display import Block, Layout, get_sink, is_live, show
from nbkit.display.live import FRAME_INTERVAL_S, cell_state
from nbkit.display.sinks import LOG_INTERVAL_S, StreamSink
from nbkit.distributed import all_gather, get_rank, get_world_size
from nbkit.distributed.boundary import loop_gaps
from nbkit.monitor.memory.usage import device_in_use, peak_bytes
from nbkit.monitor.metrics.buffer import BufferedMeters, Clock
from nbkit.monitor.metrics.curve import Curve
from nbkit.monitor.metrics.frames import SPARKLINE_POINTS, MetricFrame, MetricTable
from nbkit.monitor.metrics.history import MetricHistory
from nbkit.monitor.metrics.journal import Journal, OnLog
from nbkit.monitor.metrics.lines import progress_line, total_line
from nbkit.monitor.metrics.loop import Branch, Lineage, LiveTable, Loop, split_epoch
from nbkit.monitor.metrics.meter import BATCH, SmoothedValue, as_weight
from nbkit.monitor.metrics.scalars import Scalar, as_scalar

T = TypeVar("T")

# Above this many ranks, whole curves travel only in a loop's last frame.
_MANY_RANKS = 16
# Attributes as version 0.1 pickled them.
_RENAMED = {"_inbox": "_meters", "_board_key": "_table_key"}


class MetricLogger(Layout):
    """Keeps named metrics, and shows them live for all ranks. A drop-in for the DETR and MAE class.

    Args:
        delimiter: Separates the fields of ``str()`` and of the lines in a log file.
        window: How many recent values each meter smooths over.
        log_file: A JSON Lines file to append every logged value to. ``{rank}`` in it is filled in.
        on_log: Called with a dict of ``step`` and the values of each ``update`` or ``add``.
        name: The run's name in ``group.metrics``. By default, the first loop's header.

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
    ) -> None:
        SmoothedValue(window)  # refuses a bad window now, not at the first update
        self.delimiter = delimiter
        self.window = window
        self._meters = BufferedMeters(window, self.add)
        self._name = name
        self._log_file = None if log_file is None else os.fspath(log_file)
        self._journal = Journal(self._log_file, on_log) if log_file or on_log is not None else None
        self._clock = Clock()
        self._lineage = Lineage(uuid.uuid4().hex)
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
        ours = self._own_meters()
        by_rank = all_gather({name: meter._own_totals() for name, meter in ours.items()})
        for name in dict.fromkeys(name for totals in by_rank for name in totals):
            self.meters[name]._adopt_totals([totals.get(name, (0.0, 0.0)) for totals in by_rank])
        for name in sorted(self.meters.keys() - self._own_meters().keys()):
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
            "meters": {name: meter.state_dict() for name, meter in self._own_meters().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what ``state_dict`` returned."""
        self._clock.step, self._clock.names = state["step"], dict.fromkeys(state["names_this_step"])
        for meter in self._own_meters().values():
            meter.reset()
        self._meters.last_step = -1
        for name, meter_state in state["meters"].items():
            self.meters[name].load_state_dict(meter_state)

    def blocks(self) -> Sequence[Block]:
        return self._frame().blocks()

    def __getattr__(self, name: str) -> SmoothedValue:
        meters = self.meters if "_meters" in self.__dict__ else {}
        if name in meters:
            return meters[name]
        raise AttributeError(f"This MetricLogger has no attribute or meter {name!r}. Meters: {list(meters)}")

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return self.__dict__ | {
            "_meters": dict(self.meters),
            "_clock": copy.copy(self._clock),
            "_journal": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {_RENAMED.get(key, key): value for key, value in state.items()}
        self.__dict__.update(state, _meters=BufferedMeters(state["window"], self.add), _table_key=None)
        for name, meter in state["_meters"].items():
            self.meters[name] = meter
        on_log = self.__dict__.pop("_on_log", None)
        if self._log_file or on_log is not None:
            self._journal = Journal(self._log_file, on_log)
        self._set_loop(None)

    def _snapshot_state(self) -> dict[str, Any]:
        """What a group's snapshot keeps: ``on_log`` too, and a new run each time that it is restored."""
        on_log = self._journal and self._journal._on_log
        return self.__getstate__() | {"_on_log": on_log, "_lineage": Branch(self._lineage)}

    def _own_meters(self) -> dict[str, SmoothedValue]:
        """Leaves out meters of foreign classes, which ``add_meter`` accepts but the table cannot read."""
        return {name: meter for name, meter in self.meters.items() if isinstance(meter, SmoothedValue)}

    def _next_step(self) -> int:
        """The first step under which nothing has been logged."""
        self._meters.deliver()
        return self._clock.step + (self._meters.last_step == self._clock.step)

    def _set_loop(self, loop: Loop | None) -> None:
        self._loop = loop
        self._clock.counting = loop is None
        self._clock.followed = self._journal is not None or (loop is None and self._table_key is not None)

    def _announce(self, values: dict[str, Scalar], weight: float) -> None:
        if self._journal is not None and values:
            self._journal.record(self._name or "run", self._lineage.step + self._clock.step, values, weight)
        if self._loop is None and self._table_key is not None:
            self._changed_outside_loop(self._table_key)

    def _frame(self) -> MetricFrame:
        running = self._loop is not None
        readings = {name: meter._reading(wait=not running) for name, meter in self._own_meters().items()}
        for name, reading in readings.items():
            curve = self._whole_curve(name, reading.curve)
            if running and get_world_size() > _MANY_RANKS:
                curve = curve.thinned(SPARKLINE_POINTS)
            bad = reading.nonfinite and (self._lineage.step + reading.nonfinite[0], *reading.nonfinite[1:])
            readings[name] = reading._replace(curve=curve, nonfinite=bad)
        loop, device = self._loop or self._last_loop, device_in_use()
        return MetricFrame(
            get_rank(),
            self._lineage.run_id,
            self._name or "run",
            self._lineage.step + self._clock.step,
            readings,
            loop.progress() if loop else None,
            peak_bytes=peak_bytes(device),
            memory_kind="resident" if device.type == "cpu" else "GPU memory",
        )

    def _whole_curve(self, name: str, curve: Curve) -> Curve:
        if not self._lineage.step:
            return curve
        steps, values = curve.points()
        weights = curve.sums[0][curve.sums[0] > 0]
        return self._lineage.curves.get(name, Curve()).extended(steps + self._lineage.step, values, weights)

    def _table(self, key: str) -> LiveTable:
        table = LiveTable.of_this_cell(key)
        table.give_to(self._frame)
        return table

    def _changed_outside_loop(self, key: str) -> None:
        if not isinstance(get_sink(), StreamSink):
            table = self._table(key)
            table.stale = True
            table.live.touch()
            table.live.tick()

    def _begin(self, header: str) -> str:
        """Choose the table for a loop, and carry on the run of a logger that did the epoch before."""
        name, epoch = split_epoch(header)
        self._name = self._name or name or None
        if self._table_key not in cell_state():
            self._table_key = LiveTable.key_for(header or self._name or "")
        assert self._table_key is not None
        table = LiveTable.of_this_cell(self._table_key)
        follows = epoch is not None and table.epoch and table.epoch[0] == name and table.epoch[1] < epoch
        if follows and table.source and self._last_loop is None and not self._clock.step:
            before = table.source()
            if before.run_name == self._name:
                curves = {name: reading.curve for name, reading in before.readings.items()}
                self._lineage = Lineage(before.run_id, before.step, curves)
        table.epoch = None if epoch is None else (name, epoch)
        return self._table_key

    def _iterate(
        self, iterable: Iterable[T], print_freq: int | None, header: str, total: int | None
    ) -> Iterator[T]:
        key = self._begin(header)
        in_script = isinstance(get_sink(), StreamSink)
        # Under a launcher all ranks share one terminal, so the first speaks for them.
        speaks = not in_script or get_rank() == 0
        plain = in_script and not (sys.stdout.isatty() and is_live())
        before = {name: meter._tally() for name, meter in self._own_meters().items()}
        loop, outer = Loop(header, total), self._loop
        self._set_loop(loop)
        report: Callable[[], None] = (
            self._print_alert
            if not speaks
            else functools.partial(self._print_line, loop)
            if plain
            else lambda: self._table(key).live.refresh()
        )
        interval_s = LOG_INTERVAL_S if plain else FRAME_INTERVAL_S
        every = print_freq if plain else None
        self._table(key)
        try:
            if not plain:
                report()
            due, asked = 0.0, perf_counter()
            with loop_gaps() as gap:
                for item in iterable:
                    loop.data_s += perf_counter() - asked
                    yield item
                    loop.done += 1
                    self._clock.step += 1
                    gap()
                    asked = perf_counter()
                    if ((loop.done - 1) % every == 0 or loop.done == total) if every else asked >= due:
                        report()
                        asked = perf_counter()
                        due = asked + interval_s
        finally:
            loop.ended = perf_counter()
            self._clock.step = self._next_step()  # a loop that was left early has not counted its last item
            if self._loop is loop:
                self._set_loop(outer if outer and not outer.ended else None)
            self._last_loop = loop
            self._clock.names = {}
            self.flush()
            if not speaks or plain:
                if speaks:
                    print(total_line(loop.progress()), flush=True)
                self._print_alert()
            elif key in cell_state():  # else the loop was abandoned, and its cell has ended
                table = self._table(key)
                table.add_pass(header, self._sums_since(before))
                table.live.finish()

    def _sums_since(self, before: Mapping[str, tuple[float, float, int]]) -> dict[str, tuple[float, float]]:
        sums = {}
        for name, meter in self._own_meters().items():
            now, then = meter._tally(), before.get(name, (0.0, 0.0, 0))
            if now[0] > then[0]:
                sums[name] = (now[0] - then[0], math.nan if now[2] > then[2] else now[1] - then[1])
        return sums

    def _print_line(self, loop: Loop) -> None:
        print(progress_line(loop.progress(), str(self), self.delimiter), flush=True)
        self._print_alert()

    def _print_alert(self) -> None:
        if not self._alerted and (alerts := MetricTable({get_rank(): self._frame()}).alerts()):
            self._alerted = True
            print("\n".join(alerts), file=sys.stderr, flush=True)
