"""A snapshot's list of its training objects, with each one's state as a checkpoint has it.

The list refers to the same blocks as the pickle, and needs none of the user's code to be read. It serves
where the objects themselves cannot be put back: in a paused run, in a rebuilt model, and in a checkpoint.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from nbkit._torch.boxes import Box, local_boxes
from nbkit._torch.exact_copies import dtensor_parts, has_own_storage
from nbkit._torch.loaders import has_no_place_yet
from nbkit._torch.modules import transient_buffers
from nbkit.group.protocol.image import MappedImage
from nbkit.group.snapshot.draft import ImageDraft
from nbkit.group.snapshot.identities import Key, identities
from nbkit.group.snapshot.naming import Named
from nbkit.parallel import clean_name, has_state, view_of
from nbkit.tensors import parse_dtype
from nbkit.tensors.dtypes import is_dtensor, to_local
from nbkit.tensors.shards import holders, shard_groups
from nbkit.training.checkpoint import objects
from nbkit.training.checkpoint.values import encode


class Piece(NamedTuple):
    """A rectangle of a tensor, and where a block has it. ``offset`` is in bytes."""

    box: Box
    block: int
    offset: int
    stride: tuple[int, ...]


class SavedTensor(NamedTuple):
    """One rank's pieces of a tensor. ``holders`` are the ranks that have the others, if it is sharded."""

    shape: tuple[int, ...]
    dtype: str
    holders: tuple[int, ...]
    pieces: list[Piece]

    def read_into(self, target: torch.Tensor, image: MappedImage) -> None:
        """Copy what the pieces have of this rank's part of a tensor."""
        for box, view in local_boxes(target):
            for piece in self.pieces:
                if (common := _overlap(box, piece.box)) is not None:
                    view[_within(common, box)] = self.view(piece, image)[_within(common, piece.box)]

    def view(self, piece: Piece, image: MappedImage) -> torch.Tensor:
        dtype, memory = parse_dtype(self.dtype), image.view(piece.block)
        count = (len(memory) - piece.offset) // dtype.itemsize
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=piece.offset)
        return flat.as_strided([each.stop - each.start for each in piece.box], piece.stride)

    def covers(self, target: torch.Tensor) -> bool:
        """Whether the pieces have all of this rank's part of a tensor."""
        for box, view in local_boxes(target):
            overlaps = (_overlap(box, piece.box) for piece in self.pieces)
            sizes = (
                torch.Size(s.stop - s.start for s in each).numel() for each in overlaps if each is not None
            )
            if sum(sizes) < view.numel():
                return False
        return True


@dataclass
class SavedObject:
    """One training object. Its ``entries`` are a checkpoint's, for it and for any optimizers within it."""

    label: str
    names: list[str]
    kind: str
    key: Key | None
    entries: dict[str, Any] = field(default_factory=dict)
    """Empty if it has no state, or if that could not be read."""
    tensors: dict[str, SavedTensor] = field(default_factory=dict)
    peers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For an optimizer of which this rank has a share, the ranks that have the others."""
    parts: dict[str, Key] = field(default_factory=dict)
    """A model's layers and parameters, by their names."""
    buffers: dict[str, SavedTensor] = field(default_factory=dict)
    """A model's buffers that its ``state_dict`` leaves out, by their names."""
    steps: int = 0
    """The steps that an optimizer has taken."""
    problem: str = ""
    is_pickled: bool = True


def entries_of(name: str, value: Any) -> dict[str, Any]:
    """The objects that a checkpoint stores for one name, in the order in which they are loaded."""
    return objects.wrapped_optimizers(name, value) | {name: value}


def parameter_names(models: Mapping[str, Any]) -> dict[Hashable, str]:
    """As a checkpoint names parameters, leaving out any model whose state cannot be read."""
    names: dict[Hashable, str] = {}
    for name, model in models.items():
        try:
            names = objects.parameter_names({name: model}) | names
        except Exception:
            continue
    return names


def parts_by_name(model: Any) -> dict[str, Any]:
    """A model's layers and parameters, under names that wrappers do not change. The model itself is ""."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return {"": model}
    named = [*model.named_modules(), *model.named_parameters()]
    return {clean_name(model, name): part for name, part in named} | {"": model}


def unlisted_buffers(model: Any) -> dict[str, torch.Tensor]:
    """A model's plain buffers that are not persistent, under names that wrappers do not change."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return {}
    return {
        clean_name(model, f"{prefix}.{name}".lstrip(".")): buffer
        for prefix, module in model.named_modules()
        for name, buffer in transient_buffers(module).items()
        if type(buffer) is torch.Tensor and has_own_storage(buffer) and buffer.numel()
    }


