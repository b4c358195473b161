"""A rank's side of never overwriting training: choosing between a unit that arrives and the one it has."""

import gc
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from nbkit.group.serialization import units
from nbkit.group.serialization.units import HOLDERS, Label, content_digest, is_data, parameters_of

_MOST_OBJECTS = 300_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType)
_UNITS = (torch.Tensor, np.ndarray, *HOLDERS)


@dataclass
class _Record:
    """A unit that came from the notebook."""

    unit: "weakref.ref[Any]"
    arrived: bytes | int | None
    """Its digest then, or a scheduler's step. None for one that was pushed, which is the rank's own."""
    seen: bytes | None
    """The digest that the notebook's had when it last came."""
    place: "tuple[weakref.ref[nn.Module], str] | None" = None
    """A parameter's module and name. Sharding puts another object there."""


class Keeper:
    """What the rank has changed stays, by whatever means it did so and whatever holds it."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._by_id: dict[int, int] = {}
        self._came = WeakIdKeyDictionary()  # all from the notebook, also those that have been replaced
        self._pinned: dict[
            int, Any
        ] = {}  # changed here, and still alive in the notebook under no name we have
        self._verdicts: dict[int, bool] = {}
        self._arrivals: list[Any] = []
        self._overruled: set[int] = set()
        units.resolvers.append(self._resolve)

    def retire(self, tokens: list[int]) -> None:
        """These have died in the notebook."""
        for token in tokens:
            self._records.pop(token, None)
            self._pinned.pop(token, None)
        if tokens:
            self._by_id = {key: token for key, token in self._by_id.items() if token in self._records}

    def pin(self, value: Any, successor: Any = None) -> None:
        """A variable is about to go. The notebook may yet bring back what it held, under another name."""
        staying = set(map(id, _all_units_in(successor)))
        for unit in _all_units_in(value) if self._records else ():
            if id(unit) not in staying and (token := self._token(unit)) is not None and self._changed(unit):
                self._pinned[token] = unit
        self._verdicts.clear()

    def settle(self) -> set[int]:
        """Call it after a load. Returns the ids of the units kept although the notebook's changed."""
        for unit in self._arrivals:
            if isinstance(unit, LRScheduler):
                self._records[self._by_id[id(unit)]].arrived = getattr(unit, "last_epoch", None)
            elif isinstance(unit, nn.Module) and vars(unit):
                self._note_places(unit)
        overruled, self._overruled, self._arrivals = self._overruled, set(), []
        self._verdicts.clear()
        return overruled

    def holds_any(self, value: Any, ids: set[int]) -> bool:
        return bool(ids) and any(id(unit) in ids for unit in _units_in(value))

    def has_additions(self, ours: Any, fresh: Any) -> bool:
        """Whether the rank has put tensors of its own into a container, which the fresh one would lack."""
        here, there = (sum(unit not in self._came for unit in _units_in(each)) for each in (ours, fresh))
        return here > there

    def take_pushed(self, values: list[Any], tokens: list[list[int]]) -> None:
        """A pushed model replaces the rank's. The notebook's optimizers train whichever the rank then has."""
        pushed = [
            (value, list(zip(own, parameters_of(value), strict=True)))
            for value, own in zip(values, tokens, strict=True)
            if own and len(own) == len(parameters_of(value))
        ]
        for model, parameters in pushed:
            if isinstance(model, nn.Module):
                successors = {id(self._current(token)): parameter for token, parameter in parameters}
                for earlier in (record.unit() for record in self._records.values()):
                    if isinstance(earlier, Optimizer):
                        _rebind(earlier, successors)
                for token, parameter in parameters:
                    self._register(token, parameter, None)
                for module in model.modules():
                    self._note_places(module)
        for optimizer, parameters in pushed:
            if isinstance(optimizer, Optimizer):
                _rebind(optimizer, {id(parameter): self._current(token) for token, parameter in parameters})

    def _resolve(self, label: Label, fresh: Any) -> Any:
        ours = self._current(label.token)
        if ours is not None and self._changed(ours):
            record = self._records[label.token]
            if record.seen not in (None, label.digest):
                self._overruled.add(id(ours))
            record.seen = label.digest
            self._pinned.pop(label.token, None)
            return ours
        if ours is not None and not isinstance(ours, HOLDERS):
            fresh = _refreshed(ours, fresh, edited=self._records[label.token].arrived != label.digest)
        if label.within and fresh is not ours:
            fresh = self._as_view(fresh, *label.within)
        self._register(label.token, fresh, label.digest)
        self._arrivals.append(fresh)
        return fresh

    def _as_view(self, fresh: torch.Tensor, token: int, offset: int, stride: tuple[int, ...]) -> torch.Tensor:
        base = self._current(token)
        if not (
            is_data(base) and base.is_contiguous() and type(fresh) is torch.Tensor and not fresh.requires_grad
        ):
            return fresh
        last = offset + sum((n - 1) * step for n, step in zip(fresh.shape, stride, strict=True))
        if (base.dtype, base.device) != (fresh.dtype, fresh.device) or offset < 0 or last >= base.numel():
            return fresh
        view: torch.Tensor = base.detach().as_strided(fresh.shape, stride, base.storage_offset() + offset)
        return (
            view if self._changed(base) or torch.equal(view, fresh) else fresh
        )  # else the base is out of date

    def _register(self, token: int, unit: Any, digest: bytes | None) -> None:
        self._records[token], self._by_id[id(unit)] = _Record(weakref.ref(unit), digest, digest), token
        self._came[unit] = True
        self._pinned.pop(token, None)

    def _note_places(self, module: nn.Module) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if (token := self._token(parameter)) is not None:
                self._records[token].place = weakref.ref(module), name

    def _token(self, unit: Any) -> int | None:
        record = self._records.get(token := self._by_id.get(id(unit), -1))
        return token if record and record.unit() is unit else None

    def _current(self, token: int) -> Any:
        if (record := self._records.get(token)) is None:
            return None
        if record.place and isinstance(
            now := getattr(record.place[0](), record.place[1], None), nn.Parameter
        ):
            return now
        return record.unit()

    def _changed(self, unit: Any) -> bool:
        """By content, since fused optimizers, ``.data`` and numpy all write without leaving a mark."""
        if (token := self._token(unit)) is None:
            return True
        if token not in self._verdicts:
            arrived = self._records[token].arrived
            if isinstance(unit, LRScheduler):
                self._verdicts[token] = getattr(unit, "last_epoch", None) != arrived
            elif isinstance(unit, HOLDERS):
                inner = _units_in(list(unit.state.values()) if isinstance(unit, Optimizer) else vars(unit))
                self._verdicts[token] = False  # a part may lead back here
                self._verdicts[token] = any(self._changed(each) for each in inner if _is_tracked(each))
            else:
                self._verdicts[token] = (
                    arrived is None or not is_data(unit) or content_digest(unit) != arrived
                )
        return self._verdicts[token]


