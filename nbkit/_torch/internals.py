"""The registry of torch's private parts that nbkit relies on, and of what is lost without each."""

import dis
import functools
import inspect
import pkgutil
import warnings
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

_registry: list["Internal"] = []


class MissingInternalError(RuntimeError):
    """This torch lacks a private part, without which one feature cannot work."""


@dataclass(frozen=True)
class Internal:
    """Some names in one of torch's modules. Nothing is imported until they are looked for.

    ``Class.name`` may be an attribute that only instances have, and ``a|b`` is met by either.
    """

    module: str
    names: tuple[str, ...]
    lost: str

    @functools.cache  # noqa: B019 (the registry keeps each one anyway)
    def complaint(self) -> str | None:
        """Return a sentence on which names are missing and what that costs, or None if none is."""
        try:
            module = import_module(self.module)
        except ImportError:
            absent = self.module
        else:
            absent = ", ".join(
                f"{self.module}.{name}"
                for name in self.names
                if not any(_has(module, spelling) for spelling in name.split("|"))
            )
        return f"torch {torch.__version__} has no {absent}, so {self.lost}." if absent else None

    def check(self) -> bool:
        """Return whether torch has all the names, and warn if it does not."""
        if complaint := self.complaint():
            warnings.warn(complaint, RuntimeWarning, stacklevel=3)
        return not complaint

    def require(self) -> None:
        """Raise ``MissingInternalError`` unless torch has all the names."""
        if complaint := self.complaint():
            raise MissingInternalError(f"{complaint} Upgrade nbkit, or install an earlier torch.")


def needs(module: str, names: str, *, lost: str) -> Internal:
    """Declare private names of a module, separated by spaces. ``lost`` completes "torch has no X, so ..."."""
    _registry.append(internal := Internal(module, tuple(names.split()), lost))
    return internal


def members(owner: str, names: str) -> str:
    """Several attributes of one class, as ``needs`` takes them.

    >>> members("Module", "_buffers _old|_new")
    'Module._buffers Module._old|Module._new'
    """
    return " ".join(f"{owner}.{name}".replace("|", f"|{owner}.") for name in names.split())


def complaints() -> list[str]:
    """Check every declaration in this package, and return a sentence for each unmet one. It takes seconds."""
    package = import_module("nbkit._torch")
    for found in pkgutil.iter_modules(package.__path__, "nbkit._torch."):
        import_module(found.name)
    with warnings.catch_warnings(action="ignore"):  # some of torch's modules warn when imported
        return [complaint for internal in _registry if (complaint := internal.complaint())]


def _has(owner: Any, path: str) -> bool:
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    return hasattr(owner, name) or (isinstance(owner, type) and name in _instance_attributes(owner))


@functools.cache
def _instance_attributes(cls: type) -> set[str]:
    """The names that a class annotates, or that its methods assign."""
    names: set[str] = set()
    for base in cls.__mro__:
        names.update(inspect.get_annotations(base))
        for member in vars(base).values():
            if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
                steps = dis.get_instructions(function)
                names.update(step.argval for step in steps if step.opname == "STORE_ATTR")
    return names
