"""``scope``, the object through which users reach the locals of a call. ``attempts.py`` decides which."""

import types
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbkit.group.worker import local_values

ABSENT, FREED = object(), object()


class WeakLocal(weakref.ref[Any]):
    """A local that a variable holds too, so that deleting the variable still frees it."""


@dataclass
class FunctionLocals:
    """The locals of one function. ``frame`` is set only while that function is paused."""

    function: str
    values: dict[str, Any]
    training: list[str]
    """The names of its training objects, and of what holds them."""
    entry_points: set[str] = field(default_factory=set)
    frame: types.FrameType | None = None

    def get(self, name: str) -> Any:
        value = self.values.get(name, ABSENT)
        return (FREED if (alive := value()) is None else alive) if type(value) is WeakLocal else value

    def own(self) -> list[str]:
        """The training objects that would be lost without this."""
        return [name for name in self.training if type(self.values[name]) is not WeakLocal]

    def drop(self, name: str) -> None:
        del self.values[name]
        self.training = [each for each in self.training if each != name]


class Scope:
    """The locals of the user's functions, as attributes. The innermost function's come first.

    ``scope["main"]`` or ``scope[1]`` has those of one function. While a run is paused, an assignment such as
    ``scope.lr = 0.1`` changes that local in the run.
    """

    def __init__(self, functions: Any, variables: dict[str, Any]) -> None:
        vars(self).update(_functions=functions, _variables=variables)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        function = _first_with(name, self._functions())
        value = function.get(name) if function else self._variables.get(name, ABSENT)
        if value is ABSENT:
            raise AttributeError(f"scope has no {name!r}. It has: {', '.join(dir(self)[:40]) or 'nothing'}.")
        if value is FREED:
            raise AttributeError(
                f"scope.{name} has been freed. Tensors, graphs and open files stay only until a call "
                "that does not mention scope, so look at them first."
            )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if (function := _first_with(name, self._functions())) is None:
            raise AttributeError(f"No function in scope has a local {name!r}. For a variable, drop `scope.`.")
        function.values[name] = value
        if function.frame:
            local_values.write_local(function.frame, name, value)

    def __delattr__(self, name: str) -> None:
        if (function := _first_with(name, self._functions())) is None or function.frame:
            raise AttributeError(f"No function that has ended has a local {name!r}.")
        function.drop(name)

    def __getitem__(self, which: str | int) -> "Scope":
        functions = self._functions()
        names = [each.function for each in functions]
        if which not in (*names, *range(-len(names), len(names))):
            raise KeyError(f"scope has no function {which!r}. From the innermost, it has {names}.")
        chosen = functions[which if isinstance(which, int) else names.index(which)]
        return Scope(lambda: [each for each in self._functions() if each is chosen], {})

    __iter__ = None

    def __dir__(self) -> list[str]:
        return sorted(
            {name for each in self._functions() for name in each.values if each.get(name) is not FREED}
        )

    def __repr__(self) -> str:
        rows = [
            f"scope[{index}]  {each.function}: {', '.join(dir(self[index]))}"
            for index, each in enumerate(self._functions())
        ]
        return "\n".join(rows) or "scope has no function's locals."

    def __reduce__(self) -> Any:
        return types.SimpleNamespace, (), {name: getattr(self, name) for name in dir(self)}


def _first_with(name: str, functions: Iterable[FunctionLocals]) -> FunctionLocals | None:
    return next((each for each in functions if name in each.values), None)


def expressions_for(functions: list[FunctionLocals]) -> dict[tuple[int, str], str]:
    """How each local is reached through ``scope``, by its function's id and its name."""
    names, found = [each.function for each in functions], {}
    for index, function in enumerate(functions):
        which = f'"{function.function}"' if names.index(function.function) == index else index
        for name in function.values:
            is_first = _first_with(name, functions) is function
            found[id(function), name] = f"scope.{name}" if is_first else f"scope[{which}].{name}"
    return found
