"""Looping GIFs that last as long as they should."""

import math
from fractions import Fraction
from typing import IO

import av

from nbkit.media.grid import Film
from nbkit.media.palette import Palette

# Delays are in hundredths of a second, and browsers slow any under two to ten.
MAX_FPS = 50


def schedule(length: int, fps: Fraction) -> tuple[list[int], list[int]]:
    """The frames to keep, and when each starts and the last ends, in hundredths of a second.

    Times are rounded rather than delays, so errors do not add up. Above 50 fps, frames are dropped.

    >>> schedule(3, Fraction(30)), schedule(4, Fraction(100))
    (([0, 1, 2], [0, 3, 7, 10]), ([0, 2], [0, 2, 4]))
    """
    duration = max(length * 100 / fps, Fraction(100, MAX_FPS))
    kept = min(length, math.floor(duration * MAX_FPS / 100))
    times = [math.floor(duration * index / kept + Fraction(1, 2)) for index in range(kept + 1)]
    return [index * length // kept for index in range(kept)], times


def write_gif(film: Film, file: IO[bytes], fps: Fraction, quality: float) -> None:
    kept, times = schedule(film.length, fps)
    palette = Palette(film, min(round(4 * 64 ** (quality / 75)), 256))
    options = {"loop": "0", "final_delay": str(times[-1] - times[-2])}
    with av.open(file, "w", format="gif", options=options) as container:
        stream = container.add_stream("gif", rate=100)
        stream.height, stream.width, stream.pix_fmt = film.height, film.width, "pal8"
        for time, frame in zip(times, film.frames(None if len(kept) == film.length else kept), strict=False):
            picture = av.VideoFrame.from_ndarray((palette.index(frame), palette.argb), format="pal8")  # type: ignore[arg-type]
            picture.pts, picture.time_base = time, Fraction(1, 100)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
