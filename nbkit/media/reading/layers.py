"""A GIF or PNG taken apart into still pictures, each with its place and what becomes of it.

Pillow decodes the stills. Its own playback draws some disposals and blends wrongly.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Literal

from nbkit.media.reading.source import Damaged, take

Disposal = Literal["keep", "clear", "restore"]

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_DISPOSALS: tuple[Disposal, ...] = ("keep", "clear", "restore")
_GIF_DISPOSALS: dict[int, Disposal] = {2: "clear", 3: "restore"}
_PIECE_BYTES = 2**24


@dataclass
class Layer:
    """One frame's own pixels. The bytes at ``spans`` of the file complete the still that ``head`` begins."""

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

    def still(self, file: IO[bytes]) -> bytes:
        pieces = []
        for start, end in self.spans:
            file.seek(start)
            pieces += [take(file, min(_PIECE_BYTES, end - at)) for at in range(start, end, _PIECE_BYTES)]
        if self.head.startswith(_PNG):
            return b"".join([self.head, *(_chunk(b"IDAT", piece) for piece in pieces), _chunk(b"IEND", b"")])
        return b"".join([self.head, *pieces, b";"])


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)


def png_layers(file: IO[bytes]) -> tuple[int, int, Iterator[Layer]]:
    """The height, width and frames. An APNG's poster, which stands in where it cannot play, is no frame."""
    file.seek(16)
    header = take(file, 13)
    if take(file, 4) != _chunk(b"IHDR", header)[-4:]:
        raise Damaged("its header is damaged")
    width, height = struct.unpack(">II", header[:8])
    return height, width, _png_frames(file, Layer(0, 0, width, height), header[8:])


def _png_frames(file: IO[bytes], whole: Layer, coding: bytes) -> Iterator[Layer]:
    colours, promised, given, sequence = b"", 0, 0, 0
    layer: Layer | None = None
    while True:
        length, kind = struct.unpack(">I4s", take(file, 8))
        start = file.tell()
        if kind in (b"fcTL", b"fdAT") and promised:
            if int.from_bytes(take(file, 4)) != sequence:
                raise Damaged(f"its frames are out of order after frame {given}")
            sequence += 1
        if layer and (kind == b"IEND" or (kind == b"fcTL" and promised)):
            if not layer.spans:
                raise Damaged(f"frame {given} has no pixels")
            size = struct.pack(">II", layer.width, layer.height)
            layer.head = _PNG + _chunk(b"IHDR", size + coding) + colours
            yield layer
            given += 1
        if kind == b"IEND" or 0 < promised == given:
            break
        if kind in (b"PLTE", b"tRNS"):
            colours += _chunk(kind, take(file, min(length, 768)))
        elif kind == b"acTL" and layer is None:
            promised = int.from_bytes(take(file, 4))
        elif kind == b"fcTL" and promised:
            width, height, left, top, delay, unit, disposal, blend = struct.unpack(">4I2H2B", take(file, 22))
            if left + width > whole.width or top + height > whole.height or disposal > 2:
                raise Damaged(f"frame {given} does not fit the picture")
            layer = Layer(
                left, top, width, height, delay / (unit or 100), _PNG_DISPOSALS[disposal], blend == 1
            )
        elif kind == b"IDAT" or (kind == b"fdAT" and promised):
            layer = layer if promised else whole
            if layer:
                layer.spans.append((file.tell(), start + length))
        file.seek(start + length + 4)
    if given < promised:
        raise Damaged(f"it is cut short after {given} of {promised} frames")


def gif_layers(file: IO[bytes]) -> tuple[int, int, Iterator[Layer]]:
    """The height, width and frames."""
    file.seek(6)
    width, height, flags, background, _ = struct.unpack("<HHBBB", take(file, 7))
    table = take(file, _table_bytes(flags))
    colour = tuple(table[3 * background : 3 * background + 3]) or (0, 0, 0)
    return height, width, _gif_frames(file, bytes([flags, 0, 0]) + table, colour)


def _table_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 128 else 0


def _skip_blocks(file: IO[bytes]) -> None:
    while length := take(file, 1)[0]:
        take(file, length)


def _gif_frames(file: IO[bytes], screen: bytes, background: tuple[int, ...]) -> Iterator[Layer]:
    control = bytes(4)
    while (mark := take(file, 1)) != b";":
        if mark == b"!":
            label, length = take(file, 2)
            block = take(file, length)
            if label == 0xF9 and length >= 4:
                control = block[:4]
            if length:
                _skip_blocks(file)
        elif mark == b",":
            left, top, width, height, flags = struct.unpack("<4HB", take(file, 9))
            start = file.tell()
            take(file, _table_bytes(flags) + 1)
            _skip_blocks(file)
            options, delay, transparent = struct.unpack("<BHB", control)
            size = struct.pack("<HH", width, height)
            own_control = b"!\xf9\x04" + bytes([options & 1, 0, 0, transparent, 0])
            yield Layer(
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
