"""The formats that imageio writes: animated WebP and PNG, and a contact sheet."""

import itertools
import math
from fractions import Fraction
from typing import IO, Any

import imageio.v3 as iio
import numpy as np

from nbkit.media.grid import FrameSource, interleaved

SHEET_FRAMES = 64
_SHEET_GAP = 4


def _write_animation(
    source: FrameSource, file: IO[bytes], fps: Fraction, extension: str, **options: Any
) -> None:
    times = [round(1000 * index / fps) for index in range(source.length + 1)]
    delays = [max(end - start, 1) for start, end in itertools.pairwise(times)]
    frames = [interleaved(frame) for frame in source.frames()]
    duration = delays if len(delays) > 1 else delays[0]
    encoded = iio.imwrite(
        "<bytes>",
        frames,
        plugin="pillow",
        extension=extension,
        is_batch=True,
        duration=duration,
        loop=0,
        **options,
    )
    file.write(encoded)


def write_webp(source: FrameSource, file: IO[bytes], fps: Fraction, quality: float) -> None:
    _write_animation(source, file, fps, ".webp", quality=min(quality, 99), lossless=quality == 100)


def write_apng(source: FrameSource, file: IO[bytes], fps: Fraction, quality: float) -> None:
    _write_animation(source, file, fps, ".png")


def write_sheet(source: FrameSource, file: IO[bytes], fps: Fraction, quality: float) -> None:
    """Write a contact sheet: evenly spaced frames in reading order, in a picture that is about square."""
    chosen = np.linspace(0, source.length - 1, min(source.length, SHEET_FRAMES)).round().astype(int).tolist()
    columns = min(math.ceil(math.sqrt(len(chosen) * source.height / source.width)), len(chosen))
    down, across = source.height + _SHEET_GAP, source.width + _SHEET_GAP
    shape = (math.ceil(len(chosen) / columns) * down - _SHEET_GAP, columns * across - _SHEET_GAP, 3)
    sheet = np.full(shape, 255, np.uint8)
    for position, frame in enumerate(source.frames(chosen)):
        y, x = position // columns * down, position % columns * across
        sheet[y : y + source.height, x : x + source.width] = interleaved(frame)
    file.write(iio.imwrite("<bytes>", sheet, plugin="pillow", extension=".png", is_batch=False))
