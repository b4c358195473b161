"""Finding and converting the tensors in whatever a forward returns."""

import copy
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution

from nbkit.object_graph import reachable, referents
from nbkit.tensors.nested import map_tensors

# A result may refer to a tokenizer or a data set, which must not be searched in every step.
_MAX_OBJECTS = 5000
_OPAQUE = (str, bytes, int, float, type, type(None), ModuleType, CodeType, nn.Module)


def tensors_within(value: object) -> tuple[list[torch.Tensor], bool]:
    """The tensors that any object holds, nearest first, and whether the search came to an end."""
    if isinstance(value, torch.Tensor):
        return [value], True
    found, is_cut_short = reachable(value, _parts, _MAX_OBJECTS)
    return [each for each in found if isinstance(each, torch.Tensor)], not is_cut_short


def _parts(value: Any) -> list[Any]:
    is_function = type(value) is FunctionType
    held = [value.__closure__, value.__defaults__] if is_function else referents(value, torch.Tensor)
    # A module's globals lead to everything.
    return [part for part in held if not isinstance(part, _OPAQUE) and not _is_globals(part)]


def _is_globals(value: object) -> bool:
    return type(value) is dict and "__builtins__" in value


def map_result(function: Callable[[torch.Tensor], torch.Tensor], result: Any) -> Any:
    """``map_tensors`` that also opens distributions and namespaces.

    Other objects are left alone: they may be state, such as a cache, that the next call takes back.
    """
    copies: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if not isinstance(value, Distribution | SimpleNamespace):
            return value
        if id(value) not in copies:
            copies[id(value)] = copy.copy(value)
            vars(copies[id(value)]).update(map_tensors(function, vars(value), others=convert))
        return copies[id(value)]

    return map_tensors(function, result, others=convert)
