"""Clips laid out side by side, drawn a few frames at a time."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import numpy as np
import torch

from nbkit.media.clips import Array, Videos, collect, warn
from nbkit.media.labels import LABEL_HEIGHT, can_draw, draw_label, one_line
from nbkit.media.values import PIECE_VALUES, PixelConverter, Pixels, ValueRange

_CHUNK_BYTES = 2**22


class GridOptions(TypedDict, total=False):
    """The keyword options of ``video_grid``, which saving and showing take too."""

    layout: str
    value_range: ValueRange
    rows: int | None
    columns: int | None
    padding: int
    colormap: Any
    scale: int
    background: int | tuple[int, int, int]
    sizes: Mapping[str, int] | None


def check_options(function: str, options: Mapping[str, object]) -> None:
    """Refuse a keyword that is no option of a grid, in the name of the function that the user called."""
    if unknown := [name for name in options if name not in GridOptions.__annotations__]:
        raise TypeError(
            f"{function}() has no option {unknown[0]}=. Besides its own, it takes those of video_grid: "
            f"{', '.join(GridOptions.__annotations__)}."
        )


class FrameSource(Protocol):
    """A video whose frames are drawn on demand, so that an encoder need not hold them all in memory."""

    length: int
    height: int
    width: int
    grey: bool

    def frames(self, indices: Sequence[int] | None = None) -> Iterator[Pixels]:
        """Yield all frames, or those at rising ``indices``. Each is ``3 h w``, and valid until the next."""


def whole_number(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name}={value!r} must be a whole number, {least} or more.")
    return operator.index(value)


class Grid:
    """The ``FrameSource`` that draws a batch of clips side by side. See ``video_grid`` for the options."""

    def __init__(
        self,
        videos: Videos,
        *,
        layout: str = "b c t h w",
        value_range: ValueRange = None,
        rows: int | None = None,
        columns: int | None = None,
        padding: int = 2,
        colormap: Any = None,
        scale: int = 1,
        background: int | tuple[int, int, int] = 64,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self._padding = whole_number("padding", padding, 0)
        self._background = _colour(background)
        self._rows, self._doubt = collect(videos, layout, sizes)
        self._numbered: list[str] = []  # the labels for which no font was found, each after its number
        for index, row in enumerate(self._rows):
            if row.label is not None:
                if not can_draw(label := one_line(row.label)):
                    self._numbered.append(f"[{index + 1}] {label}")
                    label = f"[{index + 1}]"
                self._rows[index] = row._replace(label=label)
        self.labelled = self._rows[0].label is not None
        self.clips = [clip for row in self._rows for clip in row.clips]
        self._bands, self._columns = self._shape(rows, columns)
        self._converter = PixelConverter(self.clips, value_range, colormap)
        self.length = max(clip.shape[1] for clip in self.clips)
        self.grey = self._converter.grey and len(set(self._background.flat)) == 1
        self.arrange(whole_number("scale", scale, 1))

    @property
    def caption(self) -> str:
        """What a page says under the picture. A browser has fonts for the labels that this machine lacks."""
        return "  ".join(filter(None, [*self._numbered, self._doubt]))

    def warn_of_caption(self) -> None:
        """Say in warnings what the caption would, for a picture that has none."""
        if self._doubt:
            warn(self._doubt)
        if self._numbered:
            warn(
                "No font on this machine can draw these labels, so they are numbered: "
                f"{', '.join(self._numbered)}. Install one, as with `apt install fonts-noto-cjk` or by "
                "copying it to ~/.fonts, and restart Python."
            )

    def arrange(self, scale: int) -> None:
        """Place every clip, enlarged ``scale`` times, in the middle of its cell."""
        self.scale, gap = scale, self._padding
        cell_width = max(clip.shape[3] for clip in self.clips) * scale
        self._tiles: list[tuple[Array, int, int]] = []
        self._labels: list[tuple[Pixels, int]] = []
        top = 0
        for band in range(self._bands):
            for row in self._rows:
                if row.label is not None:
                    self._labels.append((draw_label(row.label, self._background), top))
                    top += LABEL_HEIGHT
                cell_height = max(clip.shape[2] for clip in row.clips) * scale
                for column, clip in enumerate(row.clips[band * self._columns : (band + 1) * self._columns]):
                    y = top + (cell_height - clip.shape[2] * scale) // 2
                    x = column * (cell_width + gap) + (cell_width - clip.shape[3] * scale) // 2
                    self._tiles.append((clip, y, x))
                top += cell_height + gap
        self.height = top - gap
        self.width = max([self._columns * (cell_width + gap) - gap, *(s.shape[2] for s, _ in self._labels)])

    def frames(self, indices: Sequence[int] | None = None) -> Iterator[Pixels]:
        indices = range(self.length) if indices is None else indices
        count = min(_CHUNK_BYTES // (3 * self.height * self.width), len(indices))
        if all(isinstance(clip, np.ndarray) for clip in self.clips):
            count = min(count, PIECE_VALUES // max(math.prod(clip[:, 0].shape) for clip in self.clips))
        canvas = np.empty((max(count, 1), 3, self.height, self.width), np.uint8)
        canvas[:] = self._background
        for strip, y in self._labels:
            canvas[:, :, y : y + LABEL_HEIGHT, : strip.shape[2]] = strip
        for start in range(0, len(indices), len(canvas)):
            chunk = indices[start : start + len(canvas)]
            for clip, y, x in self._tiles:
                pixels = self._converter.convert(_frames_of(clip, chunk)).swapaxes(0, 1)
                if self.scale > 1:
                    pixels = pixels.repeat(self.scale, 2).repeat(self.scale, 3)
                canvas[: len(chunk), :, y : y + pixels.shape[2], x : x + pixels.shape[3]] = pixels
            yield from canvas[: len(chunk)]

    def _shape(self, rows: int | None, columns: int | None) -> tuple[int, int]:
        """Return how many rows of cells each ``ClipRow`` wraps into, and the number of columns."""
        count = max(len(row.clips) for row in self._rows)
        rows = None if rows is None else whole_number("rows", rows, 1)
        if columns is not None:
            columns = whole_number("columns", columns, 1)
        elif rows is not None:
            columns = math.ceil(count / rows)
        elif count <= (8 if self.labelled else 4):
            columns = count
        else:
            square = math.ceil(math.sqrt(count * len(self._rows)))
            columns = next(
                (n for n in range(square, square * 3 // 2 + 1) if count % n == 0), min(square, count)
            )
        if rows is not None and rows * columns < count:
            raise ValueError(
                f"rows={rows} and columns={columns} make {rows * columns} cells for {count} clips. "
                "Leave one of them out, or pass fewer clips."
            )
        return rows or math.ceil(count / columns), columns


def _frames_of(clip: Array, indices: Sequence[int]) -> Array:
    """Select frames of a clip, and repeat its last frame for indices past its end."""
    last = clip.shape[1] - 1
    if isinstance(indices, range) and indices[-1] <= last:
        return clip[:, indices.start : indices.stop : indices.step]
    return clip[:, [min(index, last) for index in indices]]


def _colour(background: Any) -> Pixels:
    colour = np.ravel(background)
    if (
        colour.dtype.kind not in "iu"
        or len(colour) not in (1, 3)
        or not 0 <= colour.min() <= colour.max() <= 255
    ):
        raise ValueError(
            f"background={background!r} is not a colour. Pass a grey from 0 to 255, or (r, g, b)."
        )
    return np.broadcast_to(colour, 3).astype(np.uint8).reshape(3, 1, 1)


def interleaved(frame: Pixels) -> Pixels:
    """A ``3 h w`` frame as a new ``h w 3`` array."""
    return np.stack(list(frame), axis=-1)


def video_grid(
    videos: Videos,
    *,
    layout: str = "b c t h w",
    value_range: ValueRange = None,
    rows: int | None = None,
    columns: int | None = None,
    padding: int = 2,
    colormap: Any = None,
    scale: int = 1,
    background: int | tuple[int, int, int] = 64,
    sizes: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """Lay clips out in a grid, and return it as RGB bytes of shape ``t h w c`` on the CPU.

    Args:
        videos: A tensor or array, a list of them, or a dict of either, which gives labelled rows.
        layout: The axes, in einops style. Any name but c, t, h and w is a batch axis. One clip may lack it.
        value_range: The values that become black and white, or ``"auto"`` for the batch's extremes. By
            default 0..255 for integers and 0..1 for floats, unless these are plainly in another range.
        rows: Rows of clips; for a dict, of each entry's clips.
        columns: Clips side by side.
        padding: Pixels between clips.
        colormap: A matplotlib colormap or its name, for clips of one channel.
        scale: Enlarge each pixel this many times.
        background: The grey level or RGB colour around the clips.
        sizes: Lengths of the axes in a group, such as ``{"t": 8}`` for ``"(b t) c h w"``.

    Returns:
        The grid's frames, as a uint8 tensor.

    Raises:
        ValueError: The clips do not fit the layout. The message suggests the likely one.

    Examples:
        >>> video_grid(torch.rand(4, 3, 10, 16, 16), columns=2).shape
        torch.Size([10, 34, 34, 3])
    """
    grid = Grid(
        videos,
        layout=layout,
        value_range=value_range,
        rows=rows,
        columns=columns,
        padding=padding,
        colormap=colormap,
        scale=scale,
        background=background,
        sizes=sizes,
    )
    grid.warn_of_caption()
    result = np.empty((grid.length, grid.height, grid.width, 3), np.uint8)
    for target, frame in zip(result, grid.frames(), strict=True):
        np.stack(list(frame), axis=-1, out=target)
    return torch.from_numpy(result)
