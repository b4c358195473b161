"""Noticing, and dropping, the parts of an unfinished step that no collective would show."""

from collections.abc import Callable

import torch

from nbkit._torch.optimizers import unfinished_steps
from nbkit.parallel.adapter import all_adapters
from nbkit.parallel.heap import Heap


def on_accumulating(callback: Callable[[], None]) -> None:
    """Call back whenever a model begins to accumulate gradients, which no collective would show."""
    for adapter in all_adapters():
        adapter.on_accumulating(callback)


def drop_scaler_steps() -> bool:
    """Have each GradScaler forget a step that was cut short, and say whether any had one.

    Otherwise it takes the next gradients for unscaled, and applies them 65,536 times too large.
    """
    heap = Heap()
    pending = list(filter(None, map(unfinished_steps, heap.instances(torch.amp.GradScaler))))
    for each in heap.instances(torch.optim.Optimizer):
        if any(id(each) in steps for steps in pending):
            each.zero_grad()  # nothing would tell later which of them are still scaled
            vars(each).pop("grad_scale", None)
            vars(each).pop("found_inf", None)
    for steps in pending:
        steps.clear()
    return bool(pending)
