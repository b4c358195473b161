"""Giving every rank rank 0's weights, a block at a time, and making those that are on the meta device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Self

import torch
import torch.distributed as dist
from torch import nn

from nbkit._torch.tensors import default_initializer
from nbkit.distributed import all_gather
from nbkit.distributed.collectives import group_size, wire_device
from nbkit.runtime.blocks import children_first
from nbkit.tensors.dtypes import is_dtensor, to_local

# What a new tensor of integers holds until it is initialised. Floats hold NaN.
_UNSET_INTEGER = 123


def _tensors(module: nn.Module, recurse: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=recurse)
    yield from module.named_buffers(recurse=recurse)


class InitialWeights:
    """Within ``with``, call ``prepare`` on each unit just before sharding it, from the inside out.

    No rank ever holds more than one whole block that it did not hold before.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        init: Callable[[nn.Module], object] | None,
        shard: int = 0,
    ) -> None:
        self._model, self._device, self._init, self._shard = model, device, init, shard
        named = dict(_tensors(model))
        # Rank 0 decides. Where it has real weights, as when it alone read a file, the others receive them.
        self._meta: list[str] = all_gather([name for name, tensor in named.items() if tensor.is_meta])[0]
        if init is not None and not self._meta:
            raise ValueError(
                "init= is for a model built under torch.device('meta'), but this one has weights. "
                "Call model.apply(init) before wrapping it."
            )
        meta = {named[name] for name in self._meta}
        # A parent's initialiser may reach into its children, so it must not run over any real weights.
        self._pending = {
            module
            for module in model.modules()
            if any(tensor in meta for _, tensor in _tensors(module))
            and (meta.issuperset(module.parameters()) or next(module.children(), None) is None)
        }
        covered = {t for m in self._pending if init or default_initializer(m) for _, t in _tensors(m)}
        self._refuse([name for name in self._meta if named[name] not in covered])
        self._done: set[nn.Module] = set()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._meta:
            # A parent may initialise blocks that are already sharded. With one stream on all ranks, each
            # shard would then get the same rows.
            seed = all_gather(int(torch.randint(2**31, (), device="cpu")))[0] + self._shard
            on_gpu = self._device.type == "cuda"
            self._stack.enter_context(torch.random.fork_rng([self._device] if on_gpu else []))
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
        return self

    @torch.no_grad()
    def prepare(self, unit: nn.Module) -> None:
        """Make real, initialise and broadcast all in ``unit`` that an inner unit has not taken."""
        modules = [module for module in children_first(unit) if module not in self._done]
        self._done.update(modules)
        for tensor in dict.fromkeys(t for module in modules for _, t in _tensors(module, recurse=False)):
            if tensor.is_meta:
                self._allocate(tensor)
        for module in modules:
            if module in self._pending:
                if reset := default_initializer(module):
                    reset()
                if self._init is not None:
                    self._init(module)
        for parameter in dict.fromkeys(p for module in modules for p in module.parameters(recurse=False)):
            if not is_dtensor(parameter):
                parameter.data = parameter.data.contiguous()
                _broadcast(parameter)

    def _allocate(self, tensor: torch.Tensor) -> None:
        is_float = tensor.is_floating_point() or tensor.is_complex()
        real = torch.full_like(tensor, torch.nan if is_float else _UNSET_INTEGER, device=self._device)
        if real.dtype == torch.bool:
            real.view(torch.uint8).fill_(_UNSET_INTEGER)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        vars(real).update(vars(tensor))
        # Swapping keeps the object, and so every tie to it.
        torch.utils.swap_tensors(tensor, real)

    def __exit__(self, error: object, *_: object) -> None:
        self._stack.close()
        if error is not None:
            return
        for buffer in self._model.buffers():
            _broadcast(buffer)
        if self._meta:
            named = dict(_tensors(self._model))
            unset = [name for name in self._meta if name in named and _looks_unset(named[name])]
            self._refuse(list(dict.fromkeys(name for theirs in all_gather(unset) for name in theirs)))

    def _refuse(self, names: list[str]) -> None:
        if names:
            raise ValueError(
                f"Nothing initialises {', '.join(names[:5])}{' and more' if names[5:] else ''}, built on the "
                "meta device. Set them in their module's reset_parameters(), or in a function passed as "
                "init=, and build the model again."
            )


def _looks_unset(tensor: torch.Tensor) -> bool:
    local = to_local(tensor.detach())
    if local.is_floating_point() or local.is_complex():
        return bool(local.isnan().any())
    marks = local.view(torch.uint8) if local.dtype == torch.bool else local
    return local.numel() > 0 and bool((marks == _UNSET_INTEGER).all())


def _broadcast(tensor: torch.Tensor) -> None:
    if group_size() > 1 and tensor.numel():
        wire = tensor.detach().to(wire_device(tensor.device)).contiguous()
        # As bytes, since the backends lack some dtypes.
        dist.broadcast(wire.view(-1).view(torch.uint8), 0)
        if wire.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(wire)
