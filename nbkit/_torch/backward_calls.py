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
        self._original: Any = None
        self._is_on = False

        @functools.wraps(torch.autograd.backward)
        def backward(tensors: Any, *args: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_on or is_in_backward():
                return self._original(tensors, *args, **options)
            with context(tensors):
                return self._original(tensors, *args, **options)

        self._patched, self._is_laid = backward, False
        self.apply()

    def apply(self) -> None:
        """Lay the patch again after ``remove``."""
        if not self._is_laid:
            self._original, torch.autograd.backward = torch.autograd.backward, self._patched
        self._is_on = self._is_laid = True

    def remove(self) -> None:
        """Undo the patch. If another has been laid over it, this one stays and does nothing."""
        self._is_on = False
        if torch.autograd.backward is self._patched:
            torch.autograd.backward, self._is_laid = self._original, False
