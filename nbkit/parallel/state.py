"""Training state: which objects on a rank are being trained, and how to name, read and write each one.

``training_objects`` lists the living models, optimizers, schedulers, scalers, averages and loaders, whatever
holds them. ``state_of`` gives the ``State`` of one, which sees through wrappers and shards by asking the
adapters. Repair and ``align`` use both. Checkpoints, weights files and snapshots use the ``State`` classes.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from nbkit._torch import instances
from nbkit._torch.instances import living, loaded_class
from nbkit._torch.loaders import track_iterators, without_workers
from nbkit._torch.modules import children_of, is_parametrized_class
from nbkit._torch.optimizers import steps_at_this_scale
from nbkit._torch.tensors import copy_versions
from nbkit.distributed.loader import RankLoader
from nbkit.parallel.adapter import Adapter, adapters_for, all_adapters, view_of
from nbkit.parallel.models import all_stages, as_module, clean_name, readable, reshard
from nbkit.parallel.open_steps import watch_steps

_TORCH_CLASSES = nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, DataLoader
_EMA = "nbkit.training.ema", "EMA"


class State:
    """The state of one object. This class serves any object with ``state_dict`` and ``load_state_dict``."""

    kind: ClassVar[str] = "object"

    def __init__(self, value: Any) -> None:
        self.value = value

    def read(self) -> Any:
        """This rank's part of the state, which may share the object's memory. It makes no collective."""
        return self.value.state_dict()

    def write(self, state: Any) -> None:
        """Put a state that ``read`` gave into the living object. It makes no collective."""
        self.value.load_state_dict(state)

    def position(self) -> str | None:
        """How far the object has come, in words that must be the same on all ranks, or None."""
        return None

    def snapshot_attributes(self) -> dict[str, Any] | None:
        """The attributes that a snapshot keeps, or None if the object's own way of pickling is exact."""
        return dict(vars(self.value)) if hasattr(type(self.value), "_after_restore") else None


class ModelState(State):
    """A model's own tensors, sharded or not, under the keys that the plain model gives them."""

    kind = "model"

    def read(self) -> dict[str, Any]:
        reshard(model := as_module(self.value))
        plain, state = readable(model), {}
        for key, value in plain.state_dict(keep_vars=True).items():
            if (clean := clean_name(plain, key)) in state:
                raise ValueError(f"Without its wrappers, the model would have two entries called {clean!r}.")
            state[clean] = value
        return state

    def write(self, state: Mapping[str, Any]) -> None:
        plain = readable(as_module(self.value))
        template = plain.state_dict()
        wrapped = OrderedDict((key, state[clean_name(plain, key)]) for key in template)
        plain.load_state_dict(copy_versions(template, wrapped))

    def snapshot_attributes(self) -> dict[str, Any] | None:
        module, cls, attributes = self.value, type(self.value), None
        if not issubclass(cls, nn.Module):
            return None
        if cls.__reduce__ is object.__reduce__:
            customized = (base for base in cls.__mro__ if "__getstate__" in vars(base))
            if next(base for base in customized if not is_parametrized_class(base)) is nn.Module:
                attributes = dict(vars(module))
        for adapter in adapters_for(module):
            before = vars(module) if attributes is None else attributes
            if (after := adapter.kept_state(module, before)) is not before:
                attributes = after
        return attributes


class ModeState(State):
    """Which of a model's layers are in train mode."""

    def read(self) -> list[bool]:
        return [each.training for each in self.value.modules()]

    def write(self, state: list[bool]) -> None:
        if len(state) != len(self.read()):  # another stage of a pipeline
            self.value.train(state[0])
            return
        for module, mode in zip(self.value.modules(), state, strict=True):
            module.training = mode

    def position(self) -> str:
        if not self.value.training:
            return "eval mode"
        return "train mode" if all(self.read()) or all_stages() else "eval mode in some layers"


class AveragedModelState(ModelState):
    """torch's ``AveragedModel``, which is a module that counts its updates."""

    kind = "average"

    def position(self) -> str:
        return f"{int(self.value.n_averaged)} updates"


class EMAState(State):
    """nbkit's ``EMA``."""

    kind = "average"

    def position(self) -> str:
        return f"{self.value.updates} updates"


