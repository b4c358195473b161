"""Finding a rank's training objects under the names by which a user knows them."""

import re
import types
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from nbkit._torch.modules import own_buffers, own_parameters, tree
from nbkit.group.snapshot.identities import identities
from nbkit.object_graph import ATOMS, Walk, attributes_of
from nbkit.parallel.optimizers import behind_proxy, inner_optimizers, parameters_in
from nbkit.parallel.state import state_of, training_classes, training_objects

_MOST_OBJECTS = 50_000
_MOST_PARTS = 256
_NOT_ENTERED = (
    type,
    types.ModuleType,
    types.FunctionType,
    torch.Tensor,
    np.ndarray,
    nn.Module,
    Optimizer,
    Dataset,
)


class Named:
    """A training object, or a trained tensor outside any model. A checkpoint uses the first of its names."""

    def __init__(self, value: Any, label: str) -> None:
        self.value, self.label = value, label
        self.names: list[str] = []

    @property
    def kind(self) -> str:
        if isinstance(self.value, torch.Tensor):
            return "weight"
        return "loader" if is_stateful_loader(self.value) else state_of(self.value).kind


def named_objects(roots: Iterable[tuple[str, Any]], stepped: list[Any]) -> list[Named]:
    """The training objects that these variables hold, and those around the optimizers that were ``stepped``.

    Where two objects have one name, the earlier root keeps it.
    """
    found: dict[int, Named] = {}
    taken: set[str] = set()

    def note(value: Any, path: str) -> None:
        named, name = (
            found.setdefault(id(value), Named(value, path)),
            re.sub(r"\W+", "_", path).strip("_") or "_",
        )
        while name in taken and not named.names:
            name += "_"
        if name not in taken:
            taken.add(name)
            named.names.append(name)

    classes, walk = training_classes(), Walk[str](_MOST_OBJECTS)
    walk.add((value, name) for name, value in sorted(roots, key=lambda root: root[0] in ("self", "cls")))
    for value, path in walk:
        if issubclass(type(value), Optimizer):
            note(behind_proxy(value), path)
        elif issubclass(type(value), classes) or is_stateful_loader(value) or id(value) in identities.loose:
            note(value, path)
        elif walk.enter(value):
            parts = islice(_parts(value), _MOST_PARTS)
            walk.add((part, path + step) for step, part in parts if type(part) not in ATOMS)
    for state in _trained_by(
        stepped, {id(each) for named in found.values() for each in _within(named.value)}
    ):
        if id(state.value) not in found and behind_proxy(state.value) is state.value:
            note(state.value, f"unnamed_{state.kind}")
    for named in [each for each in found.values() if each.kind == "optimizer"]:
        for place, weight in enumerate(parameters_in(named.value)):
            if id(weight) in identities.loose:
                note(weight, f"{named.names[0]}_weight_{place}")
    inner = {id(each) for named in found.values() for each in _within(named.value)}
    return [each for key, each in found.items() if key not in inner and _has_anything(each.value)]


def is_stateful_loader(value: Any) -> bool:
    """Whether an object is iterated over, and can save and load its place, as torchdata's loaders can."""
    cls = type(value)
    has_methods = all(hasattr(cls, name) for name in ("state_dict", "load_state_dict", "__iter__"))
    return has_methods and not issubclass(cls, nn.Module | Dataset)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds, without running any of its code."""
    cls = type(value)
    if issubclass(cls, dict):
        items = list(islice(dict.items(value), _MOST_PARTS))
        yield from ((f"[{key!r}]", part) for key, part in items if type(key) in ATOMS)
    elif cls in (list, tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif cls.__dictoffset__ and not issubclass(cls, _NOT_ENTERED):
        attributes = attributes_of(value)
        yield from ((f".{name}", part) for name, part in list(attributes.items()))


def _within(value: Any) -> list[Any]:
    """The layers of a model, or the optimizers that one wraps. They are saved as its parts."""
    if issubclass(type(value), nn.Module):
        return list(tree(value))[1:]
    return list(inner_optimizers(value).values())


def _has_anything(value: Any) -> bool:
    """False for a module such as a loss function, which has no tensors."""
    is_module = issubclass(type(value), nn.Module)
    return not is_module or any(own_parameters(each) or own_buffers(each) for each in tree(value))


def _trained_by(optimizers: list[Any], layers: set[int]) -> Iterator[Any]:
    weights = {id(each) for optimizer in optimizers for each in parameters_in(optimizer)}
    for state in training_objects() if optimizers else ():
        value = state.value
        if state.kind == "model" and id(value) not in layers:
            is_tied = any(id(p) in weights for each in tree(value) for p in own_parameters(each).values())
        else:
            is_tied = any(each is value or each is vars(value).get("optimizer") for each in optimizers)
        if is_tied:
            yield state
