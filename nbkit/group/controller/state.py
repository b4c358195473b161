"""What the controller knows: of the ranks, and of the call in hand."""

import enum
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbkit.group.controller.diagnosis import Scene
from nbkit.group.controller.events import Order
from nbkit.group.controller.shelf import Shelf
from nbkit.group.protocol.failure import Failure
from nbkit.group.protocol.ledger import Ledger, Status
from nbkit.group.protocol.messages import Done


class Phase(enum.Enum):
    """What the group is doing. docs/architecture.md draws the transitions."""

    IDLE = enum.auto()
    CONNECTING = enum.auto()
    RUNNING = enum.auto()
    PARKING = enum.auto()
    SAVING = enum.auto()
    STOPPING = enum.auto()
    REPAIRING = enum.auto()


@dataclass
class Death:
    """How a rank ended. ``status`` and ``crash`` are those of its ``Exit``."""

    status: int | None
    crash: str
    last_output: str


@dataclass
class Health:
    """What is known of one generation of ranks. Only the controller changes it."""

    hosts: Sequence[str]
    shelf: Shelf = field(default_factory=Shelf)
    pids: list[int] = field(default_factory=list)
    deaths: dict[int, Death] = field(default_factory=dict)
    killed: set[int] = field(default_factory=set)
    """Ranks that the user had ended."""
    broken: str | None = None
    """Why the connections between living ranks cannot be trusted."""
    closed: bool = False
    ledgers: dict[int, Ledger] = field(default_factory=dict)
    """Each rank's ledger as it stood when it last finished a job."""
    labels: dict[str, str] = field(default_factory=dict)
    """File name -> "cell 7", for all code that the ranks were given."""
    failed: list[int] = field(default_factory=list)
    """The ranks that raised in the last call, those at fault first."""

    @property
    def living(self) -> list[int]:
        return [rank for rank in range(len(self.hosts)) if rank not in self.deaths]

    @property
    def whole(self) -> bool:
        """Whether every rank is there and connected."""
        return not (self.deaths or self.broken or self.closed)


@dataclass
class Attempt:
    """One order, from its start to the end of any repair. A time is infinite until it is set."""

    order: Order
    health: Health
    deaths_before: int
    followed: bool = True
    """False once the user has stopped waiting for it."""
    outcomes: dict[int, Done] = field(default_factory=dict)
    parked: dict[int, Done] = field(default_factory=dict)
    """The ranks that wait at a step boundary, and meanwhile take other jobs."""
    causes: dict[int, Failure] = field(default_factory=dict)
    """Failures that came before any rank was interrupted, and so are not our own doing."""
    verdict: str | None = None
    communicated: bool = False
    pressed_at: float = math.inf
    grace_ends: float = math.inf
    leave_at: float = math.inf
    prompts: deque[tuple[int, int, str]] = field(default_factory=deque)
    """The rank, request number and text of each ``input()``. If ``prompting``, the first is being asked."""
    prompting: bool = False
    floor: tuple[int, float] = (-1, 0.0)
    """The rank last prompted, and until when the others let it ask again."""

    @property
    def died(self) -> bool:
        return len(self.health.deaths) > self.deaths_before

    @property
    def pressed(self) -> bool:
        return self.pressed_at < math.inf

    @property
    def must_stop(self) -> bool:
        return bool(self.pressed or self.died or self.causes or self.health.closed)

    @property
    def failures(self) -> dict[int, Failure]:
        return {rank: done.failure for rank, done in self.outcomes.items() if done.failure}

    def scene(self, running: Mapping[int, Status]) -> Scene:
        """All ranks at this moment, given what those still running have said."""
        absent = frozenset(self.health.living).difference(self.order.ranks)
        ledgers = self.health.ledgers
        return Scene({rank: ledgers[rank] for rank in (*absent, *self.outcomes)}, running, absent)
