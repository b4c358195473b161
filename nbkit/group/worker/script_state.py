"""What a script changes in its process, and undoing that so that the next script starts as a new job would.

One rule says whose a change is. What a library does while it is being imported belongs to the process, since
that library stays imported. Everything else that happens during a script belongs to the script.

Some changes are undone when the script ends. The rest wait until the next script begins, so that what the
script has left stays usable. A setting that a cell has changed in between is left as the cell made it.
"""

import builtins
import contextlib
import functools
import importlib.machinery
import logging
import multiprocessing
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from nbkit._torch.compiler import DYNAMO
from nbkit.distributed.user_code import is_users
from nbkit.group.worker.exit_handlers import ExitHandlers, signals_restored
from nbkit.group.worker.local_values import collect_garbage
from nbkit.runtime.flag_table import adopt_flags, flags
from nbkit.runtime.seeds import get_random_state, seed_everything, set_random_state

_UNSET = object()
_NEW_LOGGER = {"level": logging.NOTSET, "propagate": True, "disabled": False}
_ACCELERATE = "accelerate.state"
# Where libraries keep the state of a job. No general mechanism can tell that from their registries.
_LIBRARY_STATE = (
    (_ACCELERATE, "PartialState._shared_state"),
    (_ACCELERATE, "AcceleratorState._shared_state"),
    (_ACCELERATE, "GradientState._shared_state"),
    ("hydra.core.singleton", "Singleton._instances"),
    ("omegaconf.basecontainer", "BaseContainer._resolvers"),
    ("mlflow.tracking.fluent", "_active_experiment_id"),
    ("mlflow.tracking._tracking_service.utils", "_tracking_uri"),
)


class _Setting(NamedTuple):
    """One setting of the process. ``write(*key, value)`` sets it, and ``_UNSET`` removes it."""

    write: Callable[..., None]
    key: tuple[Any, ...]


def _settings() -> dict[_Setting, Any]:
    """Every setting that a script may change, with its value."""
    found: dict[_Setting, Any] = {_Setting(_set_flag, (name,)): each for name, each in flags().values.items()}
    found[_Setting(_set_default_device, ())] = str(torch.get_default_device())
    found[_Setting(logging.disable, ())] = logging.root.manager.disable
    found |= {_Setting(_set_warning_filter, (each,)): True for each in warnings.filters}
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        if isinstance(logger, logging.Logger):
            for name, default in _NEW_LOGGER.items():
                if (value := getattr(logger, name)) != default:
                    found[_Setting(_set_logger_option, (logger, name))] = value
            found |= {_Setting(_set_log_handler, (logger, each)): True for each in logger.handlers}
            found |= {_Setting(_set_log_filter, (logger, each)): True for each in logger.filters}
    for module, path in _LIBRARY_STATE:
        with contextlib.suppress(KeyError, AttributeError):  # it is not imported, or is another version
            state = functools.reduce(getattr, path.split("."), sys.modules[module])
            if isinstance(state, dict):
                found |= {_Setting(_set_entry, (module, path, key)): each for key, each in state.items()}
            else:
                found[_Setting(setattr, (sys.modules[module], path))] = state
    return found


def _set_flag(name: str, value: Any) -> None:
    adopt_flags(flags().values | {name: value})


def _set_default_device(name: str) -> None:
    torch.set_default_device(None if name == "cpu" else name)


def _set_warning_filter(entry: Any, value: Any) -> None:
    filters: Any = warnings.filters
    filters[:] = [each for each in filters if each != entry] + [entry] * (value is not _UNSET)
    with warnings.catch_warnings():  # which tells Python that the filters have changed
        pass


def _set_logger_option(logger: logging.Logger, name: str, value: Any) -> None:
    setattr(logger, name, _NEW_LOGGER[name] if value is _UNSET else value)
    logger.setLevel(logger.level)  # which clears the cache of enabled levels


def _set_log_handler(logger: logging.Logger, handler: logging.Handler, value: Any) -> None:
    (logger.removeHandler if value is _UNSET else logger.addHandler)(handler)


def _set_log_filter(logger: logging.Logger, log_filter: Any, value: Any) -> None:
    (logger.removeFilter if value is _UNSET else logger.addFilter)(log_filter)


def _set_entry(module: str, path: str, key: Any, value: Any) -> None:
    state: Any = functools.reduce(getattr, path.split("."), sys.modules[module])
    if value is _UNSET:
        state.pop(key, None)
    else:
        state[key] = value


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in (int, str) and first == second)


