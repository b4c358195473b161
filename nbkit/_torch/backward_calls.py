"""Seeing the tensors on which ``backward`` is called. torch has no hook for that, so this patches it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from nbkit._torch.optimizers import is_in_backward

Around = Callable[[Any], AbstractContextManager[object]]


class BackwardPatch:
    """Runs each outermost backward pass within ``context(tensors)``, until it is removed."""

    def __init__(self, context: Around) -> None:
        self._context: Around | None = context
        self._original = original = torch.autograd.backward

        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **options: Any) -> None:
            if torch.compiler.is_compiling() or self._context is None or is_in_backward():
                return original(tensors, *args, **options)
            with self._context(tensors):
                return original(tensors, *args, **options)

        self._patched = torch.autograd.backward = backward

    def remove(self) -> None:
        """Undo the patch. If another has been laid over it, this one stays and does nothing."""
        self._context = None
        if torch.autograd.backward is self._patched:
            torch.autograd.backward = self._original
