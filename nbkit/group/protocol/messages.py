"""Every message between a group's owner and its ranks. A change to any of them needs a new ``VERSION``."""

import contextlib
import functools
import pickle
from collections.abc import Sequence
from dataclasses import field
from typing import Any, Literal

from nbkit.display import View
from nbkit.distributed.loader import Place
from nbkit.group.protocol.comm_log import CommLog, Status
from nbkit.group.protocol.deltas import NamespaceDelta, Receipt
from nbkit.group.protocol.holds import AtPosition, HoldMessage, Positions, Reached, RunUntil
from nbkit.group.protocol.image import Image
from nbkit.group.protocol.jobs import Job
from nbkit.group.protocol.leftovers import ScopeSummary
from nbkit.group.protocol.payload import Payload
from nbkit.group.protocol.records import Record

VERSION = 7


class Failure(Record):
    """An exception on a rank, in a form that always reaches the owner.

    ``summary`` is the exception's type and message, and ``place`` the user's innermost line.
    """

    summary: str
    trace: str = ""
    place: str = ""
    interrupted: bool = False
    transport: bool = False
    """A connection broke, which is usually the echo of a fault on another rank."""
    in_model: bool = False
    """It came out of a forward or backward pass, or while gradients were being accumulated."""
    original: Payload | None = None
    device_lost: bool = False
    scaler_was_reset: bool = False
    source: str = ""
    """The text of the line at ``place``."""
    uncompiled: bool = False
    """The cell is not valid Python."""
    holders: str = ""
    """After running out of memory: what holds the most."""

    def exception(self) -> BaseException:
        """The original exception, or a stand-in with its words if it cannot be rebuilt here."""
        with contextlib.suppress(Exception):
            if self.original and isinstance(error := self.original.load(), BaseException):
                return error
        return RuntimeError(self.summary)


class Work(Record):
    """Take the deltas, do the job, and reply with ``Done``. Later messages name it by ``call``."""

    call: int
    job: Job
    deltas: list[NamespaceDelta]
    absent: Sequence[int] = ()
    """The ranks that have no part in this call."""
    hold: RunUntil | None = None
    """The hold for a timed snapshot that is already due. By the control socket it could come too late."""
    giving_way: Sequence[int] = ()
    """The calls that this one runs again, whose leftovers must go first."""


class Drift(Record):
    """What a rank must have alike with others: as it was when the pause began, and as it is now.

    A key says what that is, and which ranks share it. The values are rates, or checksums of weights.
    """

    before: dict[tuple[str, tuple[int, ...]], frozenset[float]]
    now: dict[tuple[str, tuple[int, ...]], frozenset[float]]


class Done(Record):
    """How a job ended. ``comm_log``, ``receipt`` and ``scope`` are None where nothing changed."""

    call: int
    value: Any = None
    failure: Failure | None = None
    comm_log: CommLog | None = None
    receipt: Receipt | None = None
    passes: Sequence[Place] = ()
    """Where the job has left training loaders in mid-epoch."""
    positions: Positions = field(default_factory=dict)
    parked: bool = False
    """The job has not ended, but waits at a step boundary."""
    scope: ScopeSummary | None = None
    drift: Drift | None = None
    steps: int = 0
    """All the optimizer steps that the rank has ever taken."""


class SnapshotPart(Record):
    """A rank's part of a snapshot. ``step`` is its optimizers' count, and ``items`` its loop's."""

    files: dict[tuple[str, int], int]
    """The size of each file that its image holds, by the file's host and inode."""
    headroom: int
    skipped: dict[str, str]
    step: int
    items: int
    run: int
    """A number that is the same for as long as the same optimizer is being stepped."""
    is_finite: bool
    is_split: bool
    device: str
    names: list[str]
    """The variables that lead to its training objects."""
    loaders: list[str]
    """A sentence on each loader that is in the middle of a pass."""
    missed: dict[str, bool]
    """The objects in training that cannot be built again from it, each with whether its state was saved."""
    classes_without_adapter: list[str]
    """The classes in it that spread a model, and have no adapter."""


