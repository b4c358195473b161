"""The only place where nbkit hooks optimizers and loops, so that the order around a step is stated once.

Whatever must act at an optimizer's step registers here for a ``Stage``. The stages run in this order:

    CHECK -> COMMIT -> BEFORE_UPDATE -> (the optimizer's update) -> AFTER_UPDATE -> COUNT

On an nbkit rank, the ``StepCoordinator`` in ``group/worker/steps.py`` owns COMMIT, COUNT and the loop
boundaries. In any other process nothing is registered for those, and they cost nothing.
"""

import enum
import functools
import inspect
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from nbkit._torch.optimizers import outside_compiled_code, when_traced


class Stage(enum.Enum):
    """A moment within ``optimizer.step()``."""

    CHECK = enum.auto()
    """Refuse a step that would be wrong. It comes before the vote, so the other ranks refuse it too."""
    COMMIT = enum.auto()
    """Decide whether all ranks take the step. It runs again each time that the step's closure has run."""
    BEFORE_UPDATE = enum.auto()
    AFTER_UPDATE = enum.auto()
    COUNT = enum.auto()
    """Count the step, which is now complete."""


class Step(NamedTuple):
    """One call of ``optimizer.step()``, as a stage's callbacks see it."""

    optimizer: Optimizer
    frame: FrameType
    """The frame of torch's wrapper around ``step``. Its callers are the training loop."""
    has_closure: bool
    after_closure: bool = False


Callback = Callable[[Step], None]
LoopBoundaries = AbstractContextManager[Callable[[], object]]

_callbacks: dict[Stage, OrderedDict[int, Callback]] = {stage: OrderedDict() for stage in Stage}
_CHECK, _COMMIT, _BEFORE_UPDATE, _AFTER_UPDATE, _COUNT = _callbacks.values()
_loop_owner: Callable[[], LoopBoundaries] | None = None
_on_unhooked_step: Callable[[], object] = bool


def on_step(stage: Stage, callback: Callback) -> RemovableHandle:
    """Call back at this stage of every optimizer's step. Compiled code runs only COMMIT."""
    _install()
    handle = RemovableHandle(_callbacks[stage])
    _callbacks[stage][handle.id] = callback
    return handle


def coordinate(loops: Callable[[], LoopBoundaries], on_unhooked_step: Callable[[], object]) -> None:
    """Hand ``loop_boundaries`` to the rank's coordinator, and report each step compiled without COMMIT."""
    global _loop_owner, _on_unhooked_step
    _loop_owner, _on_unhooked_step = loops, on_unhooked_step


def loop_boundaries() -> LoopBoundaries:
    """Spans a loop. It gives a function to call between two items, where the rank may be paused."""
    return _loop_owner() if _loop_owner else nullcontext(bool)


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        # torch's optimizers leave the graph in each step anyway. For any other, that could break compiling.
        if _COMMIT and type(optimizer).step.__module__.startswith("torch.optim"):
            _commit_compiled(optimizer)
        elif _COMMIT:
            _report_unhooked_step()
        return None
    closure = _closure_of(optimizer, args, kwargs)
    step = Step(optimizer, sys._getframe(1), closure is not None)
    _run(step, _CHECK, _COMMIT, _BEFORE_UPDATE)
    if closure is None or not _COMMIT:
        return None
    committing = _CommittingClosure(closure, optimizer, step.frame.f_code)
    if "closure" in kwargs:
        return args, kwargs | {"closure": committing}
    return (args[0], committing, *args[2:]), kwargs


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        has_closure = _closure_of(optimizer, args, kwargs) is not None
        _run(Step(optimizer, sys._getframe(1), has_closure), _AFTER_UPDATE, _COUNT)


def _run(step: Step, *stages: OrderedDict[int, Callback]) -> None:
    for callback in [callback for stage in stages for callback in stage.values()]:
        callback(step)


class _CommittingClosure:
    """A closure makes the step's backward pass, as in Lightning. So the ranks must commit after it too.

    Attributes are read from the user's closure, and set on it.
    """

    def __init__(self, closure: Any, optimizer: Optimizer, wrapper: object) -> None:
        vars(self).update(__wrapped__=closure, _nbkit_step=(optimizer, wrapper))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loss, (optimizer, wrapper) = self.__wrapped__(*args, **kwargs), vars(self)["_nbkit_step"]
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        outermost = next((frame for frame in reversed(frames) if frame.f_code is wrapper), frames[0])
        _run(Step(optimizer, outermost, has_closure=True, after_closure=True), _COMMIT)
        return loss


def _closure_of(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if len(args) > 1 and list(inspect.signature(type(optimizer).step).parameters)[1:2] == ["closure"]:
        return args[1]
    return kwargs.get("closure")


@outside_compiled_code
def _commit_compiled(optimizer: Optimizer) -> None:
    _run(Step(optimizer, sys._getframe(), has_closure=False), _COMMIT)


@when_traced
def _report_unhooked_step() -> None:
    _on_unhooked_step()
