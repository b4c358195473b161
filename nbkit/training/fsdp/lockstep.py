"""Keeping FSDP's collectives paired when the ranks take different ways through a model."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist

from nbkit._torch.autograd import unseen
from nbkit._torch.remade_groups import host_group
from nbkit.distributed import get_rank, get_world_size
from nbkit.distributed.addresses import let_gloo_cross_hosts
from nbkit.distributed.unanimity import is_unanimous

_MAX_PATIENCE = 64
# A ballot is a set of bits. These come first, then a gather and a reduction for each unit, and then a bit
# for each parameter.
_FORWARD, _BACKWARD, _UNEVEN = 1, 2, 4
_HEADER = 3


class Turn(NamedTuple):
    """One collective: a gather of a unit's weights, or a reduction of the gradients at some positions."""

    unit: int
    gradients: tuple[int, ...] = ()


@dataclass
class _Habit:
    """The last pass, and how often in a row all ranks have made that same one."""

    turns: list[Turn] = field(default_factory=list)
    repeats: int = 0
    patience: int = 1

    @property
    def plan(self) -> list[Turn]:
        return self.turns if self.repeats >= self.patience else []

    def learn(self, turns: list[Turn], uneven: bool) -> None:
        repeated = not uneven and turns == self.turns
        if self.plan and not repeated:
            # A wrong plan wastes its collectives, so wait longer before trusting the next.
            self.patience = min(2 * self.patience, _MAX_PATIENCE)
        self.turns, self.repeats = turns, self.repeats + 1 if repeated else 0


class Lockstep:
    """The order of the collectives in one direction, forward or backward.

    Before each collective the ranks vote, and those that do not need it ``serve`` it. Once all have made the
    same pass twice, they follow it as a plan without voting. A rank that leaves the plan serves the rest of
    it, so a pass always consists of the whole plan and then votes, of which the last says that all are done.
    """

    def __init__(
        self,
        groups: Sequence[dist.ProcessGroup],
        sizes: Sequence[int],
        serve: Callable[[Turn], None],
        *,
        backward: bool,
    ) -> None:
        let_gloo_cross_hosts()
        self._groups = list(map(host_group, groups))  # a ballot on a GPU would make the host wait for it
        self._spans_all_ranks = [group.size() for group in groups] == [get_world_size()]
        self._serve, self._backward = serve, backward
        self._units = len(sizes)
        self._starts = list(accumulate(sizes, initial=_HEADER + 2 * len(sizes)))
        self._habits: dict[Hashable, _Habit] = {}
        self.begin()

    def begin(self, kind: Hashable = None) -> None:
        """Start a pass. Each ``kind``, which all ranks must agree on, has a plan of its own."""
        self._habit = self._habits.setdefault(kind, _Habit())
        self._plan = self._habit.plan
        self._turns: list[Turn] = []
        self._uneven = False

    def forget(self) -> None:
        """Drop the plans. All ranks must, after a fault that may have let only some of them learn."""
        self._habits.clear()
        self.begin()

    def wait_for(self, wanted: Turn) -> Turn:
        """Serve other ranks until it is this turn. The one returned may have more gradients in it."""
        done = len(self._turns)
        if done < len(self._plan) and self._plan[done] == wanted:
            self._turns.append(wanted)
            return wanted
        self._serve_plan()
        while (turn := self._vote(wanted)[0]) is not None and self._flag(turn) != self._flag(wanted):
            self._serve_turn(turn)
        assert turn is not None
        self._turns.append(turn)
        self._uneven |= turn != wanted
        return turn

    def mark_uneven(self) -> None:
        """Have ``finish`` say so on all ranks."""
        self._uneven = True

    def finish(self) -> bool:
        """Serve other ranks until all are done, and say whether any needed what another did not."""
        self._serve_plan()
        turn, uneven = self._vote(None)
        while turn is not None:
            self._serve_turn(turn)
            turn, uneven = self._vote(None)
        self._habit.learn(self._turns, uneven)
        return uneven

    def on_any_rank(self, bits: int) -> int:
        """The bits that any rank has set. There may be as many as a ballot has."""
        size = self._starts[-1] // 8 + 1
        with unseen():
            for group in self._groups:
                # Gloo can end a process whose all_reduce meets one of another size. This is a kind of
                # collective that a rank which is elsewhere, by mistake, is unlikely to be in.
                sent = bytearray(bits.to_bytes(size) * group.size())
                received = bytearray(len(sent))
                output, own = (torch.frombuffer(each, dtype=torch.uint8) for each in (received, sent))
                dist.all_to_all_single(output, own, group=group)
                for start in range(0, len(received), size):
                    bits |= int.from_bytes(received[start : start + size])
        return bits

    def _serve_plan(self) -> None:
        for turn in self._plan[len(self._turns) :]:
            self._serve_turn(turn)

    def _serve_turn(self, turn: Turn) -> None:
        self._uneven = True
        self._turns.append(turn)
        self._serve(turn)

    def _flag(self, turn: Turn) -> int:
        """Where a turn is on the ballot. The first one wins, which lets a rank that is behind catch up."""
        place = self._units - 1 - turn.unit if self._backward else turn.unit
        return _HEADER + 2 * place + bool(turn.gradients)

    def _vote(self, wanted: Turn | None) -> tuple[Turn | None, bool]:
        ballot = (_BACKWARD if self._backward else _FORWARD) | (_UNEVEN if self._uneven else 0)
        if wanted is not None:
            ballot |= 1 << self._flag(wanted)
            ballot |= sum(1 << position for position in wanted.gradients) << self._starts[wanted.unit]
        result = ballot if self._spans_all_ranks and is_unanimous(ballot) else self.on_any_rank(ballot)
        if result & _FORWARD and result & _BACKWARD:
            here, there = ("backward", "forward") if self._backward else ("forward", "backward")
            raise RuntimeError(
                f"Rank {get_rank()} is in a {here} pass of a sharded model while another is in a {there} "
                "pass. Every rank must call the model, and backward, equally often. Move what differs by "
                "rank into forward, or into a method that is named in wrap_fsdp(methods=...)."
            )
        uneven = bool(result & _UNEVEN)
        if not result >> _HEADER:
            return None, uneven
        place, reduces = divmod(next(_set_bits(result, _HEADER, self._starts[0])), 2)
        unit = self._units - 1 - place if self._backward else place
        gradients = _set_bits(result, self._starts[unit], self._starts[unit + 1]) if reduces else ()
        return Turn(unit, tuple(gradients)), uneven


def _set_bits(bits: int, start: int, end: int) -> Iterator[int]:
    """Which bits of a range are set, counted from its start."""
    return (place - start for place in range(start, end) if bits >> place & 1)
