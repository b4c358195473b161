"""What a rank does while its run is paused: keeping the cells that visit it from changing it.

Sampling draws random numbers, switches to eval mode, moves a batch norm's statistics and may leave gradients.
A new seed is kept if nothing drew from it. Modes, gradients and buffers are kept if no model ran. Otherwise
they are all put back when the run goes on.
"""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from nbkit._torch import exact_copies
from nbkit._torch.compiler import DYNAMO
from nbkit._torch.instances import living
from nbkit._torch.loaders import workers_set_aside
from nbkit._torch.modules import own_buffers, own_parameters
from nbkit.distributed.loader import RankLoader
from nbkit.group.protocol import jobs
from nbkit.group.worker.rate_watch import RateWatch
from nbkit.parallel.adapter import adapters_for
from nbkit.runtime.seeds import get_random_state, set_random_state
from nbkit.tensors.checksum import fingerprint
from nbkit.tensors.dtypes import to_local

_SEEDERS = (
    (random, "seed setstate"),
    (np.random, "seed set_state"),
    (torch, "seed manual_seed set_rng_state"),
    (torch.random, "seed manual_seed set_rng_state"),
    (torch.cuda, "manual_seed manual_seed_all set_rng_state set_rng_state_all"),
)
_READERS = (
    (random, "getstate"),
    (np.random, "get_state"),
    (torch, "get_rng_state"),
    (torch.random, "get_rng_state"),
    (torch.cuda, "get_rng_state get_rng_state_all"),
)


class Visits:
    """The jobs that a rank does during one pause. One ``PauseGuard`` spans all of the user's."""

    def __init__(self, rate_watch: RateWatch) -> None:
        self._rate_watch = rate_watch
        self._guard: PauseGuard | None = None

    def before(self, job: jobs.Job) -> None:
        if isinstance(job, jobs.TakeSnapshot):
            return self.end()  # the snapshot must be of the run, without what a visit has left
        if self._guard is None:  # also for the repair after another rank's visit
            self._guard = PauseGuard()
            self._rate_watch.begin_pause()
        self._guard.failed |= isinstance(job, jobs.InspectState) and job.reset

    def end(self) -> None:
        guard, self._guard = self._guard, None
        if guard:
            guard.end()
            self._rate_watch.end_pause()


