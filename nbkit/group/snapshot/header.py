"""The first pickle of an image, which any process can read."""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

from nbkit._torch.remade_groups import GroupRecipe
from nbkit.group.protocol.image import Image
from nbkit.group.protocol.payload import Extent
from nbkit.group.snapshot.states import SavedObject


@dataclass
class SnapshotHeader:
    """What must be in place before the variables can load, and what a new process would lack."""

    pid: int
    groups: list[GroupRecipe]
    path: list[str]
    submodules: list[str]
    sources: dict[str, tuple[str, list[str]]]
    flags: dict[str, Any]
    hooks_made: int
    random: dict[str, Any]
    scalars: dict[str, Any]
    """The variables that hold a number, a flag or a string."""
    objects: list[SavedObject] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    regions: int = 0
    """How many of the blocks are the pickle's buffers. The storages of the device follow them."""
    views: list[Extent] | None = None
    on_device: int = 0
    steps_by_hand: int = 0
    storage_keys: dict[int, int] = field(default_factory=dict)
    """By block, the key of the storage that it was copied from, if that may be written to again."""


def read_header(image: Image) -> tuple[SnapshotHeader, io.BytesIO]:
    """The header, and the file in which the variables follow."""
    file = io.BytesIO(image.pickled())
    return pickle.load(file), file
