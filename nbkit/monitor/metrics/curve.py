"""A metric over any number of steps, in constant memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_POINTS = 512


@dataclass(frozen=True)
class Curve:
    """Means over buckets of ``width`` steps. The width doubles as the run grows, so curves always line up.

    The rows of ``sums`` are each bucket's weight, weighted values and weighted steps.
    """

    width: int = 1
    sums: Floats = field(default_factory=lambda: np.zeros((3, 0)))

    def extended(self, steps: Floats, values: Floats, weights: Floats) -> "Curve":
        """This curve with more finite values."""
        if not len(steps):
            return self
        width = self.width
        while steps.max() >= width * MAX_POINTS:
            width *= 2
        old = self._widened(width)
        buckets = steps.astype(np.int64) // width
        sums: Floats = np.array(
            [np.bincount(buckets, row, old.shape[1]) for row in (weights, weights * values, weights * steps)],
            np.float64,
        )
        sums[:, : old.shape[1]] += old
        return Curve(width, sums)

    def thinned(self, points: int) -> "Curve":
        """This curve in at most ``points`` buckets."""
        width = self.width
        while self.sums.shape[1] * self.width > points * width:
            width *= 2
        return Curve(width, self._widened(width))

    def points(self) -> tuple[Floats, Floats]:
        """The mean step and mean value of each bucket that holds any."""
        weight, values, steps = self.sums[:, self.sums[0] > 0]
        return steps / weight, values / weight

    @staticmethod
    def pooled(curves: Sequence["Curve"]) -> "Curve":
        """The weighted mean of several curves, such as one metric's on each rank."""
        if len(curves) == 1:
            return curves[0]
        width = max(curve.width for curve in curves)
        parts = [curve._widened(width) for curve in curves]
        sums = np.zeros((3, max(part.shape[1] for part in parts)))
        with np.errstate(all="ignore"):
            for part in parts:
                sums[:, : part.shape[1]] += part
        return Curve(width, sums)

    def _widened(self, width: int) -> Floats:
        if width == self.width or not self.sums.size:
            return self.sums
        return np.add.reduceat(self.sums, np.arange(0, self.sums.shape[1], width // self.width), axis=1)
