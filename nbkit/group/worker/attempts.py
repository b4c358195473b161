"""Keeping the locals of a call that is paused, was stopped or has failed, and of a script that has ended.

Each such call is an ``Attempt``. Its training objects stay until its code runs again, and answer to their
bare names. Its other locals stay until the next attempt, except that tensors and graphs are freed by the
first call that does not mention ``scope``.

A script's training objects become variables of the rank. Those of a function, or of a paused run, are only
lent to ``__main__`` while jobs run, so that they never count as the rank's own and replace nothing for good.
"""

import contextlib
import io
import re
import traceback
import types
from collections import ChainMap
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbkit.group.protocol.leftovers import SCOPE, SCRIPT_WITH_VARIABLES, Leftover, ScopeSummary, script_name
from nbkit.group.snapshot.index import LAST_ATTEMPT
from nbkit.group.worker import local_values
from nbkit.group.worker.call_locals import frames_of, read_functions
from nbkit.group.worker.scope import ABSENT, FREED, FunctionLocals, Scope, WeakLocal, expressions_for
from nbkit.object_graph import ATOMS

_MOST_NAMED = 8


@dataclass
class Attempt:
    """What is kept of one call, or of one run of a script. Its functions are listed innermost first."""

    call: int
    code: str
    functions: list[FunctionLocals]
    script: str = ""
    variables: dict[str, int] = field(default_factory=dict)
    """The large variables that the script has left, with their ids, which tell if they were replaced."""
    needs_saving: bool = False


def bare_names(functions: list[FunctionLocals]) -> dict[str, FunctionLocals]:
    """By name, the function whose training object answers to it. A model's layers do not."""
    found: dict[str, FunctionLocals] = {}
    for function in functions:
        if function.function != "forward":
            for name in function.training:
                found.setdefault(name, function)
    return {name: each for name, each in found.items() if name not in ("self", "cls", SCOPE)}


def name_training_objects(
    functions: list[FunctionLocals], names: dict[str, Any], before: dict[str, int]
) -> list[str]:
    """Make variables of the training objects in a script's functions, unless it has assigned those names.

    ``before`` has the ids of the variables that the script found. Returns the names of all that it leaves.
    """
    made = [name for name, value in names.items() if before.get(name) != id(value)]
    found = {name: each.get(name) for name, each in bare_names(functions).items() if name not in made}
    names.update(found)
    return [*made, *found]


