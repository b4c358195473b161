"""Laying out a rank's image, and copying memory into it, so that a host stores equal blocks once.

A block is one storage or array. What training changes goes to the image's own file, whose pages a later
snapshot uses again. The rest, such as frozen weights, goes to a second file, to which later snapshots refer.
A block that several ranks of a host hold is written by one of them, and the others open that rank's file.
"""

import bisect
import ctypes
import functools
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

from nbkit.display import format_bytes
from nbkit.distributed.rendezvous import Rendezvous
from nbkit.errors import NoRoomForSnapshot
from nbkit.group.protocol import sealed
from nbkit.group.protocol.image import Image
from nbkit.group.protocol.payload import Extent, memory_of
from nbkit.group.protocol.sealed import SealedFile
from nbkit.runtime.headroom import host_headroom
from nbkit.tensors.checksum import device_digest, digest

_ALIGNMENT = 64
_LEAST_SHARED = 1 << 14
_MOST_EARLIER_FILES = 16
_STAGING_BYTES = 1 << 25
_CHANGING, _LASTING = range(2)


@dataclass
class _Block:
    """Host memory or a device's storage. ``place`` is where the image has it."""

    memory: Any
    kind: int = _LASTING
    is_shard: bool = False
    digest: bytes | None = None
    place: Extent | None = None


class _Offer(NamedTuple):
    """What a rank tells the others on its host: its files, and the blocks that it has to store."""

    pid: int
    files: list[tuple[int, int]]
    """Each one's descriptor and inode."""
    private_bytes: int
    spare_bytes: int
    headroom: int
    blocks: list[tuple[bytes, int, int]]
    """Each one's checksum, kind and size."""


class ImageDraft:
    """The blocks of an image whose memory has yet to be copied. The pickle's own come first."""

    def __init__(self, regions: list[Any], on_device: list[torch.UntypedStorage]) -> None:
        self._blocks = [_Block(each) for each in (*regions, *on_device)]
        self._starts = sorted((_address(each), index) for index, each in enumerate(regions) if len(each))
        self._by_address = {each.data_ptr(): index for index, each in enumerate(on_device, len(regions))}
        self.headroom = 0
        """The host's free memory, once the image is written."""

    def find(self, storage: torch.UntypedStorage) -> tuple[int, int] | None:
        """The block that holds a storage, and the offset in it."""
        start = storage.data_ptr()
        if start in self._by_address:
            return self._by_address[start], 0
        if storage.device.type == "cpu" and (at := bisect.bisect(self._starts, (start + 1,))):
            first, index = self._starts[at - 1]
            if start + storage.nbytes() <= first + len(self._blocks[index].memory):
                return index, start - first
        return None

    def add(self, storage: torch.UntypedStorage, *, changes: bool, is_shard: bool) -> tuple[int, int]:
        """Include a storage if it is not there yet, and say what is known of it."""
        if (found := self.find(storage)) is None:
            found, self._by_address[storage.data_ptr()] = (len(self._blocks), 0), len(self._blocks)
            self._blocks.append(_Block(_bytes_of(storage) if storage.device.type == "cpu" else storage))
        block = self._blocks[found[0]]
        block.kind, block.is_shard = _CHANGING if changes else block.kind, is_shard
        return found

    def write(
        self, outline: bytes, host: Rendezvous, earlier: Image | None, spare: SealedFile | None, share: float
    ) -> Image:
        """Copy the blocks with the host's other ranks, unless that takes over a ``share`` of free memory."""
        blocks, lent = [*self._blocks, _Block(memoryview(outline), _CHANGING, is_shard=True)], set()
        for block in blocks:
            if type(block.memory) is memoryview and (place := _lent_by_notebook(block.memory)):
                block.place = Extent(*place, len(block.memory))
                lent.add(place[0])
        unplaced = [each for each in blocks if not each.place]
        at_hand = sum(file.size for file in filter(None, [spare, *(earlier.files if earlier else ())]))
        _check_fit(sum(len(each.memory) for each in unplaced) - at_hand, host_headroom(), share)
        has_peers = host.size > 1 and sealed.IN_MEMORY
        for block in unplaced:
            if len(block.memory) >= _LEAST_SHARED and (block.kind or (has_peers and not block.is_shard)):
                block.digest = _digest(block.memory)
        if earlier:
            _refer_to(earlier, unplaced)
        own = [spare or SealedFile.empty("nbkit", 0), SealedFile.empty("nbkit", 0)]
        for block in self._place([each for each in unplaced if not each.place], own, host, share):
            assert block.place
            _copy(block.memory, block.place.source, block.place.offset)
        places = [cast(Extent, each.place) for each in blocks]
        files = {
            file: at for at, file in enumerate(dict.fromkeys([own[0], *(each.source for each in places)]))
        }
        *extents, last = (Extent(files[source], offset, size) for source, offset, size in places)
        digests = {each.digest: at for at, each in enumerate(blocks) if each.digest and each.kind == _LASTING}
        return Image(list(files), last, extents, digests, {files[each] for each in lent})

    def _place(
        self, blocks: list[_Block], own: list[SealedFile], host: Rendezvous, share: float
    ) -> list[_Block]:
        """Give each block its place, and return those that this rank has to write."""
        mine, end = [each for each in blocks if not each.digest], 0
        for block in mine:
            block.place, end = Extent(own[0], end, len(block.memory)), end + _padded(len(block.memory))
        shared = {(each.digest, each.kind, len(each.memory)): each for each in blocks if each.digest}
        handles = [(number := cast(int, each.descriptor), os.fstat(number).st_ino) for each in own]
        offers = (
            host.meet(_Offer(os.getpid(), handles, end, own[0].size, host_headroom(), list(shared))) or []
        )
        has_common = len({key for each in offers for key in each.blocks}) < sum(len(e.blocks) for e in offers)
        files = [
            own if rank == host.rank else _opened(e) if has_common else [] for rank, e in enumerate(offers)
        ]
        can_share = has_common and all(host.meet(all(files)) or ())
        ends, places = _layout(offers, can_share)
        needed = sum(map(sum, ends)) - sum(each.spare_bytes for each in offers)
        _check_fit(needed, free := min(each.headroom for each in offers), share)
        self.headroom = free - needed
        for pair, sizes in zip(files, ends, strict=True):
            for file, size in zip(pair, sizes, strict=False):
                file.size = size
        for file in own:
            os.ftruncate(cast(int, file.descriptor), file.size)
        for block in blocks:
            if block.digest:
                key = block.digest, block.kind, len(block.memory)
                writer, offset = places[host.rank, key]
                block.place = Extent(files[writer][block.kind], offset, len(block.memory))
                mine += [block] if writer == host.rank and shared[key] is block else []
        return mine


