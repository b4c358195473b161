"""The insides of torch's learning-rate schedulers."""

import warnings
from typing import Any

from torch.optim.lr_scheduler import SequentialLR

from nbkit._torch.internals import needs

_NEEDED = needs(
    "torch.optim.lr_scheduler",
    "SequentialLR._schedulers SequentialLR._milestones ChainedScheduler._schedulers "
    "OneCycleLR._schedule_phases CosineAnnealingLR._get_closed_form_lr",
    lost="a load can put a checkpoint's arguments in the place of a scheduler's new ones",
)

DERIVED_ARGUMENTS = ("milestones", "_milestones", "_schedule_phases")
"""The containers in which torch's schedulers keep arguments that give a schedule its length."""


def chained(scheduler: Any) -> list[Any]:
    """The schedulers that this one is made of."""
    return list(vars(scheduler).get("_schedulers", ())) if _NEEDED.check() else []


def milestones_of(scheduler: Any) -> list[int] | None:
    """The steps at which a ``SequentialLR`` goes on to its next scheduler, or None for any other."""
    return list(scheduler._milestones) if isinstance(scheduler, SequentialLR) and _NEEDED.check() else None


def rates_now(scheduler: Any) -> list[float] | None:
    """The rates at a scheduler's position, by its closed form if it has one, or None if it gives none."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of get_lr outside a step
            return list(map(float, getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr)()))
    except (AttributeError, NotImplementedError, ValueError):  # OneCycleLR refuses a step beyond its end
        return None


def note_rates(scheduler: Any) -> None:
    """Have ``get_last_lr`` report the rates that the scheduler's optimizer has now."""
    vars(scheduler)["_last_lr"] = [group["lr"] * 1.0 for group in scheduler.optimizer.param_groups]
