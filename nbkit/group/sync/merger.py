"""A rank's side of never overwriting training: merging what arrives with what it has.

Each side's edits since the last arrival both count, field by field. Where both wrote to one tensor, the
rank's numbers stay.
"""

import weakref
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from nbkit.group.codec.pickler import SCALARS
from nbkit.group.sync import merging, units
from nbkit.group.sync.journal import ABSENT, Journal
from nbkit.group.sync.units import HOLDERS, Label, content_digest, is_data, parameters_of
from nbkit.object_graph import WalkResult, reachable, referents

MOST_OBJECTS = 300_000
_SMALL_BYTES = 1 << 14
_UNITS = (torch.Tensor, np.ndarray, *HOLDERS)
_PLAIN = frozenset({list, tuple, dict})
"""Most of a large value's objects are these, which are spared the comparison with each opaque class."""


class _Name(NamedTuple):
    """Stands for a unit in a value's marks: its token, or a negative number if it was made on the rank."""

    number: int
    edition: int = 0
    """How often an edit in the notebook has put a new object in its place."""


@dataclass
class _Record:
    """A unit that came from the notebook."""

    unit: "weakref.ref[Any]"
    arrived: bytes | None
    """Its digest when it arrived. None for one that was pushed, which is the rank's own."""
    seen: bytes | None
    """The digest of the notebook's copy when that was last sent."""
    place: "tuple[weakref.ref[nn.Module], str] | None" = None
    """A parameter's module and name. Sharding puts another object there."""
    requires_grad: bool | None = None
    """This, the class's name and the marks are as the notebook last sent them."""
    class_name: str = ""
    marks: merging.Marks | None = None


class StateMerger:
    """Decides for each unit that arrives whether it may replace the rank's. What the rank changed stays."""

    def __init__(self) -> None:
        self.journal = Journal()
        self._records: dict[int, _Record] = {}
        self._by_id: dict[int, int] = {}
        self._came = WeakIdKeyDictionary()  # the names of all, also of those that have been replaced
        self.pinned: dict[int, Any] = {}
        """By token, units that were changed here, and live on in the notebook under no name that we have."""
        self.conflicts: list[tuple[str, str]] = []
        """The fields that could not be merged, each after the name of its variable, if that is known."""
        self._editions: Counter[int] = Counter()
        self._verdicts: dict[int, bool] = {}
        self._arrivals: list[Any] = []
        self._kept: set[int] = set()  # the ids of the rank's own holders in this load
        self._overruled: set[int] = set()
        units.mergers.append(self)

    def records(self, kept: Container[int]) -> tuple[Any, ...]:
        """The records of the units with these ids, for a snapshot. Others must not be dragged into it."""
        records = {
            token: record
            if not record.place or id(record.place[0]()) in kept
            else replace(record, place=None)
            for token, record in self._records.items()
            if id(record.unit()) in kept or record.unit() is None
        }
        return (
            records,
            [item for item in self._came.items() if id(item[0]) in kept],
            self._editions,
            self.pinned,
        )

    def take_records(self, state: tuple[Any, ...]) -> None:
        self._records, came, self._editions, self.pinned = state
        self._came = WeakIdKeyDictionary()
        for unit, name in came:
            self._came[unit] = name
        self._by_id = {id(record.unit()): token for token, record in self._records.items()}

    def retire(self, tokens: list[int]) -> None:
        """Forget the units with these tokens, which no longer exist in the notebook."""
        for token in tokens:
            self._records.pop(token, None)
            self.pinned.pop(token, None)
            del self._editions[token]
        if tokens:
            self._by_id = {key: token for key, token in self._by_id.items() if token in self._records}

    def pin(self, value: Any, successor: Any = None) -> None:
        """Keep the changed units of a variable that is about to go. They may come back under another name."""
        staying = set(map(id, _all_units_in(successor)))
        for unit in _all_units_in(value) if self._records else ():
            if id(unit) not in staying and (token := self._token(unit)) is not None and self._changed(unit):
                self.pinned[token] = unit
        self._verdicts.clear()

    def settle(self) -> set[int]:
        """End a load, and return the ids of the units that were kept although the notebook's had changed."""
        for unit in self._arrivals:
            if isinstance(unit, nn.Module) and vars(unit):
                self._note_places(unit)
        overruled, self._overruled, self._arrivals, self._kept = self._overruled, set(), [], set()
        self._verdicts.clear()
        return overruled

    def has_changed(self, value: Any) -> bool:
        """Whether the rank has written to any unit in a value, or put one of its own there."""
        changed = any(map(self._changed, _units_in(value)))
        self._verdicts.clear()
        return changed

    def holds_any(self, value: Any, ids: set[int]) -> bool:
        return bool(ids) and any(id(unit) in ids for unit in _all_units_in(value))

    def marks(self, value: Any) -> merging.Marks | None:
        """Fingerprint the fields of a variable, to tell each side's edits apart later."""
        return (
            None if issubclass(type(value), (*_UNITS, *SCALARS, *merging.OPAQUE)) else self.all_marks(value)
        )

    def all_marks(self, value: Any) -> merging.Marks:
        return merging.marks_of(value, self._name)

    def merged(
        self,
        name: str,
        ours: Any,
        fresh: Any,
        then: merging.Marks | None,
        now: merging.Marks | None,
        edited: bool,
    ) -> Any:
        """The successor of a variable, with the rank's changes in it, or ABSENT if tensors would be lost.

        One that was made anew takes only what the rank has put in the place of a unit that it still holds.
        """
        if ours is not None and ours is not fresh and then and now:
            merge = merging.merge(then, mine := self.all_marks(ours), now)
            if not edited:
                paths = (each for each in merge.ranks if type(then.get(each)) is _Name)
                merging.carry_over(ours, fresh, paths, mine)
            else:
                self.conflicts += [(name, merging.written_as(name, ours, each)) for each in merge.conflicts]
                if () in merge.ranks:
                    return ours
                merging.carry_over(ours, fresh, merge.ranks, mine)
        if not edited:
            return fresh
        here, there = (sum(unit not in self._came for unit in _units_in(each)) for each in (ours, fresh))
        return fresh if here <= there else ABSENT

    def take_pushed(self, values: list[Any], tokens: list[list[int | None]]) -> None:
        """Let pushed models replace the rank's, and point the notebook's optimizers at their parameters."""
        pushed = [
            (value, [(t, p) for t, p in zip(own, parameters_of(value), strict=True) if t is not None])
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

    def choose_data(self, label: Label, fresh: Any) -> Any:
        """Return the tensor or array to use: the one that arrives, or the rank's if it has changed that."""
        ours, wants_grad = self._current(label.token), getattr(fresh, "requires_grad", None)
        if ours is None:
            ours = self._as_view(fresh, *label.within) if label.within else fresh
            self._register(label.token, ours, label.digest)
        elif self._records[label.token].seen in (None, label.digest):
            pass
        elif self._changed(ours):
            self._overruled.add(id(ours))
        elif type(ours) is type(fresh) is nn.Parameter and is_data(ours):  # an optimizer here may hold it
            ours.data, self._records[label.token].arrived = fresh.data.to(ours.device), label.digest
        else:
            self._editions[label.token] += 1
            self._register(label.token, ours := fresh, label.digest)
        record = self._records[label.token]
        if record.requires_grad not in (None, wants_grad) and ours.is_leaf:
            self.journal.set_attribute(ours, "requires_grad", wants_grad)
            self.journal.set_attribute(record, "requires_grad", wants_grad)
        record.seen, record.requires_grad = label.digest, wants_grad
        self.pinned.pop(label.token, None)
        return ours

    def choose_holder(self, label: Label, empty: Any) -> Any:
        """Return the module, optimizer or scheduler to use. Its state follows, through ``fill``."""
        ours, record = self._current(label.token), self._records.get(label.token)
        if ours is None or not record or record.marks is None or record.class_name != type(empty).__name__:
            self._editions[label.token] += ours is not None
            self._register(label.token, ours := empty, label.digest)
            self._records[label.token].class_name = type(empty).__name__
        else:
            if record.seen != label.digest and self._changed(ours):
                self._overruled.add(id(ours))
            self._kept.add(id(ours))
            record.seen = label.digest
            self.pinned.pop(label.token, None)
        self._arrivals.append(ours)
        return ours

    def fill(self, holder: Any, state: dict[str, Any]) -> None:
        """Set a holder's state: all of it in a new one, and in the rank's own only the notebook's edits."""
        record, marks = self._records[self._came[holder].number], merging.marks_of(state, self._name)
        if id(holder) not in self._kept or record.marks is None:
            getattr(holder, "__setstate__", vars(holder).update)(state)
        else:
            paths = merging.changed(record.marks, marks)
            if paths:
                ours = {key: value for key, value in vars(holder).items() if key in state}
                _, paths, conflicts = merging.merge(record.marks, self.all_marks(ours), marks)
                if id(holder) in self._overruled and isinstance(holder, Optimizer):
                    paths, conflicts = (
                        {p for p in each if p[:1] != ("state",)} for each in (paths, conflicts)
                    )
                name = f"<{type(holder).__name__}>"
                self.conflicts += [("", merging.written_as(name, holder, each)) for each in conflicts]
            merging.carry_over(state, vars(holder), paths, marks, self.journal)
            self.journal.set_attribute(record, "marks", marks)
        record.marks = marks

    def _name(self, value: Any) -> Hashable:
        """The mark that stands for a unit, or None for any other value.

        A small tensor made here counts by its numbers, as a generator's state is always a new one.
        """
        if not issubclass(type(value), _UNITS):
            return None
        if value not in self._came and is_data(value) and value.nbytes <= _SMALL_BYTES:
            return content_digest(value).hex()
        name: _Name = self._came.get(value, _Name(-id(value)))
        return name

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
        self._came[unit] = _Name(token, self._editions[token])
        self.pinned.pop(token, None)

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
        """Whether the rank has changed a unit.

        It compares contents, since fused optimizers, ``.data`` and numpy all write without a version bump.
        """
        if (token := self._token(unit)) is None:
            return True
        if token not in self._verdicts:
            arrived = self._records[token].arrived
            if isinstance(unit, LRScheduler):
                marks = self._records[token].marks or {}
                self._verdicts[token] = repr(getattr(unit, "last_epoch", None)) != marks.get(("last_epoch",))
            elif isinstance(unit, HOLDERS):
                inner = _units_in(list(unit.state.values()) if isinstance(unit, Optimizer) else vars(unit))
                self._verdicts[token] = False  # a part may lead back here
                self._verdicts[token] = any(self._changed(each) for each in inner if not _is_mapped(each))
            else:
                self._verdicts[token] = arrived is None or content_digest(unit) != arrived
        return self._verdicts[token]


def holds_units(value: Any) -> bool:
    return any(True for _ in _units_in(value))


def first_holder(value: Any) -> Any:
    """A module, optimizer or scheduler that a value is or holds, if there is one."""
    return next((each for each in _units_in(value) if isinstance(each, HOLDERS)), None)


def _rebind(optimizer: Optimizer, successors: dict[int, Any]) -> None:
    """Replace an optimizer's parameters by their successors, which are given by the old ones' ids."""
    for parameters in (group["params"] for group in optimizer.param_groups):
        for index, old in enumerate(parameters):
            if (new := successors.get(id(old))) is not None:
                parameters[index] = new
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


def _is_mapped(unit: Any) -> bool:
    """Whether an array is memory-mapped or holds objects. Such an array gets no token."""
    return isinstance(unit, np.ndarray) and not is_data(unit)


def _all_units_in(value: Any) -> Iterator[Any]:
    for unit in _units_in(value):
        if isinstance(unit, nn.Module):
            yield from [*unit.modules(), *unit.parameters(), *unit.buffers()]
        else:
            optimizer = getattr(unit, "optimizer", unit) if isinstance(unit, LRScheduler) else unit
            yield from [unit, optimizer, *parameters_of(optimizer)]


def _units_in(value: Any) -> Iterator[Any]:
    """The outermost tensors, arrays, modules, optimizers and schedulers that a value is or holds."""
    objects = _contents(value).objects
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _UNITS)}
    return (each for each in objects if type(each) in kinds)


def _contents(value: Any) -> WalkResult:
    opaque = (*_UNITS, *merging.OPAQUE)
    return reachable(
        value, lambda each: referents(each, () if type(each) in _PLAIN else opaque), MOST_OBJECTS
    )


def is_too_large_to_merge(value: Any) -> bool:
    """Whether a value holds so many objects that some are not looked at."""
    return _contents(value).is_cut_short
