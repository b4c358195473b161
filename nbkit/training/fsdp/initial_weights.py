"""Broadcasting rank 0's weights a block at a time, and initialising those that are on the meta device."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from nbkit._torch.tensors import default_initializer
from nbkit.distributed.collectives import wire_device
from nbkit.runtime.blocks import children_first
from nbkit.tensors.dtypes import is_dtensor, to_local
from nbkit.training.fsdp.meshes import gather_over, groups_of
from nbkit.training.meta import allocate, library_initializer, looks_unset


def _tensors(module: nn.Module, recurse: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=recurse)
    yield from module.named_buffers(recurse=recurse)


class InitialWeights:
    """Gives all ranks the same first weights, while holding at most one more whole block in memory.

    Within ``with``, call ``prepare`` on each unit just before sharding it, inner units first. Leaving the
    block broadcasts the buffers, and raises if anything was left uninitialised.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        init: Callable[[nn.Module], object] | None,
        mesh: Any = None,
    ) -> None:
        self._model, self._device = model, device
        named = dict(_tensors(model))
        self._groups = [] if mesh is None else groups_of(mesh)
        self._shard: int = 0 if mesh is None else mesh.get_local_rank(mesh.ndim - 1)
        # A tensor that tensor parallelism does not split must also start equal on the ranks of its group.
        inner = dict.fromkeys(group for tensor in named.values() for group in _mesh_groups(tensor))
        self._alike = {
            name: [group for group in inner if not _mesh_groups(tensor).get(group)]
            for name, tensor in named.items()
        }
        self._everyone = [*self._groups, *inner]
        for group in inner:
            self._shard = self._shard * group.size() + group.rank()
        # Rank 0 decides what needs initialising. Where it has real weights, as when it alone read a file, the
        # others receive them.
        self._meta: list[str] = self._first([name for name, tensor in named.items() if tensor.is_meta])
        if init is not None and not self._meta:
            raise ValueError(
                "init= is for a model built under torch.device('meta'), but this one has weights. "
                "Call model.apply(init) before wrapping it."
            )
        self._init = init = init or library_initializer(model)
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

    def _first(self, value: Any) -> Any:
        """Return the first rank's ``value``. This is a collective."""
        return next(iter(gather_over(self._everyone, value).values()))

    def __enter__(self) -> Self:
        if self._meta:
            # A parent may initialise blocks that are already sharded. Each shard gets a seed of its own,
            # since with one seed all shards would get the same rows.
            seed = self._first(int(torch.randint(2**31, (), device="cpu"))) + self._shard
            on_gpu = self._device.type == "cuda"
            self._stack.enter_context(torch.random.fork_rng([self._device] if on_gpu else []))
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
        return self

    @torch.no_grad()
    def prepare(self, unit: nn.Module) -> None:
        """Allocate and initialise a unit's tensors and broadcast its parameters, except for inner units'."""
        if self._meta and self._device.type == "cpu":
            # The last block's whole weights have left holes between its shards, which glibc would keep.
            with suppress(AttributeError, OSError):
                ctypes.CDLL(None).malloc_trim(0)
        modules = [module for module in children_first(unit) if module not in self._done]
        self._done.update(modules)
        for tensor in dict.fromkeys(t for module in modules for _, t in _tensors(module, recurse=False)):
            if tensor.is_meta:
                allocate(tensor, self._device)
        for module in modules:
            if module in self._pending:
                if reset := default_initializer(module):
                    reset()
                if self._init is not None:
                    self._init(module)
        for parameter in dict.fromkeys(p for module in modules for p in module.parameters(recurse=False)):
            if not is_dtensor(parameter):
                parameter.data = parameter.data.contiguous()
            _broadcast(parameter, self._groups)

    def __exit__(self, error: object, *_: object) -> None:
        self._stack.close()
        if error is not None:
            return
        for buffer in self._model.buffers():
            _broadcast(buffer, self._groups)
        named = dict(_tensors(self._model))
        for name, tensor in named.items():
            _broadcast(tensor, self._alike.get(name, []))
        if self._meta:
            unset = [name for name in self._meta if name in named and looks_unset(named[name])]
            by_rank = gather_over(self._everyone, unset).values()
            self._refuse(list(dict.fromkeys(name for theirs in by_rank for name in theirs)))

    def _refuse(self, names: list[str]) -> None:
        if names:
            raise ValueError(
                f"Nothing initialises {', '.join(names[:5])}{' and more' if names[5:] else ''}, built on the "
                "meta device. Set them in their module's reset_parameters(), or in a function passed as "
                "init=, and build the model again."
            )


def _mesh_groups(tensor: Any) -> dict[dist.ProcessGroup, bool]:
    """The process groups of a DTensor's mesh, and whether it is split over each."""
    if not is_dtensor(tensor):
        return {}
    return {
        tensor.device_mesh.get_group(dim): not p.is_replicate() for dim, p in enumerate(tensor.placements)
    }


def _broadcast(tensor: torch.Tensor, groups: list[dist.ProcessGroup]) -> None:
    local = to_local(tensor.detach())
    for group in groups if local.numel() else ():
        wire = local.to(wire_device(local.device, group)).contiguous()
        # The tensor is sent as bytes, since the backends lack some dtypes.
        dist.broadcast(wire.view(-1).view(torch.uint8), group=group, group_src=0)
        if wire.data_ptr() != local.data_ptr():
            local.copy_(wire)
