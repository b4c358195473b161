"""Writing looping GIFs, with delays that add up to the clip's true duration."""

import math
import struct
from fractions import Fraction
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image

from nbkit.media.grid import FrameSource
from nbkit.media.palette import Quantizer
from nbkit.media.values import Pixels

# Delays are in hundredths of a second, and browsers slow any under two to ten.
MAX_FPS = 50
_LOOP = b"!\xff\x0bNETSCAPE2.0\x03\x01\x00\x00\x00"


def schedule(length: int, fps: Fraction) -> tuple[list[int], list[int]]:
    """Return the frames to keep, and when each starts and the last ends, in hundredths of a second.

    Times are rounded rather than delays, so errors do not add up. Above 50 fps, frames are dropped.

    >>> schedule(3, Fraction(30)), schedule(4, Fraction(100))
    (([0, 1, 2], [0, 3, 7, 10]), ([0, 2], [0, 2, 4]))
    """
    duration = max(length * 100 / fps, Fraction(100, MAX_FPS))
    kept = min(length, math.floor(duration * MAX_FPS / 100))
    times = [math.floor(duration * index / kept + Fraction(1, 2)) for index in range(kept + 1)]
    return [index * length // kept for index in range(kept)], times


def write_gif(source: FrameSource, file: IO[bytes], fps: Fraction, quality: float) -> None:
    kept, times = schedule(source.length, fps)
    quantizer = Quantizer(source, min(round(4 * 64 ** (quality / 75)), 256))
    first_table = last_table = b""
    for number, frame in enumerate(source.frames(None if len(kept) == source.length else kept)):
        indices, table = quantizer.index(frame), quantizer.table
        if number == 0:
            first_table, shown = table, indices
            file.write(
                b"GIF89a" + struct.pack("<HH3B", source.width, source.height, 0xF7, 0, 0) + table + _LOOP
            )
        corner, patch, clear = _changes(indices, shown) if table == last_table else ((0, 0), indices, None)
        picture = Image.fromarray(patch)
        picture.putpalette(table)
        options = {"disposal": 1, "include_color_table": table != first_table}
        pieces = GifImagePlugin.getdata(
            picture,
            corner,
            duration=10 * (times[number + 1] - times[number]),
            **options | ({} if clear is None else {"transparency": clear}),
        )
        file.write(b"".join(pieces))
        pieces.clear()  # Pillow keeps the list in a cycle, which only the collector would free
        shown, last_table = indices, table
    file.write(b";")


def _changes(indices: Pixels, shown: Pixels) -> tuple[tuple[int, int], Pixels, int | None]:
    """Return the changed box's corner and pixels, and the transparent index of its unchanged pixels."""
    changed = indices != shown
    rows, columns = np.flatnonzero(changed.any(1)), np.flatnonzero(changed.any(0))
    if not len(rows):
        return (0, 0), indices[:1, :1], None
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    corner, patch, mask = (int(columns[0]), int(rows[0])), indices[box], changed[box].view(np.uint8)
    masked = patch * mask
    clear = int(masked.max()) + 1
    if clear == 256:
        counts = Image.fromarray(masked).histogram()
        if 0 not in counts:
            return corner, patch, None
        clear = counts.index(0)
    masked += (mask ^ 1) * np.uint8(clear)
    return corner, masked, clear
