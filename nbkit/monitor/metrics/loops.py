"""One ``log_every`` loop: its timing, its buttons, its live table, and its lines for a log file."""

import math
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from nbkit.display import Live, format_bytes, format_duration, get_sink
from nbkit.display.live import FRAME_INTERVAL_S, answer_page, at_cell_end, cell_state
from nbkit.display.notebook import NotebookSink
from nbkit.display.page_messages import is_overdue
from nbkit.monitor.memory.usage import device_in_use, peak_bytes
from nbkit.monitor.metrics.live_view import MetricFrame, in_this_kernel
from nbkit.monitor.metrics.records import LoopProgress, LoopSummary
from nbkit.monitor.metrics.run_ids import RunIds
from nbkit.monitor.metrics.run_state import RunState
from nbkit.monitor.metrics.tracker import LoopSum, MetricTracker

TABLE_PREFIX = "metrics:"
HISTORY_ONLY = "history of metrics"
"""The key of a frame from a rank that no cell draws."""
_RUNS_REMEMBERED = 100
_LONGEST_INTERVAL_S = 1.0


class Loop:
    """The progress, timing and sums of one ``log_every``."""

    def __init__(self, header: str, total: int | None) -> None:
        self.header = header
        self.total = total
        self.done = 0
        self.data_s = 0.0
        self.started = perf_counter()
        self.ended: float | None = None
        #: The loop's name, if it is a validation loop. Its values then go to ``trackers``, not to the run's.
        self.validation: str | None = None
        self.trackers: dict[str, MetricTracker] | None = None
        #: The training step at which a validation loop takes place. Its own batches are no steps.
        self.at_step = 0
        #: The loop's number among the run's loops whose headers differ only in their numbers.
        self.number = 0
        self.is_loggers_first = False
        self.epochs_left: int | None = None
        #: The time between the previous epoch and this one, such as for validation.
        self.between_s = 0.0
        #: The outermost of its logger's loops that it runs in. Only that one's time adds to the run's.
        self.within: Loop | None = None
        self.result: LoopSummary | None = None
        self._loop_sums: dict[MetricTracker, LoopSum] = {}
        self._marks = deque([(0, self.started, 0.0)], maxlen=20)

    def progress(self) -> LoopProgress:
        """Return how far the loop has come. Times are means over the last 20 reports, or all once it ends."""
        now = self.ended or perf_counter()
        if self.done > self._marks[-1][0]:
            self._marks.append((self.done, now, self.data_s))
        done, since, data_s = (0, self.started, 0.0) if self.ended else self._marks[0]
        steps = self.done - done
        step_s = (now - since) / steps if steps else None
        later_s = None
        if self.epochs_left is not None and self.total is not None and step_s is not None:
            later_s = self.epochs_left * (self.total * step_s + self.between_s)
        return LoopProgress(
            self.header,
            self.done,
            self.total,
            now - self.started,
            step_s,
            (self.data_s - data_s) / steps if steps else None,
            self.ended is not None,
            later_s,
        )

    def leave_out(self, seconds: float) -> None:
        """Leave a pause of ``seconds`` out of the loop's times, and so out of its ETA."""
        self.started += seconds
        self._marks = deque([(done, at + seconds, data_s) for done, at, data_s in self._marks], maxlen=20)

    def begin(self, run_trackers: Mapping[str, MetricTracker]) -> None:
        """Start summing what the run's trackers receive. A tracker that is made later counts in full."""
        for tracker in run_trackers.values():
            tracker.loop_sums.append(self._loop_sums.setdefault(tracker, LoopSum()))

    def so_far(self, run_trackers: Mapping[str, MetricTracker]) -> LoopSummary:
        """Return each metric's samples and total in this loop up to now."""
        if self.result:
            return self.result
        trackers = run_trackers if self.trackers is None else self.trackers
        parts: dict[str, LoopSum | MetricTracker] = {
            name: self._loop_sums.get(t, t) for name, t in trackers.items()
        }
        sums = {
            name: (part.samples, part.total if math.isfinite(part.total) else math.nan)
            for name, part in parts.items()
            if part.samples
        }
        return LoopSummary(self.number, self.header, sums, self.validation, self.progress().stopped_early)

    def end(self, run_trackers: Mapping[str, MetricTracker]) -> LoopSummary:
        self.ended = perf_counter()
        self.result = self.so_far(run_trackers)
        while self._loop_sums:
            tracker, loop_sum = self._loop_sums.popitem()
            tracker.loop_sums.remove(loop_sum)
        return self.result

    def plain_state(self) -> dict[str, Any]:
        """Return what a logger's pickle keeps of a loop that has ended."""
        return {
            "total": self.total,
            "done": self.done,
            "data_s": self.data_s,
            "started": self.started,
            "ended": self.ended,
            "epochs_left": self.epochs_left,
            "between_s": self.between_s,
            "summary": tuple(self.result or ()),
        }

    @classmethod
    def from_plain_state(cls, state: Mapping[str, Any]) -> "Loop":
        summary = LoopSummary(*state["summary"])
        loop = cls(summary.header, state["total"])
        loop.result, loop.number, loop.validation = summary, summary.number, summary.validation
        loop.done, loop.data_s = state["done"], state["data_s"]
        loop.started, loop.ended = state["started"], state["ended"]
        loop.epochs_left, loop.between_s = state["epochs_left"], state["between_s"]
        return loop


