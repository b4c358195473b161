"""A function's local variables: reading them from its frame, and telling which are worth keeping."""

import contextlib
import ctypes
import functools
import gc
import inspect
import io
import logging
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils.data import DataLoader

from nbkit._torch.modules import own_parameters, tree
from nbkit.object_graph import ATOMS, Walk, reachable, referents
from nbkit.parallel.state import training_classes

_SMALL_BYTES = 1 << 20
_MOST_PARTS = 256  # of one container, so that a long list cannot use up a walk's limit
_MOST_OBJECTS = 10_000
_MOST_COLLECTIONS = 4
_SHARED = type, types.ModuleType, types.CodeType, types.FrameType, logging.Logger
_ARRAYS = torch.Tensor, np.ndarray
_CALLABLES = types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial


def is_function(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def read_locals(frame: types.FrameType) -> dict[str, Any]:
    """Copy a function's locals, without making any of them live longer in the frame."""
    copy = {name: value for name, value in frame.f_locals.items() if name.isidentifier()}
    _write_back(frame, {})
    return copy


def write_local(frame: types.FrameType, name: str, value: Any) -> None:
    _write_back(frame, {name: value})


def _write_back(frame: types.FrameType, changes: dict[str, Any]) -> None:
    mirror = frame.f_locals
    mirror.update(changes)
    if sys.version_info < (3, 13):
        # There f_locals is a dict that the frame keeps, and would hold this step's activations for good.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        if sys.getrefcount(mirror) <= 3:  # else the function has kept it, from locals()
            mirror.clear()


def training_objects_in(value: Any) -> list[Any]:
    """The value if it is a training object, or else those that it holds in attributes and containers."""
    if type(value) in ATOMS:
        return []
    classes = training_classes()
    found = reachable(value, functools.partial(_attributes, opaque=classes), _MOST_OBJECTS).objects
    return [each for each in found if issubclass(type(each), classes)]


def has_progress(value: Any) -> bool:
    """Whether a value holds what training changes, as a loader or a loss function does not."""
    return any(
        any(map(own_parameters, tree(each)))
        if issubclass(type(each), nn.Module)
        else not issubclass(type(each), DataLoader)
        for each in training_objects_in(value)
    )


def held_by(roots: Iterable[Any], values: Collection[Any]) -> set[int]:
    """The ids of those values that the roots hold. If the search is cut short, the rest count as not held."""
    missing, walk = set(map(id, values)), Walk[None](10 * _MOST_OBJECTS)
    walk.add((root, None) for root in roots if type(root) not in ATOMS)
    for each, _ in walk:
        missing.discard(id(each))
        if not missing:
            break
        if walk.enter(each):
            walk.add((part, None) for part in _attributes(each))
    return set(map(id, values)) - missing


def _attributes(value: Any, opaque: tuple[type, ...] = ()) -> Iterable[Any]:
    return islice(referents(value, (*_SHARED, *_ARRAYS, *_CALLABLES, Iterator, *opaque)), _MOST_PARTS)


def is_small(value: Any, array_bytes: int = _SMALL_BYTES) -> bool:
    """Whether a value holds at most so many bytes of arrays, and no model, graph, file or iterator."""
    if type(value) in ATOMS:
        return sys.getsizeof(value) <= _SMALL_BYTES
    never_small = (Iterator, io.IOBase, torch.autograd.graph.Node, BackwardCFunction, *training_classes())
    opaque = (*_SHARED, *_ARRAYS, *never_small)

    def parts_of(each: Any) -> Iterable[Any]:
        return each.__closure__ or () if type(each) is types.FunctionType else referents(each, opaque)

    found, nbytes = reachable(value, parts_of, _MOST_OBJECTS), 0
    for each in found.objects:
        if issubclass(cls := type(each), never_small):
            return False
        if issubclass(cls, np.ndarray):
            nbytes += getattr(each.base, "nbytes", each.nbytes)
        elif issubclass(cls, torch.Tensor):
            nbytes += _tensor_bytes(each)
    return nbytes <= array_bytes and not found.is_cut_short


def _tensor_bytes(tensor: torch.Tensor) -> int:
    """The memory that a tensor keeps alive. One with a graph may keep any amount."""
    try:
        return sys.maxsize if tensor.grad_fn else tensor.untyped_storage().nbytes()
    except Exception:  # it is sparse, or of a subclass that has no storage of its own
        return sys.maxsize


def lasting_part(value: Any, otherwise: Any) -> Any:
    """What is kept of a local for good: itself if it holds no tensor, or a copy of a tensor's one number."""
    if type(value) is torch.Tensor and value.numel() == 1:
        with contextlib.suppress(RuntimeError):  # its card may be full, or lost
            return value.detach().to("cpu", copy=True)
    return value if is_small(value, array_bytes=0) else otherwise


def enclosed_by(value: Any) -> tuple[types.CodeType, dict[str, Any]] | None:
    """The code and the variables of a closure, or of a generator that has not ended."""
    if type(value) is types.GeneratorType and value.gi_frame and not value.gi_running:
        return value.gi_code, read_locals(value.gi_frame)
    if type(value) is not types.FunctionType or not value.__closure__:
        return None
    variables = {}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__, strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned
            variables[name] = cell.cell_contents
    return value.__code__, variables


def collect_garbage() -> None:
    """Collect until nothing is left, since a finalizer may hold the last reference to another cycle."""
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break