def _rebind(optimizer: Optimizer, successors: dict[int, Any]) -> None:
    """Give it other parameters, by the ids of those that it has."""
    for parameters in (group["params"] for group in optimizer.param_groups):
        for index, old in enumerate(parameters):
            if (new := successors.get(id(old))) is not None:
                parameters[index] = new
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


def _is_tracked(unit: Any) -> bool:
    """Tensors of these kinds get no token, and so cannot be told from the rank's own."""
    untold = isinstance(unit, torch.Tensor) and (
        unit.is_meta or unit.layout != torch.strided or unit.is_quantized
    )
    return not (untold or nn.parameter.is_lazy(unit) or (isinstance(unit, np.ndarray) and not is_data(unit)))


def _refreshed(ours: Any, fresh: Any, *, edited: bool) -> Any:
    """The rank has not changed its copy. It stays the same object where an optimizer here may hold it."""
    if isinstance(ours, np.ndarray) or (edited and not isinstance(ours, nn.Parameter)):
        return fresh if edited else ours
    if edited:
        ours.data = fresh.data.to(ours.device)
    if ours.is_leaf:
        ours.requires_grad_(fresh.requires_grad)
    vars(ours).update(vars(fresh))
    return ours


def _all_units_in(value: Any) -> Iterator[Any]:
    for unit in _units_in(value):
        yield from (
            [*unit.modules(), *unit.parameters(), *unit.buffers()] if isinstance(unit, nn.Module) else [unit]
        )


def _units_in(value: Any) -> Iterator[Any]:
    """The outermost tensors, arrays, modules, optimizers and schedulers that a value is or holds."""
    found, seen = [value], {id(value)}
    for each in found:
        if issubclass(type(each), _UNITS):
            yield each
        elif len(found) < _MOST_OBJECTS and not issubclass(type(each), _OPAQUE):
            parts = {id(part): part for part in gc.get_referents(each)[:_MOST_OBJECTS]}
            found += [part for key, part in parts.items() if key not in seen]
            seen.update(parts)
