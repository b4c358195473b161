"""Keeping the ranks' working directory, import path, local modules and a few settings like the kernel's."""

import contextlib
import importlib
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from nbkit.display import notebook_shell
from nbkit.distributed.user_code import is_users
from nbkit.group.protocol.deltas import EnvironmentChanges
from nbkit.group.sync.class_edits import edition
from nbkit.group.sync.library_settings import SettingsWatcher, follow_settings
from nbkit.group.sync.module_edits import module_watcher

# Variables that describe one process or one job, and so are never copied to running ranks.
_PER_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
    r"|(OMPI|MV2)_COMM_WORLD_\w+|PMIX?_(RANK|SIZE)|SLURM_(PROCID|LOCALID|NODEID|NTASKS)|NBKIT_DEVICE"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|OMP_NUM_THREADS|PYTHONHASHSEED|PYTEST_CURRENT_TEST|(GLOO|NCCL|TP)_SOCKET_IFNAME"
)


class NewModules:
    """Finds the user's own modules as they are imported: those that are not installed."""

    def __init__(self) -> None:
        self._count = 0
        self._seen: set[str] = set()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and spec of each such module that has been imported since the last time."""
        if len(sys.modules) != self._count:
            self._count = len(sys.modules)
            for name in [name for name in list(sys.modules) if name not in self._seen]:
                self._seen.add(name)
                spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
                ours = name.partition(".")[0] in ("__main__", "__mp_main__", "nbkit")
                if spec and spec.has_location and not ours and is_users(spec.origin):
                    yield name, spec


class EnvironmentWatcher:
    """The kernel's side: notices what changed since the last call."""

    def __init__(self) -> None:
        self._directory: str | None = None
        self._path: list[str] | None = None
        self._variables = dict(os.environ)
        self._raw_variables: Any = None
        self._dtype = torch.float32
        self._log_format: tuple[int, str | None] = logging.WARNING, None
        self._autoreload: tuple[bool, list[str]] = False, []
        self._new_modules, self._library_settings = NewModules(), SettingsWatcher()
        self._local: dict[str, tuple[Any, float | None, int]] = {}  # spec, autoreload's time, first edition
        self._classes: dict[str, tuple[type, int]] = {}
        self._module_edits = 0

    def keep_ranks_directory(self) -> None:
        """Pass on the directory and the import path only once they change."""
        self._directory, self._path = os.getcwd(), list(sys.path)

    def watch_class(self, cls: type) -> None:
        """The ranks have been sent this class, and may make instances of it."""
        self._classes[cls.__qualname__] = cls, edition(cls)

    def changes(self) -> EnvironmentChanges | None:
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = self._directory or ""
        dtype, log_format = torch.get_default_dtype(), _log_format()
        reloader = _reloader()
        autoreload = (
            (reloader.enabled and reloader.check_all, list(reloader.skip_modules))
            if reloader
            else (False, [])
        )
        news = (
            directory if directory != self._directory else None,
            list(sys.path) if sys.path != self._path else None,
            self._reloads(reloader.modules_mtimes if reloader else {}),
            self._changed_variables(),
            dtype if dtype != self._dtype else None,
            log_format if log_format != self._log_format else None,
            autoreload if autoreload != self._autoreload else None,
            self._edited_classes(),
            self._library_settings.changes(),
            module_watcher.since(self._module_edits, self._local),
        )
        self._module_edits = module_watcher.count
        if not any(news):
            return None
        self._dtype, self._log_format, self._autoreload = dtype, log_format, autoreload
        self._directory, self._path = directory, list(sys.path)
        return EnvironmentChanges(*news)

    def _changed_variables(self) -> dict[str, str | None]:
        now = getattr(os.environ, "_data", None)  # undecoded, and so a hundred times quicker to compare
        if now is not None and now == self._raw_variables:
            return {}
        before, self._variables, self._raw_variables = self._variables, dict(os.environ), now and dict(now)
        names = {name for name, _ in before.items() ^ self._variables.items()}
        return {name: self._variables.get(name) for name in names if not _PER_RANK.fullmatch(name)}

    def _reloads(self, times: dict[str, float]) -> list[tuple[str, bool]]:
        for name, spec in self._new_modules:
            self._local[name] = spec, times.get(name), edition(sys.modules[name])
        reloads = []
        for name, (spec, written, first) in self._local.items():
            module = sys.modules.get(name)
            now = getattr(module, "__spec__", spec), times.get(name), first
            # A reload gives the module a new spec, but %autoreload may patch it without one. If that was
            # loaded since the last call, only the module's code can tell whether it has done so.
            reloaded, patched = now[0] is not spec, now[1] != written
            if patched and written is None and not reloaded:
                patched = module is not None and edition(module) != first
            if reloaded or patched:
                reloads.append((name, patched))
            self._local[name] = now
        return reloads

    def _edited_classes(self) -> dict[str, int]:
        edited: dict[str, int] = {}
        for name, (old, before) in list(self._classes.items()):
            if (new := vars(sys.modules["__main__"]).get(name)) is not old and isinstance(new, type):
                self._classes[name] = new, (after := edition(new))
                edited |= {name: after} if after != before else {}
        return edited


def _log_format() -> tuple[int, str | None]:
    """The root logger's level and format. Other handlers, such as pytest's, stay in the kernel."""
    if not logging.root.handlers:
        return logging.root.level, None
    formatters = [each.formatter for each in logging.root.handlers if type(each) is logging.StreamHandler]
    return logging.root.level, getattr(formatters[0], "_fmt", "%(message)s") if formatters else None


def _reloader() -> Any:
    shell = notebook_shell()
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    return getattr(magics, "_reloader", None)


def follow(changes: EnvironmentChanges) -> None:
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
        sys.path[:] = changes.path + [entry for entry in sys.path if not is_users(entry)]
        sys.path[:] = dict.fromkeys(sys.path)
    importlib.invalidate_caches()
    follow_settings(changes.library_settings)


class Reloader:
    """Reloads what the kernel has, and under ``%autoreload`` also the modules that only ranks import."""

    def __init__(self) -> None:
        self._new_modules, self._looked_at = NewModules(), time.time()
        self._files: dict[str, tuple[str, float]] = {}
        self._autoreload: tuple[bool, list[str]] = False, []

    def update(self, news: list[EnvironmentChanges]) -> None:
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
