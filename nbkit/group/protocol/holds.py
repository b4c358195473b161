"""The messages that bring a call's ranks to one step boundary. Each try at that has its own ``round``."""

from nbkit.group.protocol.ledger import Ledger
from nbkit.group.protocol.records import Record

Position = tuple[int, int]
"""A pass of a loop, and an item within it."""
Positions = dict[int, Position]
"""By site, the last boundary passed there. A site is a loop or an ``optimizer.step()``, with its callers."""


class HoldLoops(Record):
    """Pass no boundary until ``HoldAt``, and reply with ``Passed``."""

    call: int
    round: int


class Passed(Record):
    """How far a rank has come in this call."""

    round: int
    positions: Positions


class HoldAt(Record):
    """Wait at the first boundary beyond the furthest rank's, and say ``Reached``."""

    call: int
    round: int
    furthest: Positions
    whole: bool
    """Only where a step is complete, so that a loop could start again from there."""
    shunned: list[int]
    """Sites at which some ranks wait in vain for the others."""


class Reached(Record):
    """A rank waits at a boundary."""

    round: int
    site: int
    position: Position
    ledger: Ledger


class GoOn(Record):
    """The hold is off."""

    call: int


class Park(Record):
    """Say ``Done`` for now, and take other jobs until ``Resume``."""

    call: int


Holding = HoldLoops | HoldAt | GoOn | Park