class Attempts:
    """A rank's attempts, newest first. A paused run comes before them all."""

    def __init__(self, names: dict[str, Any], set_aside: dict[str, Any]) -> None:
        """``set_aside`` has the rank's variables while a script has ``names``."""
        self._set_aside = set_aside
        self.script = ""
        """The script that is running, if any."""
        self._names = names
        self._attempts: list[Attempt] = []
        self._paused: Attempt | None = None
        self._scope = Scope(self._functions, names)
        self._is_offered = False  # whether `scope` exists, which it does from the first fault or pause
        self._lent: dict[str, tuple[Any, Any]] = {}  # by name, what is lent and the variable that it hides
        self._call, self._code = 0, ""
        self._newest: Attempt | None = None  # until the owner has been told of it
        self._has_tensors = self._has_changed = False
        self._unsaved: Collection[str] = ()

    def _functions(self) -> list[FunctionLocals]:
        return [
            each for attempt in filter(None, (self._paused, *self._attempts)) for each in attempt.functions
        ]

    def paused_locals(self) -> list[tuple[tuple[int, str], Any]]:
        """The locals of the paused run, each under its function's place and its name."""
        functions = enumerate(self._paused.functions if self._paused else ())
        return [((place, name), each.get(name)) for place, each in functions for name in each.values]

    # Keeping

    def begin_call(self, call: int, code: str, giving_way: Collection[int]) -> None:
        """Free what this call does not need. ``giving_way`` has the numbers of the calls that it repeats."""
        self._call, self._code = call, code
        if self._has_tensors and SCOPE not in _words(code):
            self._free_tensors()
        if giving_way:
            self._give_way([each for each in self._attempts if each.call in giving_way], self._unsaved)

    @contextlib.contextmanager
    def running_script(self, target: str) -> Iterator[None]:
        """Span a script, which sees no lent name. If this call has run it before, that run gives way."""
        self.withdraw()
        outer, self.script = self.script, script_name(target)
        self._give_way(
            [each for each in self._attempts if (each.call, each.script) == (self._call, self.script)]
        )
        try:
            yield
        finally:
            self.script = outer
            self.lend()

    @contextlib.contextmanager
    def paused(self, frame: types.FrameType) -> Iterator[None]:
        """Span a pause in this frame. It holds the run's locals no longer than that."""
        self.withdraw()
        call = self._call, self._code
        functions = self._read([each for each, _ in traceback.walk_stack(frame)], is_live=True)
        self._paused = self._newest = Attempt(*call, functions, self.script)
        script, self.script, self._is_offered, self._has_changed = self.script, "", True, True
        del functions
        try:
            yield
        finally:
            self.withdraw()
            (self._call, self._code), self.script = call, script
            self._paused, self._newest, self._has_changed = None, None, True
            if not script:
                self.lend(self._code)

    def keep_failed(self, error: BaseException) -> None:
        """Keep the locals of the functions that an exception has ended, unless a script has kept them."""
        if not (self._newest and self._newest.script and self._newest is not self._paused):
            self.withdraw()
            self._keep(Attempt(self._call, self._code, self._read(frames_of(error))))

    def keep_script(self, frames: list[types.FrameType], before: dict[str, int], *, has_failed: bool) -> None:
        """Keep what a script leaves, before it gives ``__main__`` back. ``before`` has the ids it found."""
        attempt = Attempt(self._call, self._code, self._read(frames), self.script)
        for name in name_training_objects(attempt.functions, self._names, before):
            value = self._names[name]
            _, enclosed = local_values.enclosed_by(value) or (None, {})
            is_training = bool(local_values.training_objects_in([value, enclosed]))
            if not name.startswith("__") and (is_training or not local_values.is_small(value)):
                attempt.variables[name] = id(value)
                attempt.needs_saving |= not issubclass(type(value), Iterator | io.IOBase)
        self._keep(attempt)
        if not has_failed:
            self._free_tensors()

    def _keep(self, attempt: Attempt) -> None:
        self._is_offered = self._has_changed = True
        if not (attempt.functions or attempt.script):
            return  # a mistake in a cell leaves scope as it was
        self._let_go_of_shared(attempt)
        attempt.needs_saving |= any(
            local_values.has_progress(each.values[name]) for each in attempt.functions for name in each.own()
        )
        for function in (each for earlier in self._attempts for each in earlier.functions):
            function.training = function.own()
            function.values = {name: function.values[name] for name in function.training}
        for earlier in self._attempts:
            earlier.functions = [each for each in earlier.functions if each.values]
        self._attempts = [
            attempt,
            *(each for each in self._attempts if each.functions or self._left_by(each)),
        ]
        self._newest, self._has_tensors = attempt, True

    def _read(self, frames: list[types.FrameType], *, is_live: bool = False) -> list[FunctionLocals]:
        return read_functions(frames, self._names, self._roots(), is_live=is_live)

    def _roots(self) -> list[Any]:
        variables = [value for name, value in list(self._names.items()) if not name.startswith("__")]
        return variables + [each.values[name] for each in self._functions() for name in each.own()]

    def _let_go_of_shared(self, attempt: Attempt) -> None:
        places = [(each.values, name) for each in attempt.functions for name in each.own()]
        shared = (
            local_values.held_by(self._roots(), [values[name] for values, name in places]) if places else ()
        )
        for values, name in places:
            if id(values[name]) in shared:
                with contextlib.suppress(TypeError):  # a dict or a list has no weak references
                    values[name] = WeakLocal(values[name])

    # Freeing

    def _free_tensors(self) -> None:
        self._has_tensors = False
        for function in (each for attempt in self._attempts for each in attempt.functions):
            for name in function.values.keys() - function.training:
                function.values[name] = local_values.lasting_part(function.values[name], FREED)

    def _give_way(self, attempts: list[Attempt], unsaved: Collection[str] = ()) -> None:
        """Drop these attempts, but for the values that the last snapshot could not keep."""
        expressions = expressions_for(self._functions())
        for attempt in attempts:
            for name in self._left_by(attempt):
                if name not in unsaved:
                    del self._names[name]
            for function in attempt.functions:
                function.training = [n for n in function.own() if expressions[id(function), n] in unsaved]
                function.values = {name: function.values[name] for name in function.training}
            attempt.functions = [each for each in attempt.functions if each.values]
        if attempts:
            self._attempts = [each for each in self._attempts if each.functions or self._left_by(each)]
            self._has_changed = True
            local_values.collect_garbage()

    def _left_by(self, attempt: Attempt) -> list[str]:
        """The variables that still hold what this script put there."""
        names = ChainMap(self._names, self._set_aside)
        return [name for name, identity in attempt.variables.items() if id(names.get(name)) == identity]

    def clear(self) -> None:
        self.withdraw()
        self._attempts, self._newest, self._has_changed = [], None, True

    # Bare names

    def lend(self, code: str = "") -> None:
        """Put ``scope`` and the bare names into ``__main__``. Only those of a paused run hide a variable.

        An object that a variable holds too is lent only to ``code`` that names it.
        """
        if not self._is_offered:
            return
        for name, function in bare_names(self._paused.functions).items() if self._paused else ():
            self._lend(name, function.get(name))
        for attempt in self._attempts:
            for name, function in bare_names(attempt.functions).items() if not attempt.script else ():
                is_wanted = name in function.own() or name in _words(code)
                if is_wanted and name not in self._names and function.get(name) is not FREED:
                    self._lend(name, function.get(name))
        for name in self._set_aside.keys() - self._names.keys() if self._paused else ():
            self._lend(name, self._set_aside[name])
        if SCOPE not in self._names:
            self._lend(SCOPE, self._scope)

    def _lend(self, name: str, value: Any) -> None:
        if name not in self._lent:
            self._lent[name], self._names[name] = (value, self._names.get(name, ABSENT)), value

    def withdraw(self) -> None:
        """Take the lent names out again. One that was assigned stays, and one that was deleted is freed."""
        while self._lent:
            name, (value, hidden) = self._lent.popitem()
            current = self._names.get(name, ABSENT)
            if current is ABSENT:
                self._forget(value)
            if current is value or current is ABSENT:
                self._names.pop(name, None)
                if hidden is not ABSENT:
                    self._names[name] = hidden

    def _forget(self, value: Any) -> None:
        self._has_changed = True
        for function in (each for attempt in self._attempts for each in attempt.functions):
            for name in list(function.values):
                if value is self._scope or function.get(name) is value:
                    function.drop(name)

    # Telling the owner

    def summary(self, *, names_changed: bool) -> ScopeSummary | None:
        """What the owner should know, or None if that is as it was. No name may be lent at this time."""
        if not (self._has_changed or names_changed):
            return None
        newest, self._newest, self._has_changed = self._newest, None, False
        lenders = filter(None, (self._paused, *(each for each in self._attempts if not each.script)))
        names = sorted(
            {name for each in lenders for name in bare_names(each.functions)}
            | ({SCOPE} if self._is_offered else set())
        )
        leftovers = list(filter(None, map(self._leftover, self._attempts)))
        return ScopeSummary(self._news(newest) if newest else "", names, leftovers, self._a_model())

    def _leftover(self, attempt: Attempt) -> Leftover | None:
        holding = [index for index, each in enumerate(attempt.functions) if each.own()]
        if not (holding or attempt.variables):
            return None
        if attempt.script:
            entry_points, names = {attempt.script}, {SCRIPT_WITH_VARIABLES, *self._left_by(attempt)}
        else:
            named = [index for index in holding if attempt.functions[index].entry_points]
            outer = attempt.functions[max(named, default=0) :]
            entry_points = {name for each in outer for name in each.entry_points}
            names = {
                n
                for n, each in bare_names(attempt.functions).items()
                if n in each.own() and n not in self._names
            }
        return Leftover(attempt.call, attempt.code, entry_points, names | {SCOPE}, attempt.needs_saving)

    def _news(self, attempt: Attempt) -> str:
        bare, expressions, found = bare_names(attempt.functions), expressions_for(self._functions()), {}
        for function in reversed(attempt.functions):
            for name in function.training if function.function != "forward" else ():
                value = function.get(name)
                is_bare = bare.get(name) is function and (
                    attempt is self._paused or (attempt.script and self._names.get(name) is value)
                )
                is_new = (
                    self._names.get(name) is not value if attempt is self._paused else name in function.own()
                )
                if is_bare and (is_new or attempt.script):
                    found[id(value)] = name
                elif is_new:  # several functions may hold it, and the shortest way is named
                    ways = expressions[id(function), name], found.get(id(value))
                    found[id(value)] = min(filter(None, ways[::-1]), key=lambda way: ("." in way, "[" in way))
        values = {id(each.get(name)): each.get(name) for each in attempt.functions for name in each.training}
        if not (
            named := [f"`{found[key]}`" for key in sorted(found, key=lambda key: _place_in_list(values[key]))]
        ):
            return ""
        listed = ", ".join(named[:_MOST_NAMED]) + (" and more" if named[_MOST_NAMED:] else "")
        if attempt is self._paused:
            return (
                f"While the run is paused, you can reach its {listed}, and its other locals through `scope`."
            )
        kept = f"Kept from the {'script' if attempt.script else 'call'}: {listed}."
        saved = f" Running it again moves them into the snapshot {LAST_ATTEMPT!r}." * attempt.needs_saving
        return f"{kept}{saved} `scope` has its other locals."

    def _a_model(self) -> str:
        expressions = expressions_for(self._functions())
        kept = {
            expressions[id(each), name]: each.get(name) for each in self._functions() for name in each.own()
        }
        models = [name for name, value in (kept | self._names).items() if issubclass(type(value), nn.Module)]
        return min(models, key=lambda name: not name.endswith("model"), default="")

    # Snapshots

    def by_name(self, variables: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Training objects, scalars and variables, in the order in which they answer to their names."""

        def locals_of(attempts: Iterable[Attempt | None]) -> list[tuple[str, Any]]:
            return [
                (name, each.get(name))
                for attempt in filter(None, attempts)
                for each in attempt.functions
                for name, value in each.values.items()
                if each.function != "forward" and (name in each.training or type(value) in ATOMS)
            ]

        return [*locals_of([self._paused]), *variables.items(), *locals_of(self._attempts)]

    def is_essential(self, value: Any) -> bool:
        """Whether a snapshot that is short of memory still keeps a value."""
        return local_values.has_progress(value) or local_values.is_small(value)

    def for_snapshot(self) -> tuple[dict[str, Any], Any]:
        """The training objects and scalars, by their expressions, and what ``from_snapshot`` needs."""
        expressions, values, layout = expressions_for(self._functions()), dict[str, Any](), []
        for attempt in filter(None, (self._paused, *self._attempts)):
            functions = []
            for each in attempt.functions:
                keys = {
                    name: expressions[id(each), name]
                    for name, value in each.values.items()
                    if each.get(name) is not FREED and (name in each.training or type(value) in ATOMS)
                }
                values |= {key: each.get(name) for name, key in keys.items()}
                functions.append(replace(each, values=keys, frame=None))
            variables = dict.fromkeys(self._left_by(attempt), 0)
            layout.append(
                (replace(attempt, functions=functions, variables=variables), attempt is self._paused)
            )
        return values, layout

    def note_unsaved(self, left_out: Mapping[str, Any], saved_ids: Container[int]) -> None:
        """Note what must not give way: values that a snapshot left out, unless it has all that they train."""
        self._unsaved = [
            name
            for name, value in left_out.items()
            if not (held := local_values.training_objects_in(value))
            or any(id(each) not in saved_ids for each in held)
        ]

    def from_snapshot(self, layout: Any) -> None:
        """Take the values that ``for_snapshot`` gave out of ``__main__``, into which they were restored."""
        self.clear()
        for attempt, _ in layout:
            for each in attempt.functions:
                each.values = {
                    name: self._names.pop(key) for name, key in each.values.items() if key in self._names
                }
                each.training = [name for name in each.training if name in each.values]
        for attempt, was_paused in reversed(layout):
            attempt.call = -1 - len(self._attempts)  # fresh ranks may have used its number for another call
            attempt.needs_saving |= was_paused
            for name, function in (
                bare_names(attempt.functions).items() if was_paused and attempt.script else ()
            ):
                self._names.setdefault(name, function.get(name))
                attempt.variables[name] = 0
            attempt.variables = {
                name: id(self._names[name]) for name in attempt.variables.keys() & self._names
            }
            self._let_go_of_shared(attempt)
            self._attempts.insert(0, attempt)
            self._is_offered = True


def _place_in_list(value: Any) -> int:
    """Messages name models first, then optimizers, and loaders and loss functions last."""
    if not local_values.has_progress(value):
        return 3
    return 0 if issubclass(type(value), nn.Module) else 1 if issubclass(type(value), Optimizer) else 2


def _words(code: str) -> list[str]:
    return re.findall(r"\w+", code)
