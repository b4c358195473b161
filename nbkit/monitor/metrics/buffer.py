"""A logger's buffer of updates, the meters that it feeds, and its step counter."""

import functools
from collections import deque
from collections.abc import Callable
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from nbkit.display.axes import Floats
from nbkit.monitor.metrics.meter import SmoothedValue
from nbkit.monitor.metrics.tracker import MetricTracker
from nbkit.tensors.readback import Scalar

# Below this many updates, numpy's overhead outweighs its speed.
_FEW = 32


class BufferedMeters(dict[str, SmoothedValue]):
    """A logger's meters by name, with the updates that they have not yet seen.

    Asking for a new name makes its meter. Logging is cheap because each update's dict is kept as it came, and
    a thousand of them are sorted into the meters at a time.
    """

    __slots__ = (
        "add",
        "foreign",
        "has_tensors",
        "last_step",
        "rows",
        "steps",
        "trackers",
        "validation_trackers",
        "window",
    )

    def __init__(self, window: int, add: Callable[..., None], trackers: dict[str, MetricTracker]) -> None:
        self.window = window
        #: The run's trackers, which may have begun with an earlier logger, and a validation loop's.
        self.trackers = trackers
        self.validation_trackers: dict[str, MetricTracker] | None = None
        self.add = add
        self.rows: list[dict[str, Any]] = []
        self.steps: list[int] = []
        self.has_tensors = False
        #: The step of the newest value that has been delivered.
        self.last_step = -1
        #: Whether any meter has an ``update`` of its own, and so must be given each value at once.
        self.foreign = False

    def __missing__(self, name: str) -> SmoothedValue:
        self.deliver()
        if name not in self:
            self[name] = SmoothedValue(self.window)
        return self[name]

    def __setitem__(self, name: str, meter: SmoothedValue) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A metric's name is a string, not {name!r}. Pass str({name!r}).")
        if not callable(getattr(meter, "update", None)):
            raise TypeError(f"The meter {meter!r} for {name!r} has no update(). Pass a SmoothedValue.")
        self.deliver()
        super().__setitem__(name, meter)
        if isinstance(meter, SmoothedValue):
            meter._fold()
            if meter._tracker.samples:
                self.trackers[name] = meter._tracker
            self._connect(name, meter)
        if type(meter).update is SmoothedValue.update:
            # Route meters[name].update(value, n) through the logger, which adds the step and writes the file.
            meter._route = functools.partial(self.add, name)
            meter._collect = self.deliver
        else:
            self.foreign = True

    def __reduce__(self) -> tuple[Any, ...]:
        self.deliver()
        return dict, (dict(self),)

    def own(self) -> dict[str, SmoothedValue]:
        """Return the ``SmoothedValue`` meters. ``add_meter`` takes other kinds, which views cannot read."""
        self.deliver()
        return {name: meter for name, meter in self.items() if isinstance(meter, SmoothedValue)}

    def fold(self, *, wait: bool = True) -> None:
        """Bring the trackers up to date. Without ``wait``, values still on a GPU are left for later."""
        for meter in self.own().values():
            meter._fold(wait=wait)

    def route(
        self, trackers: dict[str, MetricTracker], validation_trackers: dict[str, MetricTracker] | None
    ) -> None:
        """Send later values to another run's trackers, or to those of a validation loop."""
        if trackers is not self.trackers or validation_trackers is not self.validation_trackers:
            self.fold()
            self.trackers, self.validation_trackers = trackers, validation_trackers
            for name, meter in self.own().items():
                self._connect(name, meter)

    def _connect(self, name: str, meter: SmoothedValue) -> None:
        window = meter._recent.maxlen
        tracker = meter._tracker = self.trackers.setdefault(name, MetricTracker(window))
        tracker.recent = deque(tracker.recent, window)
        meter._validation_tracker = (
            None
            if self.validation_trackers is None
            else self.validation_trackers.setdefault(name, MetricTracker(window))
        )

    def deliver(self) -> None:
        """Hand the waiting updates to their meters. It does not wait for a GPU."""
        if not self.rows:
            return
        rows, steps, has_tensors = self.rows, self.steps, self.has_tensors
        self.rows, self.steps, self.has_tensors, self.last_step = [], [], False, steps[-1]
        if len(rows) < _FEW or has_tensors or self.foreign:
            for row, step in zip(rows, steps, strict=True):
                for name, value in row.items():
                    self.push(name, value, 1.0, step)
            return
        all_steps = np.fromiter(steps, np.float64, len(steps))
        # The first row usually has all the names, and searching the others for more is not free.
        delivered = sum(self._deliver_column(name, rows, all_steps) for name in rows[0])
        if delivered < sum(map(len, rows)):
            for name in dict.fromkeys(chain.from_iterable(rows)):
                if name not in rows[0]:
                    self._deliver_column(name, rows, all_steps)

    def _deliver_column(self, name: str, rows: list[dict[str, Any]], steps: Floats) -> int:
        """Hand one metric's waiting values to its meter, and return how many there were."""
        try:
            values = np.fromiter(map(itemgetter(name), rows), np.float64, len(rows))
        except KeyError:
            having = [index for index, row in enumerate(rows) if name in row]
            values, steps = np.array([rows[index][name] for index in having]), steps[having]
        self[name]._push_many(values, steps)
        return len(values)

    def push(self, name: str, value: Scalar, weight: float, step: int) -> None:
        meter, self.last_step = self[name], step
        if type(meter).update is SmoothedValue.update:
            meter._push(value, weight, step)
        elif weight == 1:
            meter.update(float(value))
        else:
            meter.update(float(value), n=weight)


class MetricStepCounter:
    """Counts a logger's steps. Outside ``log_every``, a step ends when a name is logged again."""

    __slots__ = ("counting", "followed", "names", "step")

    def __init__(self) -> None:
        self.step = 0
        self.counting = True
        #: Whether a file, a callback or a table must hear of each update.
        self.followed = False
        self.names: dict[str, Any] = {}

    def count(self, values: dict[str, Any]) -> None:
        for name in values:
            if name in self.names:
                self.step += 1
                self.names = values
                return
        self.names = self.names | values
