"""``fully_shard``, which ``wrap_fsdp`` uses."""

from typing import Any

from torch import nn

from nbkit._torch import fsdp2
from nbkit._torch.instances import living, loaded_class
from nbkit._torch.modules import without_traces
from nbkit.parallel.adapter import Adapter, GradientSlot

_HOOKS_FROM = ("torch.distributed.fsdp", "nbkit.training.fsdp")


def _sharded_class() -> Any:
    return loaded_class("torch.distributed.fsdp", "FSDPModule")


class FSDP2(Adapter):
    """Parameters are DTensors. A sharded module gets a new class, and hooks that gather them for a pass."""

    label = "FSDP"
    splits = gathers = True

    def covers(self, cls: type) -> bool:
        return issubclass(cls, nn.Module)  # those inside a sharded module carry its marks

    def claims(self, value: Any) -> bool:
        return isinstance(value, _sharded_class())

    def find(self) -> list[Any]:
        return list(filter(self.claims, living(nn.Module)))

    def reset(self, value: Any) -> None:
        for module in filter(self.claims, value.modules()):  # first, since the root resets those within it
            fsdp2.drop_unfinished(module)
        fsdp2.abandon_pass(value)

    def abandon_pass(self, module: Any) -> None:
        if self.claims(module):
            fsdp2.abandon_pass(module)

    def made(self, cls: type) -> bool:
        return issubclass(cls, _sharded_class())

    def reshard(self, module: Any) -> None:
        if self.claims(module):
            module.reshard()

    def plain_state(self, module: Any, state: dict[str, Any]) -> dict[str, Any]:
        if self.claims(module) or fsdp2.is_managed(module):
            return without_traces(state, _HOOKS_FROM, fsdp2.MARKS)
        return state

    def rebuild(self, value: Any) -> None:
        fsdp2.register_again(value)

    def gradient_slots(self, module: Any) -> list[GradientSlot]:
        return (
            [GradientSlot(*each) for each in fsdp2.waiting_gradients(module)] if self.claims(module) else []
        )

    def between_steps(self, module: Any) -> list[tuple[Any, str]]:
        return fsdp2.between_steps(module) if self.claims(module) else []
