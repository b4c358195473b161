"""The iterator that a ``DataLoader`` with persistent workers keeps between its passes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import dataloader

from nbkit._torch import instances
from nbkit._torch.internals import needs

needs(
    "torch.utils.data",
    "DataLoader._iterator",
    lost="a visit or a snapshot can disturb a loader's persistent workers",
)
needs(
    "torch.utils.data",
    "dataloader._BaseDataLoaderIter DataLoader._index_sampler",
    lost="recover does not say which loaders start again",
)
# The last two are those of torchdata's StatefulDataLoader.
_BETWEEN_PASSES = {"_iterator": None, "next_iter_state": None, "_initial_iter_for_state_dict": False}


def without_workers(loader: object) -> dict[str, Any]:
    """The attributes for a copy of a loader, whose next pass starts workers of its own."""
    return dict(vars(loader), _iterator=None)


def track_iterators() -> None:
    instances.track(dataloader._BaseDataLoaderIter)


def batches_taken(loader: Any) -> int | None:
    """How many batches an open pass over a ``DataLoader`` has given, or None if there is no such pass."""
    if not isinstance(loader, dataloader.DataLoader):
        return None
    for each in instances.living(dataloader._BaseDataLoaderIter):
        state = vars(each)
        if state.get("_dataset") is loader.dataset and (taken := state.get("_num_yielded")):
            with contextlib.suppress(TypeError):  # a stream has no length
                if taken >= len(state["_index_sampler"]):
                    continue
            if state.get("_index_sampler") is loader._index_sampler and not state.get("_finished"):
                return int(taken)
    return None


def has_no_place_yet(loader: Any) -> bool:
    """Whether a stateful loader has no iterator. Asking for its state would make one, and draw a seed."""
    attributes = getattr(loader, "__dict__", {})
    return "next_iter_state" in attributes and attributes.get("_iterator") is None


def is_iterated_elsewhere(loader: Any) -> bool:
    """Whether something besides a loader holds the iterator in which it keeps its place."""
    attributes = getattr(loader, "__dict__", {})
    return attributes.get("_iterator") is not None and sys.getrefcount(attributes["_iterator"]) > 2


@contextlib.contextmanager
def workers_set_aside(loader: Any) -> Iterator[None]:
    """Passes in the block get workers of their own. Otherwise each would rewind the pass that is open.

    A loader may keep its place in that iterator, so its ``state_dict`` and ``load_state_dict`` still see it.
    """
    attributes = vars(loader)
    if "_iterator" not in attributes:
        yield
        return
    aside = {name: blank for name, blank in _BETWEEN_PASSES.items() if name in attributes}

    def swap() -> None:
        for name, value in aside.items():
            aside[name], attributes[name] = attributes[name], value

    def with_open_pass(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def swapping(self: object, /, *args: Any, **options: Any) -> Any:
            with contextlib.ExitStack() as afterwards:
                if self is loader:
                    swap()
                    afterwards.callback(swap)
                return method(self, *args, **options)

        return swapping

    with contextlib.ExitStack() as undo:
        # On the class, since the loader's own attributes are pickled when it is pulled.
        for name in ("state_dict", "load_state_dict"):
            owner = next((cls for cls in type(loader).__mro__ if name in vars(cls)), None)
            if owner is not None and not owner.__module__.startswith("nbkit."):
                undo.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, with_open_pass(vars(owner)[name]))
        swap()
        undo.callback(swap)
        yield
