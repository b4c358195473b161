"""Choosing, from the frames of a call, the functions whose locals make up ``scope``."""

import inspect
import traceback
import types
from dataclasses import replace
from typing import Any

from nbkit.distributed.user_code import is_foundation, is_users
from nbkit.group.worker import local_values
from nbkit.group.worker.scope import FunctionLocals

_generators: list[types.FrameType] = []


def hold_generators(frames: list[types.FrameType]) -> None:
    """Hold the user's generators among the frames of a step, in place of the last step's.

    When the body of ``for loss in train():`` raises, Python closes the generator, and no traceback has it.
    """
    generators = (each for each in frames if each.f_code.co_flags & inspect.CO_GENERATOR)
    _generators[:] = [each for each in generators if is_users(each.f_code.co_filename)]


def frames_of(error: BaseException) -> list[types.FrameType]:
    """The frames that an exception has ended, and those of the ones that it followed, innermost first."""
    chain: list[BaseException] = []
    earlier: BaseException | None = error
    while earlier is not None and not any(earlier is each for each in chain):
        chain.insert(0, earlier)
        earlier = earlier.__cause__ or earlier.__context__
    walks = ([frame for frame, _ in traceback.walk_tb(each.__traceback__)] for each in chain)
    passed = dict.fromkeys(frame for walk in walks for frame in reversed(walk))
    return [*(each for each in _generators if each not in passed), *passed]


def read_functions(
    frames: list[types.FrameType], main: dict[str, Any], held: list[Any], *, is_live: bool
) -> list[FunctionLocals]:
    """The user's functions among these frames, innermost first.

    The libraries' follow if neither those nor the values that are ``held`` already lead to what they train.
    ``main`` is the namespace of cells and scripts.
    """
    frames = [each for each in frames if local_values.is_function(each)]
    users = [each for each in frames if each.f_globals is main or is_users(each.f_code.co_filename)]
    functions = [_locals_of(each, is_live) for each in users]
    functions += _enclosed_by(functions)
    libraries = [each for each in frames if each not in users and not is_foundation(each.f_code.co_filename)]
    held = [*held, *(each.values[name] for each in functions for name in each.training)]
    return functions + _held_only_by(libraries, held, is_live)


def _locals_of(frame: types.FrameType, is_live: bool) -> FunctionLocals:
    values, code = local_values.read_locals(frame), frame.f_code
    training = [name for name, value in values.items() if local_values.training_objects_in(value)]
    name = code.co_qualname.partition(".")[0]
    module = str(frame.f_globals.get("__name__")).rpartition(".")[2]
    entry_points = set() if "<" in code.co_qualname else {name, f"{module}.{name}"}
    return FunctionLocals(code.co_name, values, training, entry_points, frame if is_live else None)


def _enclosed_by(functions: list[FunctionLocals]) -> list[FunctionLocals]:
    """The training objects that only the closures and generators among these locals hold."""
    values = [value for each in functions for value in each.values.values()]
    known, found = set(map(id, values)), []
    for code, variables in filter(None, map(local_values.enclosed_by, values)):
        new = {name: each for name, each in variables.items() if id(each) not in known}
        training = {name: each for name, each in new.items() if local_values.training_objects_in(each)}
        if training and is_users(code.co_filename):
            known.update(map(id, training.values()))
            found.append(FunctionLocals(code.co_name, training, list(training)))
    return found


def _held_only_by(frames: list[types.FrameType], held: list[Any], is_live: bool) -> list[FunctionLocals]:
    """The training objects of libraries' functions, outermost first, unless the outermost's are held."""
    functions = (_locals_of(each, is_live) for each in reversed(frames))
    holding = (each for each in functions if each.training)
    if (outermost := next(holding, None)) is None:
        return []
    objects = [
        each
        for name in outermost.training
        for each in local_values.training_objects_in(outermost.values[name])
    ]
    if local_values.held_by(held, objects):
        return []
    return [
        replace(each, values={name: each.values[name] for name in each.training}, entry_points=set())
        for each in (outermost, *holding)
    ]
