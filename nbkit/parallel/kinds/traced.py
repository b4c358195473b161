"""The stages that ``torch.distributed.pipelining.pipeline`` makes when it splits a model by tracing."""

import copy
from typing import Any

import torch
from torch import nn

from nbkit._torch.instances import loaded_class
from nbkit._torch.modules import children_of, own_parameters, with_contents
from nbkit.parallel.adapter import Adapter, Pool, Reduction
from nbkit.parallel.gathering import same


def _interpreter_class() -> Any:
    return loaded_class("torch.export.unflatten", "InterpreterModule")


class Traced(Adapter):
    """Pickles a traced stage's layers as the code of their graphs, since the graphs cannot be pickled."""

    def covers(self, cls: type) -> bool:
        return issubclass(cls, (torch.fx.GraphModule, _interpreter_class()))

    def gather(self, value: Any, pool: Pool) -> Reduction | None:
        if any(isinstance(module, _interpreter_class()) for module in value.modules()):
            return same, (_as_code(value),)
        return None


def _as_code(module: Any) -> nn.Module:
    children = {name: _as_code(child) for name, child in children_of(module).items()}
    shell = with_contents(module, own_parameters(module), children, ())
    if not isinstance(module, (torch.fx.GraphModule, _interpreter_class())):
        return shell
    return torch.fx.GraphModule(shell, copy.deepcopy(module.graph))  # a graph belongs to one module
