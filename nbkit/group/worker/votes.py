"""The vote before an optimizer step, in which a rank waits until its peers have come as far, or have failed.

A step is voted on if this rank has communicated since that optimizer's last step. Its peers are the members
of the process groups that it used. Each rank counts its steps on the board, and a waiting rank reads:

- A peer has reached the step, or has finished the call without it. It is no longer waited for.
- A peer has failed or was stopped before the step. Then no rank takes it, since all read the same board.
- A peer has gone on without the step, as when only rank 0 trains a probe. The vote then leaves that peer out
  for the rest of the call, also after a pause, and one line says so.

Unlike a collective, a vote pairs with nothing, so it cannot deadlock a program whose ranks differ.
"""

import os
import socket
import sys
import threading
import time
import zlib
from collections.abc import Collection, Mapping
from typing import Any

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch import instances, waits
from nbkit._torch.autograd import autograd_clock
from nbkit.display import rank_label
from nbkit.distributed import unanimity
from nbkit.group.protocol import board, stack_frames, tls
from nbkit.group.protocol.board import (
    ALL_STEPS,
    BLOCKED,
    STATUS,
    Ballot,
    Board,
    BoardAddress,
    CallStatus,
    Row,
    entry,
    value_of,
)
from nbkit.group.protocol.comm_log import CommLog, Status
from nbkit.group.protocol.messages import BoardUpdate, LateRows
from nbkit.group.protocol.sealed import SealedFile
from nbkit.group.protocol.wire import Channel
from nbkit.group.worker.comm_logger import CommLogger, TrafficCounts
from nbkit.parallel.adapter import all_adapters
from nbkit.parallel.models import is_piece
from nbkit.parallel.optimizers import parameters_in

PATIENCE_S = 60.0
"""How long a step waits for a peer that neither comes nor shows that it has gone on."""
FIRST_PATIENCE_S = 10.0
"""The same for a peer that has never stepped such an optimizer, and so may not have one."""
_SPIN_S = 0.01


