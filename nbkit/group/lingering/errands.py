"""What a kernel and a caretaker say to each other, each in an ``Envelope``.

Errands go on one socket, and each gets a reply. News comes on another, so that a flood delays no interrupt.
"""

from typing import Literal

from nbkit.group.controller.events import News, Wish
from nbkit.group.controller.state import Phase
from nbkit.group.protocol.link import Seating
from nbkit.group.protocol.messages import Question
from nbkit.group.protocol.records import Record
from nbkit.group.recipe import Recipe


class StartRanks(Record):
    """Replace any ranks with new ones, which inherit what a child of the kernel would. Gives a seating."""

    recipe: Recipe
    directory: str
    variables: dict[str, str]
    path: list[str]
    argv: list[str]


class EndRanks(Record):
    """But keep the snapshots."""

    gently: bool


class Handle(Record):
    """Give the controller an event. Gives the ``Ended`` news that it brought at once."""

    event: Wish


class Ask(Record):
    """Gives the answers of the ranks' control threads."""

    ranks: list[int]
    about: Question
    timeout: float


class GetStanding(Record):
    """Gives a ``StandingNow``."""


class GetHealth(Record):
    """Gives the controller's ``Health``."""


class TakeReceipts(Record):
    """Gives those that have come since the last time."""


class Greet(Record):
    """A new kernel's first errand. Gives a ``Welcome``, and news flows from then on."""


class Seen(Record):
    """The news up to this serial number has been shown: all, or only that of the calls which had ended."""

    serial: int
    ended_only: bool = False


Errand = StartRanks | EndRanks | Handle | Ask | GetStanding | GetHealth | TakeReceipts | Greet | Seen


class StandingNow(Record):
    """A copy of a ``Standing``."""

    phase: Phase
    busy: bool
    paused: bool
    waiting: list[int]
    followed: list[int]
    is_idle: bool


class Missed(Record):
    """An earlier kernel's call, or with no ``number`` what was said between calls."""

    number: int | None
    ranks: list[int]
    kind: Literal["function", "cell", "other"]
    """A visit is "other", as are nbkit's own jobs."""
    news: list[News]
    seen: bool = False
    """It has ended, and only its result is left to tell."""


class Welcome(Record):
    """All that a kernel needs to take a group over."""

    recipe: Recipe
    seating: Seating
    metrics: bytes
    missed: list[Missed]
    serial: int
    """It covers all that was missed."""
    cells: int
    """The highest number in a cell's file name so far. The next kernel must go on from there."""
    dropped: int
    """The bytes of output for which the journal had no room."""


class Told(Record):
    """News for the order with this number, or with None for whoever listens between calls."""

    order: int | None
    news: News


class Printed(Record):
    """What the caretaker has printed while it starts ranks."""

    text: str
