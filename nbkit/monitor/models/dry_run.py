"""Running example inputs through a copy of a model, to learn its shapes and what backward would keep."""

import contextlib
import enum
import functools
import inspect
import itertools
import random
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from nbkit._torch.compiler import watching_operations, written_by
from nbkit._torch.modules import stand_in
from nbkit.parallel import own_class, unwrap
from nbkit.tensors import to_local

_SHAPES_SHOWN = 3
# A run with real values copies the weights of a model up to this size, in case forward writes to them. It
# shares those of a larger model, and undoes the writes.
_COPY_LIMIT_BYTES = 2**30


@dataclass
class DryRun:
    """What a dry run found. ``copies`` and ``outputs`` are keyed by the original module's or tensor's id."""

    copies: dict[int, Any]
    outputs: dict[int, list[str]] = field(default_factory=dict)
    saved_bytes: int = 0
    had_zeros: bool = False


class Weights(enum.Enum):
    """What the copy of a model has in place of its weights."""

    META = enum.auto()
    COPIED = enum.auto()
    SHARED = enum.auto()
    ZEROS = enum.auto()
    """Views of one buffer of zeros, for a model whose values are not all in this process."""


def dry_run(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, is_built: bool) -> DryRun:
    """Run a copy of the model on the meta device, which costs nothing, or else with values.

    ``is_built`` says that the model has values somewhere, if only as shards.
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("Output shapes cannot be read from a TorchScript module. Leave out the inputs.")
    weights = _weights(model)
    small = sum(weight.numel() * weight.element_size() for weight in weights) <= _COPY_LIMIT_BYTES
    if not any(map(_lacks_values, weights)):
        kinds = [Weights.META, Weights.COPIED if small else Weights.SHARED]
    else:  # a large model that was never built may not fit this machine, even one layer at a time
        kinds = [Weights.META, Weights.ZEROS][: 1 + (small or is_built)]
    failures = []
    for inputs in _readings(model, args, kwargs):
        # Evaluation mode is the second choice: it drops dropout's masks, but lets BatchNorm take one sample.
        for kind, evaluate in itertools.product(kinds, (False, True)):
            try:
                with _same_random_state(), torch.inference_mode(False), torch.enable_grad():
                    return _run(model, *inputs, kind, evaluate=evaluate)
            except Exception as error:
                failure = error
        failures.append(failure)
    where = {Weights.META: " on the meta device", Weights.ZEROS: " with zeros for its weights"}.get(
        kinds[-1], ""
    )
    raise ValueError(
        f"{own_class(unwrap(model)).__name__} could not run the example inputs ({_shapes([args, kwargs])})"
        f"{where}: {type(failures[0]).__name__}: {failures[0]}\n"
        "Check the inputs, or leave them out to get the counts alone."
    ) from failures[0]


def _readings(
    model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[tuple[tuple[Any, ...], Mapping[str, Any]]]:
    """Return the ways to pass the inputs, the likelier first. A lone dict may mean ``model(**batch)``."""
    if len(args) != 1 or not isinstance(args[0], Mapping):
        return [(args, kwargs)]
    keywords = {**args[0], **kwargs}
    try:
        signature = inspect.signature(unwrap(model).forward)
        signature.bind(**keywords)
    except (TypeError, ValueError):
        return [(args, kwargs)]
    readings = [(args, kwargs), ((), keywords)]
    return readings[::-1] if args[0].keys() & signature.parameters.keys() else readings


def _weights(model: nn.Module) -> list[torch.Tensor]:
    return [each for each in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(each)]


def _lacks_values(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or to_local(tensor) is not tensor


def _run(
    model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], kind: Weights, *, evaluate: bool
) -> DryRun:
    meta, weights = kind is Weights.META, _weights(model)
    device = next((each.device for each in [*weights, *_tensors([args, kwargs])] if not each.is_meta), "cpu")

    @functools.cache
    def zeros(dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(max(each.numel() for each in weights), dtype=dtype, device=device)

    def replace(tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            options: Any = {"device": "meta" if meta else tensor.device, "dtype": tensor.dtype}
            return type(tensor)(requires_grad=tensor.requires_grad, **options)
        is_weight = isinstance(tensor, nn.Parameter)
        if meta:
            new = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        elif kind is Weights.ZEROS and is_weight:
            new = zeros(tensor.dtype)[: tensor.numel()].view(tensor.shape)
        elif kind is Weights.ZEROS and _lacks_values(tensor):
            new = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
        elif kind is Weights.ZEROS:
            new = tensor.detach().to(device, copy=True)
        elif is_weight and kind is Weights.SHARED:
            return tensor
        else:
            new = tensor.detach().clone()
        return nn.Parameter(new, tensor.requires_grad) if is_weight else new

    holder = nn.Module()
    vars(holder).update(model=model, inputs=(args, dict(kwargs)))
    result = DryRun(stand_in(holder, replace, unwrap, own_class), had_zeros=kind is Weights.ZEROS)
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
        _writes_undone(weights) if kind is Weights.SHARED else contextlib.nullcontext(),
        torch.autograd.graph.saved_tensors_hooks(count, _never_unpacked),
    ):
        copy(*args, **kwargs)
    return result


@contextlib.contextmanager
def _writes_undone(weights: list[torch.Tensor]) -> Iterator[None]:
    """Copy a weight to the host only when it is about to be written, and put it back afterwards."""
    originals = [(each, each.data) for each in weights if each.layout is torch.strided]
    untouched = {id(storage := data.untyped_storage()): storage for _, data in originals}
    backups = []

    def call(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in written_by(operation, args, kwargs):
            if tensor.layout is torch.strided and id(storage := tensor.untyped_storage()) in untouched:
                backups.append(
                    (untouched.pop(id(storage)), torch.UntypedStorage(len(storage)).copy_(storage))
                )
        return operation(*args, **kwargs)

    try:
        with watching_operations(call):
            yield
    finally:
        for storage, backup in backups:
            storage.copy_(backup)
        for weight, data in originals:
            weight.data = data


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
