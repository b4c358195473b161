"""Running example inputs through a copy of a model, to learn its shapes and what backward would keep."""

import contextlib
import random
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from nbkit._torch.modules import stand_in
from nbkit.parallel import own_class, unwrap
from nbkit.tensors import to_local

_SHAPES_SHOWN = 3
# A run with real values copies the weights of a model up to this size, in case forward writes to them. It
# shares those of a larger model.
_COPY_LIMIT_BYTES = 2**30


@dataclass
class DryRun:
    """What a dry run found. ``copies`` and ``outputs`` are keyed by the original module's or tensor's id."""

    copies: dict[int, Any]
    outputs: dict[int, list[str]] = field(default_factory=dict)
    saved_bytes: int = 0


def dry_run(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> DryRun:
    """Run a copy of the model on the meta device, which costs nothing, or else with real values."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("Output shapes cannot be read from a TorchScript module. Leave out the inputs.")
    weights = [t for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t)]
    has_values = not any(weight.is_meta or to_local(weight) is not weight for weight in weights)
    small = sum(weight.numel() * weight.element_size() for weight in weights) <= _COPY_LIMIT_BYTES
    # Evaluation mode is the second choice: it drops dropout's masks, but lets BatchNorm take one sample.
    attempts = [(meta, evaluate) for meta in (True, False)[: 1 + has_values] for evaluate in (False, True)]
    for meta, evaluate in attempts:
        try:
            with _same_random_state(), torch.inference_mode(False), torch.enable_grad():
                return _run(model, args, kwargs, meta=meta, evaluate=evaluate, copy_weights=small)
        except Exception as error:
            failure = error
    where = "" if has_values else " on the meta device, as a sharded or meta model must"
    raise ValueError(
        f"{type(model).__name__} could not run the example inputs ({_shapes([args, kwargs])}){where}: "
        f"{type(failure).__name__}: {failure}\nCheck the inputs, or leave them out to get the counts alone."
    ) from failure


def _run(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    meta: bool,
    evaluate: bool,
    copy_weights: bool,
) -> DryRun:
    def replace(tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            options: Any = {"device": "meta" if meta else tensor.device, "dtype": tensor.dtype}
            return type(tensor)(requires_grad=tensor.requires_grad, **options)
        is_weight = isinstance(tensor, nn.Parameter)
        if meta:
            new = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        elif is_weight and not copy_weights:
            return tensor
        else:
            new = tensor.detach().clone()
        return nn.Parameter(new, tensor.requires_grad) if is_weight else new

    holder = nn.Module()
    vars(holder).update(model=model, inputs=(args, dict(kwargs)))
    result = DryRun(stand_in(holder, replace, unwrap, own_class))
    copy, (args, kwargs) = result.copies[id(model)], result.copies[id(holder)].inputs
    if evaluate:
        copy.eval()

    def watch(original: int, module: nn.Module) -> None:
        module.register_forward_hook(
            lambda _, __, out: result.outputs.setdefault(original, []).append(_shapes(out))
        )

    for original, module in result.copies.items():
        if isinstance(module, nn.Module):
            watch(original, module)

    counted: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def count(tensor: torch.Tensor) -> None:
        if tensor.layout is torch.strided and id(storage := tensor.untyped_storage()) not in counted:
            counted[id(storage)] = storage
            result.saved_bytes += storage.nbytes()

    for weight in (*copy.parameters(), *copy.buffers()):
        if not nn.parameter.is_lazy(weight):
            count(weight)
    result.saved_bytes = 0
    with (
        torch.device("meta") if meta else contextlib.nullcontext(),
        torch.autograd.graph.saved_tensors_hooks(count, _never_unpacked),
    ):
        copy(*args, **kwargs)
    return result


def _never_unpacked(_: object) -> torch.Tensor:
    raise RuntimeError("summarize cannot run a model whose forward calls backward")


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _tensors(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        if hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
            value = vars(value)
        if isinstance(value, (Mapping, list, tuple)):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from _tensors(item, depth - 1)


def _shapes(value: Any) -> str:
    shapes = ["nested" if tensor.is_nested else str(list(tensor.shape)) for tensor in _tensors(value)]
    more = f" +{len(shapes) - _SHAPES_SHOWN}" if len(shapes) > _SHAPES_SHOWN else ""
    return " ".join(shapes[:_SHAPES_SHOWN]) + more
