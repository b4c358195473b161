"""After a fault: resetting a rank's models, and listing what must agree with the other ranks."""

import gc
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbkit._torch import c10d, wrappers
from nbkit._torch.wrappers import loaded_class
from nbkit.distributed.loader import RankLoader
from nbkit.group.protocol.inventory import Inventory
from nbkit.tensors.dtypes import is_dtensor


def take_inventory(names: dict[str, Any], *, reset: bool, spoiled: bool) -> Inventory:
    """It covers every object in the process, wherever it is held. ``reset`` forgets a step cut short."""
    gc.collect()  # objects that are already garbage differ from rank to rank
    objects = gc.get_objects()

    def all_of(*kinds: Any) -> list[Any]:
        wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
        return [each for each in objects if type(each) in wanted]

    models = all_of(*wrappers.wrapper_types())
    if reset and models:
        for model in models:
            wrappers.reset(model)
        for accelerator in all_of(loaded_class("accelerate.accelerator", "Accelerator")):
            accelerator.step = 0  # it counts the gradients accumulated, which are now none
    known_as = {id(value): f"`{name}`" for name, value in names.items()}
    replicas = [
        (known_as.get(id(model), "a DDP model"), c10d.members(model.process_group), _checksum(model))
        for model in models
        if isinstance(model, DistributedDataParallel) and hasattr(model, "reducer")
    ]
    # Without a shared model, each rank may well be on a run of its own.
    kinds = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
    positions: dict[tuple[str, str], list[str]] = {}
    for each in all_of(RankLoader, *kinds, loaded_class("nbkit.training.ema", "EMA")):
        if (models or not isinstance(each, torch.optim.Optimizer)) and (found := _position(each)):
            label = known_as.get(id(each), f"One {type(each).__name__}"), found[1]
            positions.setdefault(label, []).append(found[0])
    sharded = any(not isinstance(model, DistributedDataParallel) for model in models)
    return Inventory(replicas, sharded, {label: sorted(at) for label, at in positions.items()}, spoiled)


def _position(value: Any) -> tuple[str, str] | None:
    try:
        if isinstance(value, RankLoader):
            plan = value.batch_sampler
            return (f"epoch {plan.epoch}", "Call its set_epoch on all.") if plan.shuffle else None
        if isinstance(value, torch.optim.Optimizer):
            return f"lr {[float(group['lr']) for group in value.param_groups][:4]}", "Give all the same rate."
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return f"step {value.last_epoch}", "Step those that are behind."
        if isinstance(value, torch.amp.GradScaler):
            state = value.state_dict()
            return (
                f"scale {state['scale']:g} for {state['_growth_tracker']} steps",
                "Load one's state_dict() on all.",
            )
        return f"{value.updates} updates", "Update those that are behind."
    except (AttributeError, KeyError, TypeError):  # half made, switched off, or of an unusual subclass
        return None


def _checksum(model: torch.nn.Module) -> int:
    """Exact, and computed where the weights are: sums of their bits."""
    sums = []
    for parameter in model.parameters():
        if not is_dtensor(parameter):
            data = parameter.detach().reshape(-1)
            bits = data.view({1: torch.int8, 2: torch.int16}.get(data.element_size(), torch.int32))
            sums += [int(chunk.sum(dtype=torch.int64)) for chunk in bits.split(1 << 24)]
    return hash(tuple(sums))
