"""What nbkit asks of a way of spreading a model, and the registry of those that answer."""

import functools
import pkgutil
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import nn

from nbkit._torch.instances import search_heap
from nbkit.parallel.optimizers import OptimizerView

Reduction = tuple[Any, ...]
"""What ``__reduce__`` returns."""
Pool = Callable[[Any, Any], Any]
"""``pool(part, group)`` is a collective. Its result unpickles as a list of every member's part."""

_adapters: dict[str, "Adapter"] = {}
_by_class: "weakref.WeakKeyDictionary[type, list[Adapter]]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class GradientSlot:
    """A place where a parameter's gradient accumulates.

    The name "unreduced" stands for this rank's own whole gradient, which is still to be averaged over ranks.
    """

    parameter: torch.Tensor
    name: str
    get: Callable[[], torch.Tensor | None]
    set: Callable[[torch.Tensor | None], None]


class Adapter:
    """One way of spreading a model. Defining a subclass registers it, and it holds no state.

    A method is called for every object whose class the adapter ``covers``, and several adapters may cover
    one class. Each default is right for an object that the method has nothing to do with.
    """

    label: ClassVar[str] = ""
    """What messages call this kind. A wrapper that spreads nothing has none."""
    splits: ClassVar[bool] = False
    """Whether ranks hold different parts of the weights."""
    gathers: ClassVar[bool] = False
    """Whether it gathers a module's weights for each pass, which can be arranged only once."""

    def __init_subclass__(cls) -> None:
        _adapters[f"{cls.__module__}.{cls.__qualname__}"] = cls()
        _by_class.clear()

    def covers(self, cls: type) -> bool:
        """Whether objects of this class can be of this kind. It must import nothing."""
        raise NotImplementedError

    def claims(self, value: Any) -> bool:
        """Whether this very object is of this kind, where its class does not settle that."""
        return True

    # Repair

    def find(self) -> list[Any]:
        """The objects to reset after a fault. ``living`` finds modules and optimizers without this search."""
        return list(filter(self.claims, search_heap(self.covers)))

    def reset(self, value: Any) -> None:
        """Forget a step that was cut short, with its gradients. It must make no collective."""
        raise NotImplementedError(f"its adapter, {type(self).__name__}, has no reset method")

    def abandon_pass(self, module: Any) -> None:
        """Forget a forward pass that raised, but keep the gradients."""

    def replicated(self, value: Any) -> tuple[Any, Iterable[torch.Tensor]] | None:
        """A process group, and the tensors that must be equal on all of its members."""
        return None

    def watch(self, on_accumulating: Callable[[], None]) -> None:
        """Patch torch on a new rank. Call back whenever gradients begin to pile up without a collective."""

    # Naming its state

    def wrapped_child(self, module: Any) -> str | None:
        """The child that a wrapper stands for. Its name is left out of keys."""
        return None

    def made(self, cls: type) -> bool:
        """Whether this class was put in the place of a module's own."""
        return False

    def reshard(self, module: Any) -> None:
        """Drop the temporary whole copies that a forward pass has left in this module."""

    def readable(self, model: nn.Module) -> nn.Module:
        """A model over the same memory whose parameters have their own names and whole shapes."""
        return model

    def is_piece(self, tensor: torch.Tensor) -> bool:
        """Whether this is a shard that passes for a whole tensor, and only ``readable`` makes sense of."""
        return False

    def stages(self, value: Any) -> dict[int, nn.Module]:
        """The modules that this rank runs for this object, by their place in a pipeline."""
        return {}

    def all_stages(self) -> list[tuple[int, nn.Module]]:
        """The modules and places of all stages on this rank. A stage's module bears no sign of being one."""
        return []

    def view(self, optimizer: Any) -> OptimizerView | None:
        """An optimizer as one process would have it, if its own ``state_dict`` is not that."""
        return None

    def gradient_slots(self, module: Any) -> list[GradientSlot]:
        """The places besides ``.grad`` where this module keeps gradients until the ranks reduce them."""
        return []

    # Snapshots

    def kept_state(self, value: Any, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes of a module or tensor for a snapshot, or ``state`` itself if all can be pickled.

        Process groups, hooks, closures and shared storages all can. What lives in C++ cannot.
        """
        return state

    def take_apart(self, value: Any) -> None:
        """Let go of what ``kept_state`` leaves out, before a restore refills a living object."""

    def rebuild(self, value: Any) -> None:
        """Make again what ``kept_state`` left out of a module, and register it. All ranks call it."""

    def between_steps(self, module: Any) -> list[tuple[Any, str]]:
        """Besides gradients, the attributes that a pass changes and the next one reads, with their owners."""
        return []

    def visiting(self, *, alone: bool) -> AbstractContextManager[object]:
        """Spans each job of a pause. With ``alone``, some ranks have no part in it."""
        return nullcontext()

    # Gathering

    def gather(self, value: Any, pool: Pool) -> Reduction | None:
        """How to pickle this as a plain whole object. Sharded tensors in the answer are gathered later."""
        return None

    def plain_state(self, module: Any, state: dict[str, Any]) -> dict[str, Any]:
        """A module's pickled state without this kind's hooks and marks; ``state`` itself if it has none."""
        return state


@functools.cache
def discover() -> None:
    """Import each file in ``kinds``."""
    kinds = import_module("nbkit.parallel.kinds")
    for found in pkgutil.iter_modules(kinds.__path__, f"{kinds.__name__}."):
        import_module(found.name)


def all_adapters() -> list[Adapter]:
    discover()
    return list(_adapters.values())


def adapters_for(value: object) -> list[Adapter]:
    """The adapters that cover an object's class."""
    if (found := _by_class.get(cls := type(value))) is None:
        found = _by_class[cls] = [adapter for adapter in all_adapters() if adapter.covers(cls)]
    return found


def claimants(value: object) -> list[Adapter]:
    """The adapters that claim this very object, and so replicate or shard it."""
    return [adapter for adapter in adapters_for(value) if adapter.label and adapter.claims(value)]


def view_of(optimizer: torch.optim.Optimizer) -> OptimizerView:
    """An optimizer as one process would have it."""
    views = (adapter.view(optimizer) for adapter in adapters_for(optimizer))
    return next(filter(None, views), None) or OptimizerView(optimizer)
