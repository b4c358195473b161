"""Taking torch's objects apart for a snapshot, and rebuilding them exactly, with storages still shared."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from nbkit._torch.instances import new_instance
from nbkit._torch.internals import members, needs

_LOST = "snapshots cannot be taken"
NEEDED = (
    needs(
        "torch",
        members("Tensor", "_make_subclass _backward_hooks _post_accumulate_grad_hooks")
        + " _C.DisableTorchFunctionSubclass optim.Optimizer._patch_step_function"
        + " _ops.OpOverload _ops.OpOverloadPacket",
        lost=_LOST,
    ),
    needs("torch.distributed.distributed_c10d", "_process_group_name", lost=_LOST),
)
_DTENSOR = needs(
    "torch.distributed.tensor",
    "DTensor._spec DTensor._local_tensor DeviceMesh._dim_group_names",
    lost="sharded models are left out of snapshots",
)
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_CACHES = ("_hash", "_pg_registry")  # a mesh's caches, which are valid in one process only


def unobserved_by_subclasses() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def has_own_storage(tensor: torch.Tensor) -> bool:
    """Whether a tensor is fully described by its class, its storage, and a dtype, shape and strides."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    odd = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return plain and tensor.layout == torch.strided and not odd


def over_storage(
    cls: type[torch.Tensor], storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any
) -> torch.Tensor:
    """Build a tensor on a storage without growing it. FSDP frees weights by shrinking their storage."""
    size = storage.nbytes()
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    if storage.nbytes() != size:
        storage.resize_(size)
    return tensor if cls is torch.Tensor else torch.Tensor._make_subclass(cls, tensor)


def dtensor_parts(tensor: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of ``new_dtensor``, and the tensor's other attributes."""
    _DTENSOR.require()
    others = {name: value for name, value in vars(tensor).items() if name not in ("_spec", "_local_tensor")}
    return (type(tensor), tensor._local_tensor, tensor._spec), others


def new_dtensor(cls: Any, local: torch.Tensor, spec: Any) -> Any:
    vars(spec).pop("_hash", None)
    spec._hash = None
    return cls(local, spec, requires_grad=False)


def is_leaf(tensor: torch.Tensor) -> bool:
    """Return ``tensor.is_leaf``, or False where torch raises, as for views whose base FSDP wrote to."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def autograd_state(tensor: torch.Tensor) -> tuple[bool, Any, dict[str, Any]]:
    """Return a leaf's ``requires_grad``, gradient and hooks. Any other tensor is saved without its graph."""
    if not is_leaf(tensor):
        return False, None, {}
    tables = {name: hooks for name in _HOOK_TABLES if (hooks := getattr(tensor, name))}
    return tensor.requires_grad, tensor.grad, tables


def set_autograd_state(tensor: torch.Tensor, requires_grad: bool, grad: Any, tables: dict[str, Any]) -> None:
    # A frozen tensor can have hooks, but cannot be given any.
    tensor.requires_grad = requires_grad or bool(tables)
    for name, hooks in tables.items():
        setattr(tensor, name, hooks)
    tensor.requires_grad = requires_grad
    if grad is not None:
        set_gradient(tensor, grad)


def set_gradient(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Set ``tensor.grad``, even to another shape or dtype, as FSDP has while gradients accumulate."""
    if grad is None or (grad.shape, grad.dtype, grad.device) == (tensor.shape, tensor.dtype, tensor.device):
        tensor.grad = grad
        return
    own, tensor.data = tensor.data, grad
    try:
        tensor.grad = grad
    finally:
        tensor.data = own


def can_take_data(living: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether ``take_data`` can make one tensor stand for another."""
    if type(living) is not type(new) or not is_leaf(living) or living.is_inference():
        return False
    names = "shape", "dtype", "device", "layout", "placements"
    return all(getattr(living, name, None) == getattr(new, name, None) for name in names)


def take_data(living: Any, new: Any) -> None:
    """Give a tensor another's memory, and drop its gradient and hooks."""
    with unobserved_by_subclasses():
        if hasattr(new, "_spec"):
            living._local_tensor, living._spec = new._local_tensor, new._spec
        else:
            living.data = new.data
        living.grad = None
        for name in _HOOK_TABLES:
            (getattr(living, name) or {}).clear()


def calls_step_hooks(cls: Any) -> bool:
    """Whether an optimizer class's ``step`` runs hooks, which ``Optimizer.__init__`` patches it to do.

    Accelerate's wrapper never calls that constructor, and a restore must not patch it either.
    """
    return bool(getattr(cls.step, "hooked", False))


def new_hooked_optimizer(cls: Any) -> Any:
    """Create an optimizer without calling ``__init__``, and patch its class to run step hooks."""
    optimizer = new_instance(cls)
    optimizer._patch_step_function()
    return optimizer


def mesh_state(mesh: Any) -> dict[str, Any]:
    _DTENSOR.require()
    return {name: None if name in _CACHES else value for name, value in vars(mesh).items()}


def set_mesh_state(mesh: Any, state: dict[str, Any], group_named: Callable[[str], Any]) -> None:
    """Restore a mesh, with the present names of its process groups. A remade group has a new name."""
    groups = [group_named(name) for name in state.get("_dim_group_names", ())]
    vars(mesh).update(state)
    if groups:
        mesh._dim_group_names = [group.group_name for group in groups]
    if "_pg_registry" in state:
        mesh._pg_registry = {group.group_name: group for group in groups}


def hooks_made() -> int:
    """Return the id that the next hook will get."""
    return RemovableHandle.next_id


def skip_hook_ids(count: int) -> None:
    """Make new hooks' ids start at ``count`` or later, so that none replaces a restored hook."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, count)


def has_numbers(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor has memory. A meta tensor has none, nor has a weight that FSDP has freed."""
    return has_own_storage(tensor) and bool(tensor.untyped_storage().nbytes())


def operator_name(value: Any) -> str | None:
    """Return a ``torch.ops`` operator's name, such as ``aten.linear.default``, or else None."""
    kinds = torch._ops.OpOverload, torch._ops.OpOverloadPacket
    return str(value) if issubclass(type(value), kinds) else None


def operator_named(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)
