"""All that this subpackage needs of torch's private parts."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch

WRAPPED_MODULE_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")

_WORDS = slice(3, 3 + 624)
_COMPILER_CONFIGS = {
    "dynamo": "torch._dynamo.config",
    "inductor": "torch._inductor.config",
    "shapes": "torch.fx.experimental._config",
}


def is_transfer(entry: dict[str, Any]) -> bool:
    """Whether a flight recorder entry is for sends and receives, and so repeats a collective's number."""
    return bool(entry.get("is_p2p")) or entry["profiling_name"].endswith(":coalesced")


def wrapped_child(module: torch.nn.Module) -> str | None:
    """The name of the child that a compile or checkpoint wrapper stands for."""
    children = module._modules
    for name in WRAPPED_MODULE_ATTRIBUTES:
        if name in children:
            return name
    return None


def fsdp_parts(module: Any) -> tuple[Any, list[Any]]:
    """A sharded module's state, and its parameter groups."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return state, list(filter(None, groups))


def abandon_fsdp_pass(module: Any) -> None:
    """Let a sharded module forget a pass that was cut short. Until all do, the model refuses to reshard."""
    state, groups = fsdp_parts(module)
    if not hasattr(state, "_reset_iter_state"):
        _abandon_by_hand(state, groups)
    elif state._is_root:
        state._reset_iter_state()


def _abandon_by_hand(state: Any, groups: list[Any]) -> None:
    """For torch 2.11, which has no ``reset_iter_state``."""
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


def set_cpu_generator_words(words: npt.NDArray[np.unsignedinteger[Any]]) -> None:
    """Replace the whole Mersenne Twister state of torch's CPU generator, which was just seeded."""
    state = torch.get_rng_state()
    fields = state.numpy()[: len(state) // 8 * 8].view(np.uint64)
    # A freshly seeded twister's first word is its seed. Otherwise the layout is not the one known here.
    if len(fields) >= _WORDS.stop and fields[_WORDS.start] == torch.initial_seed() % 2**32:
        fields[_WORDS] = words
        torch.set_rng_state(state)
    else:
        # Two streams now coincide with a chance of one in 2**32.
        torch.default_generator.manual_seed(int(words[0]))


def compiler_patch(area: Literal["dynamo", "inductor", "shapes"], settings: dict[str, Any]) -> Any:
    """A context manager that changes some of the compiler's settings, which have no public names."""
    config = import_module(_COMPILER_CONFIGS[area])
    if unknown := [name for name in settings if not hasattr(config, name)]:
        raise ValueError(f"torch {torch.__version__} has no {area} setting {unknown[0]!r}. Leave it out.")
    return config.patch(settings)


def watching_operations(call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context manager in which each tensor operation, forward or backward, is run by ``call``."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError as error:
        raise RuntimeError(f"Operations cannot be watched on torch {torch.__version__}.") from error

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]
