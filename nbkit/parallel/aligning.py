"""Making the ranks' training objects like one rank's, after a fault has left them apart."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbkit._torch.c10d import members
from nbkit.distributed.loader import RankLoader
from nbkit.parallel.adapter import all_adapters, claimants
from nbkit.parallel.heap import Heap, loaded_class
from nbkit.parallel.optimizers import settings_of
from nbkit.tensors import to
from nbkit.tensors.dtypes import is_dtensor


class _Key(NamedTuple):
    """What an object has in common with its fellows on other ranks."""

    name: str
    ranks: tuple[int, ...]
    shapes: str


_Copy = Callable[[int], None]
"""A collective, given the rank to copy from."""


def align(names: Mapping[str, Any], source: int) -> list[str]:
    """A collective. Returns the names of the objects that it had to leave as they were."""
    gc.collect()
    found = list(_objects(Heap(), {id(value): f"`{name}`" for name, value in names.items()}))
    counts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(counts, Counter(key for key, copy in found if copy))
    left = set()
    for key, copy in sorted(found, key=lambda each: each[0]):
        if copy and all(counts[rank][key] == 1 for rank in key.ranks):
            copy(source if source in key.ranks else key.ranks[0])
        else:
            left.add(key.name)
    return sorted(left)


def _objects(heap: Heap, known_as: Mapping[int, str]) -> Iterator[tuple[_Key, _Copy | None]]:
    def key(value: Any, group: Any = None, tensors: Any = ()) -> _Key:
        name = known_as.get(id(value), f"an unnamed {type(value).__name__}")
        return _Key(name, members(group or dist.group.WORLD), str([each.shape for each in tensors]))

    models = [(adapter, value) for adapter in all_adapters() if adapter.label for value in adapter.find(heap)]
    group_of: dict[int, Any] = {}
    for adapter, value in models:
        if replicated := adapter.replicated(value):
            group, tensors = replicated[0], [each for each in replicated[1] if not is_dtensor(each)]
            group_of |= dict.fromkeys(map(id, tensors), group)
            yield key(value, group, tensors), _broadcasting(tensors, group)
    optimizers = heap.instances(torch.optim.Optimizer)
    inner = {id(part) for each in optimizers if claimants(each) for part in vars(each).values()}
    for optimizer in (each for each in optimizers if id(each) not in inner and "param_groups" in vars(each)):
        parameters = [parameter for each in optimizer.param_groups for parameter in each["params"]]
        groups = {group_of.get(id(parameter)) for parameter in parameters}
        if len(groups) == 1 and (group := groups.pop()) and not claimants(optimizer):
            yield key(optimizer, group, parameters), _loading(optimizer, group)
        else:  # its state is this rank's own
            yield key(optimizer), _loading(_Settings(optimizer))
    for value in heap.instances(RankLoader, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler):
        yield key(value), _loading(value)
    is_split = any(adapter.splits for adapter, _ in models)
    for value in heap.instances(loaded_class("nbkit.training.ema", "EMA")):
        yield key(value), None if is_split else _loading(value)


def _broadcasting(tensors: list[torch.Tensor], group: Any) -> _Copy:
    def copy(source: int) -> None:
        for tensor in tensors:
            dist.broadcast(dense := tensor.detach().contiguous(), source, group)
            tensor.detach().copy_(dense)

    return copy


def _loading(value: Any, group: Any = None) -> _Copy:
    def copy(source: int) -> None:
        box = [to(value.state_dict(), "cpu") if dist.get_rank() == source else None]
        dist.broadcast_object_list(box, source, group)
        if dist.get_rank() != source:
            value.load_state_dict(box[0])

    return copy


class _Settings:
    """An optimizer's learning rates and the like."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._groups = optimizer.param_groups

    def state_dict(self) -> list[dict[str, Any]]:
        return list(map(settings_of, self._groups))

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for group, settings in zip(self._groups, state, strict=False):
            group.update(settings)
