"""Choosing a GIF's palette, and mapping each pixel to an index in it.

A ``Quantizer`` starts with an ``ExactPalette``, which loses nothing. When the video has more colours than
fit, it changes to a ``KMeansPalette``.
"""

import numpy as np
from numpy.typing import NDArray

from nbkit.media.grid import FrameSource
from nbkit.media.values import Pixels

Colours = NDArray[np.float32]

_FRAMES_SAMPLED = 6
_PIXELS_SAMPLED = 60_000
_COLOURS_CLUSTERED = 6_000
_ROUNDS = 5
_UNSEEN = 256
# A colour this far from every palette entry is wrong to the eye, not merely banded.
_FAR_SQUARED = 48**2


def _cells(frame: Pixels) -> NDArray[np.uint32]:
    """Return each pixel's cell in a colour cube of 64 steps a side."""
    red, green, blue = frame >> 2
    cells = np.left_shift(red, 6, dtype=np.uint16)
    cells |= green
    wide = np.left_shift(cells, 6, dtype=np.uint32)
    wide |= blue
    return np.asarray(wide)


def _nearest(colours: Colours, centres: Colours) -> NDArray[np.intp]:
    # This is |x - c|^2 without the |x|^2 that all centres share. The pieces are small, so that BLAS starts no
    # threads.
    weights = np.vstack([-2 * centres.T, (centres**2).sum(1)])
    extended = np.column_stack([colours, np.ones(len(colours), np.float32)])
    return np.concatenate([(extended[i : i + 200] @ weights).argmin(1) for i in range(0, len(colours), 200)])


def _cluster(pixels: Pixels, size: int) -> Colours:
    """Choose up to ``size`` colours by k-means over the cube's occupied cells, or one a cell if they fit."""
    _, member, counts = np.unique(_cells(pixels), return_inverse=True, return_counts=True)
    colours = (np.stack([np.bincount(member, channel) for channel in pixels], 1) / counts[:, None]).astype(
        "f"
    )
    if len(colours) <= size:
        return colours
    generator = np.random.default_rng(0)
    # Subsample the rare colours, and weight those that are kept to make up for the rest.
    chance = np.minimum(counts * max(_COLOURS_CLUSTERED / len(colours), 0.05), 1)
    kept = generator.random(len(colours)) < chance
    colours, weights = colours[kept], (counts / chance)[kept]
    # k-means++ seeding, several at a time: it favours colours that are still far from any centre.
    centres = colours[[weights.argmax()]]
    distance = ((colours - centres) ** 2).sum(1)
    while len(centres) < size and (spare := int(np.count_nonzero(distance))):
        odds = distance * np.sqrt(weights)
        count = min(len(centres), 16, size - len(centres), spare)
        new = colours[generator.choice(len(colours), count, replace=False, p=odds / odds.sum())]
        distance = np.minimum(distance, ((colours - new[_nearest(colours, new)]) ** 2).sum(1))
        centres = np.vstack([centres, new])
    for _ in range(_ROUNDS):
        nearest = _nearest(colours, centres)
        mass = np.bincount(nearest, weights, len(centres))
        sums = np.stack([np.bincount(nearest, weights * channel, len(centres)) for channel in colours.T], 1)
        centres[mass > 0] = sums[mass > 0] / mass[mass > 0, None]
    return np.asarray(centres)


def _sample(frame: Pixels, count: int, seed: int) -> Pixels:
    pixels = frame.reshape(3, -1)
    if pixels.shape[1] <= count:
        return pixels.copy()
    return pixels[:, np.random.default_rng(seed).integers(pixels.shape[1], size=count)]


def _as_table(colours: Colours | Pixels) -> bytes:
    return colours.astype(np.uint8).tobytes().ljust(3 * 256, b"\0")


def _keys(pixels: Pixels) -> NDArray[np.uint32]:
    """Pack each pixel's colour into one integer."""
    keys: NDArray[np.uint32] = pixels[0].astype(np.uint32)
    for channel in pixels[1:]:
        keys <<= 8
        keys |= channel
    return keys


