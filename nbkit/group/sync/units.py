"""The notebook's side of never overwriting training: naming each tensor, module and optimizer that it sends.

Such a unit keeps its token for as long as it lives, whichever variables hold it. A rank that still has the
unit decides for itself whether the one that arrives may replace it: see ``merger.py``.
"""

import weakref
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch.tensors import base_of
from nbkit.group.codec import definitions
from nbkit.group.codec.hashing import Hasher
from nbkit.group.codec.memmaps import reduce_mapped
from nbkit.group.codec.pickler import ValuePickler
from nbkit.tensors.checksum import fingerprint

HOLDERS = (nn.Module, Optimizer, LRScheduler)
_ALWAYS = (torch.Tensor, *HOLDERS)

mergers: list[Any] = []
"""The rank's ``StateMerger``, which the functions in a pickle ask as it loads."""


class Label(NamedTuple):
    """What a rank is told of a unit."""

    token: int
    digest: bytes
    within: tuple[int, int, tuple[int, ...]] | None = None
    """For a view of a tensor that was sent: that one's token, and the view's offset and strides."""


def is_data(value: Any) -> bool:
    """Whether it is a tensor or array that travels as its numbers."""
    if type(value) is np.ndarray:
        return not value.dtype.hasobject and reduce_mapped(value) is NotImplemented
    plain = type(value) in (torch.Tensor, nn.Parameter)
    return (
        plain
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def content_digest(data: Any) -> bytes:
    """A digest that is equal for equal numbers, in any process, layout or device."""
    hasher = Hasher()
    if not is_data(data):
        ValuePickler(hasher, hasher.write_buffer).dump(data)
    elif isinstance(data, np.ndarray):
        hasher.write(f"{data.shape} {data.dtype}".encode())
        hasher.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8))
    else:
        hasher.write(repr(fingerprint(data, threads=True)).encode())
    return hasher.hash.digest()


def arrive(label: Label, fresh: Any) -> Any:
    return mergers[-1].choose_data(label, fresh)


def arrive_empty(label: Label, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return mergers[-1].choose_holder(label, make(*args))


def fill(holder: Any, state: dict[str, Any]) -> None:
    mergers[-1].fill(holder, state)


_new_tokens = definitions.new_tokens()
"""One count for all groups, since a snapshot takes its tokens to another."""


class Units:
    """Hands out tokens, and lists those whose object has died."""

    def __init__(self) -> None:
        self.retired: list[int] = []
        self._tokens = WeakIdKeyDictionary()

    def token(self, unit: Any) -> int:
        if (token := self._tokens.get(unit)) is None:
            token = self._tokens[unit] = next(_new_tokens)
            weakref.finalize(unit, self.retired.append, token).atexit = False
        return int(token)

    def labels(
        self, parts: Mapping[int, Any], sent: Set[int], new_pickler: Callable[[Hasher], ValuePickler]
    ) -> dict[int, Label]:
        """Label the units among a value's parts that are to be sent, by their ids."""
        units = {key: part for key, part in parts.items() if isinstance(part, _ALWAYS) or is_data(part)}
        digests: dict[int, bytes] = {}

        def digest(unit: Any) -> bytes:
            """A unit's digest. That of a holder covers its own state, and its parts through their digests."""
            if id(unit) not in digests:
                digests[id(unit)] = b""  # a part may lead back here
                digests[id(unit)] = outline(unit) if isinstance(unit, HOLDERS) else content_digest(unit)
            return digests[id(unit)]

        def outline(holder: Any) -> bytes:
            def stand_in(part: Any) -> Any:
                inner = part is not holder and id(part) in units
                return (
                    f"{self.token(part)} {digest(part).hex()} {getattr(part, 'requires_grad', 0)}"
                    if inner
                    else None
                )

            pickler = new_pickler(hasher := Hasher())
            pickler.persistent_id = stand_in
            pickler.dump(holder)
            return hasher.hash.digest()

        return {
            key: Label(self.token(unit), digest(unit), self._within(unit))
            for key, unit in units.items()
            if key in sent
        }

    def _within(self, view: Any) -> tuple[int, int, tuple[int, ...]] | None:
        base = base_of(view) if type(view) is torch.Tensor and is_data(view) else None
        if base is None or base not in self._tokens or base.dtype != view.dtype or not base.is_contiguous():
            return None
        return self.token(base), int(view.storage_offset() - base.storage_offset()), view.stride()


def parameters_of(value: Any) -> list[Any]:
    """The parameters of a module or an optimizer. Any other value has none."""
    if isinstance(value, Optimizer):
        return [parameter for group in value.param_groups for parameter in group["params"]]
    return list(value.parameters()) if isinstance(value, nn.Module) else []