def _layout(offers: list[_Offer], can_share: bool) -> tuple[list[list[int]], dict[Any, tuple[int, int]]]:
    """The size of each rank's two files, and for each rank's block, its writer and its offset."""
    holders = defaultdict(list)
    for rank, offer in enumerate(offers):
        for key in offer.blocks:
            holders[key, None if can_share else rank].append(rank)
    ends, places = [[offer.private_bytes, 0] for offer in offers], dict[Any, tuple[int, int]]()
    for (key, _), ranks in holders.items():
        _, kind, size = key
        writer = min((ends[rank][kind], rank) for rank in ranks)[1]
        places |= {(rank, key): (writer, ends[writer][kind]) for rank in ranks}
        ends[writer][kind] += _padded(size)
    return ends, places


def _opened(offer: _Offer) -> list[SealedFile]:
    """Another rank's files, or none if the system does not let this rank open them."""
    files = []
    with suppress(OSError):
        for descriptor, inode in offer.files if sealed.IN_MEMORY else ():
            files.append(SealedFile(number := os.open(f"/proc/{offer.pid}/fd/{descriptor}", os.O_RDWR), 0))
            if os.fstat(number).st_ino != inode:  # the ranks are in different containers
                return []
        return files
    return []


def _refer_to(earlier: Image, blocks: list[_Block]) -> None:
    """Place the blocks that the last image has too. A file stays as a whole, so it must be worth it."""
    known = [
        (block, earlier.blocks[earlier.digests[block.digest]])
        for block in blocks
        if block.kind == _LASTING and block.digest and block.digest in earlier.digests
    ]
    used = Counter[int]()
    for extent in {extent for _, extent in known}:
        used[extent.source] += extent.size
    worthwhile = {
        at for at, size in used.most_common(_MOST_EARLIER_FILES) if 4 * size >= earlier.files[at].size
    }
    for block, (source, offset, size) in known:
        if source in worthwhile and earlier.files[source].descriptor is not None:
            block.place = Extent(earlier.files[source], offset, size)


def _digest(memory: Any) -> bytes | None:
    if type(memory) is memoryview:
        return digest(memory)
    with suppress(torch.OutOfMemoryError):  # on a full card, the block is stored without sharing
        return device_digest(memory)
    return None


def _copy(memory: Any, file: SealedFile, offset: int) -> None:
    if type(memory) is memoryview:
        return file.write(offset, memory)
    whole, staging = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory), _staging()
    for start in range(0, len(whole), _STAGING_BYTES):
        part = whole[start : start + _STAGING_BYTES]
        staging[: len(part)].copy_(part)
        file.write(offset + start, _bytes_of(staging.untyped_storage())[: len(part)])


@functools.cache
def _staging() -> torch.Tensor:
    """The pinned memory through which a GPU's blocks pass. Pinning is slow, so it is done once."""
    return torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


def _check_fit(needed: int, free: int, share: float) -> None:
    if needed > share * free:
        raise NoRoomForSnapshot(
            f"It needs {format_bytes(needed)} of a host's memory, where {format_bytes(free)} is free."
        )


def _lent_by_notebook(memory: memoryview) -> tuple[SealedFile, int] | None:
    return sealed.source_of(_address(memory), len(memory)) if len(memory) and not memory.readonly else None


def _address(memory: memoryview) -> int:
    return 0 if memory.readonly else ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return memoryview(memory_of(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))).cast("B")


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