class Quantizer:
    """Maps a video's frames, in order, to indices into ``table``, which may change with each frame."""

    def __init__(self, source: FrameSource, size: int) -> None:
        self._size, self._grey = size, source.grey and size == 256
        self._last: tuple[Pixels, Pixels] | None = None
        self.table = _as_table(np.arange(256, dtype=np.uint8).repeat(3))
        if not self._grey:
            spread = np.unique(
                np.linspace(0, source.length - 1, _FRAMES_SAMPLED).round().astype(int)
            ).tolist()
            share = _PIXELS_SAMPLED // len(spread)
            self._pixels = np.hstack(
                [_sample(frame, share, i) for i, frame in enumerate(source.frames(spread))]
            )
            self._palette: ExactPalette | KMeansPalette = ExactPalette(size)
            if self._palette.index(self._pixels) is None:
                self._palette = KMeansPalette(self._pixels, size)

    def index(self, frame: Pixels) -> Pixels:
        if self._grey:
            return np.array(frame[0])
        indices = self._index_changes(frame)
        if indices is None:
            indices = self._palette.index(frame)
        if indices is None:
            self._palette = KMeansPalette(self._pixels, self._size)
            indices = self._palette.index(frame)
        self._last, self.table = (frame.copy(), indices), self._palette.table
        return indices

    def _index_changes(self, frame: Pixels) -> Pixels | None:
        """Update the last frame's indices where the pixels changed, or return None if too many did."""
        if self._last is None or not isinstance(self._palette, ExactPalette):
            return None
        before, indices = self._last
        where = np.flatnonzero((frame != before).any(0))
        if len(where) > indices.size / 3:
            return None
        entries = self._palette.index(frame.reshape(3, -1).take(where, axis=1))
        if entries is None:
            return None
        indices = indices.copy()
        indices.ravel()[where] = entries
        return indices


class ExactPalette:
    """A palette of every colour seen so far, which serves for as long as they all fit."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._keys = np.empty(0, np.uint32)
        self._entries = np.zeros(2**24, np.uint8)
        self.table = b""

    def index(self, pixels: Pixels) -> Pixels | None:
        """Return each pixel's palette index, or None if there are now too many colours."""
        keys = _keys(pixels)
        indices = self._entries.take(keys, mode="wrap")
        new = keys[self._keys.take(indices, mode="wrap") != keys] if len(self._keys) else keys
        if not new.size:
            return indices
        known = np.concatenate([self._keys, np.unique(new)])
        if len(known) > self._size:
            return None
        self._keys, self._entries[known] = known, np.arange(len(known))
        self.table = _as_table(np.stack([known >> 16, known >> 8 & 255, known & 255], 1).astype(np.uint8))
        return self._entries.take(keys, mode="wrap")


class KMeansPalette:
    """A clustered palette that frames share, so that colours do not flicker. A new scene changes it."""

    def __init__(self, pixels: Pixels, size: int) -> None:
        self._size, self._pixels = size, pixels
        self._adopt(_cluster(pixels, size))

    def index(self, frame: Pixels) -> Pixels:
        """Return each pixel's palette index. New colours may change ``table``."""
        cells = _cells(frame)
        indices, misfits = self._look_up(frame, cells)
        room = self._size - len(self._centres)
        if misfits.size and room:
            self._adopt(np.vstack([self._centres, _cluster(misfits, room)]))
            indices, misfits = self._look_up(frame, cells)
        if misfits.shape[1] > cells.size / 500 and self._size >= 64:
            fresh = [_sample(pixels, _PIXELS_SAMPLED // 3, 0) for pixels in (self._pixels, frame, misfits)]
            self._pixels = np.hstack(fresh)
            self._adopt(_cluster(self._pixels, self._size))
            indices, _ = self._look_up(frame, cells)
        return indices

    def _adopt(self, centres: Colours) -> None:
        self._centres = centres.round()
        self.table = _as_table(self._centres)
        self._entries = np.full(64**3, _UNSEEN, np.uint16)

    def _look_up(self, frame: Pixels, cells: NDArray[np.uint32]) -> tuple[Pixels, Pixels]:
        """Return each pixel's index from a lazily filled table, and the new pixels that fit badly."""
        indices = self._entries.take(cells, mode="wrap")
        if indices.max() < _UNSEEN:
            return indices.astype(np.uint8), np.empty((3, 0), np.uint8)
        where = np.flatnonzero(indices == _UNSEEN)
        new_cells, pixels = cells.ravel()[where], frame.reshape(3, -1).take(where, axis=1)
        if len(where) > 20_000:  # for many pixels, a mask is quicker than np.unique's sort
            marks = np.zeros(64**3, bool)
            marks[new_cells] = True
            unique = np.flatnonzero(marks)
        else:
            unique = np.unique(new_cells).astype(np.intp)
        colours = (np.stack([unique >> 12, unique >> 6 & 63, unique & 63], 1) * 4 + 1.5).astype(np.float32)
        nearest = self._entries[unique] = _nearest(colours, self._centres)
        indices.ravel()[where] = self._entries[new_cells]
        # While the palette has room, any colour outside an entry's own cell deserves an entry.
        limit = _FAR_SQUARED if len(self._centres) == self._size else 3 * 2**2
        far = unique[((colours - self._centres[nearest]) ** 2).sum(1) > limit]
        return indices.astype(np.uint8), pixels[:, np.isin(new_cells, far)]
