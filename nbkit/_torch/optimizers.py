"""The insides of ``GradScaler`` and ``ZeroRedundancyOptimizer``."""

from typing import Any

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
