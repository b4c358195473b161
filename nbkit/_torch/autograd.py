"""Reading what autograd has saved, and hiding nbkit's own operations from dispatch modes."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from nbkit._torch.internals import members, needs

_SAVED = needs(
    "torch._C._autograd",
    members("SavedTensor", "data unpack_hook"),
    lost="memory_holders does not see the tensors that a graph keeps alive",
)
_VERSION = needs("torch", "Tensor._version", lost="watch_layers cannot follow a layer that works in place")
_MODES = needs(
    "torch._C",
    "_len_torch_dispatch_stack _functorch.is_functorch_wrapped_tensor",
    lost="watch_layers cannot run",
)
_NO_MODES = needs("torch.utils._python_dispatch", "_disable_current_modes", lost="watch_layers cannot run")
_SPARSE = needs(
    "torch", members("Tensor", "_indices _values"), lost="memory_holders does not count sparse tensors"
)
needs(
    "torch.autograd",
    "_get_sequence_nr",
    lost="a new optimizer's first step is voted on even if it is local",
)
_UNSEEN = contextlib.nullcontext()


def saved_by(node: Any) -> Iterator[Any]:
    """Yield what a node saved for backward, still packed: unpacking could rerun a checkpointed block."""
    cls: type = type(node)
    for name in _saved_names(cls) if _SAVED.check() else ():
        try:
            saved = getattr(node, name)
        except RuntimeError:  # backward has already freed a custom function's saved tensors
            continue
        for each in saved if isinstance(saved, tuple | list) else [saved]:
            yield from packed_in(each)


def packed_in(saved: Any) -> list[Any]:
    """Return a ``SavedTensor``'s data and its unpack hook, through which a checkpoint holds its inputs."""
    is_saved = type(saved) is getattr(torch._C._autograd, "SavedTensor", None) and _SAVED.check()
    return [saved.data, saved.unpack_hook] if is_saved else []


@functools.lru_cache(maxsize=1024)
def _saved_names(cls: type) -> list[str]:
    return [name for name in dir(cls) if name.startswith("_raw_saved_")]


def inner_tensors(tensor: Any) -> list[torch.Tensor] | None:
    """The tensors that hold the memory of a DTensor, a sparse tensor or the like. None for a plain one."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in parts if isinstance(part, torch.Tensor)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()] if _SPARSE.check() else []
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return None


def require_watching() -> None:
    for internal in (_VERSION, _MODES, _NO_MODES):
        internal.require()


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows with each change in place, or -1 if the tensor keeps none."""
    return -1 if tensor.is_inference() else tensor._version


def unseen() -> AbstractContextManager[Any]:
    """Return a context that hides operations from dispatch modes, such as a selective checkpoint's."""
    if not torch._C._len_torch_dispatch_stack():
        return _UNSEEN
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a transform such as ``vmap`` has wrapped a tensor, and hides its values."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def has_fused_path(module: torch.nn.Module) -> bool:
    """Whether a module evaluates with one fused kernel, which rounds differently, unless it has hooks."""
    return isinstance(module, torch.nn.TransformerEncoderLayer)


def autograd_clock() -> int:
    """The number that this thread's next autograd node will get."""
    return int(getattr(torch.autograd, "_get_sequence_nr", int)())
