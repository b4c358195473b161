"""Hooks on the layers within a unit, for when one is reached by a way that does not pass the unit's own."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from nbkit._torch.fsdp_units import NodeHook, Unit, Weights, in_backward
from nbkit.tensors.dtypes import is_dtensor
from nbkit.training.fsdp.passes import Passes, alive
from nbkit.training.fsdp.ungathered import refuse

# Kept apart from the model, so that no snapshot holds them. They must not keep the model alive either.
_node_hooks: "weakref.WeakKeyDictionary[_Hooks, NodeHook]" = weakref.WeakKeyDictionary()


def hook_layers(passes: Passes) -> None:
    """Hook each module that has parameters of its own and is not a unit."""
    hooks = {unit: _Hooks(passes, unit, unit.weights) for unit in passes.units if unit.weights is not None}
    for layer in passes.units[0].module.modules():
        owner = passes.owner_of(layer)
        has_weights = next(layer.parameters(recurse=False), None) is not None
        # A parametrization runs whenever its weight is looked at.
        if has_weights and owner.module is not layer and not isinstance(layer, ParametrizationList):
            layer.register_forward_pre_hook(hooks[owner].before)
            if owner is not passes.units[0] and hooks[owner].weights.freed_after_forward:
                layer.register_forward_hook(hooks[owner].after, prepend=True)


class _Hooks:
    """The hooks for one unit's layers."""

    def __init__(self, passes: Passes, unit: Unit, weights: Weights) -> None:
        self._passes, self._unit, self.weights = passes, unit, weights

    def before(self, layer: nn.Module, args: Any) -> None:
        """Refuse a call on shards. torch would take an input of one element for the same on all ranks."""
        if torch.compiler.is_compiling() or self._unit.running or self.weights.is_whole:
            return
        if in_backward():  # which is recomputing the layer
            self._passes.reach(self._unit)
        elif not any(map(is_dtensor, args)):
            refuse(self._passes)

    def after(self, layer: nn.Module, args: Any, output: Any) -> None:
        """Backward can come to a layer from a loss that the unit has kept, or a hook has taken from it."""
        if torch.compiler.is_compiling() or not (self._unit.running and torch.is_grad_enabled()):
            return
        if (hook := _node_hooks.get(self)) is None:
            hook = _node_hooks[self] = NodeHook(partial(_Hooks._need_weights, weakref.ref(self)))
        for each in output if type(output) is tuple else (output,):
            if isinstance(each, torch.Tensor):
                hook.attach(each, self._passes.entered_at)

    @staticmethod
    def _need_weights(reference: "weakref.ref[_Hooks]", _: object) -> None:
        if not (hooks := alive(reference)).weights.is_whole:
            hooks._passes.reach(hooks._unit)
