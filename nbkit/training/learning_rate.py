"""Changing the learning rate of a run that is under way, whatever schedules it."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch.instances import living
from nbkit._torch.schedulers import note_rates
from nbkit.training.schedules import CosineWarmup, assign_rate

# Everything that schedulers compute a rate from, and that is a rate itself.
_GROUP_RATES = "initial_lr", "max_lr", "min_lr", "swa_lr"
SCHEDULER_RATES = "base_lrs", "max_lrs", "min_lrs", "eta_min", "min_lr", "warmup_lr", "default_min_lr"

_Place = tuple[dict[str, Any], str]
_before_zero = WeakIdKeyDictionary()  # by optimizer, the values that a rate of 0 has replaced


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Set the rate for the next step, and scale the rest of the schedule to match.

    The first parameter group gets ``lr``, and the others keep their ratio to it. Each scheduler of this
    optimizer goes on in the same shape from there. Call it on every rank.

    Where a warm-up is still at 0, there is nothing to scale from, so ``lr`` becomes its peak too.

    Args:
        optimizer: The optimizer, or a wrapper around it such as Accelerate's.
        lr: The new rate. After a rate of 0, another call brings the ratios and the schedule back.

    Raises:
        TypeError: ``optimizer`` has no parameter groups.
        ValueError: ``lr`` is negative or not finite.

    Examples:
        >>> import torch
        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> schedule = LambdaLR(optimizer, lambda step: 0.5**step)
        >>> set_lr(optimizer, 0.2)
        >>> optimizer.step(), schedule.step(), schedule.get_last_lr()
        (None, None, [0.1])
    """
    if not (groups := getattr(optimizer, "param_groups", None)):
        raise TypeError(f"{optimizer!r:.80} has no param_groups. Pass the optimizer, and not its scheduler.")
    if isinstance(lr, str) or not 0 <= (lr := float(lr)) < math.inf:
        raise ValueError(f"lr={lr!r} must be a finite number, 0 or more.")
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer) and inner.param_groups is groups:
        optimizer = inner
    schedulers = [each for each in living(LRScheduler) if _groups_of(each) is groups]
    places: list[_Place] = [(group, key) for group in groups for key in _GROUP_RATES if key in group]
    places += [(vars(each), key) for each in schedulers for key in SCHEDULER_RATES if key in vars(each)]
    rates = [float(group["lr"]) for group in groups]
    if (earlier := _before_zero.pop(optimizer, None)) and not any(rates):
        rates = _rates_after_zero(earlier, places, schedulers)
    if lr == 0:
        _before_zero[optimizer] = rates, [owner[key] for owner, key in places]
    if not any(rates):
        rates = [float(group.get("initial_lr", 0)) for group in groups]
    reference = next(filter(None, rates), None)
    for owner, key in places if reference else ():
        owner[key] = _scaled(owner[key], lr / reference)  # type: ignore[operator]
    for group, rate in zip(groups, rates, strict=True):
        assign_rate(group, lr * (rate / reference) if reference else lr)
    for scheduler in schedulers:
        note_rates(scheduler)


def _groups_of(scheduler: LRScheduler) -> object:
    return getattr(vars(scheduler).get("optimizer"), "param_groups", None)


def _rates_after_zero(earlier: Any, places: list[_Place], schedulers: list[LRScheduler]) -> list[float]:
    """Put back what a rate of 0 has replaced, and return the rates that the groups would have by now."""
    rates, values = earlier
    for (owner, key), value in zip(places, values, strict=True) if len(places) == len(values) else ():
        owner[key] = value
    if len(schedulers) == 1 and isinstance(schedulers[0], LambdaLR):
        only = schedulers[0]
        return [
            float(base) * f(only.last_epoch) for base, f in zip(only.base_lrs, only.lr_lambdas, strict=True)
        ]
    if len(schedulers) == 1 and isinstance(schedulers[0], CosineWarmup):
        return list(map(float, schedulers[0].get_lr()))
    return list(rates)


def _scaled(value: Any, factor: float) -> Any:
    if isinstance(value, list | tuple):
        return [each * factor for each in value]
    return None if value is None else value * factor
