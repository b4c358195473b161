"""Resuming a schedule: its position is loaded, and the arguments that it was made with stand.

A scheduler's ``state_dict`` holds both, so loading it alone would cut a longer schedule back.
"""

import bisect
import copy
import inspect
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LambdaLR, LRScheduler

from nbkit._torch.schedulers import DERIVED_ARGUMENTS, chained, milestones_of, note_rates, rates_now
from nbkit.training.checkpoint.attributes import arguments_of, assigned_after_construction, is_scalar
from nbkit.training.learning_rate import SCHEDULER_RATES
from nbkit.training.schedules import assign_rate

_SCHEDULER_NAME = re.compile(r"[Ss]chedule|Warm[Uu]p|LR")


def schedule_in(value: Any) -> Any:
    """The value if it is a scheduler, or the one within a wrapper such as Accelerate's. Otherwise None.

    One that is not torch's, such as timm's, is known by its class's name and by holding an optimizer.
    """
    for each in value, getattr(value, "__dict__", {}).get("scheduler"):
        if isinstance(each, LRScheduler) and isinstance(vars(each).get("optimizer"), Optimizer):
            return each
    is_named = any(_SCHEDULER_NAME.search(cls.__name__) for cls in type(value).__mro__)
    holds_optimizer = isinstance(getattr(value, "__dict__", {}).get("optimizer"), Optimizer)
    return value if is_named and holds_optimizer and not isinstance(value, Optimizer | nn.Module) else None


class ScheduleArguments:
    """Notes a schedule's arguments before a load, and puts them back afterwards."""

    def __init__(self, schedule: Any, loaded_optimizers: Iterable[Any]) -> None:
        self._schedule = schedule
        groups = schedule.optimizer.param_groups
        loaded = {id(group) for optimizer in loaded_optimizers for group in optimizer.param_groups}
        self._is_alone = id(groups[0]) not in loaded
        #: Whether ``put_back`` leaves the saved rate, since only the scheduler's next step can tell its own.
        self.rate_waits = not isinstance(schedule, LRScheduler)
        self._own = [(part, _arguments(part), _peak(part)) for part in _parts(schedule)]

    def put_back(self) -> list[str]:
        """Give the optimizer the rates of the loaded position, and return the arguments that differed."""
        schedule, groups = self._schedule, self._schedule.optimizer.param_groups
        if self._is_alone and "_last_lr" in vars(schedule) and hasattr(schedule, "get_last_lr"):
            for group, rate in zip(groups, schedule.get_last_lr(), strict=False):
                assign_rate(group, float(rate))
        changes = [(part, name, value) for own in self._own for part, name, value in _changed(*own)]
        if not changes and not any(map(_follows_functions, _running(schedule))):
            return []
        texts = [_describe(name, value, vars(part)[name]) for part, name, value in changes]
        before = None if self.rate_waits else _product(schedule, as_saved=True)
        for part, name, value in changes:
            vars(part)[name] = copy.deepcopy(value)
        for part in {id(part): part for part, _, _ in changes}.values():
            _reposition(part)
        after = None if self.rate_waits else _product(schedule, as_saved=False)
        if before and after and (after != before if changes else not all(map(_is_close, before, after))):
            for group, old, new in zip(groups, before, after, strict=True):
                # The rate is not the schedule's own if another one, or the user, has changed it too.
                rate = float(group["lr"])
                assign_rate(group, rate * new / old if old and not _is_close(rate, old) else new)
            for part in schedule, *_running(schedule):
                note_rates(part)
        return texts


def _parts(schedule: Any) -> Iterator[Any]:
    yield schedule
    for function in vars(schedule).get("lr_lambdas", ()):  # torch saves the attributes of a callable object
        if hasattr(function, "__dict__") and not inspect.isroutine(function):
            yield function
    for inner in (
        *chained(schedule),
        *(each for each in vars(schedule).values() if isinstance(each, LRScheduler)),
    ):
        yield from _parts(inner)


