"""Schedulers and optimizers whose ``state_dict`` holds live objects, or leaves a counter out."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbkit.parallel import State
from nbkit.parallel.adapter import claimants
from nbkit.parallel.optimizers import all_parameters
from nbkit.training.checkpoint.attributes import assigned_after_construction

_PARAMETER = "nbkit parameter"


class PlainSchedulerState(State):
    """A scheduler's state without the functions that it holds, and with the states of schedulers in it."""

    def read(self) -> Any:
        return _plain(self.value.state_dict())

    def write(self, state: Any) -> None:
        self.value.load_state_dict(_alive(state, self.value.state_dict()))


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial | type | Optimizer)


def _plain(value: Any) -> Any:
    if isinstance(value, LRScheduler):
        return PlainSchedulerState(value).read()
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return None if _is_code(value) else value


def _alive(saved: Any, own: Any) -> Any:
    """Reverse ``_plain``, with the live objects in ``own``. Schedulers among them are loaded."""
    if isinstance(own, LRScheduler) and saved is not None:
        PlainSchedulerState(own).write(saved)
        return own
    if type(own) is type(saved) is dict:
        return {key: _alive(item, own.get(key)) for key, item in saved.items()}
    if type(own) is type(saved) and type(own) in (list, tuple) and len(own) == len(saved):
        return type(own)(map(_alive, saved, own))
    return own if saved is None and _is_code(own) else saved


class NumberedState(State):
    """A wrapping optimizer's state, with a number for each parameter that it uses as a key."""

    def read(self) -> Any:
        numbers = {id(parameter): number for number, parameter in enumerate(all_parameters(self.value))}
        return _rekeyed(
            self.value.state_dict(), lambda key: (_PARAMETER, numbers[id(key)]) if id(key) in numbers else key
        )

    def write(self, state: Any) -> None:
        parameters = self.parameters()
        self.value.load_state_dict(_rekeyed(state, lambda key: parameters.get(key, key)))

    def parameters(self) -> dict[Any, torch.Tensor]:
        """The parameters, by the keys that stand for them."""
        return {(_PARAMETER, number): each for number, each in enumerate(all_parameters(self.value))}


def _rekeyed(state: Any, rename: Callable[[Any], Any]) -> Any:
    if type(state) is list:
        return [_rekeyed(item, rename) for item in state]
    if not isinstance(state, dict):
        return state
    return {rename(key): _rekeyed(item, rename) for key, item in state.items()}


def counters_of(optimizer: Any) -> Mapping[str, int | float]:
    """The numbers and flags that an optimizer keeps up in attributes.

    torch's ``state_dict`` leaves them out, and so does a wrapper's that only passes the call on.
    """
    cls = type(optimizer)
    if cls.__module__.startswith("torch.") or claimants(optimizer):
        return {}
    assigned = assigned_after_construction(cls)
    return {
        name: each
        for name, each in getattr(optimizer, "__dict__", {}).items()
        if name in assigned and type(each) in (int, float, bool)
    }
