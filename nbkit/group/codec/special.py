"""Standard objects that pickle refuses, or copies when it should not."""

import functools
import logging
import random
import types
from typing import Any

import numpy as np
import torch

_CACHED_FUNCTION = type(functools.cache(len))
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def _shared_generator(index: int) -> Any:
    functions: list[Any] = [random.random, np.random.rand]
    return [*(function.__self__ for function in functions), torch.default_generator][index]


def reduce_special(value: Any) -> Any:
    """A reduction, or NotImplemented for a value that needs no help."""
    kind = type(value)
    if kind in (random.Random, np.random.RandomState, torch.Generator):
        # `from random import randint` is a method of a hidden generator. A copy of it would give every
        # rank and worker the same numbers, out of reach of seeding.
        for index in range(3):
            if value is _shared_generator(index):
                return _shared_generator, (index,)
    elif kind is _CACHED_FUNCTION and value.__module__ == "__main__":
        return _cached, (value.__wrapped__, value.cache_parameters())
    elif kind is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    elif kind is types.FunctionType and value.__code__ is _DISPATCHER and value.__module__ == "__main__":
        return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register
    elif kind is logging.Logger:
        return _logger, (value.name, value.level, bool(value.handlers))
    return NotImplemented


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _logger(name: str, level: int, has_handlers: bool) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.setLevel(level or logger.level)
    if has_handlers and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    return logger
