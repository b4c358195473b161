"""The insides of ``FullyShardedDataParallel``, which joins parameters into a flat one and cuts that up."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from nbkit._torch.exact_copies import set_gradient
from nbkit._torch.flat_shard import Cut, FlatShard
from nbkit._torch.internals import members, needs
from nbkit._torch.modules import tree

WRAPPED_CHILD = "_fsdp_wrapped_module"
FLAT_PARAMETER = "_flat_param"

_LOST = "a model under FullyShardedDataParallel cannot be reset, pulled, averaged or saved"
_NEEDED = (
    needs(
        "torch.distributed.fsdp",
        members("FullyShardedDataParallel", f"{WRAPPED_CHILD} _handle _is_root training_state"),
        lost=_LOST,
    ),
    needs(
        "torch.distributed.fsdp._flat_param",
        members(
            "FlatParameter",
            "_param_infos _shared_param_infos _shapes _strides _contiguities _numels_with_padding "
            "_is_padding_mask _param_extensions _params _local_shard _full_param_padded _saved_grad_shard "
            "_post_backward_hook_state",
        )
        + " "
        + members(
            "FlatParamHandle",
            "_training_state _prefetched _needs_pre_backward_unshard _post_forward_index "
            "_pre_forward_order_index _use_sharded_flat_param _use_unsharded_grad_views",
        ),
        lost=_LOST,
    ),
    needs("torch.distributed.utils", "_free_storage", lost=_LOST),
)


class Flattened(NamedTuple):
    """One of a model's own parameters, inside a flat one."""

    shard: FlatShard
    """This rank's part, in the flat parameter's own memory."""
    places: list[tuple[nn.Module, str]]
    """The modules that it belongs to, with its name in each."""
    flat: torch.Tensor
    """This rank's shard of the flat parameter, of which ``span`` is this parameter's part."""
    span: slice
    original: torch.Tensor | None
    """What an optimizer holds instead of ``flat``, under ``use_orig_params``."""


def is_flattened(value: Any) -> bool:
    """Whether a tensor, or a module's own parameters, were taken into a flat parameter."""
    if isinstance(value, torch.Tensor):
        if "_fsdp_flattened" in vars(value):
            return True
        # Without use_orig_params, a module keeps a view of memory that is freed between passes.
        return not nn.parameter.is_lazy(value) and value._is_view() and "_is_flat_param" in vars(value._base)
    return _holds_flattened(vars(value))


def _holds_flattened(state: dict[str, Any]) -> bool:
    for parameter in state.get("_parameters", {}).values():
        if parameter is not None and "_fsdp_flattened" in parameter.__dict__:
            return True
    return state.get("_fsdp_use_orig_params") is False


def is_untouched(model: nn.Module, wrapper: type) -> bool:
    """Whether no module of a model is an FSDP wrapper or inside one. Every summary calls this."""
    return not any(isinstance(module, wrapper) or _holds_flattened(module.__dict__) for module in tree(model))


def _handle(wrapper: Any) -> Any:
    for internal in _NEEDED:
        internal.require()
    return vars(wrapper).get("_handle")  # absent if a fault came during construction


def flattened(wrapper: Any) -> Iterator[Flattened]:
    """Yield the parameters of this wrapper, but not of nested ones. ``summon_full_params`` leaves none."""
    if (handle := _handle(wrapper)) is None or handle._training_state.name == "SUMMON_FULL_PARAMS":
        return
    flat = handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise TypeError(
            "nbkit has no adapter for FullyShardedDataParallel around tensor parallelism. Use fully_shard."
        )
    memory = getattr(flat, "_local_shard", flat).detach()
    rank, size = (handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)
    offsets = itertools.accumulate(flat._numels_with_padding, initial=0)
    starts = (start for start, padding in zip(offsets, flat._is_padding_mask, strict=False) if not padding)
    for index, (start, info) in enumerate(zip(starts, flat._param_infos, strict=True)):
        shape = flat._shapes[index]
        bounds = tuple(min(max(r * len(memory) - start, 0), shape.numel()) for r in range(size + 1))
        first = max(start - rank * len(memory), 0)
        span = slice(first, first + bounds[rank + 1] - bounds[rank])
        order = list(range(len(shape)))
        if not flat._contiguities[index]:
            order.sort(key=flat._strides[index].__getitem__, reverse=True)
        cut = Cut(shape, tuple(order), bounds, rank, handle.process_group if size > 1 else None)
        original = None if flat._params is None else flat._params[index]
        shard = FlatShard(memory[span], cut).as_parameter(
            (flat if original is None else original).requires_grad, (id(flat), index)
        )
        shard.original = original
        if (gradient := _gradient(flat, memory, span, original)) is not None:
            shard.grad = shard.like(gradient.to(memory))
        places = [(info.module, info.param_name)] + [
            (tie.module, tie.param_name)
            for tie in flat._shared_param_infos
            if tie.prim_module is info.module and tie.prim_param_name == info.param_name
        ]
        yield Flattened(shard, places, flat, span, original)


