"""The iterator that a ``DataLoader`` with persistent workers keeps between its passes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from nbkit._torch.internals import needs

needs(
    "torch.utils.data",
    "DataLoader._iterator",
    lost="a visit or a snapshot can disturb a loader's persistent workers",
)


def without_workers(loader: object) -> dict[str, Any]:
    """The attributes for a copy of a loader, whose next pass starts workers of its own."""
    return dict(vars(loader), _iterator=None)


@contextlib.contextmanager
def workers_set_aside(loader: Any) -> Iterator[None]:
    """Passes in the block get workers of their own. Otherwise each would rewind the pass that is open."""
    attributes = vars(loader)
    if "_iterator" not in attributes:
        yield
        return
    own, attributes["_iterator"] = attributes["_iterator"], None
    try:
        yield
    finally:
        attributes["_iterator"] = own
