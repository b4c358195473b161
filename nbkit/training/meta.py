"""Giving memory, and first values, to tensors that were made on the meta device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from nbkit._torch.tensors import default_initializer, swap_contents
from nbkit.tensors.dtypes import to_local

# What a new tensor of integers holds until it is initialised. Floats hold NaN.
_UNSET_INTEGER = 123


def allocate(tensor: torch.Tensor, device: torch.device) -> None:
    """Give a meta tensor memory in place, filled with a marker value that ``looks_unset`` detects."""
    real = torch.empty_like(tensor.detach(), device=device)
    local = to_local(real)
    is_float = local.is_floating_point() or local.is_complex()
    _as_numbers(local).fill_(torch.nan if is_float else _UNSET_INTEGER)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    # Swapping keeps the Python object, so tied weights stay tied.
    swap_contents(tensor, real)


def looks_unset(tensor: torch.Tensor) -> bool:
    """Whether this rank's part of a tensor still holds the marker value from ``allocate``."""
    local = to_local(tensor.detach())
    if local.is_floating_point() or local.is_complex():
        return bool(local.isnan().any())
    return local.numel() > 0 and bool((_as_numbers(local) == _UNSET_INTEGER).all())


def _as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def library_initializer(model: nn.Module) -> Callable[[nn.Module], object] | None:
    """Return a function that initialises one module as transformers would, or None for other models."""
    initializers: dict[nn.Module, Callable[[nn.Module], object]] = {}
    for owner in model.modules():  # an inner model comes later, so its initialiser wins for its layers
        if any(base.__name__ == "PreTrainedModel" for base in type(owner).__mro__):
            initializers.update(dict.fromkeys(owner.modules(), owner._init_weights))  # type: ignore[arg-type]
    return (lambda module: initializers.get(module, id)(module)) if initializers else None


def first_values(
    model: nn.Module, tensors: Sequence[torch.Tensor], seed: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each meta tensor with the whole value that its module would give it. The model is unchanged.

    It raises ``LookupError`` for a tensor that nothing initialises.
    """
    wanted, library = set(tensors), library_initializer(model) if tensors else None
    for index, (path, module) in enumerate(model.named_modules()):
        own = {name: tensor for name, tensor in _own_tensors(module).items() if tensor in wanted}
        if not own:
            continue
        wanted -= set(own.values())
        with _standing_in(module, set(own.values())), torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(seed + index)
            if reset := default_initializer(module):
                reset()
            if library is not None:
                library(module)
            values = {name: getattr(module, name).detach() for name in own}
        for name, tensor in own.items():
            if values[name].is_meta or looks_unset(values[name]):
                raise LookupError(
                    f"{f'{path}.{name}'.lstrip('.')} is on the meta device, the source lacks it, and nothing "
                    "initialises it. Set it in its module's reset_parameters(), or make it on a real device"
                )
            yield tensor, values[name]


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    options = {"recurse": False, "remove_duplicate": False}
    return dict((*module.named_parameters("", **options), *module.named_buffers("", **options)))


@contextmanager
def _standing_in(module: nn.Module, real: set[torch.Tensor]) -> Iterator[None]:
    """Swap a module's tensors for blank ones within a block. Only those in ``real`` get memory."""
    places = [
        (part, name, tensor) for part in module.modules() for name, tensor in _own_tensors(part).items()
    ]
    stand_ins: dict[torch.Tensor, torch.Tensor] = {}
    for tensor in {tensor for _, _, tensor in places}:
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        stand_ins[tensor] = nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank
    for tensor in real:
        allocate(stand_ins[tensor], torch.device("cpu"))
    try:
        for part, name, tensor in places:
            setattr(part, name, stand_ins[tensor])
        yield
    finally:
        for part, name, tensor in places:
            setattr(part, name, tensor)