def _running(schedule: Any) -> list[Any]:
    """The plain schedulers that set the rate at this position."""
    inner = chained(schedule)
    if (milestones := milestones_of(schedule)) is not None:
        inner = [inner[bisect.bisect_right(milestones, schedule.last_epoch)]]
    return [each for part in inner for each in _running(part)] or [schedule]


def _arguments(schedule: Any) -> dict[str, Any]:
    """A copy of what stands through a load. The position and each group's rates do not."""
    own = {
        name: value
        for name, value in arguments_of(schedule).items()
        if name not in ("last_epoch", "_last_lr") and (is_scalar(value) or name not in SCHEDULER_RATES)
    }
    derived = (vars(schedule).keys() & DERIVED_ARGUMENTS) - assigned_after_construction(type(schedule))
    return copy.deepcopy(own | {name: vars(schedule)[name] for name in sorted(derived)})


def _peak(schedule: Any) -> float:
    return float(max(vars(schedule).get("base_lrs", [0])))


def _changed(schedule: Any, arguments: dict[str, Any], peak: float) -> Iterator[tuple[Any, str, Any]]:
    """The arguments that a load has replaced. A rate that ``set_lr`` scaled with the peak is no change."""
    scale = _peak(schedule) / peak if peak else 1.0
    for name, value in arguments.items():
        loaded = vars(schedule)[name]
        is_array = isinstance(value, np.ndarray) or isinstance(loaded, np.ndarray)
        differs = not np.array_equal(loaded, value) if is_array else loaded != value
        if differs and not (name in SCHEDULER_RATES and _is_close(loaded, value * scale)):
            yield schedule, name, value


def _describe(name: str, value: Any, saved: Any) -> str:
    return f"{name}={value!r} (saved {saved!r})" if is_scalar(value) else name.lstrip("_")


def _reposition(schedule: Any) -> None:
    """Work out again what a scheduler derives from both its position and its arguments."""
    if (milestones := milestones_of(schedule)) is not None:
        index = bisect.bisect_right(milestones, schedule.last_epoch)
        for inner, start in list(zip(chained(schedule), [0, *milestones], strict=True))[index:]:
            inner.last_epoch = max(schedule.last_epoch - start, -1)  # -1 until its turn comes
            _reposition(inner)
    elif isinstance(schedule, CosineAnnealingWarmRestarts):
        schedule.T_cur, schedule.T_i = max(schedule.last_epoch, 0), schedule.T_0
        while schedule.T_cur >= schedule.T_i:
            schedule.T_cur, schedule.T_i = schedule.T_cur - schedule.T_i, schedule.T_i * schedule.T_mult


def _follows_functions(schedule: Any) -> bool:
    """Whether the rate comes from functions of the step. They are never saved, so they may be new.

    One that ignores the step reads its position from somewhere that may not have been restored yet.
    """
    functions = schedule.lr_lambdas if isinstance(schedule, LambdaLR) else ()
    if any(assigned_after_construction(type(each)) for each in functions if not inspect.isroutine(each)):
        return False  # A call would move an object that counts its calls.
    try:
        return any(len({each(0), each(1), each(schedule.last_epoch)}) > 1 for each in functions)
    except LookupError:  # a table of rates may end before the position
        return False


def _product(schedule: Any, *, as_saved: bool) -> list[float] | None:
    """The rates that the running schedulers give together, or None if one cannot tell."""
    total: list[float] | None = None
    for part in _running(schedule):
        is_unsaved = as_saved and isinstance(part, LambdaLR)
        if (rates := list(map(float, part.get_last_lr())) if is_unsaved else rates_now(part)) is None:
            return None
        factors = [rate / base if base else 0.0 for rate, base in zip(rates, part.base_lrs, strict=True)]
        total = rates if total is None else [a * b for a, b in zip(total, factors, strict=True)]
    return total


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)