def _gradient(flat: Any, memory: torch.Tensor, span: slice, original: Any) -> torch.Tensor | None:
    """Return this rank's part of a parameter's gradient. It is None on all ranks or on none of them."""
    if flat.grad is None or flat.grad.shape != memory.shape:  # under no_sync it is whole, and not yet reduced
        return None
    gradient: torch.Tensor = flat.grad.detach()[span]
    if original is not None and not original.requires_grad:
        return None
    # An optimizer's zero_grad drops only the views. The flat gradient stays until the next pass.
    return gradient if original is None or original.grad is not None else torch.zeros_like(gradient)


def reshard(wrapper: Any) -> None:
    """Free the whole copy that a forward pass leaves, which would not follow a change to the shard."""
    handle = _handle(wrapper)
    if handle is not None and handle._training_state.name == "IDLE":
        _free_copies(handle)


def _free_copies(handle: Any) -> None:
    from torch.distributed.utils import _free_storage

    flat = handle.flat_param
    if not hasattr(flat, "_local_shard"):  # it has never run
        return
    names = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")
    copies = [copy for name in names if (copy := getattr(flat, name, None)) is not None]
    if any(copy.untyped_storage().nbytes() for copy in copies):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # FSDP's side streams may still be using them
        handle._use_sharded_flat_param()
        handle._prefetched = False
        for copy in copies:
            _free_storage(copy)


def abandon_pass(wrapper: Any) -> None:
    """Reset one wrapper as the end of a backward pass would, but without its collectives."""
    handle = _handle(wrapper)
    if not vars(wrapper).get("_exec_order_data"):
        return
    wrapper.training_state = type(wrapper.training_state).IDLE
    wrapper._post_backward_callback_queued = False
    wrapper._unshard_event = None
    order = wrapper._exec_order_data
    order.handles_post_forward_order.clear()
    order.current_order_index = 0
    if order.is_first_iter:  # ranks may have learnt different parts of the order in which to prefetch
        order.handles_pre_forward_order.clear()
    if handle is None:
        return
    handle._training_state = type(handle._training_state).IDLE
    handle._prefetched = handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = False
    handle._post_forward_index = None
    if order.is_first_iter:
        handle._pre_forward_order_index = None
    flat = handle.flat_param
    if hook := vars(flat).pop("_post_backward_hook_state", None):
        hook[-1].remove()
    flat._post_backward_called = False
    if hasattr(flat, "_local_shard"):
        handle._use_sharded_flat_param()
    _free_copies(handle)


def drop_gradients(wrapper: Any) -> None:
    """Drop a wrapper's gradients, from the flat parameter, its saved shard and the original parameters."""
    if (handle := _handle(wrapper)) is not None:
        flat = handle.flat_param
        vars(flat).pop("_saved_grad_shard", None)
        for parameter in (flat, *(flat._params or ()), *(flat._shared_params or ())):
            parameter.grad = None


def without_pending_pass(state: dict[str, Any]) -> dict[str, Any]:
    """Return a flat parameter's attributes without its hook into the graph, which no snapshot keeps."""
    if "_post_backward_hook_state" not in state:
        return state
    return {name: value for name, value in state.items() if name != "_post_backward_hook_state"}


def saved_gradients(wrapper: Any) -> list[tuple[Any, str]]:
    """Return the object and attribute name under which the reduced gradient waits during a pass."""
    return [(handle.flat_param, "_saved_grad_shard")] if (handle := _handle(wrapper)) is not None else []


def waiting_gradients(wrapper: Any) -> Iterator[tuple[Any, str, Callable[[], Any], Callable[[Any], None]]]:
    """Yield a stepped tensor, a name, a getter and a setter for each gradient that ``no_sync`` keeps back."""
    if (handle := _handle(wrapper)) is None:
        return
    flat = handle.flat_param

    def reduced() -> Any:
        return getattr(flat, "_saved_grad_shard", None)

    def set_reduced(value: Any) -> None:
        vars(flat).pop("_saved_grad_shard", None)
        if value is not None:
            flat._saved_grad_shard = value.to(handle.device)

    def whole() -> Any:
        return flat.grad if flat.grad is not None and flat.grad.shape != flat.shape else None

    def set_whole(value: Any) -> None:
        if value is not None or whole() is not None:
            set_gradient(flat, None if value is None else value.to(handle.device))
            handle._use_unsharded_grad_views()  # the parameters' gradients must be views of it

    for first in [each for each in flat._params or [flat] if each.requires_grad][:1]:
        yield first, "reduced_shard", reduced, set_reduced
        if first is not flat:
            yield first, "flat_unreduced", whole, set_whole
