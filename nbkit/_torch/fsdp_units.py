"""FSDP2's private state, wrapped so that ``wrap_fsdp`` decides when each gather and reduction happens.

A ``Unit`` wraps an ``FSDPState``, and its ``UnitWeights`` wraps the ``FSDPParamGroup``. Only those objects
are patched, so other models under ``fully_shard`` are not affected.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from nbkit._torch.autograd import unseen
from nbkit._torch.fsdp2 import fsdp_parts
from nbkit._torch.internals import members, needs

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_LOST = (
    "a model under wrap_fsdp trains rightly only if all ranks use the same parameters, through a forward "
    "that returns plain tensors"
)
_STATE = """_pre_forward _post_forward _pre_backward _pre_forward_hook_handle _post_forward_hook_handle
    _register_pre_backward_hook _register_root_post_backward_final_callback _lazy_init _mp_policy
    _root_post_backward_final_callback"""
_GROUP = """unshard reshard post_backward finalize_backward use_training_state _to_sharded _sharded_state
    _orig_dtype _reduce_dtype _partial_reduce_output reduce_grads all_reduce_grads reshard_after_backward
    _reshard_after_forward wait_for_unshard pre_backward _register_post_backward_hook"""
_PARAMETER = """all_gather_inputs init_all_gather_outputs init_unsharded_param free_unsharded_param
    sharded_state accumulate_unsharded_grad_if_needed to_accumulated_grad_if_needed orig_dtype reduce_dtype
    mesh_info padded_sharded_param_size _param_fqn"""
_NEEDED = (
    needs(f"{_PACKAGE}._fsdp_state", members("FSDPState", _STATE), lost=_LOST),
    needs(f"{_PACKAGE}._fsdp_param_group", members("FSDPParamGroup", _GROUP), lost=_LOST),
    needs(f"{_PACKAGE}._fsdp_param", members("FSDPParam", _PARAMETER), lost=_LOST),
    needs("torch.utils._python_dispatch", "_disable_current_modes", lost=_LOST),
    needs(
        "torch",
        """_C._current_graph_task_id _C._are_functorch_transforms_active autograd._get_sequence_nr
        _C._len_torch_dispatch_stack Tensor._backward_hooks autograd.graph.Node._register_hook_dict
        _C._autograd._get_current_graph_task_keep_graph autograd.Variable._execution_engine Tensor._base""",
        lost=_LOST,
    ),
)


def can_take_over() -> bool:
    """Whether this torch has every private name that this module uses. It warns if one is missing."""
    return all(internal.check() for internal in _NEEDED)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass retains its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Run a callback at the end of the running backward pass, after those that were queued earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def made_since(tensor: torch.Tensor, clock: int) -> bool:
    """Whether autograd has recorded how a tensor was made, since ``autograd_clock`` read ``clock``."""
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= clock


class NodeHook:
    """A callback to run before any number of autograd nodes. ``register_prehook`` takes ten times as long."""

    def __init__(self, callback: Callable[[object], None]) -> None:
        with unseen(), torch.inference_mode(False):
            self._carrier = torch.empty(0, device="cpu", requires_grad=True)
        self._carrier._backward_hooks = OrderedDict({0: callback})

    def attach(self, tensor: torch.Tensor, clock: int) -> None:
        """Hook the node that made a tensor, or a view's base, if that node was made since ``clock``."""
        if made_since(base := base_or_self(tensor), clock):
            base.grad_fn._register_hook_dict(self._carrier)  # type: ignore[union-attr]


