"""An exception on a rank, in a form that always reaches the owner."""

import contextlib

from nbkit.group.protocol.payload import Payload
from nbkit.group.protocol.records import Record


class Failure(Record):
    """``summary`` is the exception's type and message, and ``place`` the user's innermost line."""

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
