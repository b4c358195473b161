"""The one protocol for "run until this position, then stop, pause or take a snapshot".

1. The owner sends ``AskPosition``. Each rank replies with ``AtPosition``, and goes no further for now.
2. The owner sends ``RunUntil`` with the furthest position, so that the ranks that are behind catch up.
3. For a stop, each rank raises KeyboardInterrupt there. Otherwise it says ``Reached``, and waits.
4. When all have reached one boundary, the owner sends ``Park``. Or it starts a new round, or says ``GoOn``.

``controller/hold.py`` is the owner's side, and ``worker/steps.py`` the rank's.
"""

import enum

from nbkit.group.protocol.comm_log import CommLog
from nbkit.group.protocol.records import Record

Position = tuple[int, int]
"""A pass of a loop, and an item within it."""
Positions = dict[int, Position]
"""By site, the last boundary passed there. A site is a loop or an ``optimizer.step()``, with its callers."""
STEPS_BEGUN = -1
"""The site that counts every optimizer step as it begins. A stop takes place there."""


def steps_begun(positions: Positions) -> int:
    return positions.get(STEPS_BEGUN, (0, 0))[1]


class Action(enum.Enum):
    """What the ranks are held for, which decides where they may be held."""

    STOP = enum.auto()
    """In place of the next optimizer step."""
    PAUSE = enum.auto()
    """At any step boundary."""
    SNAPSHOT = enum.auto()
    """At a boundary where a step is complete, so that a loop could start again from there."""


class AskPosition(Record):
    """Go no further until ``RunUntil``, and reply with ``AtPosition``."""

    call: int
    round: int
    action: Action


class AtPosition(Record):
    """How far a rank has come in this call."""

    round: int
    positions: Positions


class RunUntil(Record):
    """Carry out the action at the first place beyond the furthest rank's position."""

    call: int
    round: int
    action: Action
    furthest: Positions
    skipped_sites: list[int]
    """Sites at which some ranks have waited in vain for the others."""


class Reached(Record):
    """A rank waits at a boundary."""

    round: int
    site: int
    position: Position
    comm_log: CommLog


class GoOn(Record):
    """The hold is called off."""

    call: int


class Park(Record):
    """Reply ``Done`` for now, and take other jobs until ``Resume``."""

    call: int


HoldMessage = AskPosition | RunUntil | GoOn | Park
