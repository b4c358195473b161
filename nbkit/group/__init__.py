"""Owning a group of ranks from a notebook or script.

The names load on first use: a new rank imports this package, and must reach ``worker.boot`` before torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbkit.group.group import Group
    from nbkit.group.lifecycle import attach, launch, start
    from nbkit.group.sweep.results import Sweep, Trial

__all__ = ["Group", "Sweep", "Trial", "attach", "launch", "start"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nbkit.group' has no attribute {name!r}")
    module = "sweep.results" if name in ("Sweep", "Trial") else "lifecycle"
    return getattr(import_module(f"nbkit.group.{module}"), name)


def __dir__() -> list[str]:
    return __all__
