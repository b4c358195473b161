"""The error for code that computes with weights that nothing has gathered, which says what to change."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from torch import nn

from nbkit.training.fsdp.runtime import FSDPRuntime


class UngatheredError(RuntimeError):
    """A model was called through a method or submodule that does not gather its weights."""


def raise_ungathered(runtime: FSDPRuntime) -> None:
    """Raise ``UngatheredError`` for the layer that is being called, naming the call that led to it."""
    raise UngatheredError(_reason(runtime, traceback.walk_stack(sys._getframe())))


def explain_mixed_tensors(runtime: FSDPRuntime, error: Exception) -> None:
    """Raise ``UngatheredError`` if ``error`` is torch's refusal to mix this model's shards with tensors."""
    if "mixed torch.Tensor and DTensor" in str(error):
        frames = [
            *reversed([*traceback.walk_tb(error.__traceback__)]),
            *traceback.walk_stack(sys._getframe()),
        ]
        if reason := _reason(runtime, frames):
            raise UngatheredError(reason) from error


def _reason(runtime: FSDPRuntime, frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Blame the outermost call into a unit that is not running. ``frames`` go from the inside out."""
    paths = {id(module): path for path, module in runtime.units[0].module.named_modules()}
    for frame, _ in reversed(list(frames)):
        module, code = frame.f_locals.get("self"), frame.f_code
        if id(module) not in paths or (owner := runtime.owner_of(module)).running:  # type: ignore[arg-type]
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
    if runtime.has_inner_dtensors:  # torch's error may be about tensor parallelism
        return None
    return (
        "A block's sharded weights are used outside that block's forward, where they are not "
        "gathered. Call the block, or choose larger blocks with wrap_fsdp(blocks=...)."
    )
