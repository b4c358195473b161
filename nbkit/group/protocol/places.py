"""Saying where code is, in the user's terms: cells and lines, without nbkit's frames."""

import linecache
import os
import site
import sysconfig
import traceback
import types
from collections.abc import Mapping, Sequence
from pathlib import Path

Frame = tuple[str, int, str]  # file name, line, function

labels: dict[str, str] = {}
"""File name -> "cell 7", for code from the notebook."""

_NBKIT = str(Path(__file__).parents[2]) + os.sep
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), _NBKIT, "<frozen", "<string")
_MOST_FRAMES = 12


def stack_of(frame: types.FrameType | None) -> list[Frame]:
    """The frames of a running call, outermost first, from where the user's code begins."""
    frames = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(frame)][::-1]
    return within_call(frames)


def within_call(frames: list[Frame]) -> list[Frame]:
    """The frames above the worker's own; none if this is not a main thread that runs a call."""
    entries = [i for i, (filename, _, name) in enumerate(frames) if name == "_attempt" and is_ours(filename)]
    return frames[entries[0] + 1 :] if entries else []


def frames_of(trace: types.TracebackType | None) -> list[Frame]:
    return [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_tb(trace)]


def is_ours(filename: str) -> bool:
    return filename.startswith(_NBKIT)


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def place(frames: Sequence[Frame], names: Mapping[str, str] = labels) -> str:
    """The innermost line of the user's own code, such as ``cell 7, line 3``."""
    for filename, line, _ in reversed(frames):
        if is_users(filename):
            return f"{names.get(filename, filename)}, line {line}"
    return ""


def blocking_call(frames: Sequence[Frame]) -> str | None:
    """The ``torch.distributed`` function that a stack ends in, such as ``all_reduce``."""
    name = None
    for filename, _, function in reversed(frames):
        if filename.endswith("distributed_c10d.py"):
            name = function
        elif not is_ours(filename) and not filename.endswith(("c10d_logger.py", "threading.py", "_base.py")):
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
