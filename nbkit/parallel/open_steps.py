"""Telling gradients that wait for their step from those that a step has used and nobody has cleared yet.

Each step marks one of its gradients. ``zero_grad`` drops or changes all of them, so one is enough. If the
last step's mark is still there, the program keeps its gradients, as with ``zero_grad(set_to_none=False)``.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch.instances import living, loaded_class
from nbkit._torch.tensors import write_count
from nbkit.distributed.step_hooks import Stage, Step, on_step
from nbkit.tensors.dtypes import to_local

_MARK, _IS_KEPT = "nbkit_stepped_at", "nbkit_is_kept"
_marked = WeakIdKeyDictionary()
"""By optimizer, the parameter whose gradient its last step has marked."""


@functools.cache
def watch_steps() -> None:
    """Mark gradients from now on."""
    on_step(Stage.AFTER_UPDATE, _mark)


def were_stepped(gradients: Iterable[torch.Tensor]) -> bool:
    """Whether a step is known to have used these gradients as they are now."""
    return any(_MARK in vars(each) and vars(each)[_MARK] == _writes(each) for each in gradients)


def are_kept(gradients: Iterable[torch.Tensor]) -> bool:
    """Whether the program zeroes these gradients between its steps, and does not drop them."""
    return any(vars(each).get(_IS_KEPT) for each in gradients)


def _mark(step: Step) -> None:
    last = getattr(_marked.get(step.optimizer), "grad", None)
    for group in step.optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                if (writes := _writes(gradient)) is not None:
                    vars(gradient).update({_MARK: writes, _IS_KEPT: last is not None and _MARK in vars(last)})
                    _marked[step.optimizer] = parameter
                return


def _writes(gradient: torch.Tensor) -> int | None:
    if type(gradient) is torch.Tensor:
        return write_count(gradient)
    with torch.no_grad():  # FSDP adds to the shard, and not to the tensor around it
        outer, inner = write_count(gradient), write_count(to_local(gradient))
    return None if outer is None or inner is None else outer + inner


def accelerators() -> list[Any]:
    """Accelerate's objects, each of which counts in ``step`` the batches that an open step has had."""
    return living(loaded_class("accelerate.accelerator", "Accelerator"))


def accelerators_of(optimizer: object) -> list[Any]:
    """Those that have prepared this optimizer, which may be Accelerate's wrapper or the one inside."""
    prepared = ((each, own) for each in accelerators() for own in vars(each).get("_optimizers", ()))
    return [
        each for each, own in prepared if optimizer is own or optimizer is getattr(own, "optimizer", None)
    ]