class Votes:
    """One rank's part in the votes. Until it is connected to a board, every step passes."""

    def __init__(self, comm_logger: CommLogger) -> None:
        self._comm_logger, self._board = comm_logger, Board()
        self._call = 0
        self._absent: Collection[int] = ()
        self._traffic_at_last_step = WeakIdKeyDictionary()  # by optimizer
        self._traffic_at_last_vote: TrafficCounts = {}  # of any optimizer
        self._when_made = WeakIdKeyDictionary()  # by optimizer that has yet to step
        self._columns = WeakIdKeyDictionary()  # by optimizer
        self._said: set[str] = set()
        self._last_published: CommLog | None = None
        instances.on_new(Optimizer, self._note_new)

    def _note_new(self, optimizer: Optimizer) -> None:
        self._traffic_at_last_step[optimizer] = self._comm_logger.traffic()
        self._when_made[optimizer] = autograd_clock(), self._traffic_at_last_vote

    def after_reconnecting(self) -> None:
        """New connections count from zero, and could come to an old count just by chance."""
        traffic = self._traffic_at_last_vote = self._comm_logger.traffic()
        self._traffic_at_last_step.update(dict.fromkeys(list(self._traffic_at_last_step), traffic))
        self._when_made.clear()

    def has_new_traffic(self) -> bool:
        """Whether this rank has communicated since the last step of any optimizer began."""
        return self._comm_logger.traffic() != self._traffic_at_last_vote

    def connect(self, where: SealedFile | BoardAddress | None, rank: int) -> None:
        if isinstance(where, BoardAddress):
            try:
                self._board = _RemoteBoard(where, rank)
            except (EOFError, OSError) as error:
                self.warn_cannot_vote(f"this rank cannot reach port {where.port} of {where.host} ({error!r})")
        elif where and where.descriptor is not None:
            self._board = shared = board.SharedBoard(where.descriptor, where.size, rank)
            unanimity.board = unanimity.UnanimityBoard(
                shared.words[board.FSDP_VOTE :: board.COLUMNS], rank, waits.refuse_if_released
            )

    def begin_call(self, call: int, absent: Collection[int]) -> None:
        self._call, self._absent = call, absent
        if unanimity.board:
            unanimity.board.begin_call(call)

    def end_call(self, error: BaseException | None) -> None:
        is_stop = isinstance(error, KeyboardInterrupt)
        status = (
            CallStatus.FINISHED if error is None else CallStatus.STOPPED if is_stop else CallStatus.FAILED
        )
        self._board.own_row[STATUS] = entry(self._call, status)
        self._board.publish()

    def publish_status(self, status: Status, *, is_held: bool) -> None:
        """From the control thread, whenever the owner asks for the status: tell peers where this rank is."""
        row, comm_log = self._board.own_row, status.comm_log
        # Whether a collective waits for a voting peer shows in the counts. It may just be a slow one.
        in_transfer = status.blocked_in and comm_log.last and comm_log.last[1] != "collective"
        is_blocked = (in_transfer or status.waits_in_store or is_held) and comm_log == self._last_published
        row[BLOCKED] = entry(self._call, value_of(row[BLOCKED], self._call) + 1 if is_blocked else 0)
        self._last_published = comm_log
        for column, word in self._collective_counts().items():
            row[column] = word
        self._board.publish()

    def peers_of(self, optimizer: Optimizer) -> frozenset[int]:
        """The ranks with which this one has communicated, since it was last asked about this optimizer."""
        traffic = self._comm_logger.traffic()
        before = self._traffic_at_last_step.get(optimizer, traffic)
        if (made := self._when_made.pop(optimizer, None)) and made[0] == autograd_clock():
            before = made[1]  # no forward pass has followed its making, so its gradients are older than it
        self._traffic_at_last_step[optimizer] = self._traffic_at_last_vote = traffic
        used = {
            members
            for name, (members, count) in traffic.items()
            if count != before.get(name, (members, 0))[1]
        }
        # Over two dimensions of a mesh, the peers of a peer count too.
        return frozenset(range(int(os.environ["WORLD_SIZE"])) if len(used) > 1 else next(iter(used), ()))

    def cast(self, optimizer: Optimizer, left_out: dict[int, set[int]]) -> bool:
        """Raise unless the step is to be taken. Returns whether any peers had a say.

        ``left_out`` has the peers that are no longer waited for, by the board's column. The vote adds to it.
        """
        column, peers = self._column_of(optimizer), self.peers_of(optimizer)
        count, total = self._count(column, 1)
        self._board.own_row[BLOCKED] = 0
        if len(peers) < 2:
            return False
        not_awaited = left_out.setdefault(column, set())
        ballot = Ballot(self._call, column, count, total, peers.difference(self._absent, not_awaited))
        try:
            self._wait(ballot, type(optimizer).__name__, not_awaited)
        except (EOFError, OSError) as error:
            self._board = Board()
            self.warn_cannot_vote(f"this rank has lost its link to the host of rank 0 ({error!r})")
        except BaseException:
            self._count(column, -1)
            raise
        return True

    def warn_cannot_vote(self, reason: str) -> None:
        """Say once that some steps are not voted on."""
        if reason not in self._said:
            self._said.add(reason)
            _say(f"the ranks cannot vote before a step, as {reason}.")

    def _column_of(self, optimizer: Optimizer) -> int:
        """The same on all ranks for the optimizers of one model, whether that is replicated or sharded."""
        if (column := self._columns.get(optimizer)) is None:
            weights = parameters_in(optimizer)
            shapes = (
                []
                if _differ_by_rank(weights)
                else [tuple(each.shape) for each in weights if not is_lazy(each)]
            )
            kind = zlib.crc32(f"{type(optimizer).__name__} {len(weights)} {shapes}".encode())
            column = self._columns[optimizer] = board.STEP_COLUMNS[kind % len(board.STEP_COLUMNS)]
        return int(column)

    def _count(self, column: int, change: int) -> tuple[int, int]:
        row, call = self._board.own_row, self._call
        counts = value_of(row[column], call) + change, value_of(row[ALL_STEPS], call) + change
        row[column], row[ALL_STEPS] = entry(call, counts[0]), entry(call, counts[1])
        return counts

    def _wait(self, ballot: Ballot, name: str, left_out: set[int]) -> None:
        began = time.monotonic()
        blocked_before: dict[int, int] = {}  # by peer, the polls that found it blocked before this wait
        while True:
            is_released = waits.is_released()  # read first, so that the board has the last word
            if not (late := self._late_peers(ballot, left_out)):
                return
            statuses = {value_of(row[STATUS], ballot.call) for row in late.values()}
            if CallStatus.FAILED in statuses:
                raise RuntimeError(waits.RELEASED)
            if is_released or CallStatus.STOPPED in statuses:
                raise KeyboardInterrupt
            if (now := time.monotonic()) < began + _SPIN_S:
                time.sleep(0)
                continue
            gone = set()
            for peer, row in late.items():
                blocked = value_of(row[BLOCKED], ballot.call)
                blocked_before[peer] = min(blocked, blocked_before.get(peer, blocked))
                if blocked - blocked_before[peer] > 1 or _has_gone_on(
                    ballot, row, self._leads(row), now - began
                ):
                    gone.add(peer)
            if gone:
                left_out |= gone
                ballot = ballot._replace(peers=ballot.peers - gone)
                place = stack_frames.place(stack_frames.own_stack())
                _say(
                    f"{rank_label(gone)} did not join this {name} step{place and f' ({place})'}, so it no "
                    f"longer waits for {'them' if len(gone) > 1 else 'that rank'}."
                )
            time.sleep(0.002)

    def _late_peers(self, ballot: Ballot, left_out: set[int]) -> dict[int, Row]:
        late = self._board.late_rows(ballot)
        finished = {
            peer for peer, row in late.items() if value_of(row[STATUS], ballot.call) == CallStatus.FINISHED
        }
        left_out |= finished
        return {peer: row for peer, row in late.items() if peer not in finished}

    def _collective_counts(self) -> dict[int, int]:
        """This rank's counts of collectives, tagged by group and call so that only like ones are close."""
        words = {}
        for name, group_log in self._comm_logger.comm_log().groups.items():
            column = board.COLLECTIVE_COLUMNS[zlib.crc32(name.encode()) % len(board.COLLECTIVE_COLUMNS)]
            words[column] = entry(zlib.crc32(f"{name} {self._call}".encode()) >> 1, group_log.count)
        return words

    def _leads(self, row: Row) -> list[int]:
        """By how many collectives a peer was ahead when it last showed them, in each group that we share."""
        leads = (row[column] - word for column, word in self._collective_counts().items())
        return [lead for lead in leads if abs(lead) < 1 << 31]


