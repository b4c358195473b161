"""A user's value in transit."""

import ctypes
import mmap
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nbkit.group.protocol import recycling, sealed

SEALED_FROM = 1 << 21
"""The size from which tensors go in sealed memory. Below it, a socket is as quick."""
HUGE_BYTES = 1 << 22
"""The size from which huge pages are asked for, since page faults then take longer than the transfer."""
_libc = ctypes.CDLL(None)
_LEAST_FILE = 1 << 24
_FILES_WANTED = 16
_ALIGNMENT = 64  # as torch's allocator
_COPIED_BELOW = 1 << 12  # a step counter must not keep a whole file alive


def memory_of(tensor: torch.Tensor) -> Any:
    """A CPU tensor's storage as a buffer that keeps it alive as ``.storage``.

    ``Tensor.numpy()`` would do, but it leaves the storage unresizable for good.
    """
    storage = tensor.untyped_storage()
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.storage = storage
    return memory


def room(size: int) -> Any:
    """Allocate tensor memory. Where Linux allows it, a large piece gets huge pages, as numpy's arrays do."""
    memory = memory_of(torch.empty(size, dtype=torch.uint8, device="cpu"))
    if size >= HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -ctypes.addressof(memory) % mmap.PAGESIZE
        _libc.madvise(ctypes.byref(memory, skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE)
    return memory


def part_of(whole: Any, offset: int, size: int) -> Any:
    """A slice of a buffer, which keeps the whole alive and knows its offset in it."""
    part: Any = (ctypes.c_char * size).from_address(ctypes.addressof(whole) + offset)
    part.whole, part.offset = whole, offset
    return part


class Extent(NamedTuple):
    """Some bytes of a sealed file, or of the region with this number."""

    source: Any
    offset: int
    size: int


@dataclass
class Payload:
    """A user's value, pickled apart from its message so that a failure to load it cannot break the stream."""

    data: bytes
    regions: list[Any]
    """The memory of its tensors and arrays: buffers, or extents of sealed files."""
    views: list[Extent] | None = None
    """Where the pickle's buffers lie, if some share memory. Otherwise each is a region."""

    def __reduce__(self) -> tuple[Any, ...]:
        regions = [each if type(each) is Extent else pickle.PickleBuffer(each) for each in self.regions]
        return Payload, (self.data, regions, self.views)

    def load(self) -> Any:
        """Unpickle the value, and let go of the regions, which would outlive a tensor that moves to a GPU."""
        buffers, self.regions = self.regions, []
        if buffers and type(buffers[0]) is Extent:
            mapped = {file: file.map() for file in {extent.source for extent in buffers}}
            buffers = [_arrived(mapped[file], offset, size) for file, offset, size in buffers]
        if self.views:
            buffers = [part_of(buffers[region], offset, size) for region, offset, size in self.views]
        return pickle.loads(self.data, buffers=buffers)

    def seal(self) -> None:
        """Move the regions to sealed files, if they are large.

        A file is given back only as a whole, so large regions get their own. Still, files are few.
        """
        total = sum(map(len, self.regions))
        if total < SEALED_FROM or not sealed.IN_MEMORY:
            return
        capacity = max(_LEAST_FILE, total // _FILES_WANTED)
        layouts: list[list[tuple[int, int]]] = []  # for each file, its regions and their offsets
        end = capacity
        for index in sorted(range(len(self.regions)), key=lambda index: len(self.regions[index])):
            if end + len(self.regions[index]) > capacity or not layouts:
                layouts.append([])
                end = 0
            layouts[-1].append((index, end))
            end += -(-len(self.regions[index]) // _ALIGNMENT) * _ALIGNMENT
        raw = list(self.regions)
        contents = [
            (
                [(offset, raw[index]) for index, offset in layout],
                max(1, layout[-1][1] + len(raw[layout[-1][0]])),
            )
            for layout in layouts
        ]
        for layout, file in zip(layouts, recycling.files_for(contents), strict=True):
            for index, offset in layout:
                self.regions[index] = Extent(file, offset, len(raw[index]))

    def freeze(self) -> None:
        """Copy the regions that are not sealed, so that later writes to the value do not show here."""
        self.regions = [each if type(each) is Extent else bytearray(each) for each in self.regions]


def _arrived(mapping: Any, offset: int, size: int) -> Any:
    address = ctypes.addressof(mapping) + offset
    if size < _COPIED_BELOW:
        ctypes.memmove(copy := memory_of(torch.empty(size, dtype=torch.uint8, device="cpu")), address, size)
        return copy
    region: Any = (ctypes.c_char * size).from_address(address)
    region.mapping = mapping
    return region
