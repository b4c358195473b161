"""The insides of ``DistributedDataParallel``."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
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
_BUCKETS = needs(
    "torch",
    members(
        "nn.parallel.DistributedDataParallel",
        "_accum_grad_hooks _delay_all_reduce_params _has_rebuilt_buckets _get_ddp_logging_data",
    )
    + " distributed.Reducer._get_zeros_like_grad_buckets distributed._compute_bucket_assignment_by_size",
    lost="a DDP model is left out of snapshots",
)
_PREPARING = needs(
    "torch.distributed",
    "Reducer.prepare_for_backward",
    lost="a visit's forward pass with gradients can make DDP average the run's next backward pass",
)
_NOTES = "nbkit_reducer_notes"
_layouts: weakref.WeakKeyDictionary[Any, list[list[int]]] = weakref.WeakKeyDictionary()
_aside: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()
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
    """Make a new reducer. A static graph is learnt in the first iteration, which a fault may have cut."""
    _STATIC_GRAPH.require()
    wrapper.reducer._remove_autograd_hooks()
    _make_reducer(wrapper)


def _make_reducer(wrapper: Any) -> None:
    parameters, sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, sparse, names, wrapper.static_graph)
    if wrapper.static_graph:
        wrapper.static_graph = False
        wrapper._set_static_graph()
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)


def without_reducer(wrapper: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's attributes, with what ``restore_reducer`` needs in place of those that live in C++."""
    _STATIC_GRAPH.require()
    _BUCKETS.require()
    if wrapper._accum_grad_hooks or wrapper._delay_all_reduce_params or wrapper.mixed_precision is not None:
        raise TypeError("it has hooks within autograd")
    hook = str(wrapper._get_ddp_logging_data().get("comm_hook", ""))
    layout = _layout_of(wrapper)
    notes = layout or _coming_layout(wrapper), not layout, hook.partition("BuiltinCommHookType.")[2]
    return {name: value for name, value in state.items() if name not in ("reducer", "logger")} | {
        _NOTES: notes
    }


def _layout_of(wrapper: Any) -> list[list[int]] | None:
    """The places of the parameters in each bucket, once DDP has ordered those as the gradients come."""
    if wrapper._has_rebuilt_buckets and wrapper not in _layouts:
        wrapper.logger.set_runtime_stats_and_log()
        if logged := wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
            _layouts[wrapper] = [list(map(int, bucket.split())) for bucket in logged.split(",")]
        else:  # this takes as much memory as the gradients
            places = {id(parameter): n for n, parameter in enumerate(wrapper._build_params_for_reducer()[0])}
            buckets = wrapper.reducer._get_zeros_like_grad_buckets()
            _layouts[wrapper] = [[places[id(each)] for each in bucket.parameters()] for bucket in buckets]
    return _layouts.get(wrapper)


def _coming_layout(wrapper: Any) -> list[list[int]] | None:
    """The buckets that a reducer will have from its next pass on, if it has seen just one backward pass."""
    if wrapper.process_group.size() < 3 or wrapper.find_unused_parameters or wrapper.static_graph:
        return None
    if not wrapper._get_ddp_logging_data().get("has_rebuilt_buckets"):
        with contextlib.suppress(RuntimeError):  # a backward pass is still to come
            wrapper.logger.set_runtime_stats_and_log()
    logged = wrapper._get_ddp_logging_data().get("prev_iteration_grad_ready_order_indices", "")
    order, (parameters, sparse) = (
        [int(each) for each in logged.split(",") if each],
        wrapper._build_params_for_reducer(),
    )
    if sorted(order) != list(range(len(parameters))):
        return None
    native: Any = dist
    first = (
        native._DEFAULT_FIRST_BUCKET_BYTES if wrapper.bucket_bytes_cap_default else wrapper.bucket_bytes_cap
    )
    limits = getattr(wrapper, "bucket_bytes_cap_list", None) or [first, wrapper.bucket_bytes_cap]
    in_order = [parameters[each] for each in order]
    return list(native._compute_bucket_assignment_by_size(in_order, limits, sparse, order)[0])


def set_reducer_aside(wrapper: Any) -> None:
    """Keep a living wrapper's reducer for ``restore_reducer``, which may be able to go on with it."""
    if "reducer" in vars(wrapper):
        is_plain = not (wrapper._comm_hooks or wrapper.static_graph or wrapper.find_unused_parameters)
        weights = wrapper._build_params_for_reducer()[0] if is_plain else []
        _aside[wrapper] = wrapper.reducer, wrapper.logger, _layout_of(wrapper), weights
        _layouts.pop(wrapper, None)


def _goes_on_with_old_reducer(wrapper: Any, layout: list[list[int]] | None) -> bool:
    """A new one would need room for a second set of buckets, until the old one's last work is dropped."""
    if wrapper not in _aside:
        return False
    reducer, logger, own_layout, weights = _aside.pop(wrapper)
    now = wrapper._build_params_for_reducer()[0]
    if (
        not layout
        or layout != own_layout
        or list(map(id, weights)) != list(map(id, now))
        or wrapper._comm_hooks
    ):
        reducer._remove_autograd_hooks()
        return False
    wrapper.reducer, wrapper.logger, _layouts[wrapper] = reducer, logger, layout
    wrapper._update_process_group(wrapper.process_group)  # which forgets any pass that it has begun
    return True


def restore_reducer(wrapper: Any) -> None:
    """Give a wrapper from a snapshot a new reducer.

    With the same buckets, since over three ranks or more their layout decides how sums are rounded.
    """
    if _NOTES not in vars(wrapper):
        return
    layout, is_foreseen, builtin_hook = vars(wrapper).pop(_NOTES)
    if layout and is_foreseen:  # ranks may have seen gradients in different orders, and DDP takes the first's
        dist.broadcast_object_list(box := [layout], group=wrapper.process_group, group_src=0)
        layout = box[0]
    if _goes_on_with_old_reducer(wrapper, None if builtin_hook else layout):
        return
    native: Any = dist
    assign = native._compute_bucket_assignment_by_size
    if layout:
        _layouts[wrapper] = layout
        native._compute_bucket_assignment_by_size = lambda *_: (
            layout[::-1],
            [wrapper.bucket_bytes_cap] * len(layout),
        )
    try:
        _make_reducer(wrapper)
    finally:
        native._compute_bucket_assignment_by_size = assign
    wrapper._has_rebuilt_buckets = False
    if builtin_hook:
        wrapper._register_builtin_comm_hook(getattr(native.BuiltinCommHookType, builtin_hook))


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


@contextlib.contextmanager
def preparing_late() -> Iterator[None]:
    """Have reducers prepare for a backward pass only once one begins.

    A forward pass makes its reducer average the next gradients that come. If the forward pass was a visit's,
    those would be the run's, even under ``no_sync``.
    """
    if not _PREPARING.check():
        yield
        return
    reducers = vars(dist)["Reducer"]
    pending: dict[Any, Any] = {}
    prepare, backward = vars(reducers)["prepare_for_backward"], torch.autograd.backward

    @functools.wraps(backward)
    def prepared_backward(*args: Any, **options: Any) -> Any:
        while pending:
            reducer, outputs = pending.popitem()
            prepare.__get__(reducer)(outputs)
        return backward(*args, **options)

    reducers.prepare_for_backward = lambda reducer, outputs: pending.update({reducer: outputs})
    torch.autograd.backward = prepared_backward
    try:
        yield
    finally:
        reducers.prepare_for_backward, torch.autograd.backward = prepare, backward
