"""Noticing that a run has overwritten a learning rate that was set while it was paused."""

import sys
from typing import Any

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch.instances import living
from nbkit.distributed.step_hooks import Stage, Step, on_step


class RateWatch:
    """Follows each rate that a visit has set until the run first changes it."""

    def __init__(self) -> None:
        self._before = WeakIdKeyDictionary()  # by optimizer, its rates when the pause began
        self._watched = WeakIdKeyDictionary()  # by optimizer: the index of a group, its old rate, and its new
        self._told = WeakIdKeyDictionary()
        on_step(Stage.BEFORE_UPDATE, self._check)

    def begin_pause(self) -> None:
        self._before = WeakIdKeyDictionary({each: rates_of(each) for each in living(Optimizer)})

    def end_pause(self) -> None:
        for optimizer, before in list(self._before.items()):
            for index, (old, new) in enumerate(zip(before, rates_of(optimizer), strict=False)):
                if old != new and optimizer not in self._told:
                    self._watched[optimizer] = index, old, new
                    break
        self._before.clear()

    def end_run(self) -> None:
        """Stop following. A restore does so too, since it sets the rates itself."""
        self._watched.clear()

    def _check(self, step: Step) -> None:
        if not self._watched or step.optimizer not in self._watched:
            return
        index, old, new = self._watched[step.optimizer]
        if (now := float(step.optimizer.param_groups[index]["lr"])) == new:
            return
        del self._watched[step.optimizer]
        # A schedule that goes on from the new rate keeps nearer to it, by ratio, than to the old.
        if (now * now > old * new) == (old > new):
            self._told[step.optimizer] = True
            print(
                f"nbkit: the run has changed the rate set in the pause, from {new:.3g} to {now:.3g}. "
                "nbkit.training.set_lr(optimizer, lr) holds under a scheduler. If the loop sets the rate "
                "itself, change the values that it computes it from.",
                file=sys.stderr,
            )


def rates_of(optimizer: Any) -> list[float]:
    groups = vars(optimizer).get("param_groups", ())  # a wrapper has none of its own
    return [float(group["lr"]) for group in groups if group.get("lr") is not None]
