"""Noticing changes to the kernel's working directory, import path, local modules and a few settings."""

import logging
import os
import re
import site
import sys
import sysconfig
from typing import Any

import torch

from nbkit.display import notebook_shell
from nbkit.group.protocol.shipment import Changes

# Variables that describe one process or one job, and so are never copied to running ranks.
_PER_RANK = re.compile(
    r"(\w+_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_|NBKIT_DEVICE|CUDA_VISIBLE|OMP_NUM|PYTHONHASH|PYTEST_"
    r"|\w+_SOCKET_IFNAME"
)


def installed_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


class Surroundings:
    """The kernel's side: notices what changed since the last call."""

    def __init__(self) -> None:
        self._directory: str | None = None
        self._path: list[str] | None = None
        self._variables = dict(os.environ)
        self._raw_variables: Any = None
        self._dtype = torch.float32
        self._log_format: tuple[int, str | None] = logging.WARNING, None
        self._module_count = 0
        self._seen: set[str] = set()
        self._local: dict[str, tuple[Any, float | None]] = {}

    def changes(self) -> Changes | None:
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = self._directory or ""
        dtype, log_format = torch.get_default_dtype(), _log_format()
        news = (
            directory if directory != self._directory else None,
            list(sys.path) if sys.path != self._path else None,
            self._reloads(),
            self._changed_variables(),
            dtype if dtype != self._dtype else None,
            log_format if log_format != self._log_format else None,
        )
        if not any(news):
            return None
        self._dtype, self._log_format = dtype, log_format
        self._directory, self._path = directory, list(sys.path)
        return Changes(*news)

    def _changed_variables(self) -> dict[str, str | None]:
        now = getattr(os.environ, "_data", None)  # undecoded, and so a hundred times quicker to compare
        if now is not None and now == self._raw_variables:
            return {}
        before, self._variables, self._raw_variables = self._variables, dict(os.environ), now and dict(now)
        names = {name for name, _ in before.items() ^ self._variables.items()}
        return {name: self._variables.get(name) for name in names if not _PER_RANK.match(name)}

    def _reloads(self) -> list[tuple[str, bool]]:
        times = _autoreload_times()
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            installed = installed_folders()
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


def _log_format() -> tuple[int, str | None]:
    """As ``logging.basicConfig`` leaves them. Other handlers, such as pytest's, stay in the kernel."""
    formatters = [each.formatter for each in logging.root.handlers if type(each) is logging.StreamHandler]
    return logging.root.level, getattr(formatters[0], "_fmt", "%(message)s") if formatters else None


def _autoreload_times() -> dict[str, float]:
    shell = notebook_shell()
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    return getattr(getattr(magics, "_reloader", None), "modules_mtimes", {})
