"""Still and animated pictures, through Pillow. Their sizes and times are read before any pixel."""

import io
import itertools
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin

from nbkit.media.reading.layers import gif_layers, png_layers
from nbkit.media.reading.source import Damaged, Timeline, take
from nbkit.media.values import Pixels

# What browsers give a frame that states no delay.
_DEFAULT_DELAY_S = 0.1
_ORIENTATION = 0x0112


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, SyntaxError, IndexError, ValueError, struct.error) as error:
        raise Damaged(error) from error


def _rgba(image: Image.Image) -> Image.Image:
    if not image.mode.startswith("I"):
        return image.convert("RGBA")
    grey = np.asarray(image)  # 16 bits, which Pillow would clip to 8
    alpha = np.where(grey == image.info.get("transparency", -1), 0, 255)
    return Image.fromarray(np.dstack([grey >> 8, alpha]).astype(np.uint8)).convert("RGBA")


class Picture:
    """The ``Source`` of a picture file. A subclass reads the headers and draws the frames."""

    height: int
    width: int
    timeline: Timeline

    def look(self) -> None:
        if not (self.height and self.width and self.timeline.frames):
            raise Damaged("it holds no picture")

    def count(self) -> None:
        pass

    def frames(self, indices: Sequence[int], height: int, width: int) -> Iterator[Pixels]:
        with _blaming_the_file():
            for frame in self._draw(indices):
                yield np.asarray(frame.resize((width, height), Image.Resampling.BILINEAR))

    def _draw(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        raise NotImplementedError

    def _time(self, delays: Sequence[float], slack: float) -> None:
        shown = delays if len(delays) == 1 else [delay or _DEFAULT_DELAY_S for delay in delays]
        self.timeline = Timeline([0.0, *itertools.accumulate(shown)], slack)


class Layered(Picture):
    """A GIF or PNG, of which only the first ``limit`` frames matter."""

    def __init__(self, file: IO[bytes], limit: int | None, *, is_gif: bool) -> None:
        self._file = file
        height, width, layers = (gif_layers if is_gif else png_layers)(file)
        self._layers = list(itertools.islice(layers, limit))
        # A GIF's first frame may be larger than its stated screen. Later ones are cropped to it.
        first = self._layers[:1]
        self.height = max([height, *(layer.top + layer.height for layer in first)])
        self.width = max([width, *(layer.left + layer.width for layer in first)])
        for layer in self._layers:
            if layer.width * layer.height > max(self.height * self.width, 2**24):
                raise Damaged(f"a frame of {layer.width}x{layer.height} does not fit the picture")
        self._time([layer.seconds for layer in self._layers], 5.001e-3 if is_gif else 5.01e-4)

    def _draw(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        # All is laid over black in the end, so the canvas needs no alpha of its own.
        canvas, wanted = None, set(indices)
        for index, layer in enumerate(self._layers[: indices[-1] + 1]):
            still = Image.new("RGBA", (layer.width, layer.height)) if not layer.width * layer.height else None
            still = still or _rgba(Image.open(io.BytesIO(layer.still(self._file)), formats=["GIF", "PNG"]))
            canvas = canvas or Image.new("RGB", (self.width, self.height), layer.background)
            box = (layer.left, layer.top, layer.left + layer.width, layer.top + layer.height)
            before = canvas.crop(box) if layer.disposal == "restore" else layer.background
            if not layer.blends:
                canvas.paste(layer.background, box)
            canvas.paste(still, box, still)
            if index in wanted:
                yield canvas
            if layer.disposal != "keep":
                canvas.paste(before, box)


class Oriented(Picture):
    """A picture that Pillow draws rightly by itself, and that EXIF may turn."""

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


class Jpeg(Oriented):
    """One frame: further pictures in the file are previews or gain maps."""

    def __init__(self, file: IO[bytes]) -> None:
        with _blaming_the_file():
            image = JpegImagePlugin.JpegImageFile(file)
        # Programs often tell Pillow to put up with cut files, so the end mark is looked for here.
        if b"\xff\xd9" not in file.read():
            raise Damaged("it is cut short")
        super().__init__(file, image.height, image.width, image.info.get("exif", b""))
        self._time([0.0], 0)


class WebP(Oriented):
    """Its chunks are read here, because libwebp makes its canvas as soon as it opens a file."""

    def __init__(self, file: IO[bytes]) -> None:
        end = 8 + int.from_bytes(take(file, 8)[4:], "little")
        file.seek(0, os.SEEK_END)
        if file.tell() < end:
            raise Damaged("it is cut short")
        position, width, height, exif, delays = 12, 0, 0, b"", []
        while position + 8 <= end:
            file.seek(position)
            kind, length = struct.unpack("<4sI", take(file, 8))
            data = take(file, min(length, 2**20 if kind == b"EXIF" else 16))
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
        self._time(delays or [0.0], 5.01e-4)