class AskStatus(Record):
    """Reply with a ``StatusReply``."""

    call: int


class StatusReply(Record):
    """What a rank is doing, or None if its counts cannot be trusted just now."""

    call: int
    status: Status | None


class InterruptJob(Record):
    """Raise KeyboardInterrupt in the job."""

    call: int


class Release(Record):
    """Break every connection, so that a blocked collective raises."""

    call: int


class Probe(Record):
    """Call the payload's function with its arguments, beside the main thread."""

    payload: Payload


class Complete(Record):
    """Say what Tab offers at a place in a cell."""

    code: str
    cursor: int
    use_jedi: bool


class Inspect(Record):
    """Say what Shift+Tab shows for a dotted name."""

    name: str
    detail_level: int


class StepCount(Record):
    """Say how many steps the running call's optimizers have taken, as a snapshot would count them."""


class Stack(Record):
    """Say where the main thread is."""


class SwitchNotebook(Record):
    """Serve another notebook from now on, or with 0 none, and return the names that are the rank's own."""

    notebook: int


class ExportImage(Record):
    """Return the rank's part of a snapshot. The rank's parent answers this."""

    number: int


Question = Probe | Complete | Inspect | StepCount | Stack | SwitchNotebook | ExportImage


class Query(Record):
    """The owner's question to a rank's control thread."""

    number: int
    about: Question


BLOCK_GOES_ON = "\x1e"
"""Ends a line that was written together with the next, as a table's are. The owner takes it out again."""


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


HANDLE_PREFIX = "handle:"
"""Begins the key of a frame from a display handle. That key holds in later calls too."""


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


class StoreSnapshot(Record):
    """Has the rank's parent keep an image, which so outlives the rank."""

    number: int
    image: Image


class KeepOnly(Record):
    """Has the rank's parent free the images of all other snapshots."""

    numbers: list[int]
    keeps_spare: bool = False
    """Whether the memory of one is kept for the next snapshot."""


class RankRequest(Record):
    """A rank's question to the owner. Output is sent as one when later prints must appear below it."""

    number: int
    about: StoreCall | Prompt | StoreSnapshot | Output


class Answer(Record):
    """The reply to a ``Query`` or ``RankRequest``. A rank raises a value that is an exception."""

    number: int
    value: Any


class Shutdown(Record):
    """Let the rank's process exit. This and ``Kill`` are for its parent, not for the rank itself."""


class Kill(Record):
    """End the rank and its children now."""


class Exit(Record):
    """A link's last message: the status as in ``subprocess`` or None for a lost host, and any crash dump."""

    status: int | None
    crash: str = ""


class RankPlacement(Record):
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

    place: RankPlacement
    master: tuple[str, int]
    env: dict[str, str]
    start_method: str
    hub: str
    """The name of the socket at which the host's first relay meets the others."""


class Forward(Record):
    """Has a host's first relay give a job to each of these ranks."""

    ranks: list[int]
    work: Work


class Attached(Record):
    """A relay has connected to its host's first relay."""


class Heartbeat(Record):
    """A node is still there."""


class BoardUpdate(Record):
    """A rank's row for a launched group's board. With a ``Ballot``'s fields it asks for ``LateRows``."""

    rank: int
    row: bytes
    ballot: tuple[Any, ...] | None = None


class LateRows(Record):
    """By rank, the rows of the peers that have not reached a ballot's step."""

    rows: dict[int, list[int]]


class Envelope(Record):
    """A message between a kernel and a lingering group's daemon. A reply has its request's number."""

    number: int
    content: Any


Control = AskStatus | InterruptJob | Release | HoldMessage | Query | Answer
ToRank = Work | Control | Shutdown | Kill | KeepOnly
FromRank = Done | StatusReply | AtPosition | Reached | Output | RankRequest | Answer | Exit
Message = ToRank | FromRank | Start | Forward | Attached | Heartbeat | BoardUpdate | LateRows | Envelope
