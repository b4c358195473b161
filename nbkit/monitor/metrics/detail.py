"""Every logged value, kept so that a chart can be zoomed beyond the 512 points of a ``Curve``.

A tracker has a ``RecentValues``, whose ``Tail`` goes along with each frame. Where the frames arrive,
``Tail.keep`` adds what is new to that metric's ``_Series``, which writes it in blocks to one temporary file.
The file has a fixed greatest size, beyond which new blocks replace the oldest. So the values may have gaps,
and a chart falls back on the curve there. Nothing of this is stored in a pickle, a checkpoint or a snapshot.
"""

import atexit
import contextlib
import functools
import os
import tempfile
import threading
import uuid
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from nbkit.display.axes import Floats

_BLOCK_VALUES = 512
_BLOCK_BYTES = 3 * 8 * _BLOCK_VALUES
_MOST_BLOCKS = 512 * 2**20 // _BLOCK_BYTES
# A value is sent in this many frames, as one that is drawn may never be sent, or be replaced on its way.
_FRAMES_SENT_IN = 3
_MOST_IN_A_FRAME = 8192

_lock = threading.Lock()
_series: "weakref.WeakValueDictionary[str, _Series]" = weakref.WeakValueDictionary()
_blocks_written = 0


@dataclass(eq=False)
class Tail:
    """The latest of the ``count`` values of the series ``key``. The rows are steps, values and weights."""

    key: str
    count: int
    rows: Floats
    #: A series lives for as long as a record refers to it through this.
    _kept_in: "_Series | None" = field(default=None, repr=False)

    def keep(self) -> None:
        """Move the values that are new to their series. It may be called again."""
        with _lock:
            self._kept_in = self._kept_in or _series.setdefault(self.key, _Series())
            self._kept_in.extend(self.rows, self.count)
            self.rows = np.zeros((3, 0))

    def between(self, first: float, last: float) -> Floats:
        """Return the rows of the series' values from one step to another, as far as they have been kept."""
        self.keep()
        assert self._kept_in is not None
        with _lock:
            return self._kept_in.read(first, last, self.count)

    def __reduce__(self) -> tuple[type, tuple[str, int, Floats]]:
        return Tail, (self.key, self.count, self.rows)


class RecentValues:
    """The values that a tracker has received during its last few frames."""

    def __init__(self) -> None:
        self._key, self._count = uuid.uuid4().hex, 0
        self._sent: deque[Floats] = deque(maxlen=_FRAMES_SENT_IN)
        self._unsent: list[Floats] = []
        self._unsent_count = 0

    def add(self, steps: Floats, values: Floats, weights: Floats) -> None:
        if self._unsent_count >= _MOST_IN_A_FRAME:  # no frames are being drawn, as in a script
            self._sent.clear()
            self._unsent, self._unsent_count = [], 0
        self._unsent.append(np.array([steps, values, weights]))
        self._unsent_count += len(steps)
        self._count += len(steps)

    def tail(self) -> Tail:
        self._sent.append(np.concatenate([np.zeros((3, 0)), *self._unsent], axis=1))
        self._unsent, self._unsent_count = [], 0
        return Tail(self._key, self._count, np.concatenate(self._sent, axis=1))


class _Series:
    """One metric of one rank: blocks in the file, and in memory the values that do not yet fill one."""

    def __init__(self) -> None:
        self._count = 0
        self._rest = np.zeros((3, 0))
        #: Each block's number in the file, and its lowest and highest step.
        self._blocks: deque[tuple[int, float, float]] = deque(maxlen=_MOST_BLOCKS)

    def extend(self, rows: Floats, count: int) -> None:
        if count <= self._count:
            return
        rows = np.concatenate([self._rest, rows[:, self._count - count :]], axis=1)
        whole = rows.shape[1] - rows.shape[1] % _BLOCK_VALUES
        for start in range(0, whole, _BLOCK_VALUES):
            self._write(rows[:, start : start + _BLOCK_VALUES])
        self._count, self._rest = count, rows[:, whole:].copy()

    def read(self, first: float, last: float, count: int) -> Floats:
        """Return those of the first ``count`` values that lie between two steps."""
        self._forget_overwritten()
        blocks = [
            np.frombuffer(os.pread(_file().fileno(), _BLOCK_BYTES, _offset(number))).reshape(3, -1)
            for number, low, high in self._blocks
            if low <= last and high >= first
        ]
        # Later frames may have come since the one that is being drawn.
        rest = self._rest[:, : max(self._rest.shape[1] - (self._count - count), 0)]
        rows = np.concatenate([*blocks, rest], axis=1)
        return rows[:, (rows[0] >= first) & (rows[0] <= last)]

    def _write(self, block: Floats) -> None:
        global _blocks_written
        number, _blocks_written = _blocks_written, _blocks_written + 1
        with contextlib.suppress(OSError):  # a full disk costs only detail
            if os.pwrite(_file().fileno(), block.tobytes(), _offset(number)) == _BLOCK_BYTES:
                self._blocks.append((number, float(block[0].min()), float(block[0].max())))
        self._forget_overwritten()

    def _forget_overwritten(self) -> None:
        while self._blocks and self._blocks[0][0] < _blocks_written - _MOST_BLOCKS:
            self._blocks.popleft()


def _offset(number: int) -> int:
    return number % _MOST_BLOCKS * _BLOCK_BYTES


@functools.cache
def _file() -> IO[bytes]:
    """Return the file of all blocks. It has no name, so it ends with the process."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    atexit.register(file.close)
    return file
