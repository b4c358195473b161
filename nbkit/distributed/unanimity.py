"""A shortcut past a collective, for when all ranks of one host arrive together and have the same to say.

They write it on a board in shared memory, which takes microseconds. Each has one word there, so that it is
never seen in part. A rank first says that it has come, and then whether it saw all come in time with the same
value. All read the same verdicts, so either all skip the collective or all make it. A long wait therefore
always happens in the collective, where a deadlock can be seen.
"""

import enum
import os
import time
from collections.abc import Callable
from typing import Any

_PATIENCE_S = 0.003
_LARGEST_VALUE = 7


class _Stage(enum.IntEnum):
    """The lowest two bits of a word. Above them are the value, the round, and the number of the call."""

    ARRIVED = 1
    AGREES = 2
    DECLINES = 3


class UnanimityBoard:
    """One rank's view of the shared words.

    ``words`` has one for each rank. ``check`` raises if a wait is to be given up.
    """

    def __init__(self, words: Any, rank: int, check: Callable[[], None]) -> None:
        self._words, self._rank, self._check = words, rank, check
        self._round = 0

    def begin_call(self, call: int) -> None:
        self._round = call % (1 << 25) << 32

    def is_unanimous(self, value: int) -> bool:
        self._round += 1
        said = self._round << 5 | min(value, _LARGEST_VALUE) << 2
        self._words[self._rank] = said | _Stage.ARRIVED
        agrees = value <= _LARGEST_VALUE and self._all_come_with(said)
        self._words[self._rank] = said | (_Stage.AGREES if agrees else _Stage.DECLINES)
        # All have come, so each verdict is on its way. One that is in a later round has found all agreeing.
        while agrees and said | _Stage.ARRIVED in (words := self._words.tolist()):
            self._check()
            os.sched_yield()
        return agrees and said | _Stage.DECLINES not in words

    def _all_come_with(self, said: int) -> bool:
        deadline = time.monotonic() + _PATIENCE_S
        while min(words := self._words.tolist()) >> 5 < self._round:
            if time.monotonic() > deadline:
                return False
            os.sched_yield()
        return all(word >> 2 == said >> 2 for word in words)


board: UnanimityBoard | None = None
"""Set on the ranks of a local group."""


def is_unanimous(value: int) -> bool:
    """Whether all ranks have just passed this small number. All must call it, and all get the same answer."""
    return board is not None and board.is_unanimous(value)
