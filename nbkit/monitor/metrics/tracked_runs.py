"""Charting the scalars that a program on the ranks gives to another tracker. ``adapters.py`` finds them.

Each writer's folder, W&B run or trainer is one run. A new one begins after a restore, and wherever a metric's
steps go back.
"""

import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from nbkit.display.live import at_cell_end, cell_state
from nbkit.distributed.step_hooks import Stage, on_step
from nbkit.monitor.metrics import steering
from nbkit.monitor.metrics.logger import MetricLogger
from nbkit.monitor.metrics.loops import LiveTable
from nbkit.monitor.metrics.meter import as_scalar
from nbkit.monitor.metrics.records import RunMark
from nbkit.monitor.metrics.run_ids import RunIds
from nbkit.tensors.readback import Scalar

_BRANCHES_KEPT = 100
_LARGEST_STEP = 2**53


class Scalars(NamedTuple):
    """What one call has given to a tracker. Without a ``step``, each metric goes on from its last."""

    library: str
    #: The writer, run or trainer, which is held only weakly once the values are charted.
    tracker: Any
    #: Where it writes to. The last part of that names the run.
    place: str
    step: int | None
    values: Mapping[str, Any]


class _TrackedRun(MetricLogger):
    """A logger whose values bring their own steps."""

    def __init__(self, name: str, earlier: "_TrackedRun | None") -> None:
        super().__init__()
        self._name, self._table_key = name, LiveTable.key_for(f"tracker {name}")
        self._last: dict[str, tuple[int, int]] = {}  # each metric's last step, and the id of its tracker
        self._updates_then, self._steps_per_update = -1, 0.0
        self._run_state.compare_with = (earlier._run_state.run_id,) if earlier else ()

    def goes_back(self, scalars: Scalars) -> bool:
        """Whether a metric has been at a later step, or another writer has given it this one."""
        lasts = [self._last[name] for name in scalars.values if name in self._last]
        step = _LARGEST_STEP if scalars.step is None else scalars.step
        return any(step < last + (tracker != id(scalars.tracker)) for last, tracker in lasts)

    def _next_step(self) -> int:
        """Return where a mark belongs. A program may log rarely, so its steps go on at their last pace."""
        since = round((_updates - self._updates_then) * self._steps_per_update)
        return max(super()._next_step(), self._step_counter.step + since)

    def take(self, scalars: Scalars) -> None:
        before = self._step_counter.step
        for name, value in scalars.values.items():
            step = self._last.get(name, (-1,))[0] + 1 if scalars.step is None else scalars.step
            self._meters.push(name, value, 1.0, step)
            self._last[name] = step, id(scalars.tracker)
            self._meters.last_step = self._step_counter.step = max(self._step_counter.step, step)
        if self._updates_then < 0:
            self._updates_then = _updates
        elif self._step_counter.step > before and _updates > self._updates_then:
            self._steps_per_update = (self._step_counter.step - before) / (_updates - self._updates_then)
            self._updates_then = _updates
        table = self._table(str(self._table_key))
        table.stale = True
        table.live.touch()
        cell_state().setdefault("metrics/tracked tables", set()).add(table)
        table.live.tick()


_updates = 0
"""The optimizer steps since the first scalar."""
_waiting: deque[Scalars] = deque(maxlen=100_000)
_runs = WeakIdKeyDictionary()
"""By tracker, and then by the id of the restore that it follows, the run that it logs to."""


def chart(scalars: Scalars) -> None:
    """Chart the numbers among these values. Those from another thread wait for the main thread."""
    values: dict[str, Scalar] = {}
    for name, value in scalars.values.items():
        try:
            values[str(name)] = as_scalar(name, value)
        except (TypeError, ValueError):  # an image, a table or a text
            continue
    if values and 0 <= (scalars.step or 0) < _LARGEST_STEP and RunIds.of_this_call():
        _waiting.append(scalars._replace(values=values))
        _redraw_at_steps()
        at_cell_end(_catch_up)
        _catch_up()


@functools.cache
def _redraw_at_steps() -> None:
    """The last scalars of a burst come too soon for a frame, and the next burst may be an epoch away."""
    on_step(Stage.AFTER_UPDATE, _after_update)


def _after_update(_: object) -> None:
    global _updates
    _updates += 1
    _catch_up()


def _catch_up() -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    try:
        while _waiting:
            _take(_waiting.popleft())
        for table in cell_state().get("metrics/tracked tables", ()):
            if table.stale:
                table.live.tick()
    except Exception as error:  # a chart must not cost the run
        logging.getLogger("nbkit").warning("nbkit could not chart a tracker's values: %r", error)


def _take(scalars: Scalars) -> None:
    # A program that gives one metric to two libraries has it charted once.
    libraries = cell_state().setdefault("metrics/libraries", {})
    own = {
        n: v for n, v in scalars.values.items() if libraries.setdefault(n, scalars.library) == scalars.library
    }
    if not own:
        return
    scalars, branch = scalars._replace(values=own), steering.present_branch()
    if scalars.tracker not in _runs:  # a program may open a new writer on one folder for each epoch
        _runs[scalars.tracker] = cell_state().setdefault(f"metrics/{scalars.library}/{scalars.place}", {})
    by_branch: dict[str | None, _TrackedRun] = _runs[scalars.tracker]
    run = by_branch.get(key := branch.id if branch else None)
    if run is None or run.goes_back(scalars):
        earlier = run or next(reversed(by_branch.values()), None)
        name = os.path.basename(scalars.place.rstrip("/")) or scalars.library
        is_after_restore, run = run is None, _TrackedRun(name, earlier)
        if branch and earlier and is_after_restore:
            run._run_state.add_mark(RunMark(scalars.step or 0, "restore", branch.code))
        by_branch[key] = run
        if len(by_branch) > _BRANCHES_KEPT:
            del by_branch[next(iter(by_branch))]
    run.take(scalars)
