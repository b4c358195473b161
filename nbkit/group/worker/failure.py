"""Turning an exception into a ``Failure``."""

import contextlib
import re
import traceback

from nbkit._torch.stacks import PASS_FUNCTIONS
from nbkit.group.codec.results import ResultPickler
from nbkit.group.protocol import stack_frames
from nbkit.group.protocol.messages import Failure

_LONGEST_SUMMARY = 10_000
_TRANSPORT = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|pair closure|NCCL communicator was aborted"
    r"|ncclRemoteError|nbkit released"
)


def failure_of(error: BaseException) -> Failure:
    """Describe an exception for the owner. This never raises, since that would end the rank."""
    try:
        return _described(error)
    except Exception as mishap:
        trace = f"nbkit could not say more, for a {type(mishap).__name__}."
        return Failure(type(error).__name__, trace, interrupted=isinstance(error, KeyboardInterrupt))


def behind_exit(error: BaseException) -> BaseException:
    """The exception that a framework has answered with ``sys.exit(1)``, as Hydra and Lightning do."""
    while isinstance(error, SystemExit) and isinstance(error.code, int) and error.__context__:
        frames = stack_frames.frames_of(error.__traceback__)
        if frames and stack_frames.is_users(frames[-1][0]):
            break
        error = error.__context__
    return error


def _described(raised: BaseException) -> Failure:
    error, frames = behind_exit(raised), stack_frames.frames_of(raised.__traceback__)
    if error is not raised:  # its own traceback begins where it was caught
        frames = [*frames[:-1], *stack_frames.frames_of(error.__traceback__)]
    summary = _summary(error)
    uncompiled = (
        isinstance(error, SyntaxError)
        and error.filename in stack_frames.labels
        and not stack_frames.place(frames)
    )
    trace = "" if uncompiled else stack_frames.render(frames)
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None:
        origin = stack_frames.render(stack_frames.frames_of(earlier.__traceback__))
        trace += f"\nwhich followed {_summary(earlier)}\n{origin}".rstrip()
    original = None
    with contextlib.suppress(Exception):
        original = ResultPickler("alone").pack(error)
    return Failure(
        summary,
        trace,
        stack_frames.place(frames),
        isinstance(error, KeyboardInterrupt),
        _may_be_torchs(error) and bool(_TRANSPORT.search(summary)),
        any(function in PASS_FUNCTIONS for _, _, function in frames),
        original,
        source=stack_frames.source_at(frames),
        uncompiled=uncompiled,
    )


def _may_be_torchs(error: BaseException) -> bool:
    """Whether torch or nbkit may have raised this error.

    A user's download can have its connection reset too.
    """
    return type(error) is RuntimeError or type(error).__module__.startswith(("torch", "nbkit"))


def _summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)
    if isinstance(error, SyntaxError) and error.filename in stack_frames.labels:
        where = f"  {stack_frames.labels[error.filename]}, line {error.lineno}\n"
        lines = [lines[-1], where, *lines[1:-1]]
    text = stack_frames.with_cell_names("".join(lines).strip())
    return (
        text if len(text) <= _LONGEST_SUMMARY else f"{text[:_LONGEST_SUMMARY]} ... (the rest is in __cause__)"
    )
