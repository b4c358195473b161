"""Saying what to do when code computes with weights that nothing has gathered."""

import sys
import traceback
from collections.abc import Iterable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from nbkit._torch.fsdp_units import Unit
from nbkit.tensors.dtypes import is_dtensor
from nbkit.training.fsdp.passes import Passes


class UngatheredError(RuntimeError):
    """A model was entered by a way that does not gather its weights."""


def refuse_direct_calls(passes: Passes) -> None:
    """Have each layer raise when it is called on shards. torch would take one token for a replicated one."""
    for layer in passes.units[0].module.modules():
        has_weights = next(layer.parameters(recurse=False), None) is not None
        # A parametrization runs whenever its weight is looked at.
        if has_weights and not isinstance(layer, ParametrizationList):
            owner = passes.owner_of(layer)
            if owner.module is not layer:
                layer.register_forward_pre_hook(_Refusal(passes, owner))


class _Refusal:
    """A layer's hook."""

    def __init__(self, passes: Passes, owner: Unit) -> None:
        self._owner, self._reason = owner, partial(_reason, passes)

    def __call__(self, layer: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self._owner.running:
            return
        weights = self._owner.weights
        if weights is not None and not weights.is_whole and not any(map(is_dtensor, args)):
            raise UngatheredError(self._reason(traceback.walk_stack(sys._getframe())))


def explain(passes: Passes, error: Exception) -> None:
    """Raise in place of an error that is torch's refusal to mix this model's shards with plain tensors."""
    if "mixed torch.Tensor and DTensor" in str(error):
        frames = [
            *reversed([*traceback.walk_tb(error.__traceback__)]),
            *traceback.walk_stack(sys._getframe()),
        ]
        if reason := _reason(passes, frames):
            raise UngatheredError(reason) from error


def _reason(passes: Passes, frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Blame the outermost call into a unit that is not running. ``frames`` go from the inside out."""
    paths = {id(module): path for path, module in passes.units[0].module.named_modules()}
    for frame, _ in reversed(list(frames)):
        module, code = frame.f_locals.get("self"), frame.f_code
        if id(module) not in paths or (owner := passes.owner_of(module)).running:  # type: ignore[arg-type]
            continue
        path, method = paths[id(module)], code.co_name
        is_call = method == "forward" or code.co_filename == nn.modules.module.__file__
        if is_call and owner.module is module:
            continue
        if is_call:
            called, advice = f"The submodule {path}", f"Pass methods=[{path!r}] to wrap_fsdp"
        elif getattr(getattr(owner.module, method, None), "__self__", None) in (module, owner.module):
            called, advice = f"{path or 'model'}.{method}()", f"Pass methods=[{method!r}] to wrap_fsdp"
        else:
            called = f"{path}.{method}()"
            advice = "Call it from a method of the model, and name that in wrap_fsdp(methods=[...])"
        return f"{called} uses sharded weights, which only forward and named methods gather. {advice}."
    if passes.has_inner_dtensors:  # then it may be tensor parallelism that torch speaks of
        return None
    return (
        "A block's sharded weights are used outside that block's forward, where they are not "
        "gathered. Call the block, or choose larger blocks with wrap_fsdp(blocks=...)."
    )
