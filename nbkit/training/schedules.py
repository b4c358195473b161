"""Learning-rate schedules."""

import math
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbkit._stored import Storable


class CosineWarmup(Storable, LRScheduler):
    """A linear rise from ``warmup_lr`` to each group's own rate, then half a cosine down to ``min_lr``.

    After the last cosine, the rate stays at ``min_lr``.

    Args:
        optimizer: The optimizer. Each group's rate is that group's peak.
        warmup_steps: The step at which the rate reaches its peak.
        total_steps: The step at which the first cosine reaches ``min_lr``.
        min_lr: The lowest rate of each cosine. It is a rate, and not a ratio.
        warmup_lr: The rate at step 0.
        restarts: How many more times the cosine runs after ``total_steps``, without warm-up.
        restart_mult: Each cosine is this many times as long as the one before.
        restart_decay: Each cosine's peak is this many times as high as the one before.
        last_epoch: The last step taken, when resuming, as for torch's schedulers.

    Raises:
        ValueError: ``warmup_steps`` is not a whole number below ``total_steps``, or ``min_lr`` is above the
            peak.

    Examples:
        >>> import torch
        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> schedule = CosineWarmup(optimizer, warmup_steps=2, total_steps=4)
        >>> for _ in range(5):
        ...     print(schedule.get_last_lr(), end=" ")
        ...     optimizer.step()
        ...     schedule.step()
        [0.0] [0.5] [1.0] [0.5] [0.0]
    """

    __module__ = "nbkit.training"
    _STORED_AS = "CosineWarmup"

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        total_steps: int,
        *,
        min_lr: float = 0.0,
        warmup_lr: float = 0.0,
        restarts: int = 0,
        restart_mult: float = 1.0,
        restart_decay: float = 1.0,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= warmup_steps < total_steps:
            raise ValueError(
                f"warmup_steps={warmup_steps} must be 0 or more, and below total_steps={total_steps}."
            )
        if 0 < warmup_steps < 1:
            raise ValueError(f"warmup_steps={warmup_steps} is a number of steps, not a fraction of the run.")
        limits = ("min_lr", min_lr, 0), ("warmup_lr", warmup_lr, 0), ("restarts", restarts, 0)
        for name, value, least in (
            *limits,
            ("restart_mult", restart_mult, 1),
            ("restart_decay", restart_decay, 0),
        ):
            if not value >= least:
                raise ValueError(f"{name}={value!r} must be {least} or more.")
        peak = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        if min_lr > peak:
            raise ValueError(
                f"min_lr={min_lr} is above the optimizer's rate, {peak}. It is a rate, not a ratio."
            )
        self.warmup_steps, self.total_steps = warmup_steps, total_steps
        self.min_lr, self.warmup_lr = min_lr, warmup_lr
        self.restarts, self.restart_mult, self.restart_decay = restarts, restart_mult, restart_decay
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | torch.Tensor]:
        """Return the rate of each group at the current step."""
        return [self._rate(float(peak)) for peak in self.base_lrs]

    def _rate(self, peak: float) -> float:
        if self.last_epoch < self.warmup_steps:
            return self.warmup_lr + (peak - self.warmup_lr) * self.last_epoch / self.warmup_steps
        step: float = self.last_epoch - self.warmup_steps
        length: float = self.total_steps - self.warmup_steps
        for _ in range(self.restarts + 1):
            if step < length:
                return self.min_lr + (peak - self.min_lr) * (1 + math.cos(math.pi * step / length)) / 2
            step, length, peak = step - length, length * self.restart_mult, peak * self.restart_decay
        return self.min_lr

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go back to a saved step, and give the optimizer that step's rate.

        Args:
            state_dict: What ``state_dict`` returned, for as many parameter groups as the optimizer has.

        Raises:
            ValueError: The state is for another number of groups.
        """
        if (saved := len(state_dict["base_lrs"])) != len(self.optimizer.param_groups):
            raise ValueError(
                f"The state is for {saved} parameter groups, not {len(self.optimizer.param_groups)}."
            )
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            assign_rate(group, rate)


def assign_rate(group: dict[str, Any], rate: float | torch.Tensor) -> None:
    """Set a parameter group's rate. One that is a tensor is filled in place, since compiled code holds it."""
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate
