"""Changing how a module's forward runs, without a wrapper module that would rename its keys.

A pickled model names these classes and holds their three attributes. Both are a stored format, so a rename
must keep the old names loading, through ``nbkit._migration``.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbkit.tensors.nested import map_tensors


class _Forward:
    """Replaces a module's ``forward``. Unlike a closure, it follows the module through pickle and copy."""

    def __init__(self, module: nn.Module, *options: Any) -> None:
        self._module, self._replaced, self._options = module, vars(module).get("forward"), options

    @classmethod
    def install(cls, module: nn.Module, *options: Any) -> None:
        vars(module)["forward"] = cls(module, *options)

    @property
    def _inner(self) -> Callable[..., Any]:
        return self._replaced or partial(type(self._module).forward, self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        # Libraries such as transformers read the signature to choose which arguments to pass.
        return inspect.signature(self._inner)


class Recompute(_Forward):
    """Activation checkpointing: keeps only the module's inputs, and runs it again in backward."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._inner(*args, **kwargs)
        return checkpoint(self._inner, *args, use_reentrant=False, **kwargs)


class Autocast(_Forward):
    """Mixed precision for a model that is not sharded. As under FSDP, outputs have the model's own dtype."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device_type, dtype = self._options
        own = next((p.dtype for p in self._module.parameters() if p.is_floating_point()), dtype)
        with torch.autocast(device_type, dtype):
            outputs = self._inner(*args, **kwargs)
        return map_tensors(lambda tensor: tensor.to(own) if tensor.dtype == dtype else tensor, outputs)
