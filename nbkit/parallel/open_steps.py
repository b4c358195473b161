"""Telling gradients that wait for their step from those that a step has used and nobody has cleared yet.

Each step marks one of its gradients. ``zero_grad`` drops or changes all of them, so one is enough.
"""

import functools
from collections.abc import Iterable

import torch

from nbkit._torch.tensors import write_count
from nbkit.distributed.step_hooks import Stage, Step, on_step
from nbkit.tensors.dtypes import to_local

_MARK = "nbkit_stepped_at"


@functools.cache
def watch_steps() -> None:
    """Mark gradients from now on."""
    on_step(Stage.AFTER_UPDATE, _mark)


def were_stepped(gradients: Iterable[torch.Tensor]) -> bool:
    """Whether a step is known to have used these gradients as they are now."""
    return any(_MARK in vars(each) and vars(each)[_MARK] == _writes(each) for each in gradients)


def _mark(step: Step) -> None:
    for group in step.optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                if (writes := _writes(gradient)) is not None:
                    vars(gradient)[_MARK] = writes
                return


def _writes(gradient: torch.Tensor) -> int | None:
    if type(gradient) is torch.Tensor:
        return write_count(gradient)
    with torch.no_grad():  # FSDP adds to the shard, and not to the tensor around it
        outer, inner = write_count(gradient), write_count(to_local(gradient))
    return None if outer is None or inner is None else outer + inner
