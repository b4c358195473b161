"""Checking that a logged value is one number, without making the host wait for a GPU."""

from typing import Any

import numpy as np
import torch

from nbkit.tensors import to_local
from nbkit.tensors.readback import Scalar


def as_scalar(name: str, value: Any) -> Scalar:
    """A float, or for a value on an accelerator a detached copy that stays there."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if any(size != 1 for size in value.shape):
            raise ValueError(
                f"{name!r} has shape {tuple(value.shape)}, but a metric is one number. "
                "Reduce it first, for example with .mean()."
            )
        if isinstance(value, torch.Tensor) and not value.is_meta:
            value = tensor = to_local(value.detach())
            if is_on_accelerator(tensor):
                # A copy, because the caller may go on to change the tensor in place.
                return tensor.reshape(()).clone()
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, (str, bytes)):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise TypeError(
        f"{name!r} is the {type(value).__name__} {value!r:.60}, but a metric is one real number. "
        "Pass a float, an int or a tensor with one element."
    )


def is_on_accelerator(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu
