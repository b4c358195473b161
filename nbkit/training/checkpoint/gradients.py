"""The gradients of a step that is open, as in mid-accumulation. They are saved and loaded with the optimizer.

The entry ``"<name> gradients"`` has a record for each of that optimizer's parameters. A record's ``slots``
hold the gradient under "grad", and what an adapter keeps back until the next reduction under other names.
Its ``batches``, if it has that, is Accelerate's count of the batches so far.
Under the same layout each rank gets its own back. Under another, all get the mean over the ranks that saved,
which is what the reduction would have made of them.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from nbkit._torch.exact_copies import set_gradient
from nbkit._torch.instances import living
from nbkit._torch.tensors import sparse_parts
from nbkit.parallel import identity, is_piece
from nbkit.parallel.adapter import GradientSlot, adapters_for
from nbkit.parallel.open_steps import accelerators_of, are_kept, were_stepped
from nbkit.parallel.optimizers import all_parameters
from nbkit.tensors import parse_dtype
from nbkit.tensors.dtypes import is_distributed, is_dtensor, to_local
from nbkit.training.checkpoint.values import decode

KIND = "gradients"
NONE, ZEROS, OPEN = range(3)
"""What an optimizer's gradients hold: nothing that a step still needs, only zeros, or a part of a step."""
_ANY_LAYOUT = {"grad", "unreduced"}


def entry_name(optimizer_name: str) -> str:
    """The name of an optimizer's gradients. It is not an identifier, so no keyword argument has it."""
    return f"{optimizer_name} gradients"


class SavedGradients(list[dict[str, Any]]):
    """The records of one optimizer, as a value to save."""


class _Term(NamedTuple):
    """A saved tensor, and its share in a gradient."""

    key: str
    share: float


