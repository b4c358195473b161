"""Running a script on a rank as torchrun would, in a process that goes on afterwards."""

import contextlib
import importlib
import importlib.machinery
import io
import os
import runpy
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from nbkit._torch import instances
from nbkit.distributed import user_code
from nbkit.distributed.step_hooks import Stage, on_step
from nbkit.distributed.uninterruptible import Interruptible, uninterruptible
from nbkit.group.sync.namespace import Namespace
from nbkit.group.worker.attempts import Attempts
from nbkit.group.worker.call_locals import frames_of
from nbkit.group.worker.last_work import LastWork
from nbkit.group.worker.local_values import collect_garbage
from nbkit.group.worker.script_state import ScriptState
from nbkit.parallel.state import training_classes


class Scripts:
    """Gives each run a fresh ``__main__``, fresh copies of the modules beside it, and a clean process."""

    def __init__(self, namespace: Namespace, attempts: Attempts) -> None:
        self._namespace, self._attempts = namespace, attempts
        self._state: ScriptState | None = None
        self._last_work: LastWork | None = None
        self._importing: tuple[set[str], list[str]] | None = None  # the packages and path before this run
        self._packages: set[str] = set()  # that earlier runs imported first
        self._folders: set[str] = set()  # that earlier runs left on the import path

    def run(self, target: str, arguments: list[str], *, as_module: bool, fresh: bool) -> None:
        """Run a file or a module. Unless ``fresh``, it sees the rank's variables."""
        folder = os.getcwd() if as_module else str(Path(target).resolve().parent)
        state = self._state = self._state or self._before_first_script()
        # An interrupt may land in the script's own code, but not while the rank is being put back in order.
        with (
            uninterruptible(),
            self._attempts.running_script(target),
            state.new_job(),
            self._imports_from(folder),
        ):
            sys.argv = ["-m" if as_module else target, *arguments]
            with Interruptible():
                code, attributes = _module_code(target) if as_module else _file_code(target)
            if as_module:
                sys.argv[0] = attributes["__file__"]
            user_code.scripts.add(code.co_filename)
            with self._namespace.as_script(attributes, fresh=fresh):
                with state.exit_handlers.ending_trackers():
                    self._execute(code)
                state.exit_handlers.run()  # after a fault they wait, so that what is left stays usable
                _flush_files(self._namespace.names)

    def make_classes_portable(self) -> None:
        """Let a visit to the running script pull objects whose classes lie beside that script."""
        if self._importing:
            _send_by_value(_local_packages() - self._importing[0], self._importing[1])

    def _before_first_script(self) -> ScriptState:
        for cls in training_classes():
            instances.on_new(cls, lambda _: self._note_work(has_trained=False))
        on_step(Stage.COMMIT, lambda _: self._note_work(has_trained=True))
        return ScriptState()

    def _note_work(self, *, has_trained: bool) -> None:
        if self._last_work and self._attempts.script:  # which it is not during a visit
            self._last_work.note(has_trained=has_trained)

    def _execute(self, code: types.CodeType) -> None:
        """Run the script's code, and keep the training objects of the functions that it ends in."""
        names = self._namespace.names
        before = {name: id(value) for name, value in names.items()}
        outer, self._last_work = self._last_work, LastWork(code)
        try:
            with Interruptible():
                exec(code, names)
            self._attempts.keep_script(self._take_frames(), before, has_failed=False)
        except BaseException as error:
            has_failed = not (isinstance(error, SystemExit) and error.code in (None, 0))
            frames = list(dict.fromkeys([*frames_of(error), *self._take_frames()]))
            with contextlib.suppress(MemoryError):
                self._attempts.keep_script(frames, before, has_failed=has_failed)
            if has_failed:
                _flush_files(names)
                raise
        finally:
            self._last_work = outer

    def _take_frames(self) -> list[types.FrameType]:
        last_work, self._last_work = self._last_work, None
        return last_work.frames if last_work else []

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
        hidden = {name: module for name, module in hidden.items() if _package(name) not in self._packages}
        if stale:
            collect_garbage()  # the last run's modules may hold its model
        before = _local_packages()
        outer, self._importing = self._importing, (before, path)
        sys.path[:] = [folder, *path]
        try:
            yield
        finally:
            self._importing, fresh = outer, _local_packages() - before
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
            _send_by_value(self._packages, path)
            # The script's functions may yet import more, but its folder no longer comes first.
            self._folders = set(sys.path) - set(path)
            sys.path[:] = [*path, *dict.fromkeys(entry for entry in sys.path if entry in self._folders)]


def _send_by_value(packages: set[str], notebooks_path: list[str]) -> None:
    """Have the classes of these packages travel with their code, if the notebook could not import them."""
    for package in packages:
        if not importlib.machinery.PathFinder.find_spec(package, notebooks_path):
            cloudpickle.register_pickle_by_value(sys.modules[package])


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _file(module: types.ModuleType | None) -> str:
    """Where a module was loaded from, or the first folder of a namespace package."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    places = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    return os.path.realpath(next(iter(places))) if places else ""


def _local_packages() -> set[str]:
    """The top-level modules that are the user's own Python code."""
    files = {name: _file(module) for name, module in list(sys.modules.items()) if "." not in name}
    return {
        name
        for name, file in files.items()
        if file and user_code.is_users(file) and (file.endswith(".py") or os.path.isdir(file))
    } - {"__main__", "__mp_main__"}


def _file_code(path: str) -> tuple[types.CodeType, dict[str, Any]]:
    file = os.path.abspath(path)
    return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), {"__file__": file}


def _module_code(name: str) -> tuple[types.CodeType, dict[str, Any]]:
    # runpy's public functions run the code in a namespace of their own.
    _, spec, code = runpy._get_module_details(name)  # type: ignore[attr-defined]
    return code, {"__file__": spec.origin, "__spec__": spec, "__package__": spec.parent}


def _flush_files(names: dict[str, Any]) -> None:
    """Write out the files that a script has left open, as the end of its process would."""
    for value in list(names.values()):
        if issubclass(type(value), io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                value.flush()
