"""Grouping, freezing and counting parameters."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from torch import nn

from nbkit.parallel import is_spread, named_parameters, reshard, stepped_parameters

M = TypeVar("M", bound=nn.Module)


class ParameterCount(NamedTuple):
    """What ``count_parameters`` returns."""

    total: int
    trainable: int


def count_parameters(model: nn.Module) -> ParameterCount:
    """Count the elements of a model's parameters. Tied weights count once, and sharded ones in full.

    Args:
        model: The model, which may be wrapped or sharded.

    Returns:
        A named tuple of ``total`` and ``trainable``.

    Examples:
        >>> count_parameters(nn.Linear(3, 2))
        ParameterCount(total=8, trainable=8)
    """
    parameters = list(named_parameters(model).values())
    return ParameterCount(
        sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    )


def add_weight_decay(
    model: nn.Module, weight_decay: float = 1e-5, skip: str | Iterable[str] = ()
) -> list[dict[str, Any]]:
    """Divide a model's parameters into those that get weight decay and those that do not.

    Args:
        model: The model. Its biases and its 0-d and 1-d parameters get no decay.
        weight_decay: The decay of the second group.
        skip: Further parameters without decay: whole dotted parts of names, such as "pos_embed" or
            "blocks.0", or patterns such as "*.embed*". The prefixes that wrappers add to names are ignored.

    Returns:
        Two groups for an optimizer: first the parameters without decay, and then the rest. Frozen ones are
        left out.

    Raises:
        ValueError: ``weight_decay`` is negative, or an entry of ``skip`` matches no parameter.

    Examples:
        >>> groups = add_weight_decay(nn.Linear(3, 2), 0.1)
        >>> [(len(group["params"]), group["weight_decay"]) for group in groups]
        [(1, 0.0), (1, 0.1)]
    """
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay={weight_decay!r} must be 0 or more.")
    # A tied parameter has several names, and any of them exempts it.
    named = list(named_parameters(model, remove_duplicate=False).items())
    exempt = {
        p for name, p in named if p.ndim <= 1 or name.rpartition(".")[2] == "bias" or name.endswith("_bias")
    }
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (matched := {p for name, p in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            examples = ", ".join(name for name, _ in named[:4])
            raise ValueError(f"skip={pattern!r} matches no parameter. The model's names begin: {examples}.")
        exempt |= matched
    trainable = stepped_parameters([p for p in dict.fromkeys(p for _, p in named) if p.requires_grad])
    return [
        {"params": [held for p, held in trainable.items() if p in exempt], "weight_decay": 0.0},
        {"params": [held for p, held in trainable.items() if p not in exempt], "weight_decay": weight_decay},
    ]


def requires_grad(model: M, flag: bool = True) -> M:
    """Unfreeze or freeze a model. Integer parameters stay frozen.

    Args:
        model: The model.
        flag: False freezes it. That also drops its gradients, which an optimizer would go on applying.

    Returns:
        The same model.

    Examples:
        >>> count_parameters(requires_grad(nn.Linear(3, 2), False))
        ParameterCount(total=8, trainable=0)
    """
    reshard(model)
    for parameter in model.parameters():
        parameter.requires_grad_(flag and (parameter.is_floating_point() or parameter.is_complex()))
        if not flag:
            parameter.grad = None
    return model


def parameters_to_buffers(model: M, *, persistent: bool = True) -> M:
    """Turn all of a model's parameters into buffers, which no optimizer or wrapper will touch.

    Args:
        model: The model. Tied parameters stay tied.
        persistent: If False, also leave them out of the state dict.

    Returns:
        The same model.

    Raises:
        ValueError: The model is already wrapped in DDP or sharded.

    Examples:
        >>> [name for name, _ in parameters_to_buffers(nn.Linear(3, 2)).named_buffers()]
        ['weight', 'bias']
    """
    reshard(model)
    if any(map(is_spread, model.modules())):
        raise ValueError(
            f"{type(model).__name__} is already wrapped. Convert its parameters before wrapping it."
        )
    buffers = {parameter: parameter.detach() for parameter in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            delattr(module, name)
            module.register_buffer(name, buffers[parameter], persistent=persistent)
    return model
