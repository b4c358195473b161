"""The vote before an optimizer step, in which a rank waits until its peers have come as far, or have failed.

The ranks of a local group write where they are on a board in shared memory. That takes microseconds, and
unlike a collective it pairs with nothing, so an optimizer that only some ranks step still works. A rank
either arrives at a step or fails before it, so all who read the board reach one verdict.
"""

import enum
import mmap
import time
import zlib
from collections.abc import Callable, Collection
from typing import Any

from nbkit._torch.waits import RELEASED
from nbkit.distributed import unanimity
from nbkit.group.protocol.ledger import Ledger, Status
from nbkit.group.protocol.sealed import SealedFile
from nbkit.group.protocol.votes import WORDS_PER_RANK

_PATIENCE_S = 60.0  # for a peer that neither comes, fails nor communicates
_SPIN_S = 0.01
_PLACE, _BLOCKED, _BALLOT, _COUNTS = range(4)  # a rank's words; the counts are of collectives, by group


class _State(enum.IntEnum):
    """The lowest two bits of a rank's place. Above them are its steps, and then the number of its call."""

    RUNNING = 0
    ABSTAINS = 1
    FAILED = 2
    STOPPED = 3


class Votes:
    """One rank's part. Until it has a board, it lets every step pass."""

    def __init__(self, ledger: Callable[[], Ledger], is_released: Callable[[], bool]) -> None:
        self._ledger, self._is_released = ledger, is_released
        self._board: Any = None
        self._own = self._call = self._steps = 0
        self._absent: Collection[int] = ()
        self._state = _State.ABSTAINS

    def open(self, board: SealedFile | None, rank: int) -> None:
        if board and board.descriptor is not None:
            self._board = memoryview(mmap.mmap(board.descriptor, board.size)).cast("q")
            self._own = rank * WORDS_PER_RANK
            unanimity.board = unanimity.Board(self._board[_BALLOT::WORDS_PER_RANK], rank, self._check_release)

    def _check_release(self) -> None:
        if self._is_released():
            raise RuntimeError(RELEASED)

    def begin_call(self, call: int, absent: Collection[int]) -> None:
        self._call, self._steps, self._absent = call, 0, absent
        self._post(_State.RUNNING)
        if unanimity.board:
            unanimity.board.begin_call(call)

    def end_call(self, error: BaseException | None) -> None:
        stopped = isinstance(error, KeyboardInterrupt)
        self._post(_State.ABSTAINS if error is None else _State.STOPPED if stopped else _State.FAILED)

    def show(self, status: Status, *, held: bool) -> None:
        """From the control thread, whenever the owner asks. It tells a waiting peer that we have gone on."""
        if self._board is not None:
            blocked = status.blocked_in or status.waits_in_store or held
            self._board[self._own + _BLOCKED] = self._board[self._own + _BLOCKED] + 1 if blocked else 0
            for name, account in status.ledger.accounts.items():
                self._board[self._own + _slot(name)] = self._stamp(name, account.count)

    def cast(self, peers: Collection[int]) -> None:
        """Return if the step is to be taken, and otherwise raise."""
        if self._board is None or self._state is not _State.RUNNING or not peers:
            return
        self._steps += 1
        self._post(_State.RUNNING)
        began = time.monotonic()
        while True:
            released = self._is_released()  # read first, so that the board gets the last word
            if not (late := self._late(peers)):
                return
            if released or any(late.values()):
                self._steps -= 1
                raise RuntimeError(RELEASED) if _State.FAILED in late.values() else KeyboardInterrupt()
            waited = time.monotonic() - began
            if waited > _PATIENCE_S or (waited > _SPIN_S and self._have_gone_on(late)):
                return self._post(_State.ABSTAINS)  # they do not step as we do, for the rest of this call
            time.sleep(0 if waited < _SPIN_S else 0.002)

    def _late(self, peers: Collection[int]) -> dict[int, int]:
        """The state of each peer in this call that has yet to come as far."""
        places = {
            peer: self._board[peer * WORDS_PER_RANK + _PLACE] for peer in peers if peer not in self._absent
        }
        here = self._place(_State.RUNNING)
        states = {
            peer: place & 3 if place >> 34 == self._call else _State.RUNNING  # it has yet to begin the call
            for peer, place in places.items()
            if place < here
        }
        return {peer: state for peer, state in states.items() if state != _State.ABSTAINS}

    def _have_gone_on(self, peers: Collection[int]) -> bool:
        """Whether one waits in communication, or has begun a collective that we have not."""
        counts = [(_slot(n), self._stamp(n, each.count)) for n, each in self._ledger().accounts.items()]
        for start in (peer * WORDS_PER_RANK for peer in peers):
            theirs = self._board[start : start + WORDS_PER_RANK]
            if theirs[_BLOCKED] > 1 or any(0 < theirs[slot] - ours < 1 << 20 for slot, ours in counts):
                return True
        return False

    def _stamp(self, group: str, count: int) -> int:
        """Counts of different groups or calls lie far apart."""
        return (zlib.crc32(f"{group} {self._call}".encode()) >> 1 << 32) + count

    def _place(self, state: _State) -> int:
        return self._call << 34 | self._steps << 2 | state

    def _post(self, state: _State) -> None:
        self._state = state
        if self._board is not None:
            self._board[self._own + _BLOCKED] = 0
            self._board[self._own + _PLACE] = self._place(state)  # one word, so that it is never seen in part


def _slot(group: str) -> int:
    return _COUNTS + zlib.crc32(group.encode()) % (WORDS_PER_RANK - _COUNTS)
