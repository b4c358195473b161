"""Following ``GradScaler`` objects, which overflow on purpose and then skip the optimizer's step."""

import weakref
from typing import Any

import torch

from nbkit._torch.instances import living
from nbkit._torch.optimizers import unfinished_steps


class Scalers:
    """The GradScalers of this process. One that is left from an earlier run never updates, or counts."""

    def __init__(self) -> None:
        found = (each for each in living(torch.amp.GradScaler) if each.is_enabled())
        # Each update replaces a scaler's notes.
        self._notes: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary(
            {scaler: unfinished_steps(scaler) for scaler in found}
        )
        self._active: weakref.WeakSet[Any] = weakref.WeakSet()

    def have_updated(self) -> bool:
        """Whether one has ended a step since this was last asked."""
        updated = self._updated()
        self._active.update(updated)
        self._notes.update({scaler: unfinished_steps(scaler) for scaler in updated})
        return bool(updated)

    def may_overflow(self) -> bool:
        """Whether one is at work that halves its scale after an overflow. Below 1, that is no cure."""
        at_work = [*self._active, *self._updated(), *filter(unfinished_steps, self._notes)]
        return bool(at_work) and min(scaler.get_scale() for scaler in at_work) >= 1

    def _updated(self) -> list[Any]:
        return [scaler for scaler, notes in self._notes.items() if unfinished_steps(scaler) is not notes]
