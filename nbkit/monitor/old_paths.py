"""Where version 0.1 kept the monitor's classes. A pickle finds a class by its module's name and its own."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# Each old module, and the modules that now hold its contents. ``memory`` is a package, and answers itself.
_MOVED = {
    "cards": ["monitor.memory.nvml"],
    "curve": ["monitor.metrics.curve"],
    "description": ["monitor.models.description"],
    "footprint": ["monitor.models.footprint"],
    "frames": [f"monitor.metrics.{name}" for name in ("frames", "record", "table", "track")],
    "gauges": ["monitor.memory.gauges"],
    "history": ["monitor.metrics.history", "monitor.metrics.runs"],
    "inbox": ["monitor.metrics.buffer"],
    "logger": ["monitor.metrics.logger"],
    "loop": ["monitor.metrics.loop", "monitor.metrics.lineage"],
    "meter": ["monitor.metrics.meter"],
    "plots": ["monitor.metrics.plots"],
    "private": [],
    "private.recorder": ["_torch.recorder"],
    "stragglers": ["monitor.timing.stragglers"],
    "summary": ["monitor.models.summary"],
    "timers": ["monitor.timing.timers"],
    "waits": ["monitor.timing.waits"],
    "watch": ["monitor.memory.watch"],
}


class _MovedModule(ModuleType):
    """Stands in for an old module, and imports the new ones only when a name is asked for."""

    def __getattr__(self, name: str) -> Any:
        # Tools that walk sys.modules ask each for __file__ and the like.
        for path in () if name.startswith("__") else _MOVED[self.__name__.removeprefix("nbkit.monitor.")]:
            if hasattr(module := import_module(f"nbkit.{path}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def keep_importable() -> None:
    """Importing an old module first imports its package, which calls this, and so the import succeeds."""
    for name in _MOVED:
        sys.modules.setdefault(f"nbkit.monitor.{name}", _MovedModule(f"nbkit.monitor.{name}"))
