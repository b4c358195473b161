"""The clock of one loop, and the live output that a cell's loops share."""

import re
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from nbkit.display import Live
from nbkit.display.live import cell_state
from nbkit.monitor.metrics.curve import Curve
from nbkit.monitor.metrics.frames import MetricFrame, Pass, Progress

PASSES_SHOWN = 5
_EPOCH = re.compile(r"epoch[\W_]*(\d+)[\d/\])\s]*", re.IGNORECASE)


def split_epoch(header: str) -> tuple[str, int | None]:
    """A header without its epoch number, and that number.

    >>> split_epoch("Epoch: [3]"), split_epoch("train epoch 2/10"), split_epoch("Test:")
    (('Epoch', 3), ('train epoch', 2), ('Test', None))
    """
    match = _EPOCH.search(header)
    if match:
        header = f"{header[: match.start() + len('epoch')]} {header[match.end() :]}"
    return header.strip(" :"), int(match[1]) if match else None


class Loop:
    """The progress and timing of one ``log_every``."""

    def __init__(self, header: str, total: int | None) -> None:
        self.header = header
        self.total = total
        self.done = 0
        self.data_s = 0.0
        self.started = perf_counter()
        self.ended: float | None = None
        self._marks = deque([(0, self.started, 0.0)], maxlen=20)

    def progress(self) -> Progress:
        """Times are means over the last 20 reports while the loop runs, and over all of it afterwards."""
        now = self.ended or perf_counter()
        if self.done > self._marks[-1][0]:
            self._marks.append((self.done, now, self.data_s))
        done, since, data_s = (0, self.started, 0.0) if self.ended else self._marks[0]
        steps = self.done - done
        return Progress(
            self.header,
            self.done,
            self.total,
            now - self.started,
            (now - since) / steps if steps else None,
            (self.data_s - data_s) / steps if steps else None,
            self.ended is not None,
        )


@dataclass
class Lineage:
    """What a logger inherits from the one that logged the previous epoch."""

    run_id: str
    step: int = 0
    curves: dict[str, Curve] = field(default_factory=dict)


class Branch:
    """Loads as a copy of a lineage under a new id, so that a rewound logger leaves the later curve alone."""

    def __init__(self, trunk: Lineage) -> None:
        self._trunk = trunk

    def __reduce__(self) -> tuple[Any, ...]:
        return _branch_of, (self._trunk,)


def _branch_of(trunk: Lineage) -> Lineage:
    return replace(trunk, run_id=uuid.uuid4().hex)


class LiveTable:
    """One live table. Loops whose headers differ only in their numbers take turns on it."""

    def __init__(self, key: str) -> None:
        self.passes: deque[Pass] = deque(maxlen=PASSES_SHOWN)
        self.live = Live(key, self._draw)
        self.source: Callable[[], MetricFrame] | None = None
        #: The name and number of the last epoch that ended here.
        self.epoch: tuple[str, int] | None = None
        self.stale = False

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

    def add_pass(self, header: str, sums: dict[str, tuple[float, float]]) -> None:
        self.passes.append(Pass(self.passes[-1].number + 1 if self.passes else 1, header, sums))

    def _draw(self) -> MetricFrame:
        assert self.source is not None
        self.stale = False
        frame = self.source()
        frame.passes = tuple(self.passes)
        return frame
