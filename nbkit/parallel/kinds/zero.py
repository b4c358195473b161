"""``ZeroRedundancyOptimizer``."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch.instances import living, loaded_class, new_instance
from nbkit._torch.optimizers import steps_when_asked
from nbkit.parallel.adapter import Adapter, Pool, Reduction
from nbkit.parallel.optimizers import OptimizerView, load_into, settings_of


class ZeRO(Adapter):
    """Each parameter's state is on one rank, which steps that parameter and broadcasts it."""

    label = "ZeRO"

    def covers(self, cls: type) -> bool:
        return issubclass(cls, loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer"))

    def claims(self, value: Any) -> bool:
        return steps_when_asked(value)

    def find(self) -> list[Any]:
        return [
            each for each in living(torch.optim.Optimizer) if self.covers(type(each)) and self.claims(each)
        ]

    def reset(self, value: Any) -> None:
        if hasattr(value, "optim"):  # absent if the fault came during construction
            value.zero_grad()

    def replicated(self, value: Any) -> tuple[Any, Iterable[torch.Tensor]] | None:
        if not hasattr(value, "optim"):
            return None
        return value.process_group, [p for group in value.param_groups for p in group["params"]]

    def view(self, optimizer: Any) -> OptimizerView | None:
        return _OwnShare(optimizer) if self.claims(optimizer) else None

    def gather(self, value: Any, pool: Pool) -> Reduction:
        if not self.claims(value):
            raise TypeError("nbkit has no adapter for a ZeroRedundancyOptimizer with overlap_with_ddp")
        states = pool(_OwnShare(value).state_dict()["state"], value.process_group)
        return _join, (type(value.optim), value.optim.defaults, value.param_groups, states)


class _OwnShare(OptimizerView):
    """A view of ZeRO as the optimizer within it, so that a checkpoint of either loads into the other."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.class_name = type(optimizer.optim).__name__
        self.peers = tuple(dist.get_process_group_ranks(optimizer.process_group))
        self._own = {id(p) for group in optimizer.optim.param_groups for p in group["params"]}

    def holds(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._own

    def state_dict(self) -> dict[str, Any]:
        return self.packed({id(parameter): state for parameter, state in self.optimizer.optim.state.items()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_into(self.optimizer.optim, state, self.unpacked(state))
        for group, saved in zip(self.optimizer.param_groups, state["param_groups"], strict=True):
            group.update(settings_of(saved))


def _join(cls: Any, defaults: Any, groups: list[dict[str, Any]], shares: list[dict[int, Any]]) -> Any:
    parameters = [parameter for group in groups for parameter in group["params"]]
    state = defaultdict(dict, {parameters[n]: own for share in shares for n, own in share.items()})
    optimizer = new_instance(cls)
    optimizer.__setstate__({"defaults": defaults, "state": state, "param_groups": groups})
    return optimizer
