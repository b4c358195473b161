"""Making the ranks' training objects like one rank's, after a fault has left them apart."""

import functools
import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbkit._torch.c10d import members
from nbkit._torch.instances import living
from nbkit.distributed.loader import RankLoader
from nbkit.parallel.adapter import claimants
from nbkit.parallel.baseline import Field, copy_values
from nbkit.parallel.optimizers import parameters_in, settings_of
from nbkit.parallel.state import State, names_by_id, shared_modes, spread_objects, training_objects
from nbkit.tensors import to
from nbkit.tensors.dtypes import is_dtensor


class _Key(NamedTuple):
    """What matches an object with its counterparts on other ranks."""

    name: str
    ranks: tuple[int, ...]
    shapes: str


_Copy = Callable[[int], None]
"""A collective, given the rank to copy from."""


def align(variables: MutableMapping[str, Any], source: int, fields: Collection[Field]) -> list[str]:
    """Copy rank ``source``'s training state to all ranks. Returns the names of what it had to leave alone."""
    gc.collect()
    copy_values(variables, fields, source)
    found = list(_copies(names_by_id(variables)))
    counts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(counts, Counter(key for key, copy in found if copy))
    left = set()
    for key, copy in sorted(found, key=lambda each: each[0]):
        if copy and all(counts[rank][key] == 1 for rank in key.ranks):
            copy(source if source in key.ranks else key.ranks[0])
        else:
            left.add(key.name)
    return sorted(left)


def _copies(names: Mapping[int, str]) -> Iterator[tuple[_Key, _Copy | None]]:
    """Each object that must be equal on several ranks, and how to copy it, if that is possible."""

    def key(value: Any, group: Any = None, tensors: Any = ()) -> _Key:
        name = names.get(id(value), f"an unnamed {type(value).__name__}")
        return _Key(name, members(group or dist.group.WORLD), str([each.shape for each in tensors]))

    models, group_of = spread_objects(), dict[int, Any]()
    for adapter, value in models:
        if replicated := adapter.replicated(value):
            group, tensors = replicated[0], [each for each in replicated[1] if not is_dtensor(each)]
            group_of |= dict.fromkeys(map(id, tensors), group)
            yield key(value, group, tensors), functools.partial(_broadcast_tensors, tensors, group)
    for mode in shared_modes():
        yield key(mode.value)._replace(shapes="mode"), functools.partial(_broadcast_state, mode, None)
    is_split = any(adapter.splits for adapter, _ in models)
    wrapped = {
        id(part) for each in living(torch.optim.Optimizer) if claimants(each) for part in vars(each).values()
    }
    for state in training_objects():
        value, copy = state.value, functools.partial(_broadcast_state, state, None)
        if state.kind == "average":
            yield key(value), None if is_split else copy
        elif state.kind in ("scheduler", "scaler"):
            yield key(value), copy
        elif isinstance(value, RankLoader):
            yield key(value), functools.partial(_broadcast_state, _LoaderPlace(value), None)
        elif state.kind == "optimizer" and id(value) not in wrapped and (parameters := parameters_in(value)):
            groups = {group_of.get(id(parameter)) for parameter in parameters}
            if len(groups) == 1 and (group := groups.pop()) and not claimants(value):
                yield key(value, group, parameters), functools.partial(_broadcast_state, state, group)
            else:  # its moments are this rank's own
                yield key(value), functools.partial(_broadcast_state, _OptimizerSettings(value), None)


def _broadcast_tensors(tensors: list[torch.Tensor], group: Any, source: int) -> None:
    for tensor in tensors:
        dist.broadcast(dense := tensor.detach().contiguous(), source, group)
        tensor.detach().copy_(dense)


def _broadcast_state(state: State, group: Any, source: int) -> None:
    with torch.no_grad():
        box = [to(state.read(), "cpu") if dist.get_rank() == source else None]
    dist.broadcast_object_list(box, source, group)
    if dist.get_rank() != source:
        state.write(box[0])


class _LoaderPlace(State):
    """A loader's exact place. With its ``state_dict``, the other ranks would finish an abandoned pass."""

    def read(self) -> Any:
        return self.value._bookmark()

    def write(self, state: Any) -> None:
        self.value._go_to(state)


class _OptimizerSettings(State):
    """Only an optimizer's learning rates and other settings."""

    def read(self) -> list[dict[str, Any]]:
        return list(map(settings_of, self.value.param_groups))

    def write(self, state: list[dict[str, Any]]) -> None:
        for group, settings in zip(self.value.param_groups, state, strict=False):
            group.update(settings)
