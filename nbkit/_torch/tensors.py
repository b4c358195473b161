"""All that this subpackage needs of torch's private parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def lerp_all(averages: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], share: float) -> None:
    """Move each average toward its weight, in a few fused kernels where the dtypes allow."""
    if hasattr(torch, "_foreach_lerp_") and all(
        a.dtype == w.dtype for a, w in zip(averages, weights, strict=True)
    ):
        torch._foreach_lerp_(list(averages), list(weights), share)
        return
    for average, weight in zip(averages, weights, strict=True):
        average.lerp_(weight.to(average.dtype), share)


def is_batch_norm(module: nn.Module) -> bool:
    """Whether a module is a norm layer that keeps running statistics."""
    return isinstance(getattr(module, "running_mean", None), torch.Tensor)


def default_initializer(module: nn.Module) -> Any:
    """The method that a module's constructor calls to set its weights. Attention layers hide theirs."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def url_writer(url: str) -> Any:
    """torch.distributed.checkpoint's writer for an fsspec URL."""
    try:
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
    except ImportError as error:
        raise RuntimeError(
            f"torch {torch.__version__} cannot write checkpoints to a URL. Use a local path."
        ) from error
    return FsspecWriter(url, sync_files=False, per_thread_copy_ahead=0)


def copy_versions(source: Any, state: Any) -> Any:
    """``state`` with the layer versions of the state dict ``source``, or layers would take it for old."""
    state._metadata = getattr(source, "_metadata", None)
    return state
