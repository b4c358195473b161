"""The insides of the stages and schedules of ``torch.distributed.pipelining``."""

from typing import Any

from nbkit._torch.instances import living, loaded_class, track_when_imported
from nbkit._torch.internals import members, needs

_STAGES = "torch.distributed.pipelining.stage"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_CLASSES = {_STAGES: ["_PipelineStageBase"], _SCHEDULES: ["PipelineScheduleSingle", "PipelineScheduleMulti"]}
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
_QUEUES = ("_internal_losses", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops", "unsharded_stages")


def is_stage(cls: type) -> bool:
    return _is_from(_STAGES, cls)


def is_schedule(cls: type) -> bool:
    return _is_from(_SCHEDULES, cls)


def _is_from(module: str, cls: type) -> bool:
    return any(loaded_class(module, name) in cls.__mro__ for name in _CLASSES[module])


def stages_of(value: Any) -> list[Any]:
    """A schedule's stages on this rank, or a stage itself. One whose construction failed has none."""
    state = vars(value)
    if is_stage(type(value)):
        return [value] if "fwd_cache" in state else []
    _NEEDED[1].require()
    return [state["_stage"]] if "_stage" in state else list(state.get("_stages", ()))


def track() -> None:
    """Register stages and schedules as they are made, once the user has imported them."""
    for module, names in _CLASSES.items():
        track_when_imported(module, *names)


def stages_and_schedules() -> list[Any]:
    """Every living stage and schedule."""
    return [
        each
        for module, names in _CLASSES.items()
        for name in names
        for each in living(loaded_class(module, name))
    ]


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
    spare_state_once(value)


def spare_state_once(schedule: Any) -> None:
    """Keep buffers and gradients from the schedule's next shape inference, as after a fault or an ``eval``.

    Shapes are learnt by a pass on made-up values, which batch norm would take for data.
    """
    method = "_initialize_stage" if "_stage" in vars(schedule) else "_initialize_stages"

    def initialize(*args: Any, **kwargs: Any) -> Any:
        del vars(schedule)[method]
        modules = [stage.submod for stage in stages_of(schedule)]
        buffers = [(each, each.clone()) for module in modules for each in module.buffers()]
        gradients = [(each, each.grad) for module in modules for each in module.parameters()]
        for parameter, _ in gradients:
            parameter.grad = None
        try:
            return getattr(schedule, method)(*args, **kwargs)
        finally:
            for buffer, values in buffers:
                buffer.data.copy_(values)
            for parameter, gradient in gradients:
                parameter.grad = gradient

    vars(schedule)[method] = initialize
