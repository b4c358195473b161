"""One rank's part of a snapshot, in memory files."""

import os
from dataclasses import dataclass
from typing import Any, cast

from nbkit.group.protocol import sealed
from nbkit.group.protocol.payload import Extent, part_of, room
from nbkit.group.protocol.sealed import SealedFile


@dataclass
class Image:
    """A pickle, and the blocks of memory that it refers to. An extent names its file by its place.

    The first file is the image's own, and has what training changes. The others may be shared with the
    host's other ranks, with earlier snapshots, or with the notebook.
    """

    files: list[SealedFile]
    outline: Extent
    blocks: list[Extent]
    digests: dict[bytes, int]
    """The blocks that are not expected to change, by their checksums, for the next snapshot to refer to."""
    lent: set[int]
    """The files that came from the notebook. Nothing was copied from those, and they are mapped, not read."""

    def pickled(self) -> Any:
        return self._read_into(self.outline, room(self.outline.size))

    def read(self, block: int, into: Any = None) -> Any:
        """A block in memory that stays valid when the snapshot is deleted."""
        extent = self.blocks[block]
        if into is None and extent.source in self.lent:
            return part_of(self.files[extent.source].map(), extent.offset, extent.size)
        return self._read_into(extent, room(extent.size) if into is None else into)

    def _read_into(self, extent: Extent, memory: Any) -> Any:
        done, descriptor = 0, cast(int, self.files[extent.source].descriptor)
        while done < extent.size:
            part = memoryview(memory).cast("B")[done:][: sealed.MOST_AT_ONCE]
            done += os.preadv(descriptor, [part], extent.offset + done)
        return memory


class MappedImage:
    """Looks at an image's blocks without a copy. What it gives is valid only while the snapshot is kept."""

    def __init__(self, image: Image) -> None:
        if any(file.descriptor is None for file in image.files):
            raise OSError(
                "The snapshot could not arrive, as this process has too many open files. Close some."
            )
        self.image = image
        self._mappings: dict[int, Any] = {}

    def view(self, block: int) -> Any:
        source, offset, size = self.image.blocks[block]
        if source not in self._mappings:
            self._mappings[source] = self.image.files[source].map(is_source=False)
        return part_of(self._mappings[source], offset, size)