def _differences(before: dict[_Setting, Any], after: dict[_Setting, Any]) -> dict[_Setting, tuple[Any, Any]]:
    pairs = {key: (before.get(key, _UNSET), after.get(key, _UNSET)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if not _is_same(*pair)}


def _set_once_by(setting: _Setting) -> str | None:
    """Who sets this only if it is not set yet, so that a script would silently go on with a cell's."""
    if setting.write is _set_log_handler and setting.key[0] is logging.root:
        return "basicConfig"
    return _ACCELERATE if setting.write is _set_entry and setting.key[0] == _ACCELERATE else None


class ScriptState:
    """Keeps each script's changes to the process from reaching the next script."""

    def __init__(self) -> None:
        self._baseline: dict[_Setting, Any] = {}
        self._changes: dict[_Setting, tuple[Any, Any]] = {}  # the last script's: what it found, and left
        self._set_aside: dict[_Setting, Any] = {}
        self._random_states: tuple[dict[str, Any], bytes] | None = None  # likewise
        self._thread: int | None = None  # that runs a script
        self._is_importing = False
        self.exit_handlers = ExitHandlers(lambda: self._thread is not None and not self._is_importing)

    @contextlib.contextmanager
    def new_job(self) -> Iterator[None]:
        """Span one script. One that another script runs is a part of that job."""
        if self._thread is not None:
            yield
            return
        self._undo_last_script()
        if in_the_way := {key: value for key, value in _settings().items() if _set_once_by(key)}:
            for setting in in_the_way:
                setting.write(*setting.key, _UNSET)
            owners = set(map(_set_once_by, in_the_way))
            self._set_aside = {
                k: v for k, v in self._set_aside.items() if _set_once_by(k) not in owners
            } | in_the_way
        self._baseline, random_state, self._thread = _settings(), get_random_state(), threading.get_ident()
        with _undone_at_once(), signals_restored(), self._watching_imports():
            try:
                yield
            finally:
                self._thread, settings = None, _settings()
                self._changes = _differences(self._baseline, settings)
                self._random_states = random_state, _random_fingerprint()
                taken = set(map(_set_once_by, settings))
                for setting in [each for each in self._set_aside if _set_once_by(each) not in taken]:
                    setting.write(*setting.key, self._set_aside.pop(setting))

    def _undo_last_script(self) -> None:
        if self._random_states is None:
            return
        is_untouched = self._random_states[1] == _random_fingerprint()
        self.exit_handlers.run()
        now = _settings()
        # Accelerate's state is one whole, which a cell adds to just by using what the script has left.
        is_accelerates = any(_set_once_by(each) == _ACCELERATE for each in self._changes)
        for setting in now if is_accelerates else ():
            if _set_once_by(setting) == _ACCELERATE:
                self._changes[setting] = _UNSET, now[setting]
        for setting, (found, left) in self._changes.items():
            if _is_same(now.get(setting, _UNSET), left) and not (
                setting.write is setattr and found is _UNSET
            ):
                setting.write(*setting.key, found)
        if is_untouched:  # a seed that differs from run to run, and repeats if the notebook was seeded
            set_random_state(self._random_states[0])
            seed_everything(int(torch.randint(1 << 31, (), device="cpu")))
        if DYNAMO in sys.modules:
            torch.compiler.reset()  # or the runs would share one limit of recompilations
        self._baseline, self._changes, self._random_states = {}, {}, None
        del now
        collect_garbage()

    @contextlib.contextmanager
    def _watching_imports(self) -> Iterator[None]:
        """Add to the baseline whatever a library changes while it is imported."""
        loader: Any = importlib.machinery.SourceFileLoader
        execute = loader.exec_module

        def exec_module(own: Any, module: Any) -> None:
            if self._is_importing or threading.get_ident() != self._thread or is_users(own.path):
                return execute(own, module)  # type: ignore[no-any-return]
            before, self._is_importing = _settings(), True
            try:
                execute(own, module)
            finally:
                self._is_importing = False
                self._baseline |= {key: left for key, (_, left) in _differences(before, _settings()).items()}

        is_inherited = "exec_module" not in vars(loader)
        loader.exec_module = exec_module
        try:
            yield
        finally:
            if is_inherited:
                del loader.exec_module
            else:
                loader.exec_module = execute


def _random_fingerprint() -> bytes:
    return pickle.dumps(
        [each.tolist() if torch.is_tensor(each) else each for each in get_random_state().values()]
    )


@contextlib.contextmanager
def _undone_at_once() -> Iterator[None]:
    """Undo what would disturb the cells that follow, such as silencing ``print`` on rank 1."""
    streams, show, hook = (sys.argv, sys.stdout, sys.stderr), builtins.print, sys.excepthook
    folder, variables = os.getcwd(), dict(os.environ)
    dtype, grad = torch.get_default_dtype(), torch.is_grad_enabled()
    start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        yield
    finally:
        (sys.argv, sys.stdout, sys.stderr), builtins.print, sys.excepthook = streams, show, hook
        os.chdir(folder)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(grad)
        multiprocessing.set_start_method(start_method, force=True)
