"""Parsing a GIF or PNG into subframes: still pictures, each with its position, delay and disposal.

Pillow decodes the stills. Its own playback draws some disposals and blends wrongly.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Literal

from nbkit.media.reading.decoder import DamagedFile, read_exactly

Disposal = Literal["keep", "clear", "restore"]

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_DISPOSALS: tuple[Disposal, ...] = ("keep", "clear", "restore")
_GIF_DISPOSALS: dict[int, Disposal] = {2: "clear", 3: "restore"}
_PIECE_BYTES = 2**24


@dataclass
class Subframe:
    """The rectangle that one frame draws. ``head`` and the file's bytes at ``spans`` make an image of it."""

    left: int
    top: int
    width: int
    height: int
    seconds: float = 0.0
    disposal: Disposal = "keep"
    blends: bool = False
    background: tuple[int, ...] = (0, 0, 0)
    head: bytes = b""
    spans: list[tuple[int, int]] = field(default_factory=list)

    def as_image_file(self, file: IO[bytes]) -> bytes:
        pieces = []
        for start, end in self.spans:
            file.seek(start)
            pieces += [
                read_exactly(file, min(_PIECE_BYTES, end - at)) for at in range(start, end, _PIECE_BYTES)
            ]
        if self.head.startswith(_PNG):
            return b"".join([self.head, *(_chunk(b"IDAT", piece) for piece in pieces), _chunk(b"IEND", b"")])
        return b"".join([self.head, *pieces, b";"])


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)


def parse_png(file: IO[bytes]) -> tuple[int, int, Iterator[Subframe]]:
    """Return a PNG's height, width and subframes. An APNG's fallback picture is not counted as a frame."""
    file.seek(16)
    header = read_exactly(file, 13)
    if read_exactly(file, 4) != _chunk(b"IHDR", header)[-4:]:
        raise DamagedFile("its header is damaged")
    width, height = struct.unpack(">II", header[:8])
    return height, width, _png_frames(file, Subframe(0, 0, width, height), header[8:])


def _png_frames(file: IO[bytes], whole: Subframe, coding: bytes) -> Iterator[Subframe]:
    colours, promised, given, sequence = b"", 0, 0, 0
    subframe: Subframe | None = None
    while True:
        length, kind = struct.unpack(">I4s", read_exactly(file, 8))
        start = file.tell()
        if kind in (b"fcTL", b"fdAT") and promised:
            if int.from_bytes(read_exactly(file, 4)) != sequence:
                raise DamagedFile(f"its frames are out of order after frame {given}")
            sequence += 1
        if subframe and (kind == b"IEND" or (kind == b"fcTL" and promised)):
            if not subframe.spans:
                raise DamagedFile(f"frame {given} has no pixels")
            size = struct.pack(">II", subframe.width, subframe.height)
            subframe.head = _PNG + _chunk(b"IHDR", size + coding) + colours
            yield subframe
            given += 1
        if kind == b"IEND" or 0 < promised == given:
            break
        if kind in (b"PLTE", b"tRNS"):
            colours += _chunk(kind, read_exactly(file, min(length, 768)))
        elif kind == b"acTL" and subframe is None:
            promised = int.from_bytes(read_exactly(file, 4))
        elif kind == b"fcTL" and promised:
            width, height, left, top, delay, unit, disposal, blend = struct.unpack(
                ">4I2H2B", read_exactly(file, 22)
            )
            if left + width > whole.width or top + height > whole.height or disposal > 2:
                raise DamagedFile(f"frame {given} does not fit the picture")
            subframe = Subframe(
                left, top, width, height, delay / (unit or 100), _PNG_DISPOSALS[disposal], blend == 1
            )
        elif kind == b"IDAT" or (kind == b"fdAT" and promised):
            subframe = subframe if promised else whole
            if subframe:
                subframe.spans.append((file.tell(), start + length))
        file.seek(start + length + 4)
    if given < promised:
        raise DamagedFile(f"it is cut short after {given} of {promised} frames")


def parse_gif(file: IO[bytes]) -> tuple[int, int, Iterator[Subframe]]:
    """Return a GIF's height, width and subframes."""
    file.seek(6)
    width, height, flags, background, _ = struct.unpack("<HHBBB", read_exactly(file, 7))
    table = read_exactly(file, _table_bytes(flags))
    colour = tuple(table[3 * background : 3 * background + 3]) or (0, 0, 0)
    return height, width, _gif_frames(file, bytes([flags, 0, 0]) + table, colour)


def _table_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 128 else 0


def _skip_blocks(file: IO[bytes]) -> None:
    while length := read_exactly(file, 1)[0]:
        read_exactly(file, length)


def _gif_frames(file: IO[bytes], screen: bytes, background: tuple[int, ...]) -> Iterator[Subframe]:
    control = bytes(4)
    while (mark := read_exactly(file, 1)) != b";":
        if mark == b"!":
            label, length = read_exactly(file, 2)
            block = read_exactly(file, length)
            if label == 0xF9 and length >= 4:
                control = block[:4]
            if length:
                _skip_blocks(file)
        elif mark == b",":
            left, top, width, height, flags = struct.unpack("<4HB", read_exactly(file, 9))
            start = file.tell()
            read_exactly(file, _table_bytes(flags) + 1)
            _skip_blocks(file)
            options, delay, transparent = struct.unpack("<BHB", control)
            size = struct.pack("<HH", width, height)
            own_control = b"!\xf9\x04" + bytes([options & 1, 0, 0, transparent, 0])
            yield Subframe(
                left,
                top,
                width,
                height,
                seconds=delay / 100 if delay > 1 else 0,
                disposal=_GIF_DISPOSALS.get(options >> 2 & 7, "keep"),
                blends=True,
                background=(0, 0, 0) if options & 1 else background,
                head=b"GIF89a" + size + screen + own_control + b"," + bytes(4) + size + bytes([flags]),
                spans=[(start, file.tell())],
            )
            control = bytes(4)
