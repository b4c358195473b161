"""Keeping FSDP's collectives paired when the ranks take different paths through a model.

Before each gather or reduction, the ranks vote on which comes next. A rank that does not need the winner
*serves* it: it supplies its shard to a gather, or zeros to a reduction. A last vote says that all are done.

Once all ranks have made the same pass twice, they follow it as a *plan*, without voting. A rank that departs
from the plan first serves the rest of it. So a pass is always the whole plan, followed by votes.
"""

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
# A vote is a set of bits, and the result is their union over the ranks. These header bits come first, then a
# gather bit and a reduction bit for each unit, and then a bit for each parameter's gradient.
_FORWARD, _BACKWARD, _UNEVEN = 1, 2, 4
_HEADER = 3


class UnitCollective(NamedTuple):
    """A gather of a unit's weights or, if ``gradients`` lists parameters by position, their reduction."""

    unit: int
    gradients: tuple[int, ...] = ()


@dataclass
class _PassHistory:
    """The collectives of the last pass, which become the plan after ``patience`` repeats on all ranks."""

    ops: list[UnitCollective] = field(default_factory=list)
    repeats: int = 0
    patience: int = 1

    @property
    def plan(self) -> list[UnitCollective]:
        return self.ops if self.repeats >= self.patience else []

    def learn(self, ops: list[UnitCollective], uneven: bool) -> None:
        repeated = not uneven and ops == self.ops
        if self.plan and not repeated:
            # A wrong plan wastes its collectives, so wait longer before trusting the next.
            self.patience = min(2 * self.patience, _MAX_PATIENCE)
        self.ops, self.repeats = ops, self.repeats + 1 if repeated else 0


class CollectiveOrder:
    """Agrees with the other ranks on the order of the collectives in one direction, forward or backward.

    Args:
        groups: Process groups that together reach all ranks that take part.
        sizes: The number of parameters in each unit.
        serve: Takes part in a collective that only other ranks need.
        backward: Whether the units run in reverse order.
    """

    def __init__(
        self,
        groups: Sequence[dist.ProcessGroup],
        sizes: Sequence[int],
        serve: Callable[[UnitCollective], None],
        *,
        backward: bool,
    ) -> None:
        let_gloo_cross_hosts()
        self._groups = list(map(host_group, groups))  # a vote on a GPU would make the host wait for it
        self._spans_all_ranks = [group.size() for group in groups] == [get_world_size()]
        self._serve, self._backward = serve, backward
        self._units = len(sizes)
        self._starts = list(accumulate(sizes, initial=_HEADER + 2 * len(sizes)))
        self._histories: dict[Hashable, _PassHistory] = {}
        self.begin()

    def begin(self, kind: Hashable = None) -> None:
        """Start a pass. Each ``kind``, which all ranks must agree on, has a plan of its own."""
        self._history = self._histories.setdefault(kind, _PassHistory())
        self._plan = self._history.plan
        self._issued: list[UnitCollective] = []
        self._uneven = False

    def forget(self) -> None:
        """Drop the plans. All ranks must call it after a fault, since their plans may now differ."""
        self._histories.clear()
        self.begin()

    def wait_for(self, wanted: UnitCollective) -> UnitCollective:
        """Serve other ranks until ``wanted`` is next. Return it with any gradients that other ranks added."""
        done = len(self._issued)
        if done < len(self._plan) and self._plan[done] == wanted:
            self._issued.append(wanted)
            return wanted
        self._serve_plan()
        while (op := self._vote(wanted)[0]) is not None and self._flag(op) != self._flag(wanted):
            self._serve_one(op)
        assert op is not None
        self._issued.append(op)
        self._uneven |= op != wanted
        return op

    def mark_uneven(self) -> None:
        """Make ``finish`` report on all ranks that they did not all need the same collectives."""
        self._uneven = True

    def finish(self) -> bool:
        """Serve other ranks until all are done. Return whether the ranks needed different collectives."""
        self._serve_plan()
        op, uneven = self._vote(None)
        while op is not None:
            self._serve_one(op)
            op, uneven = self._vote(None)
        self._history.learn(self._issued, uneven)
        return uneven

    def on_any_rank(self, bits: int) -> int:
        """Return the union of all ranks' ``bits``, which may be as long as a vote."""
        size = self._starts[-1] // 8 + 1
        with unseen():
            for group in self._groups:
                # This is an all_to_all, since gloo can kill a process whose all_reduce meets one of another
                # size. A rank that is elsewhere by mistake is unlikely to be in an all_to_all.
                sent = bytearray(bits.to_bytes(size) * group.size())
                received = bytearray(len(sent))
                output, own = (torch.frombuffer(each, dtype=torch.uint8) for each in (received, sent))
                dist.all_to_all_single(output, own, group=group)
                for start in range(0, len(received), size):
                    bits |= int.from_bytes(received[start : start + size])
        return bits

    def _serve_plan(self) -> None:
        for op in self._plan[len(self._issued) :]:
            self._serve_one(op)

    def _serve_one(self, op: UnitCollective) -> None:
        self._uneven = True
        self._issued.append(op)
        self._serve(op)

    def _flag(self, op: UnitCollective) -> int:
        """Return a collective's bit in a vote. The lowest bit wins, so a rank that is behind catches up."""
        place = self._units - 1 - op.unit if self._backward else op.unit
        return _HEADER + 2 * place + bool(op.gradients)

    def _vote(self, wanted: UnitCollective | None) -> tuple[UnitCollective | None, bool]:
        """Vote once. Return the winner, or None if all ranks are done, and whether the pass is uneven."""
        vote = (_BACKWARD if self._backward else _FORWARD) | (_UNEVEN if self._uneven else 0)
        if wanted is not None:
            vote |= 1 << self._flag(wanted)
            vote |= sum(1 << position for position in wanted.gradients) << self._starts[wanted.unit]
        result = vote if self._spans_all_ranks and is_unanimous(vote) else self.on_any_rank(vote)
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
        return UnitCollective(unit, tuple(gradients)), uneven


def _set_bits(bits: int, start: int, end: int) -> Iterator[int]:
    """Yield the positions of the set bits from ``start`` to ``end``, counted from ``start``."""
    return (place - start for place in range(start, end) if bits >> place & 1)
