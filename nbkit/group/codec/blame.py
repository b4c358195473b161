"""Finding the part of a value that cannot be pickled."""

import time
import types
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, takewhile
from typing import Any

from nbkit._torch.modules import CHILDREN

_MOST_PARTS = 10_000
_SEARCH_S = 1.0  # after that, the part found so far will do


class Refusal(TypeError):
    """Raised by an object that will not be pickled, whatever its parts are, with a reason and advice."""


def culprit(path: str, value: Any, attempt: Callable[[Any], object]) -> tuple[str, Any]:
    """The attribute path and value of the innermost part on which ``attempt`` raises.

    >>> import pickle, threading
    >>> culprit("config", {"a": 1, "b": [2, threading.Lock()]}, pickle.dumps)[0]
    "config['b'][1]"
    """
    seen, deadline = {id(value)}, time.monotonic() + _SEARCH_S
    while True:
        if _refuses(value):
            return path, value
        parts = takewhile(lambda _: time.monotonic() < deadline, islice(parts_of(value), _MOST_PARTS))
        failing = [(step, part) for step, part in parts if _fails(attempt, part)]
        failing = [(step, part) for step, part in failing if id(part) not in seen]
        if not failing:
            return path, value
        # A part with no parts of its own is to blame itself; another may only lead back to its parent.
        step, value = min(failing, key=lambda pair: next(parts_of(pair[1]), None) is not None)
        seen.add(id(value))
        path += step


def _refuses(value: Any) -> bool:
    try:
        kind: Any = type(value)
        if kind.__reduce__ is not object.__reduce__:  # that one aborts the process on a C++ object
            value.__reduce__()
    except Exception as error:
        return isinstance(error, Refusal)
    return False


def _fails(attempt: Callable[[Any], object], value: Any) -> bool:
    try:
        attempt(value)
    except Exception as error:
        # Of something nested too deeply, no part is more to blame than the whole.
        return not any(isinstance(each, RecursionError) for each in (error, error.__cause__))
    return False


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        yield ".__defaults__", value.__defaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield f".<closure>.{name}", cell.cell_contents
    elif not isinstance(value, types.ModuleType):
        # A module's children come first, since its hooks may lead back to it.
        for name, part in sorted(
            getattr(value, "__dict__", {}).items(), key=lambda item: item[0] != CHILDREN
        ):
            if name == CHILDREN:
                yield from ((f".{child}", module) for child, module in part.items())
            elif not name.startswith("__") and name != "_abc_impl":
                yield f".{name}", part
