"""The exceptions that nbkit raises of its own."""

from typing import TypeVar

__all__ = ["CheckpointError", "DeadlockError", "GroupClosedError", "GroupError", "RankDiedError", "RankError"]

_Error = TypeVar("_Error", bound=BaseException)


def _brief(error: BaseException) -> list[str]:
    return [f"\x1b[31m{type(error).__name__}\x1b[0m: {error}"]


def briefly(error: _Error) -> _Error:
    """Have IPython show an error's message alone, as it does for a GroupError."""
    vars(error)["_render_traceback_"] = lambda: _brief(error)
    return error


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


class GroupClosedError(GroupError):
    """The group was closed, or replaced by another of its name."""


class CheckpointError(RuntimeError):
    """A checkpoint is missing, damaged or does not fit the state it should be loaded into."""
