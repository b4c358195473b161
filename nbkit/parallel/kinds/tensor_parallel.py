"""``parallelize_module``, ``distribute_module``, and DTensor parameters made by hand."""

import sys
from typing import Any

from torch import nn

from nbkit._torch import dtensor, fsdp2
from nbkit._torch.instances import living, search_heap
from nbkit._torch.modules import children_of, has_hook, own_parameters, tree, without_traces
from nbkit.parallel.adapter import Adapter
from nbkit.tensors.dtypes import is_dtensor

_PACKAGE = ("torch.distributed.tensor",)


class TensorParallel(Adapter):
    """Layers compute on DTensors, and hooks lay out their inputs and outputs. The root bears no mark."""

    label = "tensor-parallel"
    splits = True

    def covers(self, cls: type) -> bool:
        return issubclass(cls, nn.Module)

    def claims(self, value: Any) -> bool:
        return has_hook(value, _PACKAGE) or (
            not fsdp2.is_managed(value) and any(map(is_dtensor, own_parameters(value).values()))
        )

    def find(self) -> list[Any]:
        """Find whole models, since their layers that are not parallel hold partial gradients too."""
        if _PACKAGE[0] not in sys.modules:
            return []
        modules = living(nn.Module)
        layers = {id(module) for module in modules if self.claims(module)}
        inside = {id(child) for module in modules for child in children_of(module).values()}
        roots = [module for module in modules if layers and id(module) not in inside]
        models = [root for root in roots if any(id(module) in layers for module in tree(root))]
        return models + search_heap(dtensor.is_mask_buffer) if models else []

    def reset(self, value: Any) -> None:
        if not isinstance(value, nn.Module):
            dtensor.release_mask(value)
            return
        for module in tree(value):
            for parameter in own_parameters(module).values():
                if parameter is not None:
                    parameter.grad = None

    def plain_state(self, module: Any, state: dict[str, Any]) -> dict[str, Any]:
        if has_hook(module, _PACKAGE) or not state.keys().isdisjoint(dtensor.MARKS):
            return without_traces(state, _PACKAGE, dtensor.MARKS)
        return state
