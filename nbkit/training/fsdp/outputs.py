"""Finding and converting the tensors in whatever a forward returns."""

import copy
import gc
from collections import deque
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution

from nbkit.tensors.nested import map_tensors

# A result may refer to a tokenizer or a data set, which must not be searched in every step.
_MAX_OBJECTS = 5000
_OPAQUE = (str, bytes, int, float, type, type(None), ModuleType, CodeType, nn.Module)


def tensors_within(value: object) -> tuple[list[torch.Tensor], bool]:
    """The tensors that any object holds, nearest first, and whether the search came to an end."""
    if isinstance(value, torch.Tensor):
        return [value], True
    found, queue, seen = [], deque([value]), {id(value)}
    while queue and len(seen) < _MAX_OBJECTS:
        item = queue.popleft()
        if isinstance(item, torch.Tensor):
            found.append(item)
            continue
        held = [item.__closure__, item.__defaults__] if type(item) is FunctionType else gc.get_referents(item)
        for part in held:
            # A module's globals lead to everything.
            if not isinstance(part, _OPAQUE) and id(part) not in seen and not _is_globals(part):
                seen.add(id(part))
                queue.append(part)
    return found + [item for item in queue if isinstance(item, torch.Tensor)], not queue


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
