"""What a rank does while its run is paused: keeping the cells that visit it from changing it.

Sampling draws random numbers, switches to eval mode, moves a batch norm's statistics and may leave gradients.
So when the run goes on, all of those are put back, with the loaders' places, the wrappers' own state and the
loop's variables. A cell with ``--keep`` is left out of that.
"""

import ast
import contextlib
import functools
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from nbkit._torch import exact_copies
from nbkit._torch.instances import living
from nbkit._torch.load_hooks import after_load
from nbkit._torch.loaders import workers_set_aside
from nbkit._torch.modules import children_of, own_buffers, own_parameters
from nbkit.distributed.loader import RankLoader
from nbkit.distributed.paused_run import providing_runs_state
from nbkit.group.protocol import jobs
from nbkit.group.protocol.messages import Drift, Work
from nbkit.group.sync.journal import ABSENT
from nbkit.group.sync.namespace import Namespace
from nbkit.group.worker.drift import DriftMeter
from nbkit.group.worker.loop_names import assigned_by_cell, assigned_by_loops
from nbkit.group.worker.rate_watch import RateWatch
from nbkit.parallel.adapter import adapters_for, all_adapters
from nbkit.runtime.seeds import get_random_state, set_random_state
from nbkit.tensors.checksum import fingerprint
from nbkit.tensors.dtypes import to_local

# A cell that only calls these has set nothing but what is put back.
_SETTERS = {"eval", "train", "zero_grad", "seed", "manual_seed", "seed_everything", "set_random_state"}
_SETTERS |= {"set_rng_state", "set_state", "setstate", "reset_running_stats"}


class Visits:
    """The jobs that a rank does during one pause, in ``frame``. One ``PauseGuard`` spans those in a row."""

    def __init__(self, namespace: Namespace, rate_watch: RateWatch, frame: types.FrameType) -> None:
        self._namespace, self._rate_watch, self._frame = namespace, rate_watch, frame
        self._guard: PauseGuard | None = None
        self._drift: DriftMeter | None = None
        self._runs_values: dict[str, Any] = {}  # of the loop's variables that visits have assigned

    @contextlib.contextmanager
    def visit(self, work: Work) -> Iterator[None]:
        """Span one job."""
        job = work.job
        keeps = isinstance(job, jobs.Execute) and job.keep
        if keeps or isinstance(job, jobs.TakeSnapshot | jobs.Restore):
            self.end()  # these start from the run's state, without what earlier visits have left
        if isinstance(job, jobs.TakeSnapshot | jobs.Restore):
            yield
            self._drift = None if isinstance(job, jobs.Restore) else self._drift
            return
        if self._guard is None:  # also for the repair after another rank's visit
            self._guard = PauseGuard()
            self._rate_watch.begin_pause()
        self._drift = self._drift or DriftMeter()
        self._namespace.merger.journal.is_recording = True
        if isinstance(job, jobs.Execute) and not keeps:
            with contextlib.suppress(SyntaxError, ValueError):  # the job reports it
                self._note_cell(ast.parse(job.source))
        for name in job.names if isinstance(job, jobs.Push) else ():
            self._runs_values.pop(name, None)
        with contextlib.ExitStack() as stack:
            # An autocast block around the run keeps its casts of the weights, which a visit may change.
            stack.callback(torch.clear_autocast_cache)
            if not keeps:
                stack.enter_context(providing_runs_state(self._guard.runs_state))
            for adapter in all_adapters():
                stack.enter_context(adapter.visiting(alone=bool(work.absent)))
            yield
        if keeps:
            self.end(keep=True)

    @property
    def own_names(self) -> Container[str]:
        """The variables that visits have assigned, and whose old values the run gets back."""
        return self._runs_values.keys()

    def drift_after(self, job: jobs.Job) -> Drift | None:
        """What the visits have changed so far, or None if this job changes nothing."""
        can_change = isinstance(job, jobs.Execute | jobs.CallFunction | jobs.Align)
        with contextlib.suppress(RuntimeError):  # the visit may have lost the card
            return self._drift.read() if self._drift and can_change else None
        return None

    @functools.cached_property
    def _loop_names(self) -> set[str]:
        return assigned_by_loops(self._frame, self._namespace.names)

    def _note_cell(self, tree: ast.Module) -> None:
        assigned, declared = assigned_by_cell(tree)
        for name in (own := assigned & self._loop_names):
            self._runs_values.setdefault(name, self._namespace.names.get(name, ABSENT))
        for name in declared:
            self._runs_values.pop(name, None)
        if (
            own
            and all(isinstance(each, ast.Assign | ast.AugAssign) for each in tree.body)
            and own == assigned
        ):
            name = min(own)
            _say(
                f"the run assigns `{name}` itself, and goes on with its own. "
                f"To set that, add `global {name}` or --keep."
            )
        elif tree.body and all(map(_only_sets, tree.body)):
            _say(
                "modes, gradients and random states are put back when the run goes on. "
                "To set them for it, add --keep."
            )

    def end(self, *, keep: bool = False) -> None:
        """Give the run its state back. With ``keep``, only the notebook's edits are taken out again."""
        guard, self._guard = self._guard, None
        if guard is None:
            return
        guard.end(keep=keep)
        for name, value in () if keep else self._runs_values.items():
            self._namespace.names.pop(name, None)
            self._namespace.names.update({} if value is ABSENT else {name: value})
        self._runs_values.clear()
        self._namespace.merger.journal.undo()
        self._namespace.merger.journal.is_recording = False
        self._rate_watch.end_pause()


def _only_sets(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr=name))) if name in _SETTERS:
            return True
        case ast.Assign([ast.Attribute(attr="grad" | "training")]):
            return True
    return False


