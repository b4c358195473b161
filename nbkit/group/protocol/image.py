"""One rank's part of a snapshot, in sealed memory."""

import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch

from nbkit.group.protocol import sealed
from nbkit.group.protocol.payload import Extent, Payload, memory_of, part_of, room
from nbkit.group.protocol.sealed import SealedFile

_ALIGNMENT = 64


@dataclass
class Image:
    """A pickle and its memory. Extents name their file by its place in ``files``.

    The first file is the image's own. The others came from the notebook, and nothing was copied from them.
    """

    files: list[SealedFile]
    outline: Extent
    regions: list[Extent]
    views: list[Extent] | None
    on_device: list[Extent]
    """The storages that were on an accelerator."""

    def pickled(self) -> Any:
        return self._read(self.outline)

    def buffers(self) -> list[Any]:
        """The pickle's buffers.

        They are read into new memory, so no tensor keeps a deleted snapshot alive.
        """
        mapped = [None, *(file.map() for file in self.files[1:])]
        regions = [
            part_of(mapped[each.source], each.offset, each.size) if each.source else self._read(each)
            for each in self.regions
        ]
        return [part_of(regions[region], *place) for region, *place in self.views] if self.views else regions

    def device_bytes(self, index: int) -> torch.UntypedStorage:
        storage: torch.UntypedStorage = self._read(self.on_device[index]).storage
        return storage

    def _read(self, extent: Extent) -> Any:
        if (descriptor := self.files[0].descriptor) is None:
            raise OSError("The snapshot could not arrive, as this rank has too many open files. Close some.")
        memory, done = room(extent.size), 0
        while done < extent.size:
            part = memoryview(memory).cast("B")[done:][: sealed.MOST_AT_ONCE]
            done += os.preadv(descriptor, [part], extent.offset + done)
        return memory


class ImageDraft:
    """An image that is laid out, so that its size is known, but whose memory has yet to be copied."""

    def __init__(self, payload: Payload, on_device: list[torch.UntypedStorage]) -> None:
        self.nbytes = 0
        self._pieces: list[tuple[int, Any]] = []
        self._borrowed: dict[SealedFile, int] = {}
        regions = [self._borrow(region) or self._place(region) for region in payload.regions]
        self._layout = self._place(payload.data), regions, payload.views, list(map(self._place, on_device))

    def seal(self) -> Image:
        return Image([SealedFile.of(self._on_host(), self.nbytes), *self._borrowed], *self._layout)

    def _place(self, piece: Any) -> Extent:
        extent = Extent(0, self.nbytes, len(piece))
        self._pieces.append((self.nbytes, piece))
        self.nbytes += -(-len(piece) // _ALIGNMENT) * _ALIGNMENT
        return extent

    def _borrow(self, region: memoryview) -> Extent | None:
        if not len(region) or region.readonly:
            return None
        if place := sealed.source_of(ctypes.addressof(ctypes.c_char.from_buffer(region)), len(region)):
            return Extent(self._borrowed.setdefault(place[0], len(self._borrowed) + 1), place[1], len(region))
        return None

    def _on_host(self) -> Iterator[tuple[int, Any]]:
        """Yield each piece in host memory, one at a time, so that the host needs no room for all at once."""
        for offset, piece in self._pieces:
            if isinstance(piece, torch.UntypedStorage):
                on_host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(cast(Any, piece).cpu())
                piece = memoryview(memory_of(on_host)).cast("B")
            yield offset, piece
