"""What a rank held before a fault, so that a repair can tell what the fault has changed.

Counters and flags are noted when a call begins, and again at each step that the ranks have voted on. One that
was equal on all ranks then, and is not after the fault, was left apart by it.
"""

import argparse
import contextlib
import functools
import itertools
import sys
import types
import zlib
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from nbkit._torch.autograd import inner_tensors, version_of
from nbkit._torch.exact_copies import has_numbers, is_leaf
from nbkit._torch.instances import living
from nbkit._torch.modules import children_of, own_parameters
from nbkit._torch.storages import WeakStorage
from nbkit.distributed.user_code import is_users
from nbkit.object_graph import attributes_of
from nbkit.parallel.models import is_spread
from nbkit.parallel.optimizers import parameters_in

Field = tuple[str, str]
"""A variable's name, and one of its keys or attributes, or "" for the variable itself."""

_SCALARS = frozenset({bool, int, float, str, np.int32, np.int64, np.float32, np.float64})
_MOST_FIELDS = 200
_MODE = "training"
_NUMBERS = "(numbers)"
"""The key under which a tensor or a model as a whole is compared."""


class Change(NamedTuple):
    """What one field held at the baseline and holds now, as text. ``label`` is how a user would write it."""

    label: str
    before: str
    now: str


class Baseline:
    """A rank's small values and gradients, as of the last moment at which all ranks stood at one place."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._values = _small_values(variables)
        self._gradients = {
            (reference := _storage_of(each)).address: (reference, version_of(each))
            for optimizer in living(Optimizer)
            for each in _gradients_of(optimizer)
        }
        self._samples: dict[str, list[torch.Tensor]] = {}
        self.has_voted = False

    def note_vote(self) -> None:
        self._values, self.has_voted = _small_values(self._variables), True
        with contextlib.suppress(RuntimeError):  # a check must not fail a step
            self._samples = {}
            self._samples = _samples(self._variables)

    def changes(self) -> dict[Field, Change]:
        """Every field that can be compared between ranks. A shared model's mode is compared elsewhere."""
        found = {}
        for (name, key), now in _small_values(self._variables).items():
            owner, before = self._variables[name], self._values.get((name, key))
            label = name if not key else f"{name}[{key!r}]" if isinstance(owner, dict) else f"{name}.{key}"
            if before is not None and not (key == _MODE and is_spread(owner)):
                found[name, key] = Change(label, f"{before!r:.200}", f"{now!r:.200}")
        with contextlib.suppress(RuntimeError):  # the card may be lost
            samples = _samples(self._variables)
            if samples and torch.cuda.is_initialized():
                torch.cuda.synchronize()
            for name in samples.keys() & self._samples.keys():
                before, now = (
                    " ".join(str(t.tolist()) for t in each[name]) for each in (self._samples, samples)
                )
                if isinstance(self._variables[name], nn.Module):
                    before, now = (f"checksum {zlib.crc32(each.encode()):08x}" for each in (before, now))
                found[name, _NUMBERS] = Change(name, before, now)
        return found

    def drop_new_gradients(self) -> list[Optimizer]:
        """Clear the gradients of each optimizer that has got some since the call began, and list those."""
        found = [each for each in living(Optimizer) if any(map(self._is_new, _gradients_of(each)))]
        for parameter in (each for optimizer in found for each in parameters_in(optimizer)):
            parameter.grad = None
        return found

    def _is_new(self, gradient: Any) -> bool:
        return self._gradients.get(_storage_of(gradient).address, (None, None))[1] != version_of(gradient)


