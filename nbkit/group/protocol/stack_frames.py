"""Saying where code is, in the user's terms: cells and lines, without nbkit's frames."""

import linecache
import os
import re
import sys
import threading
import traceback
import types
from collections.abc import Mapping, Sequence

from nbkit.distributed.thread_stacks import thread_stacks
from nbkit.distributed.user_code import is_ours as is_ours
from nbkit.distributed.user_code import is_users as is_users
from nbkit.distributed.user_code import labels as labels

Frame = tuple[str, int, str]  # file name, line, function

_MOST_FRAMES = 12
_BENEATH_A_COLLECTIVE = "c10d_logger.py", "_ops.py", "threading.py", "_base.py", "weakref.py", "weakrefset.py"
_CELL_FILE = re.compile(r"(<ranks-\d+>|/[^\s\"']*/ipykernel_\d+/\d+\.py)(?::(\d+)(?=:))?")


def own_stack() -> list[Frame]:
    """The frames of the call that this thread runs, outermost first, from where the user's code begins."""
    return within_call([_frame(*each) for each in traceback.walk_stack(sys._getframe())][::-1])


def main_stack() -> list[Frame]:
    """As ``own_stack``, for a side thread that looks at the main one."""
    frames = thread_stacks(ident := threading.main_thread().ident or 0).get(ident, [])
    return within_call([_frame(each, each.f_lineno) for each in reversed(frames)])


def _frame(frame: types.FrameType, line: int | None) -> Frame:
    """A frame's file, line and function.

    A loop's jump back, where an interrupt often lands, may belong to no line. It gets the last line passed.
    """
    if line is None:
        passed = [number for start, _, number in frame.f_code.co_lines() if number and start <= frame.f_lasti]
        line = passed[-1] if passed else frame.f_code.co_firstlineno
    return frame.f_code.co_filename, line, frame.f_code.co_name


def within_call(frames: list[Frame]) -> list[Frame]:
    """The frames above the worker's own; none if this is not a main thread that runs a call."""
    entries = [i for i, (filename, _, name) in enumerate(frames) if name == "_run_job" and is_ours(filename)]
    return frames[entries[-1] + 1 :] if entries else []


def frames_of(trace: types.TracebackType | None) -> list[Frame]:
    return [_frame(*each) for each in traceback.walk_tb(trace)]


def place(frames: Sequence[Frame], names: Mapping[str, str] = labels) -> str:
    """The innermost line of the user's own code, such as ``cell 7, line 3``."""
    for filename, line, _ in reversed(frames):
        if is_users(filename):
            return f"{names.get(filename, filename)}, line {line}"
    return ""


def source_at(frames: Sequence[Frame]) -> str:
    """The text of the line that ``place`` names."""
    users = [(filename, line) for filename, line, _ in frames if is_users(filename)]
    return linecache.getline(*users[-1]).strip() if users else ""


def with_cell_names(text: str, names: Mapping[str, str] = labels) -> str:
    """Replace the cells' file names in a text, such as a warning, by what the notebook calls those cells.

    >>> with_cell_names('<ranks-4>:2: UserWarning, File "<ranks-4>", <ranks-5>', {"<ranks-4>": "cell 7"})
    'cell 7, line 2: UserWarning, File "cell 7", <ranks-5>'
    """

    def named(match: re.Match[str]) -> str:
        return names[match[1]] + (f", line {match[2]}" if match[2] else "") if match[1] in names else match[0]

    return _CELL_FILE.sub(named, text) if "<ranks-" in text or "ipykernel_" in text else text


def blocking_call(frames: Sequence[Frame]) -> str | None:
    """The ``torch.distributed`` function that a stack ends in, such as ``all_reduce``."""
    name = None
    for filename, _, function in reversed(frames):
        if filename.endswith("distributed_c10d.py"):
            name = function
        elif not is_ours(filename) and not filename.endswith(_BENEATH_A_COLLECTIVE):
            break
    return name


def render(frames: Sequence[Frame]) -> str:
    """A short traceback: the user's frames, and the library frame in which it ends."""
    frames = [frame for frame in frames if not is_ours(frame[0])]
    lines = []
    for index, (filename, line, function) in enumerate(frames):
        if not is_users(filename) and index < len(frames) - 1:
            continue
        where = labels.get(filename) or filename.rpartition("site-packages" + os.sep)[2]
        inside = "" if function == "<module>" else f", in {function}"
        source = linecache.getline(filename, line).strip()
        lines.append(f"  {where}, line {line}{inside}" + (f"\n    {source}" if source else ""))
    if len(lines) > _MOST_FRAMES:
        keep = _MOST_FRAMES // 2
        lines[keep:-keep] = [f"  ... {len(lines) - 2 * keep} more frames ..."]
    return "\n".join(lines)
