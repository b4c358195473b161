"""What a rank's main thread can be asked to do."""

from collections.abc import Sequence
from typing import Any

from nbkit.distributed.loader import Place
from nbkit.group.protocol.board import BoardAddress
from nbkit.group.protocol.image import Image
from nbkit.group.protocol.payload import Payload
from nbkit.group.protocol.records import Record
from nbkit.group.protocol.sealed import SealedFile
from nbkit.monitor.metrics.steering import Branch
from nbkit.parallel.baseline import Field


class CallFunction(Record):
    """Call a function. The payload holds it, its arguments, and last the values of its ``keywords``."""

    payload: Payload | tuple[Any, ...]
    """In a simple call it is a tuple: the function's token or marshalled code, and then scalars."""
    keywords: list[str]
    name: str = ""
    """The function's qualified name."""
    is_trial: bool = False
    """Whether its effects will be undone, as in a sweep, so no timed snapshot may keep them."""


class Execute(Record):
    """Run a cell. Errors call its ``filename`` by its ``label``."""

    source: str
    filename: str
    label: str
    profiled: bool = False
    """Whether to return the rank's timeline of a profile."""
    keep: bool = False
    """In a pause, whether the modes, gradients and random states that it leaves are for the run."""


class Push(Record):
    """Assign the payload's values to names. For each, ``parameters`` has the tokens of any that it holds."""

    payload: Payload
    names: list[str]
    parameters: list[list[int | None]]


class Pull(Record):
    """Return a value from the ``senders``. Unless they are ``alone``, all ranks help to gather shards."""

    expression: str
    senders: list[int]
    alone: bool


class Align(Record):
    """Copy the ``source`` rank's training state to all ranks, and return the names of what was left."""

    source: int
    fields: list[Field]
    """The counters and flags that faults have left apart."""


class Debug(Record):
    """Open pdb where the last call failed."""


class Connect(Record):
    """Make the default process group, and return the process id."""

    backend: str
    determinism: dict[str, Any] | None
    board: SealedFile | BoardAddress | None = None
    """Where the ranks vote before each step."""
    generation: str = ""
    """Tells these ranks' calls from those of any others, whose numbers begin alike."""


class Disconnect(Record):
    """Break every connection to other ranks."""


class Reconnect(Record):
    """Connect the process groups named in ``keep`` again, and drop the others."""

    keep: list[str]
    groups_made: int


class InspectState(Record):
    """Return a ``StateSummary``. With ``reset``, models first forget a step that was cut short."""

    reset: bool
    passes: list[Place]
    """All ranks' places in their loaders, so that those go on from the same one."""
    ranks: list[int]
    """Those that the call was for."""


class TakeSnapshot(Record):
    """Store an image under ``number``, which the controller fills in, and return a ``SnapshotPart``."""

    name: str | None
    number: int = 0
    is_automatic: bool = False
    is_lean: bool = False
    """Whether to leave out large variables that hold nothing that is trained."""
    earlier: Image | None = None
    spare: SealedFile | None = None
    """A file to write over. The rank's parent fills this in, and the ``earlier`` image."""


class Restore(Record):
    """Go back to a snapshot. The rank's parent fills in the ``image``."""

    key: tuple[int, int]
    """The identity of the snapshot's index, and its number there."""
    notebook: int
    origins: list[int]
    """The numbers, as in a ``Stamp``, of the objects that the notebook still has."""
    images: Sequence[Image] = ()
    """All ranks' parts, if the snapshot is another group's."""
    checkpoint: str = ""
    """Where it was written as a checkpoint, if it has to be resharded."""
    image: Image | None = None
    branch: Branch | None = None
    """What the loggers begin here. Without one they go on, as after trials that logged nothing."""


class Resume(Record):
    """Go on with the parked call, under this job's number. With ``stop``, it raises KeyboardInterrupt."""

    stop: bool = False
    keep: bool = False
    """Whether the run goes on with all that the visits have left."""


Job = (CallFunction | Execute | Push | Pull | Align | Debug | TakeSnapshot | Restore | Resume) | (
    Connect | Disconnect | Reconnect | InspectState
)


def is_user_run(job: object) -> bool:
    return isinstance(job, Execute) or (isinstance(job, CallFunction) and not job.is_trial)


def code_of(job: object) -> str:
    """A job's source, or its function's name. It tells whether a later job runs the same code."""
    if isinstance(job, CallFunction):
        return job.name
    return job.source.strip() if isinstance(job, Execute) else job.expression if isinstance(job, Pull) else ""
