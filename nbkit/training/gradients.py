"""``grad_norm``: the norm of a model's gradients, whether or not they are sharded."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from nbkit.parallel import is_piece, named_parameters
from nbkit.tensors.shards import combine_shards, local_values


class GradNorm(NamedTuple):
    """What ``grad_norm`` returns. Parameters without a gradient are not in ``by_name``."""

    total: float
    by_name: dict[str, float]


def grad_norm(model: nn.Module | Iterable[torch.Tensor], p: float | str = 2.0) -> GradNorm:
    """Work out the norm of all gradients together, and of each. It waits for the GPU once.

    Under FSDP these are the norms of the whole gradients, so all ranks must call it.

    Args:
        model: A model, or its parameters.
        p: The order of the norm: a positive number, or "inf".

    Returns:
        A named tuple of floats: the ``total``, and each parameter's norm in ``by_name``.

    Raises:
        ValueError: ``p`` is not a norm, or the parameters are an FSDP1 model's. Pass that model itself.

    Examples:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> grad_norm(model)
        GradNorm(total=5.0, by_name={'weight': 5.0})
    """
    order = float(p)
    if not order > 0:
        raise ValueError(f"p={p!r} is not a norm. Use a positive number, or 'inf'.")
    named: dict[str, Any]
    if isinstance(model, nn.Module):
        named = named_parameters(model)
    else:
        named = {
            str(i): parameter for i, parameter in enumerate([model] if torch.is_tensor(model) else model)
        }
        if any(map(is_piece, named.values())):
            raise ValueError(
                "These parameters are one rank's pieces of a sharded model. Pass the model itself."
            )
    gradients = {name: parameter.grad for name, parameter in named.items() if parameter.grad is not None}
    if not gradients:
        return GradNorm(0.0, {})

    def norm(values: torch.Tensor, dim: int | None = None) -> torch.Tensor:
        if values.numel() == 0:  # An uneven split leaves some ranks an empty shard.
            return values.new_zeros((), dtype=torch.float64)
        # The norm matters most when gradients explode, and their squares then overflow float32.
        wide = torch.complex128 if values.is_complex() else torch.float64
        result: torch.Tensor = torch.linalg.vector_norm(values, order, dim, dtype=wide)
        return result

    rows = [norm(local_values(gradient)) for gradient in gradients.values()]
    norms = combine_shards(list(gradients.values()), rows, lambda parts: norm(parts, 0))
    return GradNorm(norm(norms).item(), dict(zip(gradients, norms.tolist(), strict=True)))
