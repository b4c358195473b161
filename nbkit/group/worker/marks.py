"""Marking a paused run's curves with each restore, and with the code of each visit that changes the run.

A visit has changed the run if it has ``--keep``, or if afterwards one of these differs: the weights or the
state of an optimizer, or a number, flag, string or function that the run's variables and locals lead to.
"""

import contextlib
import inspect
import reprlib
import textwrap
import types
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from nbkit._torch.instances import living
from nbkit._torch.modules import children_of
from nbkit.distributed.user_code import is_users
from nbkit.group.protocol import jobs
from nbkit.group.snapshot.taking import variables_of
from nbkit.group.sync.namespace import Namespace
from nbkit.group.worker.attempts import Attempts
from nbkit.monitor.metrics import steering
from nbkit.object_graph import ATOMS, Walk, attributes_of
from nbkit.parallel.optimizers import parameters_in
from nbkit.tensors.checksum import device_digest, fingerprint
from nbkit.tensors.dtypes import to_local

_LONGEST_CODE = 2000
_MOST_FIELDS, _MOST_IN_ONE = 50_000, 256
_NOT_ENTERED = (type, types.ModuleType, torch.Tensor, np.ndarray, Dataset)
_SET_BY_LOOKING = {"training", "require_forward_param_sync", "require_backward_grad_sync"}
_Path = tuple[Any, ...]


class RunMarker:
    """Spans one pause. It must be made while the run's cell is still the current one."""

    def __init__(self, namespace: Namespace, attempts: Attempts, visits_names: Container[str]) -> None:
        self._loggers = [log for run, log in steering.active_loggers().items() if not run.is_validator]
        self._namespace, self._attempts = namespace, attempts
        self._runs_names = set(variables_of(namespace))  # not those that visits make for themselves
        self._visits_names, self._code = visits_names, ""

    @contextlib.contextmanager
    def visit(self, job: jobs.Job) -> Iterator[None]:
        """Span one job. A visit that fails may still have changed the run."""
        if isinstance(job, jobs.Restore):
            yield
            self._mark_restore(job.branch)
            return
        if not (self._loggers and isinstance(job, jobs.Execute | jobs.CallFunction | jobs.Push | jobs.Align)):
            yield
            return
        before = self._state()
        try:
            yield
        finally:
            after = self._state()
            has_changed = any(after.get(path, value) != value for path, value in before.items())
            if has_changed or (isinstance(job, jobs.Execute) and job.keep):
                code = self._code_of(job)
                for logger in self._loggers:
                    logger._add_mark("visit", code[:_LONGEST_CODE] + " ..." * (len(code) > _LONGEST_CODE))

    def note_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Note what a visit by ``group.run`` is about to call."""
        name = getattr(function, "__name__", type(function).__name__)
        self._code = f"group.run({', '.join([name, *map(_brief, args), *_keywords(kwargs)])})"
        with contextlib.suppress(OSError, TypeError, AttributeError):  # it has no source
            if is_users(function.__code__.co_filename):
                self._code = f"{textwrap.dedent(inspect.getsource(function)).strip()}\n{self._code}"

    def _code_of(self, job: jobs.Job) -> str:
        match job:
            case jobs.Execute(source):
                return source.strip()
            case jobs.Push(_, names):
                values = {name: self._namespace.names.get(name) for name in names}
                return f"group.push({', '.join(_keywords(values))})"
            case jobs.Align(source):
                return f"group.align({source})"
        return self._code

    def _mark_restore(self, branch: steering.Branch | None) -> None:
        """A run that is rewound keeps its counters, so its curve goes on, unless the branch has a name."""
        for logger in self._loggers:
            if branch and branch.name:
                logger._enter_branch(branch)
            elif branch:
                logger._add_mark("restore", branch.code)

    def _state(self) -> dict[_Path, Any]:
        variables = {
            name: value
            for name, value in variables_of(self._namespace).items()
            if name in self._runs_names and name not in self._visits_names
        }
        optimizers = [each for each in living(Optimizer) if "param_groups" in vars(each)]
        roots = [*self._attempts.paused_locals(), *variables.items()]
        state = _settings([*((id(each), each.param_groups) for each in optimizers), *roots])
        with contextlib.suppress(RuntimeError):  # the visit may have lost the card
            for each in optimizers:
                weights = [p for p in parameters_in(each) if not nn.parameter.is_lazy(p)]
                state[id(each), "weights"] = [(_checksum(p), p.requires_grad) for p in weights]
                state[id(each), "state"] = _glimpse(vars(each).get("state", {}))
        return state


def _glimpse(state: Mapping[Any, Any]) -> object:
    """An optimizer's state is large, and is reset as a whole, so the first weight's stands for it."""
    first = next(iter(state.values()), None)
    parts = first.values() if isinstance(first, dict) else ()
    return len(state), [_checksum(each) for each in parts if isinstance(each, torch.Tensor)]


def _checksum(weight: torch.Tensor) -> object:
    """A weight on a GPU is summed up there, so that a visit does not copy the model to the host."""
    local = to_local(weight.detach())
    if local.is_cuda and local.layout is torch.strided and local.nbytes == local.untyped_storage().nbytes():
        return device_digest(local.untyped_storage())
    return fingerprint(weight, threads=True)


def _settings(roots: Sequence[tuple[Any, Any]]) -> dict[_Path, Any]:
    """Return the numbers, flags, strings and functions that these named values lead to, nearest first."""
    found: dict[_Path, Any] = {}
    walk = Walk[_Path](_MOST_FIELDS)
    walk.add((value, (name,)) for name, value in roots)
    for value, path in walk:
        kind = type(value)
        if kind in ATOMS or issubclass(kind, np.number):
            found[path] = repr(value)
        elif kind is types.FunctionType:
            found[path] = value.__code__
        elif kind is torch.Tensor and not value.ndim:
            with contextlib.suppress(RuntimeError):  # it has no data, or the visit has lost the card
                found[path] = repr(value.item())
        elif not issubclass(kind, _NOT_ENTERED) and walk.enter(value):
            if issubclass(kind, nn.Module):  # a layer without weights may be replaced too
                found[path] = kind
            walk.add((part, (*path, key)) for key, part in islice(_fields(value), _MOST_IN_ONE))
    return found


def _fields(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return what an object holds. Of torch's and nbkit's own bookkeeping, a mere look changes too much."""
    kind = type(value)
    if issubclass(kind, dict):  # copied first, since a thread may add to it
        return [item for item in list(islice(dict.items(value), _MOST_IN_ONE)) if type(item[0]) in ATOMS]
    if kind in (list, tuple):
        return enumerate(value)
    if not kind.__dictoffset__ or (kind.__module__.startswith("nbkit.") and kind.__name__ != "EMA"):
        return []
    attributes = dict(attributes_of(value))
    public = [
        (key, part) for key, part in attributes.items() if key not in _SET_BY_LOOKING and key[:1] != "_"
    ]
    is_module = issubclass(kind, nn.Module) and "_modules" in attributes
    return public + (list(children_of(value).items()) if is_module else [])


def _brief(value: Any) -> str:
    return reprlib.repr(value) if type(value) in (*ATOMS, list, tuple, dict) else f"<{type(value).__name__}>"


def _keywords(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_brief(value)}" for name, value in values.items()]
