"""The insides of the stages and schedules of ``torch.distributed.pipelining``."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from nbkit._torch.internals import members, needs
from nbkit._torch.late_import import when_imported

_STAGES = "torch.distributed.pipelining.stage"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_LOST = "a pipeline cannot be reset after a fault"
_NEEDED = (
    needs(_STAGES, members("_PipelineStageBase", "fwd_cache bwd_cache backward_state dw_runner"), lost=_LOST),
    needs(
        _SCHEDULES,
        members(
            "PipelineScheduleSingle", "_internal_losses _stage _initialize_stage _stage_forward_initialized"
        )
        + " "
        + members("PipelineScheduleMulti", "_stages _initialize_stages _stages_forward_initialized"),
        lost=_LOST,
    ),
)
_STEPS = needs(
    _SCHEDULES,
    "PipelineScheduleSingle.step PipelineScheduleMulti.step PipelineScheduleSingle._has_backward",
    lost="after an error in one stage's backward pass, the later stages may take an optimizer step alone",
)
_QUEUES = ("_internal_losses", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops", "unsharded_stages")


def is_stage(cls: type) -> bool:
    return _descends_from(cls, _STAGES, "PipelineStage", "_PipelineStageBase")


def is_schedule(cls: type) -> bool:
    return _descends_from(cls, _SCHEDULES, "PipelineScheduleSingle", "PipelineScheduleMulti")


def _descends_from(cls: type, module: str, *names: str) -> bool:
    return any(getattr(sys.modules.get(module), name, None) in cls.__mro__ for name in names)


def stages_of(value: Any) -> list[Any]:
    """A schedule's stages on this rank, or a stage itself. One whose construction failed has none."""
    state = vars(value)
    if is_stage(type(value)):
        return [value] if "fwd_cache" in state else []
    _NEEDED[1].require()
    return [state["_stage"]] if "_stage" in state else list(state.get("_stages", ()))


def after_training_steps(callback: Callable[[Any], None]) -> None:
    """Call back with a schedule's process group, whenever this rank has ended a step with a backward pass."""

    def followed(step: Any) -> Any:
        @functools.wraps(step)
        def step_then_call_back(schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = step(schedule, *args, **kwargs)
            if schedule._has_backward:
                callback(stages_of(schedule)[0].group)
            return result

        return step_then_call_back

    def patch() -> None:
        schedules = sys.modules[_SCHEDULES]
        for cls in (
            (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti) if _STEPS.check() else ()
        ):
            cls.step = followed(cls.step)

    if _SCHEDULES in sys.modules:
        patch()
    else:
        when_imported(_SCHEDULES, patch)


def abandon_step(value: Any) -> None:
    """Have a stage or a schedule forget its microbatches, and learn their shapes anew at the next step.

    They are learnt in the first step, which some ranks may have got through and others not.
    """
    for internal in _NEEDED:
        internal.require()
    if not stages_of(value):
        return
    state = vars(value)
    if is_stage(type(value)):
        for cache in (value.fwd_cache, value.bwd_cache, value.backward_state, value.dw_runner):
            cache.clear()
        if "inputs_meta" in state:  # where torch 2.10 and 2.11 keep the shapes
            value.inputs_meta = value._outputs_meta = None
        return
    for name in _QUEUES:
        state.get(name, []).clear()
    noun = "stage" if "_stage" in state else "stages"
    state[f"_{noun}_forward_initialized"] = state[f"_{noun}_backward_initialized"] = False
    _spare_buffers_once(value, f"_initialize_{noun}")


def _spare_buffers_once(schedule: Any, method: str) -> None:
    """Shapes are learnt by a forward pass on made-up values, which batch norm would take for data."""

    def initialize(*args: Any, **kwargs: Any) -> Any:
        del vars(schedule)[method]
        kept = [(b, b.clone()) for stage in stages_of(schedule) for b in stage.submod.buffers()]
        try:
            return getattr(schedule, method)(*args, **kwargs)
        finally:
            with torch.no_grad():
                for buffer, values in kept:
                    buffer.copy_(values)

    vars(schedule)[method] = initialize
