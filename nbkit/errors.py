"""nbkit's own exceptions, and how IPython displays them."""

import functools
import re
from typing import TypeVar

__all__ = [
    "CheckpointError",
    "DeadlockError",
    "GroupClosedError",
    "GroupError",
    "NoRoomForSnapshot",
    "RankDiedError",
    "RankError",
]

_Error = TypeVar("_Error", bound=BaseException)


_FRAME = re.compile(r"^  (\S.*), line (\d+)(?:, in (.+))?(?:\n    (.+))?$", re.MULTILINE)
_RAISED = re.compile(r"^((?:ranks? [-\d, ]+ raised|which followed) )([\w.]+)(?=:|$)", re.MULTILINE)
_RED, _GREEN, _CYAN, _PLAIN = "\x1b[31m", "\x1b[32m", "\x1b[36m", "\x1b[0m"


def _highlighted(frame: re.Match[str]) -> str:
    from rich.console import Console
    from rich.syntax import Syntax

    where, line, function, source = frame.groups()
    inside = f", in {_CYAN}{function}{_PLAIN}" if function else ""
    pieces = Syntax("", "python", theme="ansi_light").highlight(source or "").render(Console())
    code = "".join(style.render(text) if style else text for text, style, _ in pieces if text != "\n")
    return f"  {_GREEN}{where}, line {line}{_PLAIN}{inside}" + (f"\n    {code}" if source else "")


def _brief(error: BaseException) -> list[str]:
    """Render an error without its traceback, and colour the ranks' frames in its message as IPython would."""
    message = _RAISED.sub(rf"\1{_RED}\2{_PLAIN}", _FRAME.sub(_highlighted, str(error)))
    return [f"{_RED}{type(error).__name__}{_PLAIN}: {message}"]


def briefly(error: _Error) -> _Error:
    """Make IPython show an error's message without a traceback, as it does for a ``GroupError``."""
    vars(error)["_render_traceback_"] = functools.partial(_brief, error)
    return error


STOPPED = "stopped"
"""What ``fault_of`` says of a stop, which charts do not call a fault."""


def fault_of(error: BaseException | None) -> str:
    """Describe in a few words the error that ended a cell, to label a chart. No error gives ""."""
    if error is None or isinstance(error, KeyboardInterrupt):
        return STOPPED if error else ""
    line = str(error).partition("\n")[0]
    return (line if isinstance(error, GroupError) else f"{type(error).__name__}: {line}")[:120]


class GroupError(RuntimeError):
    """Something went wrong with a group of ranks. The message says what was kept and what to run next."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of the kernel's stack, which would hold only nbkit's waiting loop.
        return _brief(self)


class RankError(GroupError):
    """Code raised on a rank. The original exception is ``__cause__``.

    ``ranks`` are all the ranks that failed of their own accord, and ``rank`` is the one behind ``__cause__``.
    """

    def __init__(self, message: str, rank: int = 0, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.rank = rank
        self.ranks = ranks or (rank,)


class DeadlockError(GroupError):
    """The ranks' collectives did not pair up, so the call could never have ended well."""


class RankDiedError(GroupError):
    """A rank's process ended or its host was lost.

    ``signal`` is the signal's name, such as ``"SIGKILL"``, and ``exit_code`` is the status of a process
    that exited by itself. Either is None when it does not apply or is not known.
    """

    def __init__(
        self, message: str, rank: int = 0, signal: str | None = None, exit_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.signal = signal
        self.exit_code = exit_code


class NoRoomForSnapshot(GroupError):
    """A snapshot does not fit a host's free memory, or a rank's limit on memory."""


class GroupClosedError(GroupError):
    """The group was closed, or replaced by another of its name."""


class CheckpointError(RuntimeError):
    """A checkpoint is missing, damaged or does not fit the state it should be loaded into."""
