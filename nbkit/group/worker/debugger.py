"""pdb and ``input()`` on a rank, answered from the notebook."""

import builtins
import pdb
import sys
import types
from collections.abc import Callable
from typing import Any

from nbkit.group.protocol import places
from nbkit.group.protocol.messages import Prompt


def connect_prompts(ask: Callable[..., Any], rank: int) -> None:
    def read_line(prompt: object = "") -> str:
        return str(ask(Prompt(str(prompt))))

    def set_trace(*_: Any, **__: Any) -> None:
        _debugger(rank).set_trace(sys._getframe(1))

    builtins.input = read_line
    sys.breakpointhook = set_trace


def post_mortem(error: BaseException, rank: int) -> None:
    trace: types.TracebackType | None = error.__traceback__
    while trace and trace.tb_next and places.is_ours(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    debugger = _debugger(rank)
    debugger.reset()
    debugger.interaction(None, trace)


def stop_tracing() -> None:
    """End a session that stepped off the end of the call."""
    if isinstance(getattr(sys.gettrace(), "__self__", None), pdb.Pdb):
        sys.settrace(None)


def _debugger(rank: int) -> pdb.Pdb:
    debugger = pdb.Pdb(nosigint=True, readrc=False, skip=["nbkit.*"])
    debugger.prompt = f"(Pdb rank {rank}) "
    return debugger
