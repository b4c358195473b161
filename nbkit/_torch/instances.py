"""A weak registry of the living instances of chosen classes, such as ``nn.Module``.

``track`` gives a class a ``__new__`` that registers each instance. Unlike ``__init__``, that also runs for
copies, for unpickled objects, and for subclasses that never call their base's constructor. Only nbkit's ranks
track classes. For a class that is not tracked, ``living`` searches the heap, which is slower and as exact.
"""

import gc
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from nbkit._torch.late_import import when_imported

T = TypeVar("T")

_instances: "dict[type, weakref.WeakValueDictionary[int, Any]]" = {}
_callbacks: dict[type, list[Callable[[Any], object]]] = {}


def track(base: Any) -> None:
    """Register each instance of this class, or of a subclass, that is made from now on."""
    if base in _instances:
        return
    _instances[base] = weakref.WeakValueDictionary()

    def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return object.__new__(cls)
        make = super(base, cls).__new__
        return register(make(cls) if make is object.__new__ else make(cls, *args, **kwargs))

    # Hydra and jsonargparse would take the constructor's arguments from here.
    __new__.__wrapped__ = base.__init__  # type: ignore[attr-defined]
    vars(__new__)["__signature__"] = inspect.signature(base.__init__)
    base.__new__ = staticmethod(__new__)


def track_when_imported(module: str, *names: str) -> None:
    """Track some of a module's classes, without importing it."""

    def track_all() -> None:
        for cls in filter(None, (loaded_class(module, name) for name in names)):
            track(cls)

    when_imported(module, track_all)


def on_new(base: type, callback: Callable[[Any], object]) -> None:
    """Call back with each new instance of a tracked class, before its constructor has run."""
    _callbacks.setdefault(base, []).append(callback)


def register(value: T) -> T:
    """Add an object to the registry if its class is tracked, and return it."""
    for base in type(value).__mro__:
        if base in _instances:
            _instances[base][id(value)] = value
            for callback in _callbacks.get(base, ()):
                callback(value)
    return value


def new_instance(cls: Any) -> Any:
    """Create and register an object without calling any code of its class."""
    return register(object.__new__(cls))


def living(cls: Any) -> list[Any]:
    """The instances of a class, including any that are half made or await the garbage collector."""
    for base in getattr(cls, "__mro__", ()):
        if base in _instances:
            found = (reference() for reference in _instances[base].valuerefs())
            return [each for each in found if issubclass(type(each), cls)]
    return search_heap(lambda other: issubclass(other, cls)) if cls else []


def search_heap(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The objects whose class is wanted. It takes tens of milliseconds, and runs no code of a proxy."""
    everything = gc.get_objects()
    wanted = set(filter(is_wanted, set(map(type, everything))))
    return [each for each in everything if type(each) in wanted] if wanted else []


def loaded_class(module: str, name: str) -> Any:
    """A class for ``isinstance`` or ``living``, or ``()`` if its module has not been imported."""
    return getattr(sys.modules.get(module), name, ())