def _has_gone_on(ballot: Ballot, row: Row, leads: list[int], idle_s: float) -> bool:
    """Whether a late peer is not going to reach this step."""
    has_own_pace = (
        bool(leads) and min(leads) >= 0 and 0 < value_of(row[ballot.column], ballot.call) < ballot.number - 1
    )
    patience = PATIENCE_S if row[ballot.column] else FIRST_PATIENCE_S
    return has_own_pace or max(leads, default=0) > 0 or idle_s > patience


def _differ_by_rank(weights: list[Any]) -> bool:
    """Whether other ranks hold other shapes in place of these, as flat shards or as a pipeline's stages."""
    stages = [module for adapter in all_adapters() for _, module in adapter.all_stages()]
    in_stages = {id(each) for module in stages for each in module.parameters()}
    return any(id(each) in in_stages or is_piece(each) for each in weights)


def _say(text: str) -> None:
    print(f"nbkit: {text} A fault there could leave the ranks a step apart.", file=sys.stderr)


class _RemoteBoard(Board):
    """The board that the relay of rank 0 keeps. A vote takes one round trip."""

    def __init__(self, where: BoardAddress, rank: int) -> None:
        super().__init__()
        connection = socket.create_connection((where.host, where.port), tls.HANDSHAKE_S)
        secured = where.identity.secure(connection, as_server=False)
        secured.settimeout(tls.SILENCE_S)
        self._channel, self._rank = Channel[LateRows](secured), rank
        self._in_order = threading.Lock()
        self.late_rows(Ballot(0, 0, 0, 0, frozenset()))  # replaces the row of an earlier rank of this number

    def publish(self) -> None:
        self._send_row(None)

    def late_rows(self, ballot: Ballot) -> Mapping[int, Row]:
        self._send_row(tuple(ballot))
        return self._channel.receive().rows

    def _send_row(self, ballot: tuple[Any, ...] | None) -> None:
        """The control thread sends too. Its older copy, arriving last, would take back a step's vote."""
        with self._in_order:
            self._channel.send(BoardUpdate(self._rank, self.own_row.tobytes(), ballot))
