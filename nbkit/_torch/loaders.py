"""The iterator that a ``DataLoader`` with persistent workers keeps between its passes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from nbkit._torch.internals import needs

needs(
    "torch.utils.data",
    "DataLoader._iterator",
    lost="a visit or a snapshot can disturb a loader's persistent workers",
)
# The last two are those of torchdata's StatefulDataLoader.
_BETWEEN_PASSES = {"_iterator": None, "next_iter_state": None, "_initial_iter_for_state_dict": False}


def without_workers(loader: object) -> dict[str, Any]:
    """The attributes for a copy of a loader, whose next pass starts workers of its own."""
    return dict(vars(loader), _iterator=None)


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
