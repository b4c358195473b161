"""The controller's vocabulary: events go in, and instructions come out."""

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from nbkit.display import rank_label
from nbkit.group.protocol.deltas import NamespaceDelta, Receipt
from nbkit.group.protocol.jobs import Job
from nbkit.group.protocol.leftovers import Mentions
from nbkit.group.protocol.messages import FromRank, Output, Prompt, ToRank
from nbkit.group.protocol.records import Record

request_numbers = itertools.count(time.time_ns())
"""The requests' numbers, which go on rising from one kernel to the next that attaches."""


@dataclass(eq=False, repr=False)
class Request:
    """A job for some ranks, with the delta that each set of them needs first."""

    job: Job
    deltas: Mapping[tuple[int, ...], NamespaceDelta | None]
    by_number: bool = False
    """The user chose these ranks, so a broken group may still serve them."""
    mailbox: "Mailbox" = field(default_factory=SimpleQueue)
    number: int = field(default_factory=lambda: next(request_numbers))
    visit: bool = False
    """Whether it runs during a pause, and so goes ahead of the requests that wait for the run to end."""
    background: bool = False
    mentions: Mentions | None = None
    """Set if an earlier call may have left something that this one should replace."""
    replaces: frozenset[str] = frozenset()
    """The variables that it is sure to assign, or that the notebook has bound anew."""

    def __post_init__(self) -> None:
        self.ranks = [rank for ranks in self.deltas for rank in ranks]

    def __eq__(self, other: object) -> bool:
        """Compare requests by number, since a daemon gets a new copy with each event."""
        return isinstance(other, Request) and self.number == other.number

    def __hash__(self) -> int:
        return hash(self.number)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"mailbox": None}  # which stays with the kernel

    def __repr__(self) -> str:
        return f"{self.job} for {rank_label(self.ranks)}"


class Submitted(Record):
    """A request joins the queue. ``interrupted`` says that stop was pressed while it was being packed."""

    request: Request
    interrupted: bool = False


class Cancelled(Record):
    """A request is no longer wanted, if it has not begun."""

    request: Request


class Interrupt(Record):
    """The user interrupts a request, or whichever is running. Some ranks' links may be ``transferring``."""

    request: Request | None = None
    transferring: Collection[int] = ()


class PauseRequested(Record):
    """Hold the run at a step boundary. A ``waiter``, a request for no ranks, ends when that has happened."""

    waiter: Request | None = None
    brief: bool = False
    """Whether the pause is for one block or cell, and so must end if the kernel goes away."""
    run: int | None = None
    """The number of the only request that may be paused, so that a late click spares the next one."""


class ResumeRequested(Record):
    """Let a paused run go on, once its visits are over."""

    keep: bool = False


class DeleteSnapshot(Record):
    """Delete the snapshot of this name."""

    name: str


class PromptAnswered(Record):
    """The answer to the open prompt."""

    value: str | BaseException


class Received(Record):
    """A message has come from a rank."""

    rank: int
    message: FromRank


class Tick(Record):
    """Time has passed."""


class Closing(Record):
    """The group is being closed or restarted."""


class ControllerFailed(Record):
    """The controller itself raised on the last event."""

    error: Exception


class Started(Record):
    """The request has left the queue for the ranks, or has been ``paused``, or goes on again."""

    paused: bool = False


class RankOutput(Record):
    """Output from a rank."""

    rank: int
    output: Output


class Note(Record):
    """A line of nbkit's own. A ``passing`` one replaces the last such, and is shown only while it is true."""

    text: str
    passing: bool = False


class Finished(Record):
    """The last notification of a request, with each rank's value or an error."""

    values: dict[int, Any]
    error: BaseException | None = None


Notification = Started | RankOutput | Note | Prompt | Finished
Mailbox = SimpleQueue[Notification | Interrupt]


def is_cancellation(news: Notification) -> bool:
    return isinstance(news, Finished) and isinstance(news.error, CancelledError)


class Send(Record):
    """Send a message to some ranks."""

    ranks: Sequence[int]
    message: ToRank


class Notify(Record):
    """Pass a notification to whoever follows a request, or with None to whoever listens between calls."""

    request: Request | None
    news: Notification


class ApplyReceipts(Record):
    """Tell the sender what a call did to the ranks' variables, before it packs another delta."""

    receipts: dict[int, Receipt]


UserEvent = (
    Submitted | Cancelled | Interrupt | PauseRequested | ResumeRequested | DeleteSnapshot | PromptAnswered
)
Event = UserEvent | Received | Tick | Closing | ControllerFailed
Instruction = Send | Notify | ApplyReceipts
