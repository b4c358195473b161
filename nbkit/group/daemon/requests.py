"""What a kernel and a daemon say to each other, each in an ``Envelope``.

Requests go on one socket, and each gets a reply. Notifications come on another, so that a flood of output
delays no interrupt.
"""

from typing import Any, Literal

from nbkit.group.controller.events import Notification
from nbkit.group.options import StartOptions
from nbkit.group.protocol.link import GroupLayout
from nbkit.group.protocol.records import Record


class MethodCall(Record):
    """Call a method of the daemon's ``Owner``, and reply with its result or its exception."""

    method: str
    args: tuple[Any, ...]


class KernelEnvironment(Record):
    """What new ranks inherit, so that they start as children of the kernel would."""

    directory: str
    variables: dict[str, str]
    path: list[str]
    argv: list[str]


class MissedCall(Record):
    """An earlier kernel's call, or with no ``number`` what was said between calls."""

    number: int | None
    ranks: list[int]
    kind: Literal["function", "cell", "other"]
    """A visit is "other", as are nbkit's own jobs."""
    news: list[Notification]
    seen: bool = False
    """It has ended, and only its result is left to tell."""


class AttachReply(Record):
    """All that a kernel needs to take a group over."""

    options: StartOptions
    layout: GroupLayout
    metrics: bytes
    missed: list[MissedCall]
    serial: int
    """The serial number up to which ``missed`` covers the notifications."""
    cells: int
    """The highest number in a cell's file name so far. The next kernel must go on from there."""
    dropped: int
    """The bytes of output for which the replay buffer had no room."""
    was_stopped: bool
    """Whether an interrupt stopped a cell's call in the last moments of the kernel before."""


class Notified(Record):
    """A notification for the request with this number, or with None for whoever listens between calls."""

    request: int | None
    news: Notification


class Printed(Record):
    """What the daemon has printed while it starts ranks."""

    text: str
