"""Seeing through DDP, FSDP, ``torch.compile`` and activation-checkpoint wrappers."""

import sys

from torch import nn

from nbkit._torch.compiler import WRAPPED_MODULE_ATTRIBUTES, wrapped_child


def _inner_name(module: object) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return wrapped_child(module) if isinstance(module, nn.Module) else None


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DDP, ``torch.compile`` and checkpoint wrappers. A sharded model is its own.

    >>> model = nn.Linear(2, 2)
    >>> unwrap(nn.DataParallel(model)) is model
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch module, not {model!r:.80}.")
    while name := _inner_name(model):
        model = getattr(model, name)
    return model


def clean_name(model: nn.Module, name: str) -> str:
    """A parameter's or state-dict entry's name without wrappers. A user's own ``module`` attribute stays."""
    kept = []
    owner: object = model
    for part in name.split("."):
        if part not in WRAPPED_MODULE_ATTRIBUTES and not (part == "module" and _inner_name(owner) == part):
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def is_sharded(module: nn.Module) -> bool:
    """Whether ``fully_shard`` was applied to this very module. Imports nothing."""
    fsdp_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return fsdp_module is not None and isinstance(module, fsdp_module)


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class before ``fully_shard`` replaced it."""
    return type(module).__bases__[-1] if is_sharded(module) else type(module)


def reshard(model: nn.Module) -> None:
    """Make a model show its real parameters: a forward pass leaves temporary whole copies in their place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch module, not {model!r:.80}.")
    for module in model.modules():
        if is_sharded(module):
            module.reshard()  # type: ignore[operator]
