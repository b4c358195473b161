"""Seeing a model through whatever wraps or shards it, by asking the adapters."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from nbkit._torch.modules import COMPILED_CHILD, RECOMPUTED_CHILD
from nbkit.parallel.adapter import adapters_for, all_adapters, claimants


class OwnStages(nn.ModuleDict):
    """The several stages of a pipeline that one rank runs, by their places."""


def _inner_name(module: object) -> str | None:
    for adapter in adapters_for(module) if isinstance(module, nn.Module) else ():
        if name := adapter.wrapped_child(module):
            return name
    return None


def _modules(model: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch module, not {model!r:.80}.")
    return model.modules()


def unwrap(model: nn.Module) -> nn.Module:
    """Find the model inside any DDP, ``torch.compile`` and checkpoint wrappers.

    Args:
        model: The model, wrapped or not.

    Returns:
        The innermost module. A model that was sharded in place is returned as it is.

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> unwrap(nn.DataParallel(model)) is model
        True
    """
    _modules(model)
    while name := _inner_name(model):
        model = getattr(model, name)
    return model


def clean_name(model: nn.Module, name: str) -> str:
    """A parameter's or state-dict entry's name without wrappers. A user's own ``module`` attribute stays."""
    kept = []
    owner: object = model
    for part in name.split("."):
        # A checkpoint wrapper leaves its own part out of state-dict keys, and so hides those below it.
        if part not in (COMPILED_CHILD, RECOMPUTED_CHILD) and part != _inner_name(owner):
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def is_spread(module: nn.Module) -> bool:
    """Whether this very module is replicated or sharded by anything that has an adapter."""
    return bool(claimants(module))


def is_sharded(module: nn.Module) -> bool:
    """Whether this very module was made to gather its weights for each pass, as ``fully_shard`` does."""
    return any(adapter.gathers for adapter in claimants(module))


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class before sharding replaced it."""
    adapters = adapters_for(module)
    return next(cls for cls in type(module).__mro__ if not any(adapter.made(cls) for adapter in adapters))


def reshard(model: nn.Module) -> None:
    """Make a model show its real parameters: a forward pass leaves temporary whole copies in their place."""
    for module in _modules(model):
        for adapter in adapters_for(module):
            adapter.reshard(module)


def abandon_pass(model: nn.Module) -> None:
    """Have a model forget a forward pass that raised. Until then, a sharded one refuses to reshard."""
    for module in _modules(model):
        for adapter in adapters_for(module):
            adapter.abandon_pass(module)


def readable(model: nn.Module) -> nn.Module:
    """The model, or one over the same memory in which flattened parameters have their names and shapes.

    It makes no collective, and is for reading and writing weights, not for running.
    """
    for adapter in all_adapters():
        model = adapter.readable(model)
    return model


def named_parameters(model: nn.Module, *, remove_duplicate: bool = True) -> dict[str, Any]:
    """A model's real parameters, sharded or not, under the names that the plain model gives them."""
    reshard(model)
    model = readable(model)
    named = model.named_parameters(remove_duplicate=remove_duplicate)
    return {clean_name(model, name): parameter for name, parameter in named}


def is_piece(tensor: Any) -> bool:
    """Whether this is one rank's shard, although it looks like a whole tensor."""
    return any(adapter.is_piece(tensor) for adapter in adapters_for(tensor))


def as_module(value: Any) -> Any:
    """This rank's part of a pipeline as one module. Any other value is returned as it is."""
    for adapter in adapters_for(value):
        if len(stages := adapter.stages(value)) == 1:
            return next(iter(stages.values()))
        if stages:
            return OwnStages({str(index): module for index, module in stages.items()})
    return value


def stages_in(model: nn.Module, stages: list[tuple[int, nn.Module]]) -> dict[str, int]:
    """Which of a model's modules are among these stages: the prefix of their keys, and their place."""
    places = {id(unwrap(module)): index for index, module in stages}
    return {
        clean_name(model, f"{name}." if name else ""): places[id(module)]
        for name, module in (model.named_modules() if places else ())
        if id(module) in places
    }


def all_stages() -> list[tuple[int, nn.Module]]:
    """Every module that this rank runs as a stage of some pipeline, with its place."""
    return [stage for adapter in all_adapters() for stage in adapter.all_stages()]
