"""``show_video``: a grid encoded to fit a notebook."""

import base64
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from html import escape
from typing import Self, Unpack

import numpy as np

from nbkit.display import Live, View, rank_label, show
from nbkit.display.ranks import ranks_by_value
from nbkit.media.clips import Videos
from nbkit.media.encode import (
    DEFAULT_QUALITY,
    FORMATS,
    WithProgress,
    as_format,
    as_rate,
    check_quality,
    encode,
)
from nbkit.media.grid import FrameSource, Grid, GridOptions, check_options, whole_number
from nbkit.media.values import Pixels

MAX_BYTES = 1_000_000
_TARGET_WIDTH, _TARGET_HEIGHT, _TARGET_CLIP = 900, 480, 192
_MAX_SIDE = 2048
_RANKS_SHOWN = 8
_CAPTION = "font:12px var(--jp-code-font-family,monospace);opacity:0.7;margin:2px 0"


@dataclass(repr=False)
class Preview(View):
    """An encoded video as a view, with the width to draw it at and its captions."""

    data: bytes
    format: str
    width: int
    summary: str
    title: str = ""
    note: str = ""

    def text(self) -> str:
        return "  ".join(filter(None, [self.title, f"<video: {self.summary}>", self.note]))

    def html(self) -> str:
        source = f"data:{FORMATS[self.format].mime};base64,{base64.b64encode(self.data).decode()}"
        common = (
            f'width="{self.width}" style="image-rendering:pixelated;max-width:100%;margin:0" src="{source}"'
        )
        if self.format == "mp4":
            picture = f"<video controls autoplay loop muted playsinline {common}></video>"
        else:
            picture = f'<img alt="{escape(self.summary)}" {common}>'
        return f"<div>{_caption(self.title)}{picture}{_caption(self.note)}</div>"

    @classmethod
    def merge(cls, by_rank: Mapping[int, Self]) -> View:
        return Gallery(by_rank)


class Gallery(View):
    """Several ranks' previews side by side, labelled by rank. Identical previews are shown once."""

    def __init__(self, by_rank: Mapping[int, Preview]) -> None:
        alike = ranks_by_value((rank, (view.data, view.title)) for rank, view in by_rank.items())
        groups = list(alike.values())
        self._parts = [(rank_label(ranks), by_rank[ranks[0]]) for ranks in groups[:_RANKS_SHOWN]]
        hidden = sum(map(len, groups[_RANKS_SHOWN:]))
        self._more = f"and {hidden} more ranks" if hidden else ""

    def text(self) -> str:
        return "\n".join([*(f"[{label}] {view.text()}" for label, view in self._parts), self._more]).rstrip()

    def html(self) -> str:
        box = '<div style="display:inline-block;vertical-align:top;margin:0 12px 6px 0;max-width:100%">'
        parts = (f"{box}{_caption(label)}{view.html()}</div>" for label, view in self._parts)
        return "".join(parts) + _caption(self._more)


def _caption(text: str) -> str:
    return f'<div style="{_CAPTION}">{escape(text)}</div>' if text else ""


class Downsampled:
    """A ``FrameSource`` that shrinks another by ``fraction``, and keeps every ``stride``-th frame."""

    def __init__(self, source: FrameSource, fraction: float, stride: int) -> None:
        self._source, self._stride, self.grey = source, stride, source.grey
        self.length = math.ceil(source.length / stride)
        self.height, self.width = (max(round(side * fraction), 1) for side in (source.height, source.width))

    def frames(self, indices: Sequence[int] | None = None) -> Iterator[Pixels]:
        from PIL import Image

        chosen = [index * self._stride for index in (range(self.length) if indices is None else indices)]
        size = (self.width, self.height)
        for frame in self._source.frames(chosen):
            planes = (Image.fromarray(plane).resize(size, Image.Resampling.BOX) for plane in frame)
            yield np.stack([np.asarray(plane) for plane in planes])


