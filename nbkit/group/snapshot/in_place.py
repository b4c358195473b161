"""Writing a snapshot's training state into objects that stay as they otherwise are."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from nbkit._torch.boxes import local_boxes
from nbkit._torch.exact_copies import has_numbers, is_leaf
from nbkit.group.protocol.image import MappedImage
from nbkit.group.snapshot.identities import identities
from nbkit.group.snapshot.naming import Named
from nbkit.group.snapshot.states import (
    SavedObject,
    entries_of,
    parameter_names,
    parts_by_name,
    unlisted_buffers,
)
from nbkit.parallel.adapter import adapters_for, view_of
from nbkit.parallel.optimizers import keeping_containers
from nbkit.tensors import parse_dtype, to_local
from nbkit.tensors.dtypes import is_distributed
from nbkit.training.checkpoint import objects
from nbkit.training.checkpoint.objects import Mismatch
from nbkit.training.checkpoint.values import encode

Pairs = list[tuple[SavedObject, Named]]


def pair_up(saved: list[SavedObject], present: list[Named]) -> Pairs:
    """Match saved objects with living ones: the very same, unless a new one has taken its name."""
    keys = {each.key for each in saved}
    by_key = {identities.key_of(each.value): each for each in present}
    new = {name: each for key, each in by_key.items() if key not in keys for name in each.names}
    pairs: dict[int, tuple[SavedObject, Named]] = {}
    for each in saved:
        namesakes = (new[name] for name in each.names if name in new and new[name].kind == each.kind)
        if match := next(namesakes, None) or by_key.get(each.key):
            pairs.setdefault(id(match), (each, match))
    return list(pairs.values())


def is_rebuilt(saved: SavedObject, present: Named) -> bool:
    """Whether an object is a new one altogether, and not the saved one in another wrapper."""
    own = (identities.key_of(part) for part in parts_by_name(present.value).values())
    return {saved.key, *(key for key in saved.parts.values() if isinstance(key, tuple))}.isdisjoint(own)


class StateWrite(objects.Restoration):
    """Plans to load one saved object, or raises ``Mismatch``. Its tensors are read into the living ones."""

    def __init__(self, saved: SavedObject, target: Any, names: Mapping[Hashable, str]) -> None:
        if not saved.entries:
            raise Mismatch(saved.problem or "its state was not saved")
        super().__init__({key: each._asdict() for key, each in saved.tensors.items()}, names)
        self.saved, self.target = saved, target
        self._living: dict[str, torch.Tensor] = {}
        for name, value in entries_of(saved.names[0], target).items():
            if name in saved.entries:
                if saved.kind != "loader":
                    encode(objects.to_save(value), name, self._living)
                self.add(name, value, saved.entries[name])
        if saved.peers and saved.key != identities.key_of(target) and not _has_peers(target):
            raise Mismatch("each rank saved a share of it")
        if not all(saved.tensors[key].covers(each) for key, each in self.tensors.items()):
            raise Mismatch("it was sharded in another way")

    def _room(self, key: str, like: Any = None) -> torch.Tensor:
        own, saved = self._living.get(key), self.saved.tensors[key]
        if key not in self.tensors and own is not None and not nn.parameter.is_lazy(own):
            is_alike = (tuple(own.shape), own.dtype) == (saved.shape, parse_dtype(saved.dtype))
            if (
                is_alike
                and _boxes(own) == _boxes(like if is_distributed(like) else own)
                and _is_writable(own)
            ):
                self.tensors[key] = own.detach()
        return super()._room(key, like)

    def storages(self) -> dict[int, torch.UntypedStorage]:
        """By the image's block, the living storage that will hold the same bytes."""
        found = {}
        for key, tensor in self.tensors.items():
            for piece, (box, view) in zip(self.saved.tensors[key].pieces, local_boxes(tensor), strict=False):
                layout = box, view.storage_offset() * view.element_size(), view.stride()
                if (piece.box, piece.offset, piece.stride) == layout:
                    found[piece.block] = view.untyped_storage()
        return found

    def rewind_buffers(self, image: MappedImage) -> None:
        """Write back the buffers that are not persistent, unless they have changed shape, as a cache does."""
        for name, buffer in unlisted_buffers(self.target).items():
            saved = self.saved.buffers.get(name)
            if (
                saved
                and (saved.shape, parse_dtype(saved.dtype)) == (buffer.shape, buffer.dtype)
                and _is_writable(buffer)
            ):
                saved.read_into(buffer.detach(), image)

    def write(self, image: MappedImage) -> None:
        with torch.no_grad():
            for key, tensor in self.tensors.items():
                self.saved.tensors[key].read_into(tensor, image)
        for _, target, state in self._objects:
            with keeping_containers(target.value):
                target.write(state)
        for step in self._certain:
            step()
        if isinstance(self.target, nn.Module):
            _zero_gradients(self.target)
        elif isinstance(self.target, torch.Tensor) and self.target.grad is not None:
            self.target.grad.zero_()


def plan_writes(pairs: Pairs) -> tuple[list[StateWrite], dict[str, str]]:
    """The writes for those that fit, models first, and by the label of each other one, why it does not."""
    names = parameter_names({saved.names[0]: each.value for saved, each in pairs if saved.kind == "model"})
    writes, misfits = [], {}
    for saved, each in sorted(pairs, key=lambda pair: pair[0].kind != "model"):
        try:
            writes.append(StateWrite(saved, each.value, names))
        except Exception as error:  # any object's state_dict may raise
            misfits[each.label] = str(error).rstrip(".")
    return writes, misfits


def _has_peers(optimizer: Any) -> bool:
    return bool(view_of(optimizer).peers)


def _boxes(tensor: torch.Tensor) -> list[Any]:
    return [box for box, _ in local_boxes(tensor)]


def _is_writable(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and all(
        has_numbers(v) and 0 not in v.stride() for _, v in local_boxes(tensor)
    )


@torch.no_grad()
def _zero_gradients(model: nn.Module) -> None:
    """What a step has added up so far belongs to the weights that are gone, and may be NaN."""
    waiting = [
        getattr(owner, name, None)
        for module in model.modules()
        for adapter in adapters_for(module)
        for owner, name in adapter.between_steps(module)
    ]
    for gradient in (*waiting, *(each.grad for each in model.parameters() if is_leaf(each))):
        if isinstance(gradient, torch.Tensor) and (gradient.is_sparse or has_numbers(to_local(gradient))):
            to_local(gradient).zero_()
