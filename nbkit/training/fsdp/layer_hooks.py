"""Hooks on the layers inside a unit, for when forward or backward reaches one without passing the unit."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from nbkit._torch.fsdp_units import NodeHook, Unit, UnitWeights, in_backward
from nbkit.tensors.dtypes import is_dtensor
from nbkit.training.fsdp.runtime import FSDPRuntime, alive
from nbkit.training.fsdp.ungathered import raise_ungathered

# Node hooks are kept outside the model, so that no snapshot holds them. The keys are weak, so that they do
# not keep the model alive.
_node_hooks: "weakref.WeakKeyDictionary[_LayerHooks, NodeHook]" = weakref.WeakKeyDictionary()


def hook_layers(runtime: FSDPRuntime) -> None:
    """Hook each module that has parameters of its own and is not a unit."""
    hooks = {
        unit: _LayerHooks(runtime, unit, unit.weights) for unit in runtime.units if unit.weights is not None
    }
    for layer in runtime.units[0].module.modules():
        owner = runtime.owner_of(layer)
        has_weights = next(layer.parameters(recurse=False), None) is not None
        # A parametrization is skipped, since it runs whenever its weight is read.
        if has_weights and owner.module is not layer and not isinstance(layer, ParametrizationList):
            layer.register_forward_pre_hook(hooks[owner].before)
            if owner is not runtime.units[0] and hooks[owner].weights.freed_after_forward:
                layer.register_forward_hook(hooks[owner].after, prepend=True)


class _LayerHooks:
    """The hooks for one unit's layers."""

    def __init__(self, runtime: FSDPRuntime, unit: Unit, weights: UnitWeights) -> None:
        self._runtime, self._unit, self.weights = runtime, unit, weights

    def before(self, layer: nn.Module, args: Any) -> None:
        """Refuse a call on shards. torch alone would take a one-element input as replicated, and go on."""
        if torch.compiler.is_compiling() or self._unit.running or self.weights.is_whole:
            return
        if in_backward():  # activation checkpointing is recomputing the layer
            self._runtime.reach(self._unit)
        elif not any(map(is_dtensor, args)):
            raise_ungathered(self._runtime)

    def after(self, layer: nn.Module, args: Any, output: Any) -> None:
        """Make backward gather the unit at this layer's output, from which a side loss may have been made."""
        if torch.compiler.is_compiling() or not (self._unit.running and torch.is_grad_enabled()):
            return
        if (hook := _node_hooks.get(self)) is None:
            hook = _node_hooks[self] = NodeHook(partial(_LayerHooks._need_weights, weakref.ref(self)))
        for each in output if type(output) is tuple else (output,):
            if isinstance(each, torch.Tensor):
                hook.attach(each, self._runtime.entered_at)

    @staticmethod
    def _need_weights(reference: "weakref.ref[_LayerHooks]", _: object) -> None:
        if not (hooks := alive(reference)).weights.is_whole:
            hooks._runtime.reach(hooks._unit)
