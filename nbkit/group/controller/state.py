"""The controller's state: what it knows of the ranks, and of the running call."""

import enum
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbkit.group.controller.events import Request
from nbkit.group.controller.hangs import CollectiveState
from nbkit.group.protocol.comm_log import CommLog, Status
from nbkit.group.protocol.leftovers import ScopeSummary
from nbkit.group.protocol.messages import Done, Drift, Failure
from nbkit.group.snapshot.index import SnapshotIndex


class Phase(enum.Enum):
    """What the group is doing. docs/internals/architecture.md draws the transitions."""

    IDLE = enum.auto()
    CONNECTING = enum.auto()
    RUNNING = enum.auto()
    PARKING = enum.auto()
    SAVING = enum.auto()
    STOPPING = enum.auto()
    REPAIRING = enum.auto()


@dataclass
class Death:
    """How a rank ended. ``status`` is that of its ``Exit``, and ``site`` says where it crashed."""

    status: int | None
    site: str
    last_output: str


@dataclass
class Health:
    """What is known of one generation of ranks. Only the controller changes it."""

    hosts: Sequence[str]
    snapshot_index: SnapshotIndex = field(default_factory=SnapshotIndex)
    pids: list[int] = field(default_factory=list)
    deaths: dict[int, Death] = field(default_factory=dict)
    killed: set[int] = field(default_factory=set)
    """Ranks that the user had ended."""
    broken: str | None = None
    """Why the connections between living ranks cannot be trusted."""
    closed: bool = False
    failed: list[int] = field(default_factory=list)
    """The ranks that raised in the last call, those at fault first."""
    scopes: dict[int, ScopeSummary] = field(default_factory=dict)
    """By rank, what it has kept of earlier calls."""

    @property
    def living(self) -> list[int]:
        return [rank for rank in range(len(self.hosts)) if rank not in self.deaths]

    @property
    def whole(self) -> bool:
        """Whether every rank is there and connected."""
        return not (self.deaths or self.broken or self.closed)


class GroupState(NamedTuple):
    """All that is read of a controller from outside. It is small, since a daemon sends it with each call."""

    health: Health
    phase: Phase = Phase.IDLE
    is_idle: bool = True
    busy: bool = False
    """Whether somebody waits for a request. A paused run, and those behind it, do not count."""
    paused: bool = False
    waiting: Sequence[int] = ()
    """The numbers of the requests that have not begun."""
    followed: Sequence[int] = ()
    """The numbers of those that have begun, and whose end somebody awaits. A visit comes before its run."""
    obstacle: str = ""
    """Why the paused run cannot go on as it is, if it cannot."""
    wants_pause: bool = False
    """Whether the run is paused, or is on its way there."""


@dataclass
class Execution:
    """One request, from its start to the end of any repair. A time is infinite until it is set."""

    request: Request
    health: Health
    comm_logs: dict[int, CommLog]
    deaths_before: int
    followed: bool = True
    """False once the user has stopped waiting for it."""
    is_own: bool = False
    """Whether it is a snapshot that the controller takes between calls, of which the user sees nothing."""
    giving_way: Sequence[int] = ()
    """The earlier calls whose leftovers it replaces."""
    saved_step: int | None = None
    """The step of the snapshot that those were saved in, if they were."""
    is_sent: bool = False
    """False while those leftovers are being saved."""
    has_paused: bool = False
    has_stepped: bool = False
    drifts: dict[int, Drift] = field(default_factory=dict)
    """By rank, what the visits of this pause have changed."""
    keeps_visits: bool = False
    """Whether it goes on from this pause with the state that the visits have left."""
    outcomes: dict[int, Done] = field(default_factory=dict)
    parked: dict[int, Done] = field(default_factory=dict)
    """The ranks that wait at a step boundary, and meanwhile take other jobs."""
    causes: dict[int, Failure] = field(default_factory=dict)
    """Failures that came before any rank was interrupted, and so are not our own doing."""
    verdict: str | None = None
    communicated: bool = False
    interrupted_at: float = math.inf
    grace_ends: float = math.inf
    leave_at: float = math.inf
    prompts: deque[tuple[int, int, str]] = field(default_factory=deque)
    """The rank, request number and text of each ``input()``. If ``prompting``, the first is being asked."""
    prompting: bool = False
    last_prompted: tuple[int, float] = (-1, 0.0)
    """The rank last prompted, and until when the others let it ask again."""

    @property
    def died(self) -> bool:
        return len(self.health.deaths) > self.deaths_before

    @property
    def interrupted(self) -> bool:
        return self.interrupted_at < math.inf

    @property
    def must_stop(self) -> bool:
        return bool(self.interrupted or self.died or self.causes or self.health.closed)

    @property
    def failures(self) -> dict[int, Failure]:
        return {rank: done.failure for rank, done in self.outcomes.items() if done.failure}

    def collectives(self, running: Mapping[int, Status]) -> CollectiveState:
        """All ranks' comm logs at this moment, given the statuses of those that are still running."""
        absent = frozenset(self.health.living).difference(self.request.ranks)
        comm_logs = self.comm_logs
        return CollectiveState({rank: comm_logs[rank] for rank in (*absent, *self.outcomes)}, running, absent)
