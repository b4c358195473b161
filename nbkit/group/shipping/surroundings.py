"""Keeping the ranks' working directory, import path and local modules like the kernel's."""

import contextlib
import importlib
import os
import site
import sys
import sysconfig
from dataclasses import dataclass
from typing import Any

from nbkit.display import notebook_shell


@dataclass
class Changes:
    directory: str | None
    path: list[str] | None
    reloads: list[tuple[str, bool]]
    """Module names, each with whether ``%autoreload`` did it, which also updates existing objects."""

    def apply(self) -> None:
        if self.directory:
            # Another host may not have the folder; relative paths there fail with their own errors.
            with contextlib.suppress(OSError):
                os.chdir(self.directory)
        if self.path:
            sys.path[:] = self.path + [entry for entry in sys.path if entry.startswith(_installed())]
            sys.path[:] = dict.fromkeys(sys.path)
        importlib.invalidate_caches()
        with contextlib.ExitStack() as reloads:  # runs them all, even if one raises
            for name, in_place in reversed(self.reloads):
                if name in sys.modules:
                    reloads.callback(_reload_in_place if in_place else importlib.reload, sys.modules[name])


def _reload_in_place(module: Any) -> Any:
    from IPython.extensions.autoreload import superreload

    return superreload(module)


def _installed() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


class Surroundings:
    """The kernel's side: notices what changed since the last call."""

    def __init__(self) -> None:
        self._directory: str | None = None
        self._path: list[str] | None = None
        self._module_count = 0
        self._seen: set[str] = set()
        self._local: dict[str, tuple[Any, float | None]] = {}

    def changes(self) -> Changes | None:
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = self._directory or ""
        changes = Changes(
            directory if directory != self._directory else None,
            list(sys.path) if sys.path != self._path else None,
            self._reloads(),
        )
        self._directory, self._path = directory, list(sys.path)
        return changes if changes.directory or changes.path or changes.reloads else None

    def _reloads(self) -> list[tuple[str, bool]]:
        times = _autoreload_times()
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            installed = _installed()
            for name in [name for name in list(sys.modules) if name not in self._seen]:
                self._seen.add(name)
                spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
                ours = name.partition(".")[0] in ("__main__", "__mp_main__", "nbkit")
                if spec and spec.has_location and not ours and not spec.origin.startswith(installed):
                    self._local[name] = spec, times.get(name)
        reloads = []
        for name, (spec, time) in self._local.items():
            # A reload gives the module a new spec, but %autoreload may patch it without one.
            now = getattr(sys.modules.get(name), "__spec__", spec), times.get(name)
            patched = time is not None and now[1] != time
            if now[0] is not spec or patched:
                reloads.append((name, patched))
            self._local[name] = now
        return reloads


def _autoreload_times() -> dict[str, float]:
    shell = notebook_shell()
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    return getattr(getattr(magics, "_reloader", None), "modules_mtimes", {})
