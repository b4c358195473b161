"""The insides of ``GradScaler`` and ``ZeroRedundancyOptimizer``, and of steps that autograd or dynamo run."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from nbkit._torch.internals import needs

_SCALER = needs(
    "torch.amp",
    "GradScaler._per_optimizer_states",
    lost="a GradScaler's unfinished step is not dropped after a fault: make a new scaler then",
)
_ZERO = needs(
    "torch.distributed.optim",
    "ZeroRedundancyOptimizer._overlap_with_ddp",
    lost="a ZeroRedundancyOptimizer is not reset after a fault, and each rank's state is saved by itself",
)
_BACKWARD = needs(
    "torch._C", "_current_graph_task_id", lost="optimizers that step within a backward pass are slower"
)


_UNCOMPILED = needs("torch", "_disable_dynamo", lost="a compiled optimizer step is not voted on")

Function = TypeVar("Function", bound=Callable[..., Any])


def outside_compiled_code(function: Function) -> Function:
    """As ``torch.compiler.disable``, which would import dynamo at once. This does so at the first call."""
    return getattr(torch, _UNCOMPILED.names[0], lambda same: same)(function)  # type: ignore[no-any-return]


def when_traced(function: Function) -> Function:
    """Have dynamo call a function while it traces, as ``assume_constant_result`` does after importing it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def unfinished_steps(scaler: Any) -> dict[int, Any]:
    """The scaler's own notes on the optimizers that it has begun a step for, by their ids."""
    return vars(scaler).get("_per_optimizer_states", {}) if _SCALER.check() else {}


def steps_at_this_scale(scaler: Any) -> int:
    return int(scaler.state_dict()["_growth_tracker"])


def steps_when_asked(zero: Any) -> bool:
    """Whether a ZeroRedundancyOptimizer steps in ``step``, and not within DDP's backward pass."""
    return _ZERO.check() and not vars(zero).get("_overlap_with_ddp")


def is_in_backward() -> bool:
    """Whether autograd has called this code, as it does an optimizer that steps from a gradient's hook."""
    return _BACKWARD.check() and torch._C._current_graph_task_id() != -1
