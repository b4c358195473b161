"""The insides of a module that ``fully_shard`` was applied to."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch

from nbkit._torch.internals import members, needs

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_LOST = "a model under fully_shard cannot be reset after a fault"
_NEEDED = (
    needs("torch.distributed.fsdp", "FSDPModule._get_fsdp_state", lost=_LOST),
    needs(
        f"{_PACKAGE}._fsdp_state",
        members("FSDPState", "_fsdp_param_groups|_fsdp_param_group _is_root _reset_iter_state|_state_ctx"),
        lost=_LOST,
    ),
    needs(
        f"{_PACKAGE}._fsdp_param_group",
        members("FSDPParamGroup", "_all_gather_result _to_sharded fsdp_params"),
        lost=_LOST,
    ),
    needs(
        f"{_PACKAGE}._fsdp_param",
        members("FSDPParam", "sharded_param unsharded_accumulated_grad _unsharded_param"),
        lost=_LOST,
    ),
)

_REGISTRY = needs(
    "torch.distributed._composable.contract",
    "STATE_KEY REGISTRY_KEY",
    lost="a model under fully_shard cannot be restored from a snapshot",
)
_STATES = needs(
    "torch.distributed._composable_state", "_insert_module_state _module_state_mapping", lost=_REGISTRY.lost
)

# FSDP1 and FSDP2 leave attributes with these prefixes on the modules that they manage.
MARKS = ("__composable_api", "_is_fsdp_managed", "_fsdp_use_orig")


def is_managed(module: torch.nn.Module) -> bool:
    """Whether either FSDP was applied to this module, or to one around it."""
    return "_is_fsdp_managed_module" in vars(module)


def fsdp_parts(module: Any) -> tuple[Any, list[Any]]:
    """A sharded module's state, and its parameter groups."""
    for internal in _NEEDED:
        internal.require()
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return state, list(filter(None, groups))


def register_again(module: Any) -> None:
    """Register a restored module's FSDP state with torch again, under this process's keys."""
    state = vars(module)
    if not (stale := [key for key in state if key.startswith(MARKS[0])]):
        return
    _REGISTRY.require()
    _STATES.require()
    contract = import_module(_REGISTRY.module)
    for table in [state.pop(key) for key in stale]:  # one is keyed by functions, and the other by their names
        by_name = isinstance(next(iter(table), None), str)
        state.setdefault(contract.REGISTRY_KEY if by_name else contract.STATE_KEY, table).update(table)
    for own in state.get(contract.STATE_KEY, {}).values():
        if hasattr(own, "_comm_ctx"):
            states = import_module(_STATES.module)
            states._module_state_mapping.pop(module, None)
            states._insert_module_state(module, own)


def between_steps(module: Any) -> list[tuple[Any, str]]:
    """The objects and attribute names that turn gradient sync off, and under which gradients then wait."""
    state, groups = fsdp_parts(module)
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    names = "_partial_reduce_output", "reduce_grads", "all_reduce_grads", "reshard_after_backward"
    return [
        (state._state_ctx, "is_last_backward"),
        *((group, name) for group in groups for name in names),
        *((parameter, "unsharded_accumulated_grad") for parameter in parameters),
        *((each._unsharded_param, "grad") for each in parameters if hasattr(each, "_unsharded_param")),
    ]


def waiting_gradients(module: Any) -> Iterator[tuple[Any, str, Callable[[], Any], Callable[[Any], None]]]:
    """Yield a shard, a name, a getter and a setter for each gradient that can wait while sync is off."""
    for group in fsdp_parts(module)[1]:
        for each in group.fsdp_params:
            yield each.sharded_param, "unreduced", partial(_unreduced, each), partial(_set_unreduced, each)
        for first in group.fsdp_params[:1]:  # one buffer serves the whole group
            get = partial(getattr, group, "_partial_reduce_output")
            yield first.sharded_param, "half_reduced", get, partial(_set_half_reduced, group)


def _unreduced(parameter: Any) -> Any:
    whole = getattr(parameter, "_unsharded_param", None)
    parts = (parameter.unsharded_accumulated_grad, None if whole is None else whole.grad)
    first, *others = [part for part in parts if part is not None] or [None]
    return first + others[0] if others else first


def _set_unreduced(parameter: Any, value: Any) -> None:
    if hasattr(parameter, "_unsharded_param"):
        parameter._unsharded_param.grad = None
    parameter.unsharded_accumulated_grad = None if value is None else value.to(parameter.device)


def _set_half_reduced(group: Any, value: Any) -> None:
    group._partial_reduce_output = None if value is None else value.to(group.device)


def on_reset(module: Any, callback: Callable[[bool], None]) -> None:
    """Call ``callback`` when a pass is abandoned. Its argument says whether all ranks abandon the pass."""
    fsdp_parts(module)[0].nbkit_on_reset = callback


def _tell_of_reset(module: Any, on_all_ranks: bool) -> None:
    if callback := getattr(fsdp_parts(module)[0], "nbkit_on_reset", None):
        callback(on_all_ranks)


def drop_unfinished(module: Any) -> None:
    """Drop a module's gradients, and any pending all-gather, which will never complete."""
    _tell_of_reset(module, True)
    for group in fsdp_parts(module)[1]:
        group._all_gather_result = None  # torch's own reset would wait on it, and raise
        for parameter in group.fsdp_params:
            parameter.sharded_param.grad = parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def abandon_pass(module: Any) -> None:
    """Reset a sharded module after a pass was cut short. The model cannot reshard until all are reset."""
    _tell_of_reset(module, False)
    state, groups = fsdp_parts(module)
    if not hasattr(state, "_reset_iter_state"):
        _abandon_by_hand(state, groups)
    elif state._is_root:
        state._reset_iter_state()


def _abandon_by_hand(state: Any, groups: list[Any]) -> None:
    """Do the work of ``_reset_iter_state`` on torch 2.10 and 2.11, which lack it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    if state._is_root:
        state._comm_ctx.all_gather_state = state._comm_ctx.reduce_scatter_state = None
        getattr(state._comm_ctx, "reduce_scatter_states", []).clear()
        state._comm_ctx.post_forward_order.clear()
    for group in groups:
        group._post_reduce_event = group._all_reduce_state = None
        group._reshard_after_forward_event = group._partial_reduce_output = None
        group._post_forward_indices.clear()
        group._training_state = idle
        group._to_sharded()
