"""Having a step happen on all ranks or on none, and dropping what an unfinished one has left."""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbkit._torch.c10d import members
from nbkit._torch.optimizers import is_in_backward, unfinished_steps
from nbkit.distributed.collectives import group_size, wire_device
from nbkit.parallel.adapter import all_adapters
from nbkit.parallel.heap import Heap

_voters: "weakref.WeakKeyDictionary[torch.optim.Optimizer, list[Any]]" = weakref.WeakKeyDictionary()
_peers: "weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]]" = weakref.WeakKeyDictionary()


def watch_steps(on_accumulating: Callable[[], None]) -> None:
    """For a new rank. It calls back whenever gradients begin to pile up, which no collective would show."""
    register_optimizer_step_pre_hook(_before_step)
    for adapter in all_adapters():
        adapter.watch(on_accumulating)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or is_in_backward():
        return
    if (groups := _voters.get(optimizer)) is None:
        groups = _voters[optimizer] = [group for each in all_adapters() for group in each.voters(optimizer)]
    for group in groups:
        vote(group)


def step_peers(optimizer: torch.optim.Optimizer) -> set[int]:
    """The ranks that must be ready before this one steps. A model of its own has none."""
    if (peers := _peers.get(optimizer)) is None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        groups = {members(group) for each in all_adapters() for group in each.sharers(parameters)}
        # Over two dimensions of a mesh, the peers of a peer count too.
        peers = _peers[optimizer] = set(range(dist.get_world_size()) if len(groups) > 1 else chain(*groups))
    return peers


def forget_peers() -> None:
    """Call it when parameters that an optimizer may already hold come to be shared."""
    _peers.clear()


def vote(group: Any) -> None:
    """Wait for all members. Unlike a barrier, on a GPU it holds up only the stream."""
    if group_size(group) > 1:
        dist.all_reduce(torch.zeros(1, device=wire_device(torch.device("cpu"), group)), group=group)


def drop_scaler_steps() -> bool:
    """Have each GradScaler forget a step that was cut short, and say whether any had one.

    Otherwise it takes the next gradients for unscaled, and applies them 65,536 times too large.
    """
    heap = Heap()
    pending = list(filter(None, map(unfinished_steps, heap.instances(torch.amp.GradScaler))))
    for each in heap.instances(torch.optim.Optimizer):
        if any(id(each) in steps for steps in pending):
            each.zero_grad()  # nothing would tell later which of them are still scaled
            vars(each).pop("grad_scale", None)
            vars(each).pop("found_inf", None)
    for steps in pending:
        steps.clear()
    return bool(pending)
