"""pdb and ``input()`` on a rank, answered from the notebook."""

import builtins
import pdb
import sys
import types
from collections.abc import Callable
from typing import Any

from nbkit.group.protocol import stack_frames
from nbkit.group.protocol.messages import Prompt


class _Debugger(pdb.Pdb):
    """Leaves out nbkit's frames, and after an error opens in the user's innermost one."""

    def __init__(self, rank: int) -> None:
        super().__init__(nosigint=True, readrc=False, skip=["nbkit.*"])
        self.prompt = f"(Pdb rank {rank}) "

    def get_stack(self, f: types.FrameType | None, t: types.TracebackType | None) -> tuple[list[Any], int]:
        stack, index = super().get_stack(f, t)
        if f is not None:
            return stack, index
        stack = [entry for entry in stack if not stack_frames.is_ours(entry[0].f_code.co_filename)] or stack
        users = [n for n, (frame, _) in enumerate(stack) if stack_frames.is_users(frame.f_code.co_filename)]
        return stack, max(users, default=len(stack) - 1)


def connect_prompts(ask: Callable[..., Any], rank: int) -> None:
    def read_line(prompt: object = "") -> str:
        return str(ask(Prompt(str(prompt))))

    def set_trace(*_: Any, **__: Any) -> None:
        _Debugger(rank).set_trace(sys._getframe(1))

    builtins.input = read_line
    sys.breakpointhook = set_trace


def post_mortem(error: BaseException, rank: int) -> None:
    debugger = _Debugger(rank)
    debugger.reset()
    debugger.interaction(None, error.__traceback__)


def stop_tracing() -> None:
    """End a session that stepped off the end of the call."""
    if isinstance(getattr(sys.gettrace(), "__self__", None), pdb.Pdb):
        sys.settrace(None)