class StateCapture:
    """Reads the state of training objects. It must come before pickling, as it makes models reshard."""

    def __init__(self, named: list[Named], steps_taken: Any) -> None:
        self._names = parameter_names({each.names[0]: each.value for each in named if each.kind == "model"})
        self._tensors: dict[str, dict[str, torch.Tensor]] = {}
        self._shardings: dict[Any, _Sharding] = {}
        self._buffers = [unlisted_buffers(each.value) for each in named]
        self.saved = [self._read(each) for each in named]
        for each, saved in zip(named, self.saved, strict=True):
            saved.steps = steps_taken.get(each.value, 0) if each.kind == "optimizer" else 0

    def _read(self, named: Named) -> SavedObject:
        saved = SavedObject(named.label, named.names, named.kind, identities.key_of(named.value))
        tensors = self._tensors[named.names[0]] = dict[str, torch.Tensor]()
        if not (has_state(named.value) or named.kind == "weight") or has_no_place_yet(named.value):
            return saved
        try:
            for name, value in entries_of(named.names[0], named.value).items():
                node = encode(objects.to_save(value), name, tensors)
                saved.entries[name] = objects.describe(value, self._names) | {"state": node}
                if saved.entries[name]["kind"] == "optimizer" and (peers := view_of(value).peers):
                    saved.peers[name] = peers
            if odd := [key for key, each in tensors.items() if not all(map(has_own_storage, _views(each)))]:
                raise TypeError(f"{odd[0]} is not a plain tensor")
        except Exception as error:  # the object itself may still be pickled
            saved.entries = {}  # and a loader such as Accelerate's has the method, but no state
            saved.problem = "" if named.kind == "loader" else f"{error!s:.120}".rstrip(".")
            tensors.clear()
        keys = {name: identities.key_of(part) for name, part in parts_by_name(named.value).items()}
        saved.parts = {name: key for name, key in keys.items() if key is not None}
        return saved

    def locate(self, draft: ImageDraft, trained: Iterable[torch.Tensor]) -> None:
        """Find each tensor in the image, and tell that which of its blocks training changes."""
        for saved, buffers in zip(self.saved, self._buffers, strict=True):
            changes, tensors = saved.kind != "model", self._tensors[saved.names[0]]
            saved.tensors = {key: self._located(each, draft, changes) for key, each in tensors.items()}
            saved.buffers = {key: self._located(each, draft, changes) for key, each in buffers.items()}
        for tensor in trained:
            for view in filter(has_own_storage, _views(tensor)):
                if draft.find(storage := view.untyped_storage()):
                    draft.add(storage, changes=True, is_shard=self._sharding(tensor).is_unique)

    def _located(self, tensor: torch.Tensor, draft: ImageDraft, changes: bool) -> SavedTensor:
        sharding, pieces = self._sharding(tensor), []
        for box, view in zip(sharding.boxes, _views(tensor), strict=False):
            block, start = draft.add(view.untyped_storage(), changes=changes, is_shard=sharding.is_unique)
            start += int(view.storage_offset()) * view.element_size()
            pieces.append(Piece(box, block, start, view.stride()))
        return SavedTensor(
            tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), sharding.holders, pieces
        )

    def _sharding(self, tensor: Any) -> "_Sharding":
        """It is slow to work out for a DTensor, and most have it in common with others."""
        if not is_dtensor(tensor):
            return _sharding_of(tensor)
        if (key := (id(tensor.device_mesh), tensor.placements, tensor.shape)) not in self._shardings:
            self._shardings[key] = _sharding_of(tensor)
        return self._shardings[key]


class _Sharding(NamedTuple):
    """Which rectangles of a tensor this rank has, and whether it alone has them."""

    boxes: list[Box]
    holders: tuple[int, ...]
    is_unique: bool


def _sharding_of(tensor: torch.Tensor) -> _Sharding:
    ranks, shards = holders(tensor), math.prod(each.size() for each in shard_groups(tensor))
    return _Sharding([box for box, _ in local_boxes(tensor) if tensor.numel()], ranks, shards == len(ranks))


def _views(tensor: torch.Tensor) -> list[torch.Tensor]:
    if is_dtensor(tensor):
        return [to_local(dtensor_parts(tensor)[0][1])]
    return [view for _, view in local_boxes(tensor)]


def _overlap(first: Box, second: Box) -> Box | None:
    common = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )
    return common if all(each.start < each.stop for each in common) else None


def _within(part: Box, whole: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, whole, strict=True))