class PauseGuard:
    """Notes the run's modes, gradients, buffers and random states, and puts them back at ``end``."""

    def __init__(self) -> None:
        self._modules = [module for module in living(nn.Module) if "training" in vars(module)]
        self._modes = [module.training for module in self._modules]
        self._loaders = [each for each in living(RankLoader) if "batch_sampler" in vars(each)]
        for loader in self._loaders:
            loader._begin_pause()
        weights = [p for each in self._modules for p in own_parameters(each).values() if _is_lasting(p)]
        parameters = {id(each): each for each in (*weights, *living(nn.Parameter))}
        self._gradients = [(p, _SavedValue(p.grad)) for p in parameters.values() if exact_copies.is_leaf(p)]
        self._places = [
            (owner, name, _SavedValue(getattr(owner, name, None)))
            for module in self._modules
            for adapter in adapters_for(module)
            for owner, name in adapter.between_steps(module)
        ]
        self._random = get_random_state()
        self._buffers = _saved_buffers(self._modules)
        layers = {id(child) for module in self._modules for child in children_of(module).values()}
        models = (each for each in self._modules if id(each) not in layers)
        with_buffers = [each for each in models if next(each.buffers(), None) is not None]
        self._weights = [(each, list(filter(_is_lasting, each.parameters()))) for each in with_buffers]
        self._checksums = [_checksums(own) for _, own in self._weights]
        self._loaded_buffers: _SavedBuffers = {}
        self._patches = contextlib.ExitStack()
        for loader in living(DataLoader):
            self._patches.enter_context(workers_set_aside(loader))
        self._patches.enter_context(after_load(self._note_load))

    def _note_load(self, module: nn.Module) -> None:
        """Note the buffers that a load has brought, before a later look moves them."""
        self._loaded_buffers |= _saved_buffers(list(module.modules()))

    @contextlib.contextmanager
    def runs_state(self) -> Iterator[None]:
        """Bring back the run's gradients and random states for a block, as for a checkpoint."""
        places = [
            (functools.partial(exact_copies.set_gradient, p), p.grad, saved) for p, saved in self._gradients
        ]
        places += [
            (functools.partial(setattr, owner, name), getattr(owner, name), saved)
            for owner, name, saved in self._places
            if hasattr(owner, name)
        ]
        visits = [_SavedValue(value) for _, value, _ in places]
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(set_random_state, get_random_state())
            set_random_state(self._random)
            for (put, _, runs), own in zip(places, visits, strict=True):
                afterwards.callback(lambda put=put, own=own: put(own.value()))  # type: ignore[misc]
                put(runs.value())
            yield

    def end(self, *, keep: bool) -> None:
        self._patches.close()
        for loader in self._loaders:
            loader._end_pause(keep=keep)
        for module in self._modules:
            for adapter in adapters_for(module):
                adapter.reshard(module)
        for owner, name, saved in self._places:
            value = getattr(owner, name, None)
            is_gradient = isinstance(value, torch.Tensor) or saved.is_tensor
            if not (keep and is_gradient) and ((value := saved.value()) is not None or hasattr(owner, name)):
                setattr(owner, name, value)
        if keep:
            return
        set_random_state(self._random)
        for module, training in zip(self._modules, self._modes, strict=True):
            vars(module)["training"] = training
        for parameter, saved in self._gradients:
            exact_copies.set_gradient(parameter, saved.value())
        self._put_buffers_back()

    def _put_buffers_back(self) -> None:
        """Weights that have changed keep their buffers. Those that an EMA swapped out and back do not."""
        changed = {
            id(each)
            for (model, weights), then in zip(self._weights, self._checksums, strict=True)
            if _checksums(weights) != then
            for each in model.modules()
        }
        for (key, name), (module, saved) in self._buffers.items():
            if key not in changed:
                own_buffers(module)[name] = saved.value()
            elif (key, name) in self._loaded_buffers:
                own_buffers(module)[name] = self._loaded_buffers[key, name][1].value()


@contextlib.contextmanager
def default_modes(device: torch.device) -> Iterator[None]:
    """Turn gradients on and autocast off for a visit, whichever block the run was paused in."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


class _SavedValue:
    """A value to put back later. A tensor's numbers wait on the host, to take no room on the GPU."""

    def __init__(self, value: Any) -> None:
        self._value, self._numbers, self.is_tensor = value, None, isinstance(value, torch.Tensor)
        if isinstance(value, torch.Tensor) and exact_copies.has_numbers(local := to_local(value)):
            self._numbers = local.detach().to("cpu", copy=True)

    def value(self) -> Any:
        if self._numbers is not None:
            local = to_local(self._value).data
            fits = local.shape == self._numbers.shape and exact_copies.has_numbers(local)
            if fits and not torch.equal(local.cpu(), self._numbers):  # copy_ fails on expanded tensors
                with torch.inference_mode(local.is_inference()):
                    local.copy_(self._numbers)
        return self._value


def _is_lasting(parameter: Any) -> bool:
    return parameter is not None and not nn.parameter.is_lazy(parameter)


_SavedBuffers = dict[tuple[int, str], tuple[nn.Module, _SavedValue]]
"""By their module's id and their name."""


def _saved_buffers(modules: list[nn.Module]) -> _SavedBuffers:
    return {
        (id(each), name): (each, _SavedValue(own))
        for each in modules
        for name, own in own_buffers(each).items()
    }


def _checksums(weights: list[nn.Parameter]) -> list[object]:
    return [fingerprint(each, threads=True) for each in weights]


def _say(text: str) -> None:
    print(f"nbkit: {text}", file=sys.stderr)