class PauseGuard:
    """Notes the run's modes, gradients, buffers and random states, and puts them back at ``end``."""

    def __init__(self) -> None:
        self.failed = False
        """A visit failed, so the repair may have dropped the gradients."""
        self._modules = [module for module in living(nn.Module) if "training" in vars(module)]
        self._modes = [module.training for module in self._modules]
        self._loaders = [(loader, loader._bookmark()) for loader in living(RankLoader)]
        self._own = [p for each in self._modules for p in own_parameters(each).values() if _is_lasting(p)]
        parameters = {id(each): each for each in (*self._own, *living(nn.Parameter))}
        self._gradients = [(p, _SavedValue(p.grad)) for p in parameters.values() if exact_copies.is_leaf(p)]
        self._places = [
            (owner, name, _SavedValue(getattr(owner, name, None)))
            for module in self._modules
            for adapter in adapters_for(module)
            for owner, name in adapter.between_steps(module)
        ]
        self._random, self._seeded = get_random_state(), b""
        self._seeded_when_read: dict[int, bytes] = {}  # by the hash of a generator's state
        self._ran = False
        self._checksums, self._first_buffers = _checksums(self._own), self._saved_buffers()
        self._buffers: list[tuple[nn.Module, str, _SavedValue]] = []
        self._weights: list[tuple[torch.Tensor, tuple[int, int]]] = []
        self._patches = contextlib.ExitStack()
        for loader in living(DataLoader):
            self._patches.enter_context(workers_set_aside(loader))
        for functions, noting in ((_SEEDERS, self._noting_seed), (_READERS, self._noting_read)):
            for owner, names in functions:
                for name in names.split():
                    self._patch(owner, name, noting(getattr(owner, name)))
        self._patch(nn.Module, "__call__", self._noting_run(nn.Module.__call__))

    def end(self) -> None:
        """Put back all that was not changed on purpose."""
        self._patches.close()
        if self._seeded == _random_fingerprint() != _random_fingerprint(self._random):
            _say("the random state")
        else:
            set_random_state(self._random)
        for loader, bookmark in self._loaders:
            loader._undo_passes(bookmark)
        if self._ran or self.failed:
            self._put_back()
        elif self._modes != [module.training for module in self._modules]:
            _say("the train or eval mode")

    def _put_back(self) -> None:
        for module, training in zip(self._modules, self._modes, strict=True):
            vars(module)["training"] = training
            for adapter in adapters_for(module):
                adapter.reshard(module)
        for parameter, saved in self._gradients:
            exact_copies.set_gradient(parameter, saved.value())
        for owner, name, saved in self._places:
            if (value := saved.value()) is not None or hasattr(owner, name):
                setattr(owner, name, value)
        # Weights that really changed keep their new buffers. Those that an EMA swapped out and back do not.
        if any(_versions(weight) != then for weight, then in self._weights):
            self._buffers = self._first_buffers if _checksums(self._own) == self._checksums else []
        for module, name, saved in self._buffers:
            own_buffers(module)[name] = saved.value()

    def _saved_buffers(self) -> list[tuple[nn.Module, str, "_SavedValue"]]:
        return [
            (each, name, _SavedValue(own))
            for each in self._modules
            for name, own in own_buffers(each).items()
        ]

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        self._patches.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    def _noting_seed(self, seed: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that seeds or sets a random state.

        Going back to a state that was read, as ``fork_rng`` and checkpointed layers do, sets nothing.
        """

        @functools.wraps(seed)
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = seed(*args, **kwargs)
            reads, self._seeded_when_read = self._seeded_when_read, {}  # ignore _random_fingerprint's reads
            earlier = reads.get(_hash(args[0])) if args and "state" in seed.__name__ else None
            self._seeded = _random_fingerprint() if earlier is None else earlier
            self._seeded_when_read = reads
            return result

        return noted

    def _noting_read(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def noted(*args: Any, **kwargs: Any) -> Any:
            state = read(*args, **kwargs)
            self._seeded_when_read[_hash(state)] = self._seeded
            return state

        return noted

    def _noting_run(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap ``Module.__call__`` to note the first call of any module. A global hook makes dynamo warn."""

        def noted(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            nn.Module.__call__ = call  # type: ignore[method-assign]
            self._ran = True
            self._buffers = self._saved_buffers()
            self._weights = [(p, _versions(p)) for p in self._own]
            return call(module, *args, **kwargs)

        return torch.compiler.disable(noted, recursive=False) if DYNAMO in sys.modules else noted


@contextlib.contextmanager
def default_modes(device: torch.device) -> Iterator[None]:
    """Turn gradients on and autocast off for a visit, whichever block the run was paused in."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


class _SavedValue:
    """A value to put back later. A tensor's numbers wait on the host, to take no room on the GPU."""

    def __init__(self, value: Any) -> None:
        self._value, self._numbers = value, None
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


def _versions(weight: torch.Tensor) -> tuple[int, int]:
    with torch.no_grad():
        return exact_copies.version(weight), exact_copies.version(to_local(weight))


def _checksums(weights: list[torch.Tensor]) -> list[object]:
    return [fingerprint(each, threads=True) for each in weights]


def _random_fingerprint(state: dict[str, Any] | None = None) -> bytes:
    state = state or get_random_state()
    return pickle.dumps(
        [each.tolist() if isinstance(each, torch.Tensor) else each for each in state.values()]
    )


def _hash(state: Any) -> int:
    """A hash of one generator's state, or of a list of them."""
    parts = state if isinstance(state, list | tuple) else [state]
    return hash(str([each.tolist() if hasattr(each, "tolist") else each for each in parts]))


def _say(what: str) -> None:
    print(f"nbkit: the run goes on with {what} that was set while it was paused.", file=sys.stderr)
