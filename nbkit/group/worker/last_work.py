"""Finding the functions that are a script's last work, such as ``main``, so that their models outlast it.

A function's locals go when it returns, unless its frame is held. Holding every frame would keep each fold's
model alive through the next fold. So a frame is held only if its callers have nothing left to do but wind
down: they are in no loop, and their remaining code neither computes with torch nor collects garbage.
"""

import dis
import sys
import threading
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import Any

from nbkit.distributed.user_code import is_users
from nbkit.group.worker.local_values import is_function, training_objects_in

_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"}
_ENDS |= {"JUMP_BACKWARD_NO_INTERRUPT"}
_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME"
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_QUIET_TORCH = "torch.distributed", "torch.cuda", "torch.accelerator", "torch.serialization"
_WANTS_MEMORY = "collect", "empty_cache"
_UNKNOWN = object()


class LastWork:
    """The frames of one script's last work, innermost first. Call ``note`` whenever it builds or trains."""

    def __init__(self, script: types.CodeType) -> None:
        self.frames: list[types.FrameType] = []
        self._script, self._thread = script, threading.get_ident()
        self._verdicts: dict[tuple[types.CodeType, int, bool], bool] = {}

    def note(self, *, has_trained: bool) -> None:
        """Hold those of the running functions that qualify, and let go of any that have returned."""
        if threading.get_ident() != self._thread:
            return
        stack = []
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if is_users(frame.f_code.co_filename):
                stack.append(frame)
            if frame.f_code is self._script:
                break
        held, is_last = [], True
        for frame in reversed(stack):
            if is_function(frame) and (is_last or frame in self.frames):
                held.append(frame)
            is_last = is_last and self._only_winds_down(frame, has_trained)
        self.frames = held[::-1]

    def _only_winds_down(self, frame: types.FrameType, has_trained: bool) -> bool:
        if (key := (frame.f_code, frame.f_lasti, has_trained)) not in self._verdicts:
            rest = _instructions_after(frame.f_code, frame.f_lasti)
            self._verdicts[key] = rest is not None and not _is_work(rest, frame.f_globals, has_trained, set())
        return self._verdicts[key]


def _instructions_after(code: types.CodeType, offset: int) -> list[dis.Instruction] | None:
    """The instructions that can run after the one at this offset, or None if that one can run again."""
    instructions = list(dis.get_instructions(code))
    index_of = {each.offset: index for index, each in enumerate(instructions)}
    current = max(index for start, index in index_of.items() if start <= offset)
    pending, reached = [current + 1], set()
    while pending:
        if (index := pending.pop()) not in reached and index < len(instructions):
            reached.add(index)
            if instructions[index].opcode in dis.hasjrel:
                pending.append(index_of[instructions[index].argval])
            if instructions[index].opname not in _ENDS:
                pending.append(index + 1)
    return None if current in reached else [instructions[index] for index in sorted(reached)]


def _is_work(
    instructions: Sequence[dis.Instruction], names: dict[str, Any], has_trained: bool, seen: set[Any]
) -> bool:
    """Whether this code may need the memory of a function that has returned.

    A function that has not trained may be building something for its caller. So then the use of any object
    that does not exist yet counts, as in ``trainer = build(); trainer.fit()``.
    """
    for value, attributes in _references(instructions, names):
        while attributes and isinstance(value, types.ModuleType) and attributes[0] in vars(value):
            value, attributes = vars(value)[attributes[0]], attributes[1:]
            if getattr(value, "__name__", None) in _WANTS_MEMORY:
                return True
        if value is _UNKNOWN:
            is_work = any(not has_trained or name in _WANTS_MEMORY for name in attributes)
        elif isinstance(value, types.FunctionType) and is_users(value.__code__.co_filename):
            is_new, body = value not in seen, list(dis.get_instructions(value.__code__))
            seen.add(value)
            is_work = is_new and _is_work(body, value.__globals__, has_trained, seen)
        elif isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
            module = value.__module__ or ""
            is_torchs = module.partition(".")[0] == "torch" and not module.startswith(_QUIET_TORCH)
            is_work = is_torchs or (module == "__main__" and isinstance(value, type))
        else:
            is_work = bool(training_objects_in(value))
        if is_work:
            return True
    return False


def _references(
    instructions: Sequence[dis.Instruction], names: dict[str, Any]
) -> Iterator[tuple[Any, list[str]]]:
    """Each variable that the code loads, with the attributes that it then takes in a row."""
    value, attributes = _UNKNOWN, list[str]()
    for instruction in instructions:
        if instruction.opname in _ATTRIBUTE_LOADS:
            attributes.append(instruction.argval)
        elif instruction.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
            yield value, attributes
            is_global = instruction.opname in _GLOBAL_LOADS
            value, attributes = names.get(instruction.argval, _UNKNOWN) if is_global else _UNKNOWN, []
    yield value, attributes
