"""Keys by which a snapshot knows a rank's objects again, so that a restore can write into them.

An object keeps its key for life, and one that a restore builds takes over the key of its original. Nothing
here keeps an object alive.
"""

import secrets
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nbkit._torch.instances import living
from nbkit._torch.modules import own_parameters
from nbkit._torch.storages import WeakStorage
from nbkit.parallel.models import is_piece
from nbkit.parallel.optimizers import parameters_in
from nbkit.tensors.dtypes import is_distributed

Key = int | tuple[int, str]
"""A weight's is its owner's and its place there: torch cannot swap a tensor that has weak references."""


class Identities:
    """One rank's keys."""

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._storages: dict[int, WeakStorage] = {}
        self._keys: dict[int, int] = {}  # by an object's id, or a storage's address
        self._parameters: dict[int, Key] = {}
        self.loose: dict[int, Key] = {}
        """By id, the keys of the tensors that an optimizer trains and no module holds."""

    def refresh(self) -> None:
        """Forget the dead, and note where each parameter is now."""
        self._storages = {key: each for key, each in self._storages.items() if each() is not None}
        self._keys = {id(each): key for key, each in list(self._objects.items())}
        self._keys |= {each.address: key for key, each in self._storages.items()}
        self._parameters = {
            id(parameter): (self._number(module), name)
            for module in living(nn.Module)
            if "training" in vars(module) and not isinstance(module, torch.jit.ScriptModule)
            for name, parameter in own_parameters(module).items()
        }
        scripted = {id(p) for each in living(torch.jit.ScriptModule) for p in _scripted_parameters(each)}
        self.loose = {
            id(weight): (self._number(optimizer), str(place))
            for optimizer in living(Optimizer)
            for place, weight in enumerate(parameters_in(optimizer))
            if id(weight) not in self._parameters
            and id(weight) not in scripted
            and not (is_distributed(weight) or is_piece(weight))
        }

    def key_of(self, value: Any) -> Key | None:
        """An object's key. A tensor has one only while a module or an optimizer holds it."""
        if issubclass(type(value), torch.Tensor):
            return self._parameters.get(id(value)) or self.loose.get(id(value))
        return self._number(value) if type(value).__weakrefoffset__ else None

    def key_of_storage(self, storage: torch.UntypedStorage) -> int:
        reference = WeakStorage(storage)
        if self._keys.get(reference.address) not in self._storages:
            self.assign(secrets.randbits(62), storage)
        return self._keys[reference.address]

    def _number(self, value: Any) -> int:
        if self._objects.get(self._keys.get(id(value), -1)) is not value:
            self.assign(secrets.randbits(62), value)
        return self._keys[id(value)]

    def assign(self, key: int, value: Any) -> None:
        if type(value) is torch.UntypedStorage:
            if earlier := self._storages.get(key):
                self._keys.pop(earlier.address, None)
            self._storages[key] = reference = WeakStorage(value)
            self._keys[reference.address] = key
        else:
            self._objects[key], self._keys[id(value)] = value, key

    def find(self, key: Key) -> Any:
        """The living object that has this key, or None."""
        if isinstance(key, tuple):
            if isinstance(owner := self._objects.get(key[0]), Optimizer):
                return next(iter(parameters_in(owner)[int(key[1]) :]), None)
            return None if owner is None else own_parameters(owner).get(key[1])
        return self._storages[key]() if key in self._storages else self._objects.get(key)


def _scripted_parameters(module: nn.Module) -> list[torch.Tensor]:
    return list(module.parameters(recurse=False)) if "_c" in vars(module) else []


identities = Identities()
