"""The clock of one loop, and the live output that a cell's loops share."""

import math
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter

from nbkit.display import Live, get_sink
from nbkit.display.answering import is_overdue
from nbkit.display.live import FRAME_INTERVAL_S, answer_page, at_cell_end, cell_state
from nbkit.display.notebook import NotebookSink
from nbkit.monitor.metrics.frames import MetricFrame, in_this_kernel
from nbkit.monitor.metrics.lineage import Lineage
from nbkit.monitor.metrics.record import Pass, Progress
from nbkit.monitor.metrics.track import Share, Track

_RUNS_COMPARED = 7
_LONGEST_INTERVAL_S = 1.0


class Loop:
    """The progress, timing and sums of one ``log_every``."""

    #: Its name if it is a validation loop, which has ``tracks`` of its own.
    validation: str | None = None
    tracks: dict[str, Track] | None = None
    number = 0
    is_loggers_first = False
    epochs_left: int | None = None
    #: The time between the last epoch and this one, such as for validation.
    between_s = 0.0
    result: Pass | None = None

    def __init__(self, header: str, total: int | None) -> None:
        self.header = header
        self.total = total
        self.done = 0
        self.data_s = 0.0
        self.started = perf_counter()
        self.ended: float | None = None
        self._shares: dict[Track, Share] = {}
        self._marks = deque([(0, self.started, 0.0)], maxlen=20)

    def progress(self) -> Progress:
        """Times are means over the last 20 reports while the loop runs, and over all of it afterwards."""
        now = self.ended or perf_counter()
        if self.done > self._marks[-1][0]:
            self._marks.append((self.done, now, self.data_s))
        done, since, data_s = (0, self.started, 0.0) if self.ended else self._marks[0]
        steps = self.done - done
        step_s = (now - since) / steps if steps else None
        later_s = None
        if self.epochs_left is not None and self.total is not None and step_s is not None:
            later_s = self.epochs_left * (self.total * step_s + self.between_s)
        return Progress(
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
        """Keep a pause out of the pace, and so out of the time left."""
        self.started += seconds
        self._marks = deque([(done, at + seconds, data_s) for done, at, data_s in self._marks], maxlen=20)

    def begin(self, run_tracks: Mapping[str, Track]) -> None:
        """Note what the run's tracks get from now on. One that begins later is this loop's altogether."""
        for track in run_tracks.values():
            track.shares.append(self._shares.setdefault(track, Share()))

    def so_far(self, run_tracks: Mapping[str, Track]) -> Pass:
        if self.result:
            return self.result
        tracks = run_tracks if self.tracks is None else self.tracks
        parts: dict[str, Share | Track] = {name: self._shares.get(t, t) for name, t in tracks.items()}
        sums = {
            name: (part.samples, part.total if math.isfinite(part.total) else math.nan)
            for name, part in parts.items()
            if part.samples
        }
        return Pass(self.number, self.header, sums, self.validation, self.progress().stopped_early)

    def end(self, run_tracks: Mapping[str, Track]) -> Pass:
        self.ended = perf_counter()
        self.result = self.so_far(run_tracks)
        while self._shares:
            track, share = self._shares.popitem()
            track.shares.remove(share)
        return self.result


def running_loops() -> list[Loop]:
    """The loops of any logger that have begun in this cell and not ended, the innermost last."""
    loops: list[Loop] = cell_state().setdefault("metrics/loops", [])
    return loops


class KernelRemote:
    """The buttons of a loop that runs in the kernel itself."""

    def __init__(self) -> None:
        self.running, self.paused, self._stopping = True, False, False

    def stop(self) -> None:
        self._stopping = True

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False

    def end(self) -> None:
        self.running = self.paused = self._stopping = False

    def obey(self) -> None:
        """Call where the loop may be held."""
        if is_overdue():
            answer_page()
        while self.paused and not self._stopping:
            time.sleep(0.05)
            answer_page()
        if self._stopping:
            self.paused = self._stopping = False
            raise KeyboardInterrupt


def kernel_remote() -> KernelRemote | None:
    """This cell's, unless it runs on a rank or in a script."""
    remote: KernelRemote | None = cell_state().get("metrics/remote")
    if remote is None and isinstance(get_sink(), NotebookSink):
        remote = cell_state()["metrics/remote"] = KernelRemote()
        at_cell_end(remote.end)
    return remote


class LiveTable:
    """One live table. Loops whose headers differ only in their numbers take turns on it."""

    def __init__(self, key: str) -> None:
        self.live = Live(key, self._draw)
        self.source: Callable[[], MetricFrame] | None = None
        self.stale = False
        #: The last loop of each kind that began here, its run, and its logger's name.
        self.trained: tuple[Loop, Lineage, str | None] | None = None
        self.validated: tuple[Loop, Lineage, str | None] | None = None
        self._run_ids: deque[str] = deque(maxlen=_RUNS_COMPARED + 1)
        self._remote = kernel_remote()
        self._opened = perf_counter()

    @property
    def interval_s(self) -> float:
        """Brisk at first. Once a second is lively enough for a long run, and costs it less."""
        return min(max((perf_counter() - self._opened) / 8, FRAME_INTERVAL_S), _LONGEST_INTERVAL_S)

    @staticmethod
    def key_for(header: str) -> str:
        return "metrics:" + re.sub(r"\d+", "#", header)

    @classmethod
    def of_this_cell(cls, key: str) -> "LiveTable":
        table: LiveTable | None = cell_state().get(key)
        if table is None:
            table = cell_state()[key] = cls(key)
        return table

    def give_to(self, source: Callable[[], MetricFrame]) -> None:
        """Draw ``source`` from now on, after sending what the previous one had not yet sent."""
        if source != self.source and self.stale:
            self.live.refresh()
        self.source = source

    def _draw(self) -> MetricFrame:
        assert self.source is not None
        self.stale = False
        frame = self.source()
        if frame.run_id not in self._run_ids:
            self._run_ids.append(frame.run_id)
        frame.beside += tuple(each for each in self._run_ids if each != frame.run_id)
        if self._remote:
            frame.remote = self._remote
            in_this_kernel.observe(frame.rank, frame)
        return frame
