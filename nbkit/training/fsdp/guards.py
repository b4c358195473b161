"""Catching optimizers that would train a sharded model wrongly."""

import functools
import warnings
import weakref

import torch
from torch import nn
from torch.optim import Optimizer

from nbkit.distributed.step_hooks import Stage, Step, on_step
from nbkit.tensors.dtypes import is_dtensor
from nbkit.tensors.shards import shard_groups
from nbkit.training.fsdp.runtime import FSDPRuntime

_models: "weakref.WeakSet[FSDPRuntime]" = weakref.WeakSet()
# How many parameters each optimizer had when it was last checked.
_checked: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()

_DIFFERENT_ON_SHARDS = {
    "LBFGS": "LBFGS decides from the loss that its closure returns, so return the mean over all ranks, from "
    "nbkit.all_reduce_mean, or they will take different steps. It also fails on shards of unequal size.",
    "Muon": "Muon orthogonalises in bf16, and on shards it rounds each rank's part apart, so its steps "
    "differ from one process's. strategy='ddp' keeps them the same.",
}


def guard(passes: FSDPRuntime) -> None:
    """Watch over a model for as long as it lives."""
    _install()
    _models.add(passes)


@functools.cache
def _install() -> None:
    on_step(Stage.CHECK, _check_optimizer)
    on_step(Stage.AFTER_UPDATE, _release_stale_weights)


def _parameters(optimizer: Optimizer) -> dict[int, torch.Tensor]:
    return {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}


def _check_optimizer(step: Step) -> None:
    optimizer = step.optimizer
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if _checked.get(optimizer) != count:
        held = _parameters(optimizer)
        for passes in _models:
            _refuse_strays(passes, held)
        ours = {id(shard) for passes in _models for weights in passes.weights for shard in weights.shards}
        if shards := [held[key] for key in held.keys() & ours]:
            _judge_kind(optimizer, shards)
        _checked[optimizer] = count


def _release_stale_weights(step: Step) -> None:
    """Free the gathered weights that a forward pass without a backward has left, which are now stale."""
    whole = [each for passes in _models if not passes.running for each in passes.weights if each.is_whole]
    held = _parameters(step.optimizer) if whole else {}
    for weights in whole:
        if any(id(shard) in held for shard in weights.shards):
            weights.release()


def _refuse_strays(passes: FSDPRuntime, held: dict[int, torch.Tensor]) -> None:
    if any(id(whole) in held for weights in passes.weights for whole in weights.wholes):
        raise RuntimeError(
            "This optimizer was made between a forward pass and its backward, when a sharded model shows "
            "temporary copies of its parameters, so it would not train them. Call model.reshard() first, or "
            "run that forward under torch.no_grad(), and make the optimizer again."
        )
    model = passes.units[0].module
    replicas = [part for part in model.modules() if isinstance(part, nn.parallel.DistributedDataParallel)]
    synced = {id(parameter) for part in replicas for parameter in part.parameters()}
    for name, parameter in model.named_parameters() if passes.ranks > 1 else ():
        if id(parameter) in held and id(parameter) not in synced and not is_dtensor(parameter):
            raise RuntimeError(
                f"{name} was added to the model after wrap_fsdp, so each rank would train a copy of its own. "
                "Add layers and adapters, such as peft's, before wrapping."
            )


def _judge_kind(optimizer: Optimizer, shards: list[torch.Tensor]) -> None:
    # By name, since other libraries have classes of their own for the same methods.
    kinds = {base.__name__ for base in type(optimizer).__mro__}
    split = any(map(shard_groups, shards))
    if split and any("adafactor" in kind.lower() for kind in kinds):
        raise RuntimeError(
            f"{type(optimizer).__name__} keeps statistics over whole rows and columns, which it cannot take "
            "from shards. Use AdamW, or DistributedDataParallel in place of wrap_fsdp."
        )
    for kind, warning in _DIFFERENT_ON_SHARDS.items():
        if kind in kinds and (split or kind == "LBFGS"):
            warnings.warn(warning, stacklevel=6)
