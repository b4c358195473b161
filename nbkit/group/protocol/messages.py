"""Every message between a group's owner and its ranks. A change to any of them needs a new ``VERSION``."""

import functools
import pickle
from collections.abc import Sequence
from dataclasses import field
from typing import Any, Literal

from nbkit.display import View
from nbkit.distributed.loader import Place
from nbkit.group.protocol.failure import Failure
from nbkit.group.protocol.holds import HoldAt, Holding, Passed, Positions, Reached
from nbkit.group.protocol.image import Image
from nbkit.group.protocol.jobs import Job
from nbkit.group.protocol.ledger import Ledger, Status
from nbkit.group.protocol.parcel import Parcel
from nbkit.group.protocol.records import Record
from nbkit.group.protocol.shipment import Receipt, Shipment

VERSION = 4


class Work(Record):
    """Take the shipments, do the job, and reply with ``Done``. Later messages name it by ``call``."""

    call: int
    job: Job
    shipments: list[Shipment]
    absent: Sequence[int] = ()
    """The ranks that have no part in this call."""
    hold: HoldAt | None = None
    """For a timed snapshot that is due already. By the control socket it could come a few steps late."""


class Done(Record):
    """How a job ended. ``ledger`` and ``receipt`` are None where nothing changed."""

    call: int
    value: Any = None
    failure: Failure | None = None
    ledger: Ledger | None = None
    receipt: Receipt | None = None
    steps: int = 0
    passes: Sequence[Place] = ()
    """Where it has left training loaders in mid-epoch."""
    positions: Positions = field(default_factory=dict)
    parked: bool = False
    """The job has not ended, but waits at a step boundary."""


class Kept(Record):
    """A rank's part of a snapshot. ``step`` is its optimizers' count, and ``items`` its loop's."""

    nbytes: int
    skipped: dict[str, str]
    step: int
    items: int
    unseen: bool
    """The call has stepped an optimizer whose parameters no variable leads to."""
    doubts: list[str]
    """The classes in it that spread a model, and have no adapter."""


class AskStatus(Record):
    """Reply with a ``Sighting``."""

    call: int


class Sighting(Record):
    """What a rank is doing, or None if its counts cannot be trusted just now."""

    call: int
    status: Status | None


class HoldSteps(Record):
    """Begin no optimizer step until ``StopAfter``, and reply with ``Held``."""

    call: int


class Held(Record):
    """How many optimizer steps a rank has begun in this call."""

    call: int
    steps: int


class StopAfter(Record):
    """Stop in place of the step after this many, so that all replicas end on the same one."""

    call: int
    steps: int


class Interrupt(Record):
    """Raise KeyboardInterrupt in the job."""

    call: int


class Release(Record):
    """Break every connection, so that a blocked collective raises."""

    call: int


class Probe(Record):
    """Call the parcel's function with its arguments, beside the main thread."""

    parcel: Parcel


class Attributes(Record):
    """List the attributes of a dotted name."""

    path: list[str]


class Stack(Record):
    """Say where the main thread is."""


class Adopt(Record):
    """Serve another notebook from now on, or with 0 none, and return the names that are the rank's own."""

    notebook: int


Question = Probe | Attributes | Stack | Adopt


class Query(Record):
    """The owner's question to a rank's control thread."""

    number: int
    about: Question


class Text(Record):
    """What a rank wrote to "stdout" or "stderr"."""

    stream: str
    text: str


class Display(Record):
    """A MIME bundle from ``display()``."""

    data: dict[str, Any]
    metadata: dict[str, Any]


class Clear(Record):
    """A call of ``clear_output()``."""

    wait: bool


class Frame(Record):
    """A live view, pickled apart so that a failure to load it cannot break the stream."""

    key: str
    pickled: bytes
    final: bool

    @functools.cached_property
    def view(self) -> View:
        view: View = pickle.loads(self.pickled)
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        return Frame, (self.key, self.pickled, self.final)


Output = Text | Display | Clear | Frame


class Prompt(Record):
    """A call of ``input()``."""

    text: str


class StoreCall(Record):
    """An operation on torch's rendezvous store. "get" is answered once all its keys are there."""

    operation: Literal["get", "set", "add", "compare_set", "check", "delete", "count"]
    keys: list[str]
    value: Any = None
    expected: bytes = b""


class Meet(Record):
    """Wait for all ranks, and get a list of their values. Either all are answered, or all get an error."""

    value: Any


class Deposit(Record):
    """For the rank's parent, which keeps the image, and so keeps it past the rank's death."""

    number: int
    image: Image


class KeepOnly(Record):
    """For the rank's parent: let go of the images of all other snapshots."""

    numbers: list[int]


class Request(Record):
    """A rank's question. It waits for output to be taken, too, which keeps later prints below that."""

    number: int
    about: StoreCall | Prompt | Meet | Deposit | Output


class Answer(Record):
    """The reply to a ``Query`` or ``Request``. A rank raises a value that is an exception."""

    number: int
    value: Any


class Dismiss(Record):
    """Let the rank's process exit. This and ``Kill`` are for its parent, not for the rank itself."""


class Kill(Record):
    """End the rank and its children now."""


class Exit(Record):
    """A link's last message: the status as in ``subprocess`` or None for a lost host, and any crash dump."""

    status: int | None
    crash: str = ""


class Seat(Record):
    """One rank's place in the group."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node: int
    nodes: int
    device: str
    sharing_cores: int
    """How many ranks may run on its cores. It is 1 where a launcher has bound each task to its own."""


class Start(Record):
    """Tells a node that has joined to start its rank, or another in the place of one that has ended."""

    seat: Seat
    master: tuple[str, int]
    env: dict[str, str]
    start_method: str
    hub: str
    """The name of the socket at which the host's first relay meets the others."""


class Forward(Record):
    """For a host's first relay: give this to each of these ranks."""

    ranks: list[int]
    work: Work


class Attached(Record):
    """A relay has reached its host's first."""


class Pulse(Record):
    """A node is still there."""


class Envelope(Record):
    """Between a kernel and the caretaker of a lingering group. A reply has its errand's number."""

    number: int
    content: Any


Control = AskStatus | HoldSteps | StopAfter | Interrupt | Release | Holding | Query | Answer
ToRank = Work | Control | Dismiss | Kill | KeepOnly
FromRank = Done | Sighting | Held | Passed | Reached | Output | Request | Answer | Exit
Message = ToRank | FromRank | Start | Forward | Attached | Pulse | Envelope
