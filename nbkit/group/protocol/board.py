"""The board on which the ranks vote before an optimizer step: one row of integers for each rank.

A rank writes only its own row, and reads the others'. A local group's board is in shared memory. Under a
launcher, the relay of rank 0 keeps it, in ``hosts/board_server.py``. ``worker/votes.py`` has the rules.
"""

import array
import enum
import mmap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbkit.group.protocol import sealed, tls

Row = Sequence[int]

STATUS, BLOCKED, FSDP_VOTE, ALL_STEPS = range(4)
"""``BLOCKED`` counts the owner's polls in a row that have found the rank in one and the same wait."""
STEP_COLUMNS = range(4, 32)
"""The steps of each kind of optimizer, chosen by a hash."""
COLLECTIVE_COLUMNS = range(32, 64)
"""The collectives in each process group, chosen by a hash."""
COLUMNS = COLLECTIVE_COLUMNS.stop


class CallStatus(enum.IntEnum):
    """How a rank's current call stands."""

    RUNNING = 0
    FINISHED = 1
    FAILED = 2
    STOPPED = 3


def entry(call: int, value: int) -> int:
    """A value with the number of its call, in one word, so that it is never seen in part or out of date."""
    return call << 32 | value


def value_of(word: int, call: int) -> int:
    """The value in an ``entry``, or 0 if it is from another call."""
    return word & 0xFFFFFFFF if word >> 32 == call else 0


class Ballot(NamedTuple):
    """A step that waits for its ``peers``. ``number`` counts those of its kind, and ``total`` all."""

    call: int
    column: int
    number: int
    total: int
    peers: frozenset[int]

    def is_reached_by(self, row: Row) -> bool:
        """A peer that has no optimizer of this kind, as a pipeline's other stage, counts all its steps."""
        if count := value_of(row[self.column], self.call):
            return count >= self.number
        return value_of(row[ALL_STEPS], self.call) >= self.total


class BoardAddress(NamedTuple):
    """Where the board of a launched group is kept."""

    host: str
    port: int
    identity: tls.Identity


def new_shared_board(size: int) -> sealed.SealedFile:
    """The memory for a local group's board. It travels as a sealed file does, but stays open to writing."""
    return sealed.SealedFile.empty("votes", 8 * COLUMNS * size)


class Board:
    """One rank's view of the board. This class has no other rows, as before the ranks are connected."""

    def __init__(self) -> None:
        self.own_row = memoryview(array.array("q", [0] * COLUMNS))

    def publish(self) -> None:
        """Let the other ranks see what has been written to ``own_row``."""

    def late_rows(self, ballot: Ballot) -> Mapping[int, Row]:
        """Publish, and return the rows of the peers that have not reached a step. It may wait a moment."""
        return {}


class SharedBoard(Board):
    """The board in shared memory, where a vote takes microseconds."""

    def __init__(self, descriptor: int, size: int, rank: int) -> None:
        self.words = memoryview(mmap.mmap(descriptor, size)).cast("q")
        self._rows = [self.words[start : start + COLUMNS] for start in range(0, len(self.words), COLUMNS)]
        self.own_row = self._rows[rank]

    def late_rows(self, ballot: Ballot) -> Mapping[int, Row]:
        # A copy begins with the status. So a peer that is seen to have failed is seen with all of its steps.
        rows = {peer: self._rows[peer].tolist() for peer in ballot.peers}
        return {peer: row for peer, row in rows.items() if not ballot.is_reached_by(row)}
