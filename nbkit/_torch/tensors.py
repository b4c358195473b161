"""Small private parts of torch for tensors, initialisers, state dicts and checkpoint files."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from nbkit._torch.internals import needs

_FUSED_LERP = needs("torch", "_foreach_lerp_", lost="an EMA is updated a tensor at a time, which is slower")
_BASE = needs(
    "torch", "Tensor._base", lost="a view that reaches the ranks after its base does not share its memory"
)
_VERSION = needs("torch", "Tensor._version", lost="a checkpoint also holds gradients that a step has used")
_SPARSE = needs("torch", "Tensor._indices Tensor._values", lost="sparse gradients cannot be saved")
_SWAP = needs(
    "torch._C", "_swap_tensor_impl", lost="a recurrent layer on the meta device cannot be given memory"
)
_URL_WRITER = needs(
    "torch.distributed.checkpoint._fsspec_filesystem",
    "FsspecWriter",
    lost="checkpoints can be written to local paths only",
)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor of which this one is a view, or None if it is no view."""
    return tensor._base if _BASE.check() else None


def write_count(tensor: torch.Tensor) -> int | None:
    """Return a number that rises when a tensor is changed in place, or None if it keeps none."""
    return tensor._version if _VERSION.check() and not tensor.is_inference() else None


def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return a sparse tensor's indices and values as they are. Coalescing would change how sums round."""
    _SPARSE.require()
    return {"indices": tensor._indices(), "values": tensor._values()}


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """As ``torch.utils.swap_tensors``, which refuses an LSTM's weights for their weak references."""
    if weakref.getweakrefcount(first) and type(first) is type(second) is nn.Parameter:
        _SWAP.require()
        vars(torch._C)["_swap_tensor_impl"](first, second)
    else:
        torch.utils.swap_tensors(first, second)


def lerp_all(averages: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], share: float) -> None:
    """Move each average toward its weight, in a few fused kernels where the dtypes allow."""
    if _FUSED_LERP.check() and all(a.dtype == w.dtype for a, w in zip(averages, weights, strict=True)):
        torch._foreach_lerp_(list(averages), list(weights), share)
        return
    for average, weight in zip(averages, weights, strict=True):
        average.lerp_(weight.to(average.dtype), share)


def is_batch_norm(module: nn.Module) -> bool:
    """Whether a module is a norm layer that keeps running statistics."""
    return isinstance(getattr(module, "running_mean", None), torch.Tensor)


def default_initializer(module: nn.Module) -> Any:
    """Return a module's ``reset_parameters`` method, which is private in attention layers, or None."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def url_writer(url: str) -> Any:
    """torch.distributed.checkpoint's writer for an fsspec URL."""
    _URL_WRITER.require()
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

    return FsspecWriter(url, sync_files=False, per_thread_copy_ahead=0)


def copy_versions(source: Any, state: Any) -> Any:
    """Give ``state`` the layer versions of ``source``, or layers would load it as an old format."""
    state._metadata = getattr(source, "_metadata", None)
    return state
