"""``DistributedDataParallel``."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbkit._torch import ddp
from nbkit._torch.instances import living
from nbkit.parallel.adapter import Adapter


class DDP(Adapter):
    """Every rank holds the whole model, inside a wrapper that averages gradients."""

    label = "DDP"

    def covers(self, cls: type) -> bool:
        return issubclass(cls, DistributedDataParallel)

    def find(self) -> list[Any]:
        return living(DistributedDataParallel)

    def reset(self, value: Any) -> None:
        if hasattr(value, "reducer"):  # absent if the fault came during construction
            value.zero_grad()
            ddp.abandon_pass(value)

    def replicated(self, value: Any) -> tuple[Any, Iterable[torch.Tensor]] | None:
        return (value.process_group, value.parameters()) if hasattr(value, "reducer") else None

    def watch(self, on_accumulating: Callable[[], None]) -> None:
        ddp.on_no_sync(on_accumulating)

    def wrapped_child(self, module: Any) -> str:
        return "module"

    def kept_state(self, value: Any, state: dict[str, Any]) -> dict[str, Any]:
        return ddp.without_reducer(value, state) if hasattr(value, "reducer") else state

    def take_apart(self, value: Any) -> None:
        ddp.set_reducer_aside(value)

    def rebuild(self, value: Any) -> None:
        ddp.restore_reducer(value)

    def between_steps(self, module: Any) -> list[tuple[Any, str]]:
        return [(module, "require_forward_param_sync")]

    @contextlib.contextmanager
    def visiting(self, *, alone: bool) -> Iterator[None]:
        for wrapper in self.find() if alone else ():
            wrapper.require_forward_param_sync = False  # no peer would answer the broadcast of its buffers
        with ddp.preparing_late():
            yield
