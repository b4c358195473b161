"""``save_video``, and the table of formats behind it."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module
from time import monotonic
from typing import IO, Any, NamedTuple, TypeVar, Unpack

from nbkit import storage
from nbkit.display import Block, Cell, Layout, Line, Live, bar, is_live
from nbkit.media.clips import Videos
from nbkit.media.grid import FrameSource, Grid, GridOptions, check_options
from nbkit.media.values import Pixels

PathT = TypeVar("PathT", bound=str | os.PathLike[str])

DEFAULT_QUALITY = 75
QUIET_S = 2.0


class OutputFormat(NamedTuple):
    """How to write one format. The writer is given by name, so av and imageio load only when used."""

    module: str
    writer: str
    mime: str
    max_side: int


FORMATS = {
    "mp4": OutputFormat("mp4", "write_mp4", "video/mp4", 16384),
    "gif": OutputFormat("gif", "write_gif", "image/gif", 65535),
    "webp": OutputFormat("images", "write_webp", "image/webp", 16383),
    "apng": OutputFormat("images", "write_apng", "image/png", 2**31),
    "png": OutputFormat("images", "write_sheet", "image/png", 2**31),
}


def as_format(name: object, described: str) -> str:
    key = str(name).lower().removeprefix(".")
    if key not in FORMATS:
        raise ValueError(f"{described} is not a format that can be written. Use one of {', '.join(FORMATS)}.")
    return key


def as_rate(fps: Any) -> Fraction:
    with contextlib.suppress(TypeError, ValueError):
        if 0.01 <= float(fps) <= 1000:
            return Fraction(float(fps)).limit_denominator(1001)
    raise ValueError(f"fps={fps!r} is not a frame rate. Pass a number from 0.01 to 1000.")


def check_quality(quality: Any) -> None:
    if not isinstance(quality, (int, float)) or not 0 <= quality <= 100:
        raise ValueError(f"quality={quality!r} is out of range. Pass 0 (smallest) to 100 (best).")


def encode(source: FrameSource, file: IO[bytes], format: str, fps: Fraction, quality: float) -> None:
    spec = FORMATS[format]
    if max(source.height, source.width) > spec.max_side:
        raise ValueError(
            f"The grid is {source.width}x{source.height} pixels, and {format} allows {spec.max_side} a side. "
            "Pass fewer clips, or change rows or columns."
        )
    getattr(import_module(f"nbkit.media.{spec.module}"), spec.writer)(source, file, fps, quality)


@dataclass(repr=False)
class EncodingProgress(Layout):
    """The progress bar of a slow encoding, counted in frames."""

    name: str
    done: int
    total: int

    def blocks(self) -> Sequence[Block]:
        filled = bar(self.done / self.total, chars=20, pixels=220)
        return [Line(Cell(self.name, "strong"), filled, f"{self.done:,}/{self.total:,} frames")]

    def log_line(self) -> str:
        return self.text()


class WithProgress:
    """A ``FrameSource`` that shows a progress bar once its encoder has run for ``QUIET_S`` seconds."""

    def __init__(self, source: FrameSource, name: str) -> None:
        self.length, self.height, self.width, self.grey = (
            source.length,
            source.height,
            source.width,
            source.grey,
        )
        self._source = source
        self._done = 0
        self._live = Live(f"encode:{name}", lambda: EncodingProgress(name, self._done, self.length))
        self._quiet_until = monotonic() + QUIET_S
        self._shown = False

    def frames(self, indices: Sequence[int] | None = None) -> Iterator[Pixels]:
        chosen = range(self.length) if indices is None else indices
        for index, frame in zip(chosen, self._source.frames(chosen), strict=True):
            self._done = index if len(chosen) > 1 else self._done  # sampling one frame is no progress
            if monotonic() >= self._quiet_until and is_live():
                self._shown = True
                self._live.tick()
            yield frame

    def finish(self, *, complete: bool) -> None:
        self._done = self.length if complete else self._done
        if self._shown:
            self._live.finish()


def save_video(
    videos: Videos,
    path: PathT,
    *,
    fps: float = 16,
    quality: float = DEFAULT_QUALITY,
    **grid_options: Unpack[GridOptions],
) -> PathT:
    """Write clips as a grid, and return ``path``. An existing file is replaced only once all went well.

    Args:
        videos: The clips, as for ``video_grid``.
        path: A local path or an fsspec URL. Its suffix picks the format: ``.mp4``, ``.gif``, ``.webp``,
            ``.apng``, or ``.png`` for a contact sheet.
        fps: Frames per second.
        quality: From 0 (smallest) to 100 (best).
        **grid_options: The options of ``video_grid``.

    Returns:
        The path.

    Raises:
        ValueError: The suffix is unknown, or the clips do not fit the layout.
        OSError: The file could not be written, as on a full disk.

    Examples:
        >>> import torch
        >>> save_video(torch.rand(4, 3, 8, 16, 16), "memory://docs/clips.gif", fps=12.5)
        'memory://docs/clips.gif'
    """
    try:
        name = os.fsdecode(path)
    except TypeError:
        raise TypeError(f"path is a {type(path).__name__}. The order is save_video(videos, path).") from None
    # A URL's query may hold a token, which has no place in a suffix or on the screen.
    name = os.path.basename(re.split(r"\?|::", name)[0] if "://" in name else name)
    format = as_format(os.path.splitext(name)[1], f"The suffix of {name!r}")
    rate = as_rate(fps)
    check_quality(quality)
    check_options("save_video", grid_options)
    grid = Grid(videos, **grid_options)
    grid.warn_of_caption()
    source, complete = WithProgress(grid, name), False
    try:
        with storage.atomic_write(path) as file:
            encode(source, file, format, rate, quality)
        complete = True
    finally:
        source.finish(complete=complete)
    return path
