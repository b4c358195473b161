"""Telling an object's arguments from its state, by what the methods of its class do with each attribute."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np

_NOT_RUNNING = ("__init__", "load_state_dict", "__setstate__")
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "fill"}


def assigned_after_construction(cls: type) -> set[str]:
    """The attributes that a class's methods assign, apart from those that construct or load it."""
    return {step.argval for code in _running_code(cls) for step in code if step.opname == "STORE_ATTR"}


def arguments_of(value: Any) -> dict[str, Any]:
    """The numbers, strings and tables of them that a constructor was given or worked out, and that stay.

    One that starts as a constant, as in ``self.epoch = 0``, is state that other code may keep up.
    """
    cls, given = type(value), set[str]()
    for constructor in filter(inspect.isfunction, (vars(base).get("__init__") for base in cls.__mro__)):
        given.update(_computed(_instructions(inspect.unwrap(constructor).__code__)))
        given |= inspect.signature(constructor).parameters.keys()
    given -= assigned_after_construction(cls)
    edited = {
        step.argval for code in _running_code(cls) if _edits(code) for step in code if "ATTR" in step.opname
    }
    return {
        name: each
        for name, each in vars(value).items()
        if name in given and (is_scalar(each) or (_is_table(each) and name not in edited))
    }


def _computed(code: list[dis.Instruction]) -> Iterator[str]:
    """The attributes that code assigns from its variables, and not from constants alone.

    A copy of the optimizer's rate is left out. A scheduler that is made after a load would find it decayed.
    """
    mentioned: set[str] = set()  # since the last assignment
    stack: list[Any] = []  # for each value, whether it has a variable in it, or a list of that for a tuple

    def take(count: int) -> list[Any]:
        return [stack.pop() if stack else False for _ in range(count)][::-1]

    for step in code:
        name, count = step.opname, step.arg or 0
        inner = step.argval.co_consts if isinstance(step.argval, CodeType) else [step.argval]
        mentioned.update(each for each in inner if isinstance(each, str))
        if name == "STORE_ATTR":
            if take(2)[0] and not mentioned >= {"param_groups", "lr"}:
                yield step.argval
            mentioned.clear()
        elif name == "BUILD_TUPLE":
            stack.append(items if any(items := take(count)) else False)
        elif name == "UNPACK_SEQUENCE":
            (whole,) = take(1)
            stack += whole[::-1] if isinstance(whole, list) else [whole] * count
        elif name == "SWAP":
            first, *between, last = take(count)
            stack += [last, *between, first]
        elif name == "COPY":
            stack += [*(items := take(count)), items[0]]
        elif (effect := dis.stack_effect(step.opcode, step.arg)) > 0:
            stack += ["FAST" in name or "DEREF" in name] * effect
        else:
            stack.append(any(take(1 - effect)))


def is_scalar(value: Any) -> bool:
    """Whether this is one number or string."""
    return isinstance(value, int | float | str | np.number)


def _is_table(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_scalar, value))


def _edits(code: list[dis.Instruction]) -> bool:
    """Whether code may change a list or an array in place. ``group["lr"] = rate`` does not."""
    return any(
        (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _MUTATORS)
        or step.opname in ("STORE_SLICE", "DELETE_SUBSCR")
        or (
            step.opname == "STORE_SUBSCR" and not (key.opname == "LOAD_CONST" and isinstance(key.argval, str))
        )
        for key, step in itertools.pairwise(code)
    )


def _running_code(cls: type) -> Iterator[list[dis.Instruction]]:
    for base in cls.__mro__:
        for name, method in vars(base).items():
            if inspect.isfunction(method) and name not in _NOT_RUNNING:
                yield _instructions(inspect.unwrap(method).__code__, nested=True)


def _instructions(code: CodeType, *, nested: bool = False) -> list[dis.Instruction]:
    own = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    inner = [each for each in code.co_consts if nested and isinstance(each, CodeType)]
    return own + [step for each in inner for step in _instructions(each, nested=True)]