class Gradients:
    """The gradients of one optimizer's parameters on this rank."""

    def __init__(self, optimizer: Any, names: Mapping[Hashable, str]) -> None:
        self._parameters = all_parameters(optimizer)
        self._labels = [names.get(identity(parameter)) for parameter in self._parameters]
        self._slots = {
            id(p): {"grad": GradientSlot(p, "grad", partial(getattr, p, "grad"), partial(set_gradient, p))}
            for p in self._parameters
        }
        is_sharded = any(is_dtensor(p) or is_piece(p) for p in self._parameters)
        for module in living(nn.Module) if is_sharded else ():
            for slot in (each for adapter in adapters_for(module) for each in adapter.gradient_slots(module)):
                self._slots.get(id(slot.parameter), {})[slot.name] = slot
        self._accelerators = accelerators_of(optimizer)
        self._batches = 0
        self._terms: list[tuple[GradientSlot, list[_Term]]] = []
        self._sparse: list[tuple[GradientSlot, dict[str, _Term]]] = []
        self._zeros: list[GradientSlot] = []
        self._values: list[tuple[GradientSlot, torch.Tensor]] = []

    def _held(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        values = {name: slot.get() for name, slot in self._slots[id(parameter)].items()}
        return {name: value for name, value in values.items() if value is not None}

    @torch.no_grad()
    def status(self) -> int:
        """``NONE``, ``ZEROS`` or ``OPEN``. The ranks save by the highest, since they share tensors."""
        held = [item for parameter in self._parameters for item in self._held(parameter).items()]
        if any(name != "grad" for name, _ in held):
            return OPEN
        if not held or were_stepped(value for _, value in held):
            # To an optimizer with momentum, an unused parameter's zeros are not the same as no gradient.
            return ZEROS if are_kept(value for _, value in held) else NONE
        return OPEN if any(value.is_sparse or to_local(value).any() for _, value in held) else ZEROS

    def records(self, status: int) -> SavedGradients:
        def stored(value: torch.Tensor) -> Any:
            return "zeros" if status == ZEROS else sparse_parts(value) if value.is_sparse else value

        counts = [each.step for each in self._accelerators] if status == OPEN else []
        return SavedGradients(
            {
                **({"batches": counts[0]} if counts else {}),
                "name": label,
                "layout": _layout(parameter),
                "is_local": not any(is_distributed(v) for name, v in held.items() if name != "grad"),
                "slots": {name: stored(value) for name, value in held.items()},
            }
            for label, parameter in zip(self._labels, self._parameters, strict=True)
            for held in [self._held(parameter)]
        )

    def plan(self, nodes: Callable[[], list[Any]], own: Any, *, can_merge: bool) -> bool:
        """Choose what to read, and return whether the gradients can be restored.

        ``nodes`` gives each saved rank's encoded records. ``own`` is this rank's, or None at another size.
        """
        records = None if own is None else self._matched(own)
        if records is not None and all(map(self._fits, self._parameters, records)):
            for parameter, record in zip(self._parameters, records, strict=True):
                for name, value in record["slots"].items():
                    self._add(self._slots[id(parameter)][name], [value], 1)
            return True
        by_rank = [records for node in (nodes() if can_merge else ()) if (records := self._matched(node))]
        columns = list(zip(*by_rank, strict=True))
        if not columns or not all(map(_can_merge, self._parameters, columns)):
            return False
        for parameter, column in zip(self._parameters, columns, strict=True):
            if values := [value for record in column for value in record["slots"].values()]:
                self._add(self._slots[id(parameter)]["grad"], values, len(column))
        return True

    def _matched(self, node: Any) -> list[Any] | None:
        """One rank's records in the order of these parameters: by name if all have one, else by position."""
        records = decode(node, lambda key: _Term(key, 1.0))
        self._batches = max((record.get("batches", 0) for record in records), default=0)
        by_name = {record["name"]: record for record in records}
        if None in by_name or None in self._labels:
            return records if len(records) == len(self._parameters) else None
        return [by_name[label] for label in self._labels] if by_name.keys() >= set(self._labels) else None

    def _fits(self, parameter: torch.Tensor, record: Mapping[str, Any]) -> bool:
        has_slots = record["slots"].keys() <= self._slots[id(parameter)].keys()
        return bool(record["layout"] == _layout(parameter) and record["is_local"] and has_slots)

    def _add(self, slot: GradientSlot, values: list[Any], ranks: int) -> None:
        counts = Counter(value.key for value in values if isinstance(value, _Term))
        if counts:
            self._terms.append((slot, [_Term(key, count / ranks) for key, count in counts.items()]))
        elif sparse := [value for value in values if isinstance(value, dict)]:
            self._sparse += [
                (slot, each | {"values": _Term(each["values"].key, 1 / ranks)}) for each in sparse
            ]
        else:
            self._zeros.append(slot)

    @torch.no_grad()
    def read(self, index: Mapping[str, Any], fill: Callable[[dict[str, torch.Tensor]], None]) -> None:
        """Read the planned tensors with ``fill``, one saved rank's at a time, and add them up."""

        def room(term: _Term, like: torch.Tensor | None = None) -> torch.Tensor:
            dtype = parse_dtype(index[term.key]["dtype"])
            if like is not None and is_distributed(like):
                return torch.zeros_like(like.detach(), dtype=dtype)
            return torch.zeros(index[term.key]["shape"], dtype=dtype, device="cpu")

        sums: dict[GradientSlot, torch.Tensor] = {}

        def add(slot: GradientSlot, value: torch.Tensor, share: float) -> None:
            sums[slot] = sums[slot] + value * share if slot in sums else value * share

        for turn in range(max((len(terms) for _, terms in self._terms), default=0)):
            due = [(slot, terms[turn]) for slot, terms in self._terms if turn < len(terms)]
            rooms = {term.key: room(term, s.parameter if s.name == "grad" else None) for s, term in due}
            fill(rooms)
            for slot, term in due:
                add(slot, rooms.pop(term.key), term.share)
        for slot, parts in self._sparse:
            fill(rooms := {term.key: room(term) for term in parts.values()})
            indices, values = rooms[parts["indices"].key], rooms[parts["values"].key]
            whole = torch.sparse_coo_tensor(indices, values, slot.parameter.shape, check_invariants=True)
            add(slot, whole, parts["values"].share)
        # An adapter's slot comes last, since it may make the gradients views of itself.
        self._values = sorted(sums.items(), key=lambda item: item[0].name != "grad")

    def clear(self) -> None:
        """Drop the present gradients, which belong to a step that will not be taken."""
        for slots in self._slots.values():
            for slot in slots.values():
                slot.set(None)

    @torch.no_grad()
    def apply(self) -> None:
        """Put in the gradients that were read."""
        for each in self._accelerators:
            each.step = self._batches if self._values else 0
        for slot in self._zeros:
            slot.set(torch.zeros_like(slot.parameter))
        for slot, value in self._values:
            parameter = slot.parameter
            if slot.name == "grad":
                value = value.to(parameter.device, getattr(parameter, "grad_dtype", None) or parameter.dtype)
            slot.set(value)


def _layout(parameter: Any) -> list[Any]:
    """How a parameter is held: whole, sharded, or as a piece that passes for a whole tensor."""
    if nn.parameter.is_lazy(parameter):
        return ["lazy"]
    if is_dtensor(parameter):
        return ["sharded", list(parameter.shape), list(parameter.device_mesh.shape)]
    return ["piece" if is_piece(parameter) else "whole", list(parameter.shape)]


def _can_merge(parameter: torch.Tensor, records: tuple[Any, ...]) -> bool:
    kind, *shape = _layout(parameter)
    return kind != "piece" and all(
        record["layout"][0] != "piece"
        and (kind == "lazy" or record["layout"][1] == shape[0])
        and record["slots"].keys() <= _ANY_LAYOUT
        for record in records
    )
