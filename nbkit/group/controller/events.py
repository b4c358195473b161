"""The controller's vocabulary: events go in, and instructions come out."""

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from nbkit.display import rank_label
from nbkit.group.protocol.jobs import Job
from nbkit.group.protocol.messages import FromRank, Output, Prompt, ToRank
from nbkit.group.protocol.records import Record
from nbkit.group.protocol.shipment import Receipt, Shipment

order_numbers = itertools.count(time.time_ns())
"""They go on rising from one kernel to the next that attaches."""


@dataclass(eq=False, repr=False)
class Order:
    """A job for some ranks, with the shipment that each set of them needs first."""

    job: Job
    shipments: Mapping[tuple[int, ...], Shipment | None]
    by_number: bool = False
    """The user chose these ranks, so a broken group may still serve them."""
    mailbox: "Mailbox" = field(default_factory=SimpleQueue)
    number: int = field(default_factory=lambda: next(order_numbers))
    visit: bool = False
    """It is for a paused run's ranks, and so goes ahead of the orders that wait for that run to end."""
    background: bool = False

    def __post_init__(self) -> None:
        self.ranks = [rank for ranks in self.shipments for rank in ranks]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"mailbox": None}  # which stays with the kernel

    def __repr__(self) -> str:
        return f"{self.job} for {rank_label(self.ranks)}"


class Submitted(Record):
    """An order joins the queue, unless stop was ``pressed`` while it was being packed."""

    order: Order
    pressed: bool = False


class Cancelled(Record):
    """An order is no longer wanted, if it has not begun."""

    order: Order


class Pressed(Record):
    """The user interrupts an order, or whichever is running. Some ranks' links may be ``transferring``."""

    order: Order | None = None
    transferring: Collection[int] = ()


class PauseWanted(Record):
    """Hold the run at a step boundary. A ``waiter``, an order for no ranks, ends when that has happened."""

    waiter: Order | None = None
    brief: bool = False
    """It is for one block or cell, and so must not outlast the kernel."""


class ResumeWanted(Record):
    """Let a paused run go on, once its visits are over."""


class Forget(Record):
    """Delete the snapshot of this name."""

    name: str


class Typed(Record):
    """The answer to the open prompt."""

    value: str | BaseException


class Heard(Record):
    """A message has come from a rank."""

    rank: int
    message: FromRank


class Tick(Record):
    """Time has passed."""


class Closing(Record):
    """The ranks are to end."""


class Derailed(Record):
    """The controller itself raised on the last event."""

    error: Exception


class Began(Record):
    """The order has left the queue for the ranks, or has been ``paused``, or goes on again."""

    paused: bool = False


class Said(Record):
    """Output from a rank."""

    rank: int
    output: Output


class Note(Record):
    """A line of nbkit's own. A ``passing`` one replaces the last such, and is shown only while it is true."""

    text: str
    passing: bool = False


class Ended(Record):
    """The last news of an order: each rank's value, or an error."""

    values: dict[int, Any]
    error: BaseException | None = None


News = Began | Said | Note | Prompt | Ended
Mailbox = SimpleQueue[News | Pressed]


class Send(Record):
    """Send a message to some ranks."""

    ranks: Sequence[int]
    message: ToRank


class Tell(Record):
    """Give news to whoever follows an order, or with None to whoever listens between calls."""

    order: Order | None
    news: News


class Settle(Record):
    """Take in what a call did to the ranks' names, before packing another shipment."""

    receipts: dict[int, Receipt]


Wish = Submitted | Cancelled | Pressed | PauseWanted | ResumeWanted | Forget | Typed
Event = Wish | Heard | Tick | Closing | Derailed
Instruction = Send | Tell | Settle
