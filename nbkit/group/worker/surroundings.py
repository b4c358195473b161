"""Keeping a rank's working directory, import path, local modules and a few settings like the kernel's."""

import contextlib
import importlib
import logging
import os
import sys
import time
from typing import Any

import torch

from nbkit.group.protocol.shipment import Changes
from nbkit.group.serialization.output_settings import follow_settings
from nbkit.group.serialization.surroundings import NewModules, installed_folders


def follow(changes: Changes) -> None:
    for name, value in changes.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if changes.dtype:
        torch.set_default_dtype(changes.dtype)
    if changes.log_format:
        logging.root.setLevel(changes.log_format[0])
        if changes.log_format[1]:
            logging.basicConfig(format=changes.log_format[1])
    if changes.directory:
        # Another host may not have the folder; relative paths there fail with their own errors.
        with contextlib.suppress(OSError):
            os.chdir(changes.directory)
    if changes.path:
        sys.path[:] = changes.path + [entry for entry in sys.path if entry.startswith(installed_folders())]
        sys.path[:] = dict.fromkeys(sys.path)
    importlib.invalidate_caches()
    follow_settings(changes.output_settings)


class Reloader:
    """Reloads what the kernel has, and under ``%autoreload`` also the modules that only ranks import."""

    def __init__(self) -> None:
        self._new_modules, self._looked_at = NewModules(), time.time()
        self._files: dict[str, tuple[str, float]] = {}
        self._autoreload: tuple[bool, list[str]] = False, []

    def update(self, news: list[Changes]) -> None:
        for name, spec in self._new_modules:
            written = _written(spec.origin)  # if since the last look, then perhaps since the import
            self._files[name] = spec.origin, written if written < self._looked_at else -1
        self._looked_at = time.time()
        due: dict[str, bool] = {}
        for changes in news:
            self._autoreload = changes.autoreload or self._autoreload
            due |= dict(changes.reloads)
        watching, skipped = self._autoreload
        for name, (file, written) in self._files.items() if watching or due else ():
            if name in due or (watching and name not in skipped and _written(file) != written):
                self._files[name] = file, _written(file)
                due.setdefault(name, True)
        if not due:
            return
        with contextlib.ExitStack() as reloads:  # runs them all, even if one raises
            for name, in_place in reversed(due.items()):
                if name in sys.modules:
                    reloads.callback(_reload_in_place if in_place else importlib.reload, sys.modules[name])


def _written(file: str) -> float:
    return os.path.getmtime(file) if file.endswith(".py") and os.path.exists(file) else 0.0


def _reload_in_place(module: Any) -> Any:
    import IPython

    if IPython.version_info < (8,):
        sys.modules.setdefault(
            "imp", importlib
        )  # it takes `reload` from there, which Python 3.12 has dropped
    from IPython.extensions.autoreload import superreload

    return superreload(module)
