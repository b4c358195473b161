"""Decoding still and animated pictures with Pillow. Sizes and delays are read before any pixel is."""

import io
import itertools
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin

from nbkit.media.reading.decoder import DamagedFile, FrameTimes, read_exactly
from nbkit.media.reading.subframes import parse_gif, parse_png
from nbkit.media.values import Pixels

# What browsers give a frame that states no delay.
_DEFAULT_DELAY_S = 0.1
_ORIENTATION = 0x0112


@contextmanager
def _as_damaged_file() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, SyntaxError, IndexError, ValueError, struct.error) as error:
        raise DamagedFile(error) from error


def _rgba(image: Image.Image) -> Image.Image:
    if not image.mode.startswith("I"):
        return image.convert("RGBA")
    grey = np.asarray(image)  # 16 bits, which Pillow would clip to 8
    alpha = np.where(grey == image.info.get("transparency", -1), 0, 255)
    return Image.fromarray(np.dstack([grey >> 8, alpha]).astype(np.uint8)).convert("RGBA")


class PillowDecoder:
    """The ``Decoder`` of a picture file. A subclass reads the headers and draws the frames."""

    height: int
    width: int
    timeline: FrameTimes

    def probe(self) -> None:
        if not (self.height and self.width and self.timeline.frames):
            raise DamagedFile("it holds no picture")

    def count_frames(self) -> None:
        pass

    def frames(self, indices: Sequence[int], height: int, width: int) -> Iterator[Pixels]:
        with _as_damaged_file():
            for frame in self._draw(indices):
                yield np.asarray(frame.resize((width, height), Image.Resampling.BILINEAR))

    def _draw(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        raise NotImplementedError

    def _set_timeline(self, delays: Sequence[float], slack: float) -> None:
        shown = delays if len(delays) == 1 else [delay or _DEFAULT_DELAY_S for delay in delays]
        self.timeline = FrameTimes([0.0, *itertools.accumulate(shown)], slack)


class GifPngDecoder(PillowDecoder):
    """Decodes the first ``limit`` frames of a GIF or PNG, by drawing its subframes on a canvas."""

    def __init__(self, file: IO[bytes], limit: int | None, *, is_gif: bool) -> None:
        self._file = file
        height, width, subframes = (parse_gif if is_gif else parse_png)(file)
        self._subframes = list(itertools.islice(subframes, limit))
        # A GIF's first frame may be larger than its stated screen. Later ones are cropped to it.
        first = self._subframes[:1]
        self.height = max([height, *(patch.top + patch.height for patch in first)])
        self.width = max([width, *(patch.left + patch.width for patch in first)])
        for patch in self._subframes:
            if patch.width * patch.height > max(self.height * self.width, 2**24):
                raise DamagedFile(f"a frame of {patch.width}x{patch.height} does not fit the picture")
        self._set_timeline([patch.seconds for patch in self._subframes], 5.001e-3 if is_gif else 5.01e-4)

    def _draw(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        # Transparent pixels end up over black, so the canvas needs no alpha channel.
        canvas, wanted = None, set(indices)
        for index, patch in enumerate(self._subframes[: indices[-1] + 1]):
            still = Image.new("RGBA", (patch.width, patch.height)) if not patch.width * patch.height else None
            still = still or _rgba(
                Image.open(io.BytesIO(patch.as_image_file(self._file)), formats=["GIF", "PNG"])
            )
            canvas = canvas or Image.new("RGB", (self.width, self.height), patch.background)
            box = (patch.left, patch.top, patch.left + patch.width, patch.top + patch.height)
            before = canvas.crop(box) if patch.disposal == "restore" else patch.background
            if not patch.blends:
                canvas.paste(patch.background, box)
            canvas.paste(still, box, still)
            if index in wanted:
                yield canvas
            if patch.disposal != "keep":
                canvas.paste(before, box)


class ExifDecoder(PillowDecoder):
    """Decodes a format that Pillow plays correctly by itself, and applies its EXIF orientation."""

    def __init__(self, file: IO[bytes], height: int, width: int, exif: bytes) -> None:
        self._file = file
        tags = Image.Exif()
        try:
            tags.load(exif)
            sideways = tags.get(_ORIENTATION) in (5, 6, 7, 8)
        except (SyntaxError, struct.error):  # a camera's faulty tags do not spoil its picture
            sideways = False
        self.height, self.width = (width, height) if sideways else (height, width)

    def _draw(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        self._file.seek(0)
        with Image.open(self._file, formats=["WEBP", "JPEG"]) as image:
            for index in indices:
                image.seek(index)
                frame = _rgba(ImageOps.exif_transpose(image) or image)
                canvas = Image.new("RGB", frame.size)
                canvas.paste(frame, mask=frame)
                yield canvas


class JpegDecoder(ExifDecoder):
    """Decodes a JPEG as one frame. Further pictures in the file are previews or gain maps."""

    def __init__(self, file: IO[bytes]) -> None:
        with _as_damaged_file():
            image = JpegImagePlugin.JpegImageFile(file)
        # Programs often set Pillow to accept truncated files, so look for the end marker here.
        if b"\xff\xd9" not in file.read():
            raise DamagedFile("it is cut short")
        super().__init__(file, image.height, image.width, image.info.get("exif", b""))
        self._set_timeline([0.0], 0)


class WebPDecoder(ExifDecoder):
    """Decodes a WebP. It parses the chunks itself, since libwebp allocates the whole canvas on opening."""

    def __init__(self, file: IO[bytes]) -> None:
        end = 8 + int.from_bytes(read_exactly(file, 8)[4:], "little")
        file.seek(0, os.SEEK_END)
        if file.tell() < end:
            raise DamagedFile("it is cut short")
        position, width, height, exif, delays = 12, 0, 0, b"", []
        while position + 8 <= end:
            file.seek(position)
            kind, length = struct.unpack("<4sI", read_exactly(file, 8))
            data = read_exactly(file, min(length, 2**20 if kind == b"EXIF" else 16))
            bits = int.from_bytes(data[:16], "little")
            if kind == b"VP8X":
                width, height = (bits >> 32) % 2**24 + 1, (bits >> 56) % 2**24 + 1
            elif kind == b"VP8L" and not width:
                width, height = (bits >> 8) % 2**14 + 1, (bits >> 22) % 2**14 + 1
            elif kind == b"VP8 " and not width:
                width, height = (bits >> 48) % 2**14, (bits >> 64) % 2**14
            elif kind == b"ANMF":
                delays.append((bits >> 96) % 2**24 / 1000)
            elif kind == b"EXIF":
                exif = data
            position += 8 + length + length % 2
        super().__init__(file, height, width, exif)
        self._set_timeline(delays or [0.0], 5.01e-4)
