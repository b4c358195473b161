"""A metric over any number of steps, in constant memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_POINTS = 512


@dataclass(frozen=True)
class Curve:
    """Means over buckets of ``width`` steps. The width doubles as the run grows, so curves always line up.

    The rows of ``sums`` are each bucket's weight, weighted values and weighted steps. Those of ``floors`` are
    its lowest value and its highest negated, so that both merge by ``minimum``. Version 0.1 kept none.
    """

    width: int = 1
    sums: Floats = field(default_factory=lambda: np.zeros((3, 0)))
    floors: Floats | None = None

    def extended(
        self, steps: Floats, values: Floats, weights: Floats, slots: Floats | None = None
    ) -> "Curve":
        """This curve with more finite values. ``slots`` choose their buckets, if the steps should not."""
        if not len(steps):
            return self
        slots = steps if slots is None else slots
        width, last = self.width, int(slots.max())
        while last >= width * MAX_POINTS:
            width *= 2
        buckets = slots.astype(np.int64) >> (width.bit_length() - 1)
        edges = (buckets[1:] != buckets[:-1]).nonzero()[0]
        starts = np.zeros(len(edges) + 1, np.intp)
        np.add(edges, 1, out=starts[1:])
        touched = buckets[starts]
        if len(edges) and (touched[1:] < touched[:-1]).any():
            order = buckets.argsort()
            return self.extended(steps[order], values[order], weights[order], slots[order])
        sums, floors = self._widened(width)._padded(last // width + 1)
        first, final = int(touched[0]), int(touched[-1])
        where = slice(first, final + 1) if final - first == len(edges) else touched  # a slice is much quicker
        for row, part in enumerate((weights, weights * values, weights * steps)):
            sums[row, where] += np.add.reduceat(part, starts)
        floors[0, where] = np.minimum(floors[0, where], np.minimum.reduceat(values, starts))
        floors[1, where] = np.minimum(floors[1, where], -np.maximum.reduceat(values, starts))
        return Curve(width, sums, floors)

    def thinned(self, points: int) -> "Curve":
        """This curve in at most ``points`` buckets."""
        width = self.width
        while self.sums.shape[1] * self.width > points * width:
            width *= 2
        return self._widened(width)

    def points(self) -> tuple[Floats, Floats]:
        """The mean step and mean value of each bucket that holds any."""
        weight, values, steps = self.sums[:, self.sums[0] > 0]
        return steps / weight, values / weight

    def extremes(self) -> tuple[Floats, Floats]:
        """The lowest and highest single value behind each of the ``points``."""
        low, high = self._floors()[:, self.sums[0] > 0]
        return low, -high

    def shifted(self, steps: int) -> "Curve":
        """The ``points`` of this curve, so many steps later."""
        at, values = self.points()
        return Curve().extended(at + steps, values, self.sums[0][self.sums[0] > 0])

    def plain(self) -> list[Any]:
        return [self.width, self.sums.tolist(), self._floors().tolist()]

    @staticmethod
    def from_plain(plain: Sequence[Any]) -> "Curve":
        return Curve(plain[0], *(np.array(rows, np.float64) for rows in plain[1:]))

    @staticmethod
    def pooled(curves: Sequence["Curve"]) -> "Curve":
        """The weighted mean of several curves, such as one metric's on each rank."""
        if len(curves) == 1:
            return curves[0]
        width, sums, floors = _stacked(curves)
        with np.errstate(all="ignore"):
            return Curve(width, sums.sum(0), floors.min(0))

    @staticmethod
    def spread(curves: Sequence["Curve"]) -> tuple[Floats, Floats]:
        """The lowest and highest of the curves at each of their pooled ``points``."""
        weights, totals, _ = _stacked(curves)[1].transpose(1, 0, 2)
        with np.errstate(all="ignore"):
            means = (totals / weights)[:, weights.any(0)]
        return np.fmin.reduce(means), np.fmax.reduce(means)

    @staticmethod
    def ends(curves: Sequence["Curve"]) -> tuple[Floats, Floats]:
        """Each curve's lowest and highest value at each of the pooled ``points``, averaged as those are."""
        _, sums, floors = _stacked(curves)
        weights = sums[:, :1]
        with np.errstate(all="ignore"):
            shares = np.where(weights > 0, floors * (weights / weights.sum(0)), 0)
        low, high = shares.sum(0)[:, weights.any((0, 1))]
        return low, -high

    def _floors(self) -> Floats:
        if self.floors is not None:
            return self.floors
        with np.errstate(all="ignore"):
            means = self.sums[1] / self.sums[0]
        return np.where(self.sums[0] > 0, [means, -means], np.inf)

    def _widened(self, width: int) -> "Curve":
        if width == self.width or not self.sums.size:
            return self if width == self.width else replace(self, width=width)
        starts = np.arange(0, self.sums.shape[1], width // self.width)
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(self.sums, starts, axis=1)
        return Curve(width, sums, np.minimum.reduceat(self._floors(), starts, axis=1))

    def _padded(self, length: int) -> tuple[Floats, Floats]:
        """Copies of the arrays, with at least so many buckets."""
        have = self.sums.shape[1]
        sums, floors = np.zeros((3, max(have, length))), np.full((2, max(have, length)), np.inf)
        sums[:, :have], floors[:, :have] = self.sums, self._floors()
        return sums, floors


def _stacked(curves: Sequence[Curve]) -> tuple[int, Floats, Floats]:
    """The common width, and each curve's arrays in it."""
    width = max(curve.width for curve in curves)
    parts = [curve._widened(width) for curve in curves]
    length = max(part.sums.shape[1] for part in parts)
    sums, floors = np.zeros((len(parts), 3, length)), np.full((len(parts), 2, length), np.inf)
    for index, part in enumerate(parts):
        have = part.sums.shape[1]
        sums[index, :, :have], floors[index, :, :have] = part.sums, part._floors()
    return width, sums, floors