def running_loops() -> list[Loop]:
    """Return the loops of all loggers that are running in this cell, the innermost last."""
    loops: list[Loop] = cell_state().setdefault("metrics/loops", [])
    return loops


class KernelRemote:
    """Carries out Stop, Pause and Resume for a loop that runs in the kernel itself, and not on ranks."""

    def __init__(self) -> None:
        self.running, self.paused, self._stopping = True, False, False

    @property
    def pausing(self) -> bool:
        """False, since a click is read only between two steps, where the pause begins at once."""
        return False

    def stop(self) -> None:
        self._stopping = True

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False

    def end(self) -> None:
        self.running = self.paused = self._stopping = False

    def obey(self) -> None:
        """Take clicks from the page, wait while paused, and raise after a stop. Call it between steps."""
        if is_overdue():
            answer_page()
        while self.paused and not self._stopping:
            time.sleep(0.05)
            answer_page()
        if self._stopping:
            self.paused = self._stopping = False
            raise KeyboardInterrupt


def kernel_remote() -> KernelRemote | None:
    """Return this cell's ``KernelRemote``, or None on a rank or in a script."""
    remote: KernelRemote | None = cell_state().get("metrics/remote")
    if remote is None and isinstance(get_sink(), NotebookSink):
        remote = cell_state()["metrics/remote"] = KernelRemote()
        at_cell_end(remote.end)
    return remote


def send_to_history(frame: MetricFrame) -> None:
    """Bring a run's history up to date, without opening a table for it in this cell."""
    if RunIds.of_this_call():
        get_sink().frame(HISTORY_ONLY, frame, final=False)
    elif isinstance(get_sink(), NotebookSink):
        in_this_kernel.observe(frame.rank, frame)


class LiveTable:
    """One live table. Loops whose headers differ only in their numbers take turns on it."""

    def __init__(self, key: str) -> None:
        self.live = Live(key, self._draw)
        self.source: Callable[[], MetricFrame] | None = None
        self.stale = False
        #: The last loop of each kind that began here, its run, and its logger's name.
        self.trained: tuple[Loop, RunState, str | None] | None = None
        self.validated: tuple[Loop, RunState, str | None] | None = None
        self._run_ids: deque[str] = deque(maxlen=_RUNS_REMEMBERED)
        self._remote = kernel_remote()
        self._opened = perf_counter()

    @property
    def interval_s(self) -> float:
        """The time between frames. It grows to a second, which is often enough for a long run and cheaper."""
        return min(max((perf_counter() - self._opened) / 8, FRAME_INTERVAL_S), _LONGEST_INTERVAL_S)

    @staticmethod
    def key_for(header: str) -> str:
        return TABLE_PREFIX + re.sub(r"\d+", "#", header)

    @classmethod
    def of_this_cell(cls, key: str) -> "LiveTable":
        table: LiveTable | None = cell_state().get(key)
        if table is None:
            table = cell_state()[key] = cls(key)
        return table

    def set_source(self, source: Callable[[], MetricFrame]) -> None:
        """Draw ``source`` from now on, after sending any changes that the previous source had not sent."""
        if source != self.source and self.stale:
            self.live.refresh()
        self.source = source

    def _draw(self) -> MetricFrame:
        assert self.source is not None
        self.stale = False
        frame = self.source()
        if frame.run_id not in self._run_ids:
            self._run_ids.append(frame.run_id)
        frame.compare_with += tuple(each for each in self._run_ids if each != frame.run_id)
        if self._remote:
            frame.remote = self._remote
            in_this_kernel.observe(frame.rank, frame)
        return frame


def progress_line(progress: LoopProgress, meters: str, delimiter: str) -> str:
    """Return a loop's line for a log file. It has the same fields as that of DETR's logger."""
    device = device_in_use()
    fields = [
        progress.header,
        f"[{progress.position}]",
        f"eta: {format_duration(progress.eta_s)}" if progress.total is not None else "",
        f"eta of all epochs: {format_duration(left_s + progress.later_s)}"
        if progress.later_s and (left_s := progress.eta_s) is not None
        else "",
        meters,
        f"time: {format_duration(progress.step_s)}",
        f"data: {format_duration(progress.data_s)}",
        f"max {'resident' if device.type == 'cpu' else 'mem'}: {format_bytes(peak_bytes(device))}",
    ]
    return delimiter.join(filter(None, fields))


def total_line(progress: LoopProgress) -> str:
    """Return the line that ends a loop in a log file."""
    each = f"{format_duration(progress.step_s)} / it" if progress.done else "no steps"
    return f"{progress.header} Total time: {format_duration(progress.elapsed_s)} ({each})".lstrip()
