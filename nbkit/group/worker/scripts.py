"""Running a script on a rank as torchrun would, in a process that goes on afterwards."""

import builtins
import contextlib
import importlib
import importlib.machinery
import multiprocessing
import os
import runpy
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from nbkit.group.sync.environment import installed_folders
from nbkit.group.sync.namespace import Namespace, clean_exit


class Scripts:
    """Gives each run a fresh ``__main__`` and fresh copies of the modules beside the script."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._packages: set[str] = set()  # that earlier runs imported first
        self._folders: set[str] = set()  # that earlier runs left on the import path

    def run(self, target: str, arguments: list[str], *, as_module: bool, fresh: bool) -> None:
        """Run a file or a module. Unless ``fresh``, it sees the rank's variables."""
        folder = os.getcwd() if as_module else str(Path(target).resolve().parent)
        with _settings_restored(), self._imports_from(folder):
            sys.argv = ["-m" if as_module else target, *arguments]
            code, attributes = _module_code(target) if as_module else _file_code(target)
            if as_module:
                sys.argv[0] = attributes["__file__"]
            with self._namespace.as_script(attributes, fresh=fresh), clean_exit():
                exec(code, self._namespace.names)

    @contextlib.contextmanager
    def _imports_from(self, folder: str) -> Iterator[None]:
        """Import the modules beside a script afresh within the block.

        A module may parse ``sys.argv`` as it is imported, or have been edited, so none is used twice.
        """
        importlib.invalidate_caches()
        path = [entry for entry in sys.path if entry not in self._folders]
        stale = {
            package
            for package in _local_packages()
            if package in self._packages or importlib.machinery.PathFinder.find_spec(package, [folder])
        }
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if _package(name) in stale}
        by_value = cloudpickle.list_registry_pickle_by_value()
        for name in self._packages & hidden.keys() & by_value:
            cloudpickle.unregister_pickle_by_value(hidden[name])
        before = _local_packages()
        sys.path[:] = [folder, *path]
        try:
            yield
        finally:
            fresh = _local_packages() - before
            # The notebook's own `utils` comes back, unless the script's is that very file.
            back = {
                package
                for package in stale - self._packages
                if _file(sys.modules.get(package)) != _file(hidden[package]) or package not in fresh
            }
            for name in [name for name in sys.modules if _package(name) in back]:
                del sys.modules[name]
            sys.modules.update({name: module for name, module in hidden.items() if _package(name) in back})
            self._packages = fresh - back
            for package in self._packages:
                if not importlib.machinery.PathFinder.find_spec(package, path):  # nor could the notebook
                    cloudpickle.register_pickle_by_value(sys.modules[package])
            # The script's functions may yet import more, but its folder no longer comes first.
            self._folders = set(sys.path) - set(path)
            sys.path[:] = [*path, *dict.fromkeys(entry for entry in sys.path if entry in self._folders)]


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _file(module: types.ModuleType | None) -> str:
    """Where a module was loaded from, or the first folder of a namespace package."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    places = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    return os.path.realpath(next(iter(places))) if places else ""


def _local_packages() -> set[str]:
    """The top-level modules that are the user's own Python code."""
    installed = tuple(map(os.path.realpath, installed_folders()))
    files = {name: _file(module) for name, module in list(sys.modules.items()) if "." not in name}
    return {
        name
        for name, file in files.items()
        if file and not file.startswith(installed) and (file.endswith(".py") or os.path.isdir(file))
    } - {"__main__", "__mp_main__", "nbkit", "torch"}


def _file_code(path: str) -> tuple[types.CodeType, dict[str, Any]]:
    file = os.path.abspath(path)
    return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), {"__file__": file}


def _module_code(name: str) -> tuple[types.CodeType, dict[str, Any]]:
    # runpy's public functions run the code in a namespace of their own.
    _, spec, code = runpy._get_module_details(name)  # type: ignore[attr-defined]
    return code, {"__file__": spec.origin, "__spec__": spec, "__package__": spec.parent}


@contextlib.contextmanager
def _settings_restored() -> Iterator[None]:
    """Undo what scripts do to a process that they expect to end, such as silencing ``print`` on rank 1."""
    streams, show = (sys.argv, sys.stdout, sys.stderr), builtins.print
    folder, variables = os.getcwd(), dict(os.environ)
    dtype, grad = torch.get_default_dtype(), torch.is_grad_enabled()
    start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        yield
    finally:
        (sys.argv, sys.stdout, sys.stderr), builtins.print = streams, show
        os.chdir(folder)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(grad)
        multiprocessing.set_start_method(start_method, force=True)
