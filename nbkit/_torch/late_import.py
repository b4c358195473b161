"""Patching a module that is slow to import, such as a part of torch, once the user has imported it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Call back when this module has been imported, or now if it already is."""
    if sys.modules.get(name) is not None:  # None there blocks the import
        callback()
    else:
        at_each_import(name, callback)


def at_each_import(name: str, callback: Callable[[], object]) -> None:
    """Call back whenever this module is imported or reloaded from now on."""
    sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    """A finder that leaves the finding to the others, and adds a callback to what they found."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback, self._asking = name, callback, False

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            specs = (
                finder.find_spec(name, *where) for finder in sys.meta_path if hasattr(finder, "find_spec")
            )
            spec: Any = next(filter(None, specs), None)
        finally:
            self._asking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._callback()

            spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]
