"""The insides of DDP and FSDP: resetting them after a fault, and seeing through them."""

import copy
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from nbkit._torch.compiler import abandon_fsdp_pass, fsdp_parts
from nbkit.runtime.wrappers import is_sharded, own_class


def loaded_class(module: str, name: str) -> Any:
    """A class for ``isinstance``, without importing its module: none of its instances can exist before."""
    return getattr(sys.modules.get(module), name, ())


def wrapper_types() -> tuple[Any, ...]:
    return DistributedDataParallel, loaded_class("torch.distributed.fsdp", "FSDPModule")


def finished_tensor(value: Any) -> Any:
    """The result behind a functional collective's placeholder; any other value as it is."""
    pending = loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return value.wait() if isinstance(value, pending) else value


def is_compiled_function(value: object) -> bool:
    return "_torchdynamo_orig_callable" in getattr(value, "__dict__", ())


def writes_to(module: torch.nn.Module) -> int:
    return sum(parameter._version for parameter in module.parameters() if not is_lazy(parameter))


def _belongs_to_fsdp(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)
    return str(getattr(hook, "__module__", "")).startswith(("torch.distributed.fsdp", "nbkit.training.fsdp"))


def without_fsdp(module: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and state that a module had before ``fully_shard``, or None if FSDP never touched it."""
    sharded = is_sharded(module)
    if not sharded and "_is_fsdp_managed_module" not in vars(module):
        return None
    if sharded:
        module.reshard()
    state = {
        key: value
        for key, value in module.__getstate__().items()
        if not key.startswith(("__composable_api", "_is_fsdp_managed", "_fsdp_use_orig"))
    }
    for key, hooks in state.items():
        if key.endswith("_hooks") and isinstance(hooks, dict):
            state[key] = type(hooks)((n, hook) for n, hook in hooks.items() if not _belongs_to_fsdp(hook))
    flags = state["_forward_pre_hooks_with_kwargs"] = copy.copy(state["_forward_pre_hooks_with_kwargs"])
    for number in flags.keys() - state["_forward_pre_hooks"].keys():
        del flags[number]
    return own_class(module), state


def reset(wrapper: Any) -> None:
    """Forget an iteration that was cut short, with its partial gradients."""
    if isinstance(wrapper, DistributedDataParallel):
        if hasattr(wrapper, "reducer"):  # absent if the fault came during construction
            wrapper.zero_grad()
            wrapper._update_process_group(wrapper.process_group)
            if wrapper.static_graph:
                _replace_reducer(wrapper)
            wrapper.require_forward_param_sync = True
        return
    for group in fsdp_parts(wrapper)[1]:
        group._all_gather_result = None  # torch's own reset would wait on it, and raise
        for parameter in group.fsdp_params:
            parameter.sharded_param.grad = parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
    abandon_fsdp_pass(wrapper)


def on_no_sync(callback: Callable[[], None]) -> None:
    """Call back whenever DDP begins to accumulate gradients, which no collective would show."""
    no_sync = DistributedDataParallel.no_sync

    @functools.wraps(no_sync)
    def watched(model: Any) -> Any:
        callback()
        return no_sync(model)

    DistributedDataParallel.no_sync = watched  # type: ignore[method-assign, assignment]


def drop_scaler_steps() -> bool:
    """Have each GradScaler forget a step that was cut short, and say whether any had one.

    Otherwise it takes the next gradients for unscaled, and applies them 65,536 times too large.
    """
    objects = gc.get_objects()
    scalers = [each for each in objects if issubclass(type(each), torch.amp.GradScaler)]
    pending = [states for each in scalers if (states := vars(each).get("_per_optimizer_states"))]
    optimizers = {key for states in pending for key in states}
    for each in objects if optimizers else ():
        if id(each) in optimizers and issubclass(type(each), torch.optim.Optimizer):
            each.zero_grad()  # nothing would tell later which of them are still scaled
            vars(each).pop("grad_scale", None)
            vars(each).pop("found_inf", None)
    for states in pending:
        states.clear()
    return bool(pending)


def _replace_reducer(wrapper: Any) -> None:
    """A static graph is learnt in the first iteration, which ranks may have left at different points."""
    wrapper.reducer._remove_autograd_hooks()
    parameters, sparse = wrapper._build_params_for_reducer()
    wrapper._ddp_init_helper(parameters, sparse, wrapper._build_debug_param_to_name_mapping(parameters), True)
    wrapper.static_graph = False
    wrapper._set_static_graph()
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
