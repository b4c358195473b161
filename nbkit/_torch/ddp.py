"""The insides of ``DistributedDataParallel``."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from nbkit._torch.internals import members, needs

_REDUCER = needs(
    "torch.nn.parallel",
    "DistributedDataParallel._update_process_group",
    lost="a DDP model cannot be reset after a fault",
)
_STATIC_GRAPH = needs(
    "torch.nn.parallel",
    members(
        "DistributedDataParallel",
        "_build_params_for_reducer _build_debug_param_to_name_mapping _ddp_init_helper _set_static_graph "
        "_comm_hooks",
    ),
    lost="a DDP model with a static graph cannot be reset after a fault",
)
_NO_SYNC = needs(
    "torch.nn.parallel",
    "DistributedDataParallel.no_sync",
    lost="gradients that DDP was accumulating are not cleared after a fault",
)


def abandon_pass(wrapper: Any) -> None:
    """Have the reducer forget an iteration that was cut short."""
    _REDUCER.require()
    wrapper._update_process_group(wrapper.process_group)
    if wrapper.static_graph:
        _replace_reducer(wrapper)
    wrapper.require_forward_param_sync = True


def _replace_reducer(wrapper: Any) -> None:
    """A static graph is learnt in the first iteration, which ranks may have left at different points."""
    _STATIC_GRAPH.require()
    wrapper.reducer._remove_autograd_hooks()
    parameters, sparse = wrapper._build_params_for_reducer()
    wrapper._ddp_init_helper(parameters, sparse, wrapper._build_debug_param_to_name_mapping(parameters), True)
    wrapper.static_graph = False
    wrapper._set_static_graph()
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)


def on_no_sync(callback: Callable[[], None]) -> None:
    """Call back whenever DDP begins to accumulate gradients, which no collective would show."""
    if not _NO_SYNC.check():
        return
    no_sync = DistributedDataParallel.no_sync

    @functools.wraps(no_sync)
    def watched(model: Any) -> Any:
        callback()
        return no_sync(model)

    DistributedDataParallel.no_sync = watched  # type: ignore[method-assign, assignment]


wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those made since ``note_wrappers``. Searching the heap would be too slow for each new optimizer."""


def note_wrappers(callback: Callable[[], None]) -> None:
    initialize = DistributedDataParallel.__init__

    @functools.wraps(initialize)
    def noted(wrapper: Any, *args: Any, **options: Any) -> None:
        initialize(wrapper, *args, **options)
        wrappers.add(wrapper)
        callback()

    DistributedDataParallel.__init__ = noted  # type: ignore[method-assign, assignment]
