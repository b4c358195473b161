"""Cheap measurements of tensors. On a GPU, their results stay there until they are needed."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import torch

from nbkit._torch.autograd import is_transformed
from nbkit.tensors.dtypes import to_local
from nbkit.tensors.nested import is_dataclass_instance

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SEQUENCES = (tuple, list)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DEAD_BELOW = 1e-6

Extremes = torch.Tensor | None
"""The least and the greatest of some values, or None if all are known to be finite."""


class Flaw(IntEnum):
    """The worst kind of value that a tensor holds. A higher number is worse."""

    NONE = 0
    MINUS_INF = 1
    INF = 2
    NAN = 3


def tensors_in(value: Any, depth: int = 4) -> list[torch.Tensor]:
    """Return the floating-point tensors in a layer's output or arguments."""
    if isinstance(value, torch.Tensor):
        usable = value.dtype in _FLOATS and not (value.is_meta or value.is_nested or is_transformed(value))
        return [value] if usable else []
    if type(value) is tuple and len(value) == 1 and depth:  # the usual arguments
        return tensors_in(value[0], depth - 1)
    if not isinstance(value, _SEQUENCES):
        if isinstance(value, Mapping):
            value = list(value.values())
        else:
            value = list(getattr(value, "__dict__", {}).values()) if is_dataclass_instance(value) else ()
    return [tensor for part in value for tensor in tensors_in(part, depth - 1)] if depth else []


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's values of a tensor, detached. It makes no collective."""
    if type(tensor) not in _PLAIN:
        with torch.no_grad():
            tensor = to_local(tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def is_at_hand(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values can be read without waiting for a device."""
    return tensor.is_cpu


def check(tensors: list[torch.Tensor]) -> Extremes:
    """Start checking tensors for NaN and inf, without waiting for a device. ``flaws`` reads the result."""
    ends: list[torch.Tensor] = []
    for tensor in tensors:
        values = values_of(tensor)
        # A sum is the quickest pass, but large finite values can overflow it.
        if not (is_at_hand(values) and math.isfinite(values.sum().item())) and values.numel():
            ends += values.aminmax()
    return torch.stack([end.to(ends[0].device) for end in ends]) if ends else None


def flaws(checks: list[Extremes]) -> list[Flaw]:
    """Read the results of many checks, with one wait for the device."""
    numbers = iter(read([each for each in checks if each is not None]))
    return [
        Flaw.NONE if each is None else max(_flaw(next(numbers)) for _ in range(len(each))) for each in checks
    ]


def _flaw(value: float) -> Flaw:
    if math.isfinite(value):
        return Flaw.NONE
    return Flaw.NAN if math.isnan(value) else Flaw.INF if value > 0 else Flaw.MINUS_INF


def read(tensors: list[torch.Tensor]) -> list[float]:
    """Return all the tensors' values as one list, with one wait for the device."""
    device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
    with torch.autocast(device.type, enabled=False):
        return torch.cat([each.reshape(-1).to(device) for each in tensors]).tolist() if tensors else []


def norm(values: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))  # type: ignore[no-any-return]


def live_units(values: torch.Tensor, dim: int) -> torch.Tensor:
    """Return, for each unit along ``dim``, whether any sample at any position has made it positive."""
    others = [each for each in range(values.ndim) if each != dim % values.ndim]
    return ~((values.amax(others) if others else values) <= _DEAD_BELOW)