def zoom_for(grid: Grid) -> int:
    """The whole number of times that a grid can be enlarged and still fit a cell."""
    clip_side = max(max(clip.shape[2:]) for clip in grid.clips) * grid.scale
    return max(min(_TARGET_WIDTH // grid.width, _TARGET_HEIGHT // grid.height, _TARGET_CLIP // clip_side), 1)


def enlarge(grid: Grid, *, always: bool = False) -> None:
    """Scale up a grid's clips if it has labels, which the browser's zoom would enlarge too, or ``always``."""
    if grid.labelled or always:
        clip_side = max(max(clip.shape[2:]) for clip in grid.clips)
        for scale in range(max(_TARGET_CLIP // clip_side, 1), 0, -1):
            grid.arrange(scale)
            if grid.width <= _TARGET_WIDTH and grid.height <= _TARGET_HEIGHT:
                return


def make_preview(
    grid: Grid,
    rate: Fraction,
    format: str | None,
    quality: float,
    max_bytes: int | None,
    *,
    fixed_scale: bool,
) -> Preview:
    """Encode a grid, and reduce its size and frame rate until it fits in ``max_bytes``."""
    budget = math.inf if max_bytes is None else max_bytes
    frames = f"{grid.length} frames at {float(rate):g} fps" if grid.length > 1 else "1 frame"
    summary = f"{len(grid.clips)} clip{'s' * (len(grid.clips) != 1)}, {frames}"
    if format is not None:
        candidates = [format]
    elif grid.length == 1:
        candidates = ["png", "webp"]
    else:
        # A GIF survives in untrusted notebooks and on GitHub, so it comes first unless it cannot fit.
        hopeless = grid.length * grid.height * grid.width > 16 * min(budget, 4 * MAX_BYTES)
        candidates = ["mp4"] if hopeless else ["gif", "mp4"]
    for chosen in candidates:
        if not fixed_scale:
            enlarge(grid, always=chosen == "mp4")  # H.264 would smear small pixels' colours
        fraction, stride = min(_MAX_SIDE / max(grid.height, grid.width), 1) if max_bytes else 1, 1
        data = _encoded(grid, fraction, stride, chosen, rate, quality)
        if len(data) <= budget:
            break
    while len(data) > budget:
        source = Downsampled(grid, fraction, stride)
        excess = len(data) / budget * 1.15
        if source.length > 1 and (rate / stride >= 16 or max(source.height, source.width) <= 96):
            stride, excess = stride * 2, excess / 1.5
        elif max(source.height, source.width) <= 8:
            raise ValueError(f"No preview fits in max_bytes={max_bytes}. Pass more, or None for no limit.")
        fraction /= math.sqrt(min(max(excess, 1), 16))
        data = _encoded(grid, fraction, stride, chosen, rate, quality)
    changes = [f"{fraction:.0%} of its size"] * (fraction < 1) + [f"1 frame in {stride}"] * (stride > 1)
    note = f"Preview reduced to {' and '.join(changes)}. Pass max_bytes=None for all of it."
    width = grid.width * (1 if fixed_scale or grid.labelled else zoom_for(grid))
    if chosen == "png" and grid.length > 1:
        width = int.from_bytes(data[16:20])  # the contact sheet's width, from the PNG header
    return Preview(data, chosen, width, summary, note=f"{grid.caption}  {note * bool(changes)}".strip())


def _encoded(grid: Grid, fraction: float, stride: int, format: str, rate: Fraction, quality: float) -> bytes:
    source = WithProgress(
        grid if (fraction, stride) == (1, 1) else Downsampled(grid, fraction, stride), "preview"
    )
    file, complete = io.BytesIO(), False
    try:
        encode(
            source,
            file,
            format,
            max(rate * source.length / grid.length, Fraction(1, 100)).limit_denominator(1001),
            quality,
        )
        complete = True
    finally:
        source.finish(complete=complete)
    return file.getvalue()


def show_video(
    videos: Videos,
    *,
    fps: float = 16,
    format: str | None = None,
    title: str = "",
    key: str | None = None,
    quality: float = DEFAULT_QUALITY,
    max_bytes: int | None = MAX_BYTES,
    **grid_options: Unpack[GridOptions],
) -> None:
    """Play clips as a grid in the running cell, from the kernel or from a rank.

    Args:
        videos: The clips, as for ``video_grid``.
        fps: Frames per second.
        format: One of gif, mp4, webp, apng and png. By default a GIF if it fits, else MP4.
        title: A line above the picture.
        key: Calls in one cell with the same key replace each other's picture.
        quality: From 0 to 100.
        max_bytes: The most that the picture may take. A larger one is reduced, and says so. None: no limit.
        **grid_options: The options of ``video_grid``.

    Raises:
        ValueError: The clips do not fit the layout. The message suggests the likely one.
    """
    format = None if format is None else as_format(format, f"format={format!r}")
    max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes, 1)
    rate = as_rate(fps)
    check_quality(quality)
    check_options("show_video", grid_options)
    grid = Grid(videos, **grid_options)
    preview = make_preview(grid, rate, format, quality, max_bytes, fixed_scale="scale" in grid_options)
    preview.title = str(title)
    if key is None:
        show(preview)
    else:
        Live(f"video:{key}", lambda: preview).finish()
