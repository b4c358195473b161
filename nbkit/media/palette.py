"""Choosing a GIF's colours, and finding each pixel's."""

import numpy as np
from numpy.typing import NDArray

from nbkit.media.grid import Film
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
    """Each pixel's cell in a colour cube of 64 steps a side."""
    red, green, blue = frame >> 2
    cells = np.left_shift(red, 6, dtype=np.uint16)
    cells |= green
    wide = np.left_shift(cells, 6, dtype=np.uint32)
    wide |= blue
    return np.asarray(wide)


def _nearest(colours: Colours, centres: Colours) -> NDArray[np.intp]:
    # |x - c|^2 without the |x|^2 that all share, in pieces too small for BLAS to start threads on.
    weights = np.vstack([-2 * centres.T, (centres**2).sum(1)])
    extended = np.column_stack([colours, np.ones(len(colours), np.float32)])
    return np.concatenate([(extended[i : i + 200] @ weights).argmin(1) for i in range(0, len(colours), 200)])


def _cluster(pixels: Pixels, size: int) -> Colours:
    """k-means over the cube's occupied cells. With few enough of them, their colours are kept exactly."""
    _, member, counts = np.unique(_cells(pixels), return_inverse=True, return_counts=True)
    colours = (np.stack([np.bincount(member, channel) for channel in pixels], 1) / counts[:, None]).astype(
        "f"
    )
    if len(colours) <= size:
        return colours
    generator = np.random.default_rng(0)
    # Common colours are all kept, and rare ones stand in for each other.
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


class Palette:
    """One palette for the whole film, so that colours do not flicker. It changes only for a new scene."""

    def __init__(self, film: Film, size: int) -> None:
        self._size = size
        self._grey = film.grey and size == 256
        if self._grey:
            self._adopt(np.arange(256, dtype=np.float32).repeat(3).reshape(256, 3))
            return
        spread = np.unique(np.linspace(0, film.length - 1, _FRAMES_SAMPLED).round().astype(int)).tolist()
        share = _PIXELS_SAMPLED // len(spread)
        self._pixels = np.hstack([_sample(frame, share, i) for i, frame in enumerate(film.frames(spread))])
        self._adopt(_cluster(self._pixels, size))

    def index(self, frame: Pixels) -> Pixels:
        """The palette entry of each pixel. ``argb`` may change with it."""
        if self._grey:
            return np.asarray(frame[0])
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
        self.argb = np.full((256, 4), 255, np.uint8)
        self.argb[: len(centres), 1:] = self._centres
        self._table = np.full(64**3, _UNSEEN, np.uint16)

    def _look_up(self, frame: Pixels, cells: NDArray[np.uint32]) -> tuple[Pixels, Pixels]:
        """Entries from a table that is filled as cells are first met, and the new pixels that fit none."""
        indices = self._table.take(cells, mode="wrap")
        if indices.max() < _UNSEEN:
            return indices.astype(np.uint8), np.empty((3, 0), np.uint8)
        where = np.flatnonzero(indices == _UNSEEN)
        new_cells, pixels = cells.ravel()[where], frame.reshape(3, -1).take(where, axis=1)
        if len(where) > 20_000:  # marking beats sorting
            marks = np.zeros(64**3, bool)
            marks[new_cells] = True
            unique = np.flatnonzero(marks)
        else:
            unique = np.unique(new_cells).astype(np.intp)
        colours = (np.stack([unique >> 12, unique >> 6 & 63, unique & 63], 1) * 4 + 1.5).astype(np.float32)
        nearest = self._table[unique] = _nearest(colours, self._centres)
        indices.ravel()[where] = self._table[new_cells]
        # While the palette has room, any colour outside an entry's own cell deserves an entry.
        limit = _FAR_SQUARED if len(self._centres) == self._size else 3 * 2**2
        far = unique[((colours - self._centres[nearest]) ** 2).sum(1) > limit]
        return indices.astype(np.uint8), pixels[:, np.isin(new_cells, far)]