def copy_values(variables: MutableMapping[str, Any], wanted: Collection[Field], source: int) -> None:
    """A collective that makes these fields hold what they do on rank ``source``."""
    values = {place: value for place, value in _small_values(variables).items() if place in wanted}
    holders = {name: variables[name] for name, key in wanted if key == _NUMBERS and name in variables}
    numbers = {name: [each.detach().cpu() for each in _tensors_of(value)] for name, value in holders.items()}
    box: list[Any] = [values, numbers]
    dist.broadcast_object_list(box, source)
    for name in holders.keys() & box[1].keys():
        for own, theirs in zip(_tensors_of(holders[name]), box[1][name], strict=False):
            own.detach().copy_(theirs)
    for name, key in box[0].keys() & values.keys():
        owner, value = variables[name], box[0][name, key]
        if not key:
            variables[name] = value
        elif key == _MODE and isinstance(owner, nn.Module) and owner.training != value:
            owner.train(value)
        else:
            (owner if isinstance(owner, dict) else vars(owner))[key] = value


def _tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    return [value] if isinstance(value, torch.Tensor) else []


def _samples(variables: Mapping[str, Any]) -> dict[str, list[torch.Tensor]]:
    """Copies of the tensors that are counters, and of a few weights of each model that is not shared.

    That tells an average which is updated by hand. The copies do not wait for a GPU.
    """
    found = {}
    for name, value in list(variables.items()):
        if type(value) is torch.Tensor and not value.ndim and not value.is_floating_point():
            found[name] = [value.to("cpu", non_blocking=True, copy=True)]
        elif issubclass(type(value), nn.Module) and _is_plain_model(value):
            ends = (_end_weight(value, order) for order in (iter, reversed))
            if weights := [each for each in ends if type(each) is nn.Parameter and has_numbers(each)]:
                heads = (
                    each.detach().as_strided((min(each.numel(), 16),), (1,))
                    for each in weights
                    if each.is_contiguous()
                )
                found[name] = [each.to("cpu", non_blocking=True, copy=True) for each in heads]
    return found


def _is_plain_model(model: nn.Module) -> bool:
    return "training" in vars(model) and not (
        is_spread(model) or isinstance(model, AveragedModel | torch.jit.ScriptModule)
    )


def _end_weight(model: nn.Module, order: Any) -> Any:
    """A model's first or last parameter, found without going through them all."""
    own = order(list(own_parameters(model).values()))
    inner = (
        _end_weight(each, order) for each in order(list(children_of(model).values())) if each is not None
    )
    return next((each for each in itertools.chain(own, inner) if each is not None), None)


def _small_values(variables: Mapping[str, Any]) -> dict[Field, Any]:
    """The numbers, flags and strings in variables, and in the fields of dicts and of the user's objects."""
    values = {}
    for name, value in list(variables.items()):
        kind: Any = type(value)
        if kind in _SCALARS:
            values[name, ""] = value
        elif (keys := _keys_to_read(kind)) != () and not name.startswith("__"):
            fields = value if issubclass(kind, dict) else attributes_of(value)
            for key in keys or (list(fields) if len(fields) <= _MOST_FIELDS else ()):
                if type(key) is str and key and type(each := fields.get(key)) in _SCALARS:
                    values[name, key] = each
    return values


@functools.lru_cache(maxsize=256)
def _keys_to_read(kind: type) -> tuple[str, ...] | None:
    """Which fields of such an object are the program's own. None stands for all."""
    if issubclass(kind, dict) or kind in (argparse.Namespace, types.SimpleNamespace):
        return None
    if issubclass(kind, type) or not kind.__dictoffset__:
        return ()
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if kind.__module__ == "__main__" or (file and is_users(file)):
        return None
    return (_MODE,) if issubclass(kind, nn.Module) else ()


def _gradients_of(optimizer: Optimizer) -> list[Any]:
    return [each.grad for each in parameters_in(optimizer) if is_leaf(each) and each.grad is not None]


def _storage_of(gradient: Any) -> WeakStorage:
    """Not a weak reference to the tensor itself, with which torch could not move a sharded model."""
    inner = inner_tensors(gradient)
    return _storage_of(inner[-1]) if inner else WeakStorage(gradient.untyped_storage())
