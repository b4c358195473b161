"""``%run`` in an exported script."""

import contextlib
import importlib.util
import os
import sys
import types
from pathlib import Path
from typing import Any

from IPython.utils.path import get_py_filename

from nbkit.distributed.step_hooks import Stage, on_step
from nbkit.distributed.user_code import is_users
from nbkit.group.worker.attempts import name_training_objects
from nbkit.group.worker.call_locals import frames_of, read_functions
from nbkit.group.worker.last_work import LastWork
from nbkit.group.worker.script_state import ScriptState
from nbkit.group.worker.shell import shell_words


class ScriptRunner:
    """Runs scripts in the exported script's own namespace, each as a new job."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._state: ScriptState | None = None
        self._imported: set[str] = set()  # the user's modules that the last script imported

    def run(self, line: str, *, is_job: bool) -> None:
        """Run ``[-i] [-m] TARGET [ARGUMENTS]``. Unless ``is_job``, the settings that it makes stay."""
        words, flags = shell_words(line), []
        while words[0] in ("-i", "-m"):
            flags.append(words.pop(0))
        names, argv, path = self._namespace, sys.argv, list(sys.path)
        before = dict(names)
        for module in self._imported:
            sys.modules.pop(module, None)
        modules = set(sys.modules)
        sys.path.insert(0, os.getcwd() if "-m" in flags else str(Path(words[0]).resolve().parent))
        file, package = _module_file(words[0]) if "-m" in flags else (get_py_filename(words[0]), None)
        code = compile(Path(file).read_bytes(), os.path.abspath(file), "exec", dont_inherit=True)
        own = {name: value for name, value in before.items() if name.startswith("__")}
        if "-i" not in flags:
            names.clear()
        names.update(own, __file__=os.path.abspath(file), __package__=package)
        with contextlib.ExitStack() as job:
            if is_job:
                state = self._state = self._state or ScriptState()
                job.enter_context(state.new_job())
                job.callback(state.exit_handlers.run)
                job.enter_context(state.exit_handlers.ending_trackers())
            sys.argv = [file, *words[1:]]
            _execute(code, names)
        names.update(before | names | own)
        sys.argv, sys.path[:] = argv, dict.fromkeys([*path, *sys.path])
        files = {name: vars(sys.modules[name]).get("__file__") for name in sys.modules.keys() - modules}
        self._imported = {name for name, file in files.items() if is_job and file and is_users(file)}


def _execute(code: types.CodeType, names: dict[str, Any]) -> None:
    """Run a script. As on a rank, the training objects of its ``main()`` become variables."""
    last_work, frames, before = LastWork(code), [], {name: id(value) for name, value in names.items()}
    try:
        with on_step(Stage.COMMIT, lambda _: last_work.note(has_trained=True)):
            exec(code, names)
    except SystemExit as error:
        if error.code not in (None, 0):
            raise
        frames = frames_of(error)
    functions = read_functions([*frames, *last_work.frames], names, list(names.values()), is_live=False)
    name_training_objects(functions, names, before)


def _module_file(name: str) -> tuple[str, str | None]:
    """Return the file that ``python -m name`` runs, and its package."""
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if not (spec and spec.origin):
        raise ModuleNotFoundError(f"No module named {name!r} can be run from {os.getcwd()}.")
    return spec.origin, spec.parent
