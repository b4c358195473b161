"""Pickling from the notebook's side, and fingerprinting what would be sent."""

import functools
import sys
import types
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch

from nbkit.group.codec import definitions
from nbkit.group.codec.hashing import Hasher, hash_long_containers
from nbkit.group.codec.needs import global_names, imported_submodules
from nbkit.group.codec.pickler import SCALARS, ValuePickler
from nbkit.group.sync import units

_new_tokens = definitions.new_tokens()
_LINKABLE = (torch.Tensor, np.ndarray, *units.HOLDERS, torch.utils.data.Dataset)
_REBUILDERS = {definitions.__name__, units.__name__, ValuePickler.__module__}

# On a rank, between calls: objects that came inside notebook variables, by their id in the kernel.
linked: dict[int, Any] = {}


def link(token: int) -> Any:
    return linked[token]


def names_holding(definition: Any, namespace: dict[str, Any]) -> set[str]:
    """The notebook's name for a function or class, or for the class that it is defined in, if it has one."""
    root = definition.__qualname__.partition(".")[0]
    is_named = namespace.get(root) is definition or "." in definition.__qualname__.partition(".<")[0]
    return {root} if is_named else set()


@dataclass
class _Unlabelled:
    """Pickles as a unit would without its label."""

    reduction: Any


class NotebookPickler(ValuePickler):
    """Sends notebook functions without their globals, and only mentions what the receiver already has."""

    def __init__(
        self,
        namespace: dict[str, Any],
        present: Container[int] = (),
        links: Container[int] = (),
        labels: Mapping[int, units.Label] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._namespace = namespace
        self._present = present
        self._links, self._labels = links, labels or {}
        self.names: set[str] = set()
        """The global names that the pickled code needs."""
        self.definitions: dict[int, Any] = {}
        self.filenames: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.FunctionType and value.__module__ in _REBUILDERS:
            return NotImplemented  # by name, sparing every call cloudpickle's search for their modules
        if id(value) in self._links:
            return link, (id(value),)
        if type(value) is _Unlabelled:
            return value.reduction
        if label := self._labels.get(id(value)):
            return self._labelled(value, label)
        if not self._is_definition(value):
            return self.by_value(value)
        if id(value) not in definitions.tokens:
            definitions.remember(next(_new_tokens), value)
        token = definitions.tokens[id(value)]
        self.definitions[token] = value
        self.names |= names_holding(value, self._namespace)
        if token in self._present:
            return definitions.known, (token,)
        make, args, *rest = self.by_value(value)
        return definitions.define, (token, make, args), *rest

    def _labelled(self, unit: Any, label: units.Label) -> Any:
        reduction: Any = self.by_value(unit)
        reduction = unit.__reduce_ex__(5) if reduction is NotImplemented else reduction
        if not isinstance(unit, units.HOLDERS):
            return units.arrive, (label, _Unlabelled(reduction))
        if len(reduction) < 3 or any(reduction[3:]) or not isinstance(reduction[2], dict):
            return reduction  # it pickles in a way of its own, but the tensors in it are still kept
        return units.arrive_empty, (label, *reduction[:2]), reduction[2], None, None, units.fill

    def by_value(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__globals__ is self._namespace:
            self.names |= global_names(value.__code__)
            self.filenames.add(value.__code__.co_filename)
            return definitions.reduce_function(value)
        if isinstance(value, types.CellType):
            return definitions.reduce_cell(value)
        if isinstance(value, type | types.FunctionType) and isinstance(value.__module__, str):
            _send_by_value_unless_importable(value.__module__)
        reduction = super().reducer_override(value)
        if isinstance(value, type) and reduction is not NotImplemented and len(reduction) == 6:
            return definitions.guarded(reduction)
        return reduction

    def _is_definition(self, value: Any) -> bool:
        if id(value) in definitions.tokens:
            return True
        if isinstance(value, type):
            return value.__module__ == "__main__"
        return isinstance(value, types.FunctionType) and definitions.is_named_in(self._namespace, value)


@functools.cache
def _send_by_value_unless_importable(name: str) -> None:
    """Have a module sent by value if ranks cannot import it, as with one loaded straight from a file."""
    module, top = sys.modules.get(name), name.partition(".")[0]
    file = getattr(module, "__file__", None)
    local = top != "__main__" and file and not file.startswith((sys.prefix, sys.base_prefix))
    if local and not any(finder.find_spec(top, None) for finder in sys.meta_path):
        cloudpickle.register_pickle_by_value(module)


@dataclass
class ValueInfo:
    """What a value is made of. Definitions count by identity only, and are surveyed on their own."""

    digest: bytes
    names: set[str]
    definitions: dict[int, Any]
    filenames: set[str]
    parts: dict[int, Any] = field(default_factory=dict)
    """By id, the objects that other variables may share with this one, as an optimizer does with a model."""


class Everything:
    """Stands for a receiver that has every definition."""

    def __contains__(self, item: object) -> bool:
        return True


class _Surveyor(NotebookPickler):
    """Pickles into a hash, and notes the linkable objects that it meets."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.hasher = Hasher()
        super().__init__(namespace, Everything(), file=self.hasher, on_buffer=self.hasher.write_buffer)
        self.parts: dict[int, Any] = {}
        self._named: set[int] | None = None
        self._temporary: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        if id(value) not in self._temporary and self._is_linkable(value):
            self.parts[id(value)] = value
        if isinstance(value, torch.Tensor) and reduction is not NotImplemented:
            self._temporary.add(id(reduction[1][0]))
        return reduction

    def _is_linkable(self, value: Any) -> bool:
        if isinstance(value, _LINKABLE):
            return True
        if isinstance(value, type | types.FunctionType | types.ModuleType) or not hasattr(
            value, "__weakref__"
        ):
            return False
        if self._named is None:
            self._named = {id(each) for each in list(self._namespace.values())}
        return id(value) in self._named


def _quick_survey(value: Any, namespace: dict[str, Any], inside: bool) -> ValueInfo | None:
    """Survey a scalar or a plain function without a pickler, or return None for anything else."""
    if type(value) in SCALARS:
        return ValueInfo(b"", set(), {}, set())  # it cannot change, so identity says all
    if not isinstance(value, types.FunctionType) or (token := definitions.tokens.get(id(value))) is None:
        return None
    if not inside:
        return ValueInfo(b"", set(), {token: value}, set())
    extras = value.__closure__, value.__defaults__, value.__kwdefaults__, value.__annotations__, vars(value)
    if any(extras) or value.__globals__ is not namespace:
        return None
    code = value.__code__
    names = global_names(code)
    submodules = imported_submodules(code, map(namespace.get, names))
    return ValueInfo(repr((hash(code), submodules)).encode(), set(names), {}, {code.co_filename})


def survey(value: Any, namespace: dict[str, Any], *, inside: bool = False) -> ValueInfo:
    """Fingerprint a value, or with ``inside`` a definition's body. Every byte of a tensor is read:
    version counters miss writes made through ``.data`` or numpy."""
    if known := _quick_survey(value, namespace, inside):
        return known
    surveyor = _Surveyor(namespace)
    if memo := hash_long_containers(value, surveyor.hasher):
        surveyor.memo = memo
    surveyor.dump(surveyor.by_value(value)[1:3] if inside else value)
    return ValueInfo(
        surveyor.hasher.hash.digest(),
        surveyor.names,
        surveyor.definitions,
        surveyor.filenames,
        surveyor.parts,
    )
