"""After a fault: resetting a rank's models, and listing what must agree with the other ranks."""

import gc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from nbkit._torch.c10d import members
from nbkit._torch.optimizers import steps_at_this_scale
from nbkit.distributed.loader import RankLoader
from nbkit.parallel.adapter import all_adapters
from nbkit.parallel.heap import Heap, loaded_class
from nbkit.parallel.unknown import outermost_without_adapter
from nbkit.tensors.dtypes import is_dtensor


@dataclass
class Inventory:
    """What one rank holds that must agree with the other ranks."""

    spoiled: bool = False
    """An optimizer step ran on the output of an aborted collective."""
    kinds: set[str] = field(default_factory=set)
    """The labels of the adapters that found a model."""
    split: bool = False
    """Whether ranks hold different parts of any model."""
    replicas: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)
    """For each that is replicated: its name, the ranks that hold it, and a checksum of its weights."""
    doubts: set[str] = field(default_factory=set)
    """Each object that may still be in the middle of a step, and why."""
    positions: dict[str, list[str]] = field(default_factory=dict)
    """By name, how far each object of that name has come."""


def take_inventory(names: Mapping[str, Any], *, reset: bool, spoiled: bool) -> Inventory:
    """It covers every object in the process, wherever it is held. ``reset`` forgets a step cut short."""
    gc.collect()  # objects that are already garbage differ from rank to rank
    heap, found = Heap(), Inventory(spoiled)
    known_as = {id(value): f"`{name}`" for name, value in names.items()}
    models = [(adapter, value) for adapter in all_adapters() if adapter.label for value in adapter.find(heap)]
    for adapter, value in models:
        name = known_as.get(id(value), f"a {adapter.label} model")
        try:
            if reset:
                adapter.reset(value)
        except Exception as error:  # the other models can still be saved
            found.doubts.add(f"{name}, which could not be reset ({str(error).rstrip('.')})")
            continue
        found.kinds.add(adapter.label)
        found.split |= adapter.splits
        if replicated := adapter.replicated(value):
            found.replicas.append((name, members(replicated[0]), _checksum(replicated[1])))
    if reset and models:
        for accelerator in heap.instances(loaded_class("accelerate.accelerator", "Accelerator")):
            accelerator.step = 0  # it counts the gradients accumulated, which are now none
    for stranger in outermost_without_adapter(heap) if reset else ():
        name = f"{known_as[id(stranger)]}, " if id(stranger) in known_as else ""
        found.doubts.add(f"{name}a {type(stranger).__name__}, for which it has no adapter")
    # Without a shared model, each rank may well be on a run of its own.
    kinds = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
    for each in heap.instances(RankLoader, *kinds, loaded_class("nbkit.training.ema", "EMA")):
        if (models or not isinstance(each, torch.optim.Optimizer)) and (position := _position(each)):
            label = known_as.get(id(each), f"One {type(each).__name__}")
            found.positions[label] = sorted([*found.positions.get(label, ()), position])
    return found


def _position(value: Any) -> str | None:
    try:
        if isinstance(value, RankLoader):
            return f"epoch {value.batch_sampler.epoch}" if value.batch_sampler.shuffle else None
        if isinstance(value, torch.optim.Optimizer):
            return f"lr {[float(group['lr']) for group in value.param_groups][:4]}"
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return f"step {value.last_epoch}"
        if isinstance(value, torch.amp.GradScaler):
            return f"scale {value.state_dict()['scale']:g} for {steps_at_this_scale(value)} steps"
        return f"{value.updates} updates"
    except (AttributeError, KeyError, TypeError):  # half made, switched off, or of an unusual subclass
        return None


def _checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Exact: sums of their bits. On the host and in small pieces, since memory may just have run out."""
    sums = []
    for tensor in tensors:
        if not is_dtensor(tensor):
            data = tensor.detach().cpu().reshape(-1)
            bits = data.view({1: torch.int8, 2: torch.int16}.get(data.element_size(), torch.int32))
            sums += [int(chunk.sum(dtype=torch.int64)) for chunk in bits.split(1 << 20)]
    return hash(tuple(sums))