def base_or_self(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view's base, or the tensor itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


@functools.cache
def _undecorated(kind: type, name: str) -> Callable[..., Any]:
    """One of FSDP's methods, without the wrapper that keeps ``torch.compile`` out of it.

    FSDP builds that wrapper anew at each call, which takes longer than all of nbkit's work for a unit.
    Whoever calls the result must keep the compiler out, with a wrapper that is built once.
    """
    method = getattr(kind, name)
    is_wrapped = method.__code__.co_qualname.startswith(("_dynamo_disable.", "disable_if_config_true."))
    return method.__wrapped__ if is_wrapped else method  # type: ignore[no-any-return]


def _call(owner: Any, name: str, *args: Any) -> Any:
    kind: type = type(owner)
    return _undecorated(kind, name)(owner, *args)


def _hook_inputs_weakly(group: Any, args: Any, kwargs: Any) -> Any:
    """Add FSDP's post-backward node with a weak reference, so that a kept loss does not keep the model."""
    return type(group)._register_post_backward_hook(weakref.proxy(group), args, kwargs)


class Unit:
    """A sharded module without FSDP's forward hooks, so that its owner calls ``enter`` and ``leave``.

    The owner must call them, and ``UnitWeights.end_backward``, under ``torch.compiler.disable``.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.running = False
        self._state, groups = fsdp_parts(module)
        self.weights = UnitWeights(groups[0]) if groups else None
        self.compute_dtype: torch.dtype | None = self._state._mp_policy.param_dtype
        self.output_dtype: torch.dtype | None = self._state._mp_policy.output_dtype
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()
        hook_outputs = self._state._register_pre_backward_hook
        # The owner hooks the output itself, and finds more tensors than FSDP would. Only under torch.func is
        # FSDP's own hook still needed.
        self._state._register_pre_backward_hook = lambda output: (
            hook_outputs(output) if torch._C._are_functorch_transforms_active() else output
        )

    def start(self) -> None:
        """Make this unit FSDP's root. Otherwise the first unit to run would become the root."""
        self._state._lazy_init()
        self._state._root_post_backward_final_callback = torch.compiler.disable(self._end_backward)

    def _end_backward(self) -> None:
        _call(self._state, "_root_post_backward_final_callback")

    def enter(self, args: Any, kwargs: Any) -> Any:
        """Gather the weights, and return the arguments to run with."""
        arguments = _call(self._state, "_pre_forward", self.module, args, kwargs)
        # When backward recomputes a unit for the second time, older torches take it for still gathered.
        if self.weights is not None and not self.weights.is_whole:
            self.weights.gather()
        return arguments

    def leave(self, output: Any) -> Any:
        return _call(self._state, "_post_forward", self.module, (), output)

    def enter_backward(self) -> None:
        _call(self._state, "_pre_backward", None)

    def finish_after_backward(self) -> None:
        """Have FSDP reduce what is left of the whole model's gradients when this backward pass ends."""
        self._state._register_root_post_backward_final_callback()


class UnitWeights:
    """The parameters that FSDP gathers together, and whose gradients it reduces together.

    While ``pinned``, the whole weights outlast a forward or backward pass.
    """

    def __init__(self, group: Any) -> None:
        self.pinned = False
        self._group, self._parameters = group, group.fsdp_params
        self._unshard, self._reshard = group.unshard, group.reshard
        self._to_sharded = group._to_sharded
        self._states = type(group._training_state)
        self._noted_requires_grad: list[bool] = []
        group.reshard, group._to_sharded = self._reshard_unless_pinned, self._restore_shards
        group.pre_backward = functools.partial(_call, group, "pre_backward")
        group._register_post_backward_hook = functools.partial(_hook_inputs_weakly, group)

    def intercept(self, before_gather: Callable[[], None], reduce: Callable[[], None]) -> None:
        """Call ``before_gather`` before each gather starts, and ``reduce`` in place of ``post_backward``."""
        group = self._group

        def unshard(async_op: bool = False) -> None:
            skipped = not group.unshard_in_backward and group._training_state == self._states.PRE_BACKWARD
            if group._all_gather_result is None and not group.is_unsharded and not skipped:
                before_gather()
            self._unshard(async_op)

        group.unshard, group.post_backward = unshard, lambda *_: reduce()

    def __len__(self) -> int:
        return len(self._parameters)

    @property
    def shards(self) -> list[nn.Parameter]:
        """The sharded parameters, which the optimizer updates."""
        return [parameter.sharded_param for parameter in self._parameters]

    @property
    def wholes(self) -> list[nn.Parameter]:
        """The unsharded copies that forward runs with. They have no memory between gathers."""
        return [p._unsharded_param for p in self._parameters if hasattr(p, "_unsharded_param")]

    @property
    def is_whole(self) -> bool:
        return bool(self._group.is_unsharded)

    @property
    def freed_after_forward(self) -> bool:
        return bool(self._group._reshard_after_forward)

    @property
    def syncing(self) -> tuple[bool, bool]:
        """Whether gradients are now reduced at all, and whether also across replicas."""
        return self._group.reduce_grads, self._group.all_reduce_grads

    @property
    def half_reduced(self) -> bool:
        """Whether gradients wait for their reduction across replicas."""
        return self._group._partial_reduce_output is not None

    def make_wholes(self, shards: int) -> None:
        """Create the unsharded copies now. FSDP would wait for a gather, but a rank may skip this unit."""
        for parameter in self._parameters:
            if not hasattr(parameter, "_unsharded_param"):
                parts = parameter.all_gather_inputs
                sizes, dtypes = [part.numel() for part in parts], [part.dtype for part in parts]
                parameter.init_all_gather_outputs(sizes, dtypes, shards, self._group.device)
                parameter.init_unsharded_param()
                parameter.free_unsharded_param()

    def overwritten(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield names, each with a flag on the device that says whether the whole copy differs from the
        shard.
        """
        for parameter in self._parameters:
            shard, whole = (
                getattr(tensor, "_local_tensor", tensor).detach()
                for tensor in (parameter.sharded_param, parameter._unsharded_param)
            )
            if type(shard) is type(whole) is torch.Tensor and shard.numel():
                start = parameter.mesh_info.shard_mesh_rank * parameter.padded_sharded_param_size[0]
                here, there = shard.to(whole, non_blocking=True), whole[start : start + len(shard)]
                if not (here.is_cpu and torch.equal(here, there)):  # torch.equal would wait for a GPU
                    yield str(parameter._param_fqn), (here != there).any() & ~here.isnan().any()

    def gather(self) -> None:
        self._group.unshard()
        self._group.wait_for_unshard()

    def serve_gather(self) -> None:
        """Supply this rank's shards to a gather that only others need, and leave this unit's state as is."""
        group = self._group
        before, pending = group._sharded_state, group._all_gather_result
        self._set_sharded_state(type(before).SHARDED, None)
        try:
            with group.use_training_state(self._states.IDLE):  # an idle group gathers on the current stream
                self._unshard(False)
        finally:
            self._set_sharded_state(before, pending)

    def _set_sharded_state(self, state: Any, gather: Any) -> None:
        self._group._sharded_state, self._group._all_gather_result = state, gather
        for parameter in self._parameters:
            parameter.sharded_state = state

    def with_gradients(self) -> tuple[int, ...]:
        """The positions of the parameters whose gradients wait to be reduced."""
        return tuple(
            position
            for position, p in enumerate(self._parameters)
            if p._unsharded_param.grad is not None or p.unsharded_accumulated_grad is not None
        )

    def end_backward(self, positions: Sequence[int] = ()) -> None:
        """Free the whole weights and reduce these gradients, with zeros for those that this rank lacks."""
        if chosen := [self._parameters[position] for position in positions]:
            self._prepare(chosen)
        _call(self._group, "post_backward")

    def _prepare(self, chosen: list[Any]) -> None:
        if len(dtypes := {parameter.orig_dtype for parameter in chosen}) > 1:
            raise TypeError(
                f"FSDP trains one dtype in each block, but {self._group._module_fqn or 'the root'} now has "
                f"{' and '.join(sorted(map(str, dtypes)))}. Cast the model to one of them before wrap_fsdp."
            )
        # FSDP notes these at the first forward, and only from what is trainable then.
        self._group._orig_dtype, self._group._reduce_dtype = chosen[0].orig_dtype, chosen[0].reduce_dtype
        if any(p._unsharded_param.grad is None or p.unsharded_accumulated_grad is not None for p in chosen):
            for parameter in chosen:  # FSDP wants them all in one dtype
                parameter.accumulate_unsharded_grad_if_needed()
                parameter.to_accumulated_grad_if_needed()
                whole = parameter._unsharded_param
                if whole.grad is None and parameter.unsharded_accumulated_grad is None:
                    dtype = parameter.reduce_dtype or whole.dtype
                    parameter.unsharded_accumulated_grad = torch.zeros_like(whole, dtype=dtype)

    def serve_reduction(self, positions: Sequence[int]) -> None:
        """Supply zeros to a reduction that only others need. This rank's unfinished gradients are kept."""
        group = self._group
        held = [(p._unsharded_param.grad, p.unsharded_accumulated_grad) for p in self._parameters]
        state, reshards = group._training_state, group.reshard_after_backward
        try:
            self.drop_unreduced()
            group.reshard_after_backward = False
            self.end_backward(positions)
        finally:
            group._training_state, group.reshard_after_backward = state, reshards
            for parameter, (fresh, accumulated) in zip(self._parameters, held, strict=True):
                parameter._unsharded_param.grad, parameter.unsharded_accumulated_grad = fresh, accumulated

    def drop_unreduced(self) -> None:
        for parameter in self._parameters:
            parameter._unsharded_param.grad = parameter.unsharded_accumulated_grad = None

    def wait_for_reductions(self) -> None:
        """Wait for reductions that began after FSDP had finished its own backward pass."""
        self._group.finalize_backward()
        self._group._training_state = self._states.IDLE

    def note_requires_grad(self) -> None:
        """Record ``requires_grad`` before user code sees the whole copies, since it may freeze them."""
        self._noted_requires_grad = [whole.requires_grad for whole in self.wholes]

    def sync_requires_grad(self) -> None:
        """Copy a change of ``requires_grad`` since ``note_requires_grad`` to the shard or its whole copy."""
        noted, self._noted_requires_grad = self._noted_requires_grad, []
        for was, parameter in zip(noted, self._parameters, strict=False):
            shard, whole = parameter.sharded_param, parameter._unsharded_param
            if shard.requires_grad != whole.requires_grad:
                shard.requires_grad = whole.requires_grad = not was

    def release(self) -> None:
        """Free the whole weights, and put the real parameters back."""
        self.pinned = False
        self._restore_shards()

    def _restore_shards(self) -> None:
        self.sync_requires_grad()
        self._to_sharded()

    def _reshard_unless_pinned(self) -> None:
        # If idle, the user called reshard().
        if not self.pinned or self._group._training_state == self._states.IDLE:
            self._reshard()