class OptimizerState(State):
    """An optimizer's state, as one process would have it."""

    kind = "optimizer"

    def read(self) -> Any:
        return view_of(self.value).state_dict()  # torch's get_state_dict would step a new optimizer

    def write(self, state: Any) -> None:
        view_of(self.value).load_state_dict(state)

    def position(self) -> str:
        return f"lr {[float(group['lr']) for group in self.value.param_groups][:4]}"

    def snapshot_attributes(self) -> dict[str, Any]:
        return dict(vars(self.value))

    def own_step_count(self) -> int | None:
        """The steps that the optimizer itself has counted, which include those from before a checkpoint."""
        with contextlib.suppress(Exception):  # not every optimizer counts
            return int(next(iter(vars(self.value)["state"].values()))["step"])
        return None


class SchedulerState(State):
    """A learning-rate scheduler."""

    kind = "scheduler"

    def position(self) -> str:
        return f"step {self.value.last_epoch}"


class ScalerState(State):
    """A ``GradScaler``."""

    kind = "scaler"

    def position(self) -> str:
        return f"scale {self.read()['scale']:g} for {steps_at_this_scale(self.value)} steps"

    def snapshot_attributes(self) -> dict[str, Any]:
        return dict(vars(self.value))


class LoaderState(State):
    """A ``DataLoader``. Only some have a state, and only ``data_loader``'s position is compared."""

    kind = "loader"

    def position(self) -> str | None:
        is_training = isinstance(self.value, RankLoader) and self.value.batch_sampler.shuffle
        return f"epoch {self.value._next_epoch()}" if is_training else None

    def snapshot_attributes(self) -> dict[str, Any]:
        loader = self.value
        return loader._resumable_attributes() if isinstance(loader, RankLoader) else without_workers(loader)


class GeneratorState(State):
    """A ``torch.Generator``."""

    kind = "generator"

    def read(self) -> Any:
        return self.value.get_state()

    def write(self, state: Any) -> None:
        self.value.set_state(state)


_STATES: dict[Any, type[State]] = {
    AveragedModel: AveragedModelState,
    nn.Module: ModelState,
    Optimizer: OptimizerState,
    LRScheduler: SchedulerState,
    torch.amp.GradScaler: ScalerState,
    DataLoader: LoaderState,
    torch.Generator: GeneratorState,
}


def state_of(value: Any) -> State:
    """The way to an object's state, chosen by its class. A pipeline's schedule or stage counts as a model."""
    cls = type(value)  # isinstance would run the code of a proxy
    for base in cls.__mro__:
        if base in _STATES:
            return _STATES[base](value)
    if issubclass(cls, loaded_class(*_EMA)):
        return EMAState(value)
    return State(value) if as_module(value) is value else ModelState(value)


def has_state(value: Any) -> bool:
    """Whether ``state_of(value)`` can be read and written."""
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return isinstance(state_of(value), ModelState | GeneratorState) or all(map(callable, methods))


def track_training_objects() -> None:
    """Register training objects as they are made. A new rank calls this before any of the user's code."""
    for cls in _TORCH_CLASSES:
        instances.track(cls)
    instances.track_when_imported(*_EMA)
    track_iterators()
    watch_steps()


def training_classes() -> tuple[type, ...]:
    """The classes of models, optimizers, schedulers, scalers, averages and loaders."""
    return *_TORCH_CLASSES, *filter(None, [loaded_class(*_EMA)])


def training_objects() -> list[State]:
    """Every living model, optimizer, scheduler, scaler, average and loader, but not a model's layers."""
    modules = living(nn.Module)
    layers = {id(child) for module in modules for child in children_of(module).values()}
    models = [each for each in modules if id(each) not in layers or issubclass(type(each), AveragedModel)]
    others = [each for cls in training_classes()[1:] for each in living(cls)]
    return list(map(state_of, [*models, *others]))


def spread_objects() -> list[tuple[Adapter, Any]]:
    """Every living object that is replicated or sharded, with the adapter for that."""
    return [(adapter, value) for adapter in all_adapters() if adapter.label for value in adapter.find()]


def shared_modes() -> list[ModeState]:
    """The modes of each outermost model that is replicated or sharded, in whole or in part."""
    shared = {id(each) for _, each in (*spread_objects(), *all_stages())}
    models = (
        each.value for each in training_objects() if each.kind == "model" and "training" in vars(each.value)
    )
    return [ModeState(each) for each in models if not shared.isdisjoint(map(id, each.modules()))]


def names_by_id(variables: Mapping[str, Any]) -> dict[int, str]:
    """What messages call the objects that variables hold, by the objects' ids."""
    return {id(value): f"`{name}`" for name, value in list(variables.items())}
