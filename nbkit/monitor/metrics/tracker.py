"""One metric on one rank, as views show it: its curve, its sums and its latest values."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nbkit.display.axes import Floats
from nbkit.monitor.metrics.detail import RecentValues, Tail

MAX_POINTS = 512
_MOST_MARKS = 64


@dataclass(frozen=True)
class Curve:
    """A metric over any number of steps, in constant memory: its means over buckets of ``width`` steps.

    The width doubles as the run grows, so the buckets of two curves always line up. The rows of ``sums`` are
    each bucket's weight, weighted values and weighted steps. The rows of ``bounds`` are its lowest value and
    its highest value negated, so that both merge by ``minimum``.
    """

    width: int = 1
    sums: Floats = field(default_factory=lambda: np.zeros((3, 0)))
    bounds: Floats = field(default_factory=lambda: np.zeros((2, 0)))

    def extended(
        self, steps: Floats, values: Floats, weights: Floats, slots: Floats | None = None
    ) -> "Curve":
        """Return this curve with more finite values. ``slots``, or else the steps, choose their buckets."""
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
        sums, bounds = self._widened(width)._padded(last // width + 1)
        first, final = int(touched[0]), int(touched[-1])
        where = slice(first, final + 1) if final - first == len(edges) else touched  # a slice is much quicker
        for row, part in enumerate((weights, weights * values, weights * steps)):
            sums[row, where] += np.add.reduceat(part, starts)
        bounds[0, where] = np.minimum(bounds[0, where], np.minimum.reduceat(values, starts))
        bounds[1, where] = np.minimum(bounds[1, where], -np.maximum.reduceat(values, starts))
        return Curve(width, sums, bounds)

    def thinned(self, points: int) -> "Curve":
        """Return this curve in at most ``points`` buckets."""
        width = self.width
        while self.sums.shape[1] * self.width > points * width:
            width *= 2
        return self._widened(width)

    def points(self) -> tuple[Floats, Floats]:
        """Return the mean step and mean value of each bucket that is not empty."""
        weight, values, steps = self.sums[:, self.sums[0] > 0]
        return steps / weight, values / weight

    def extremes(self) -> tuple[Floats, Floats]:
        """Return the lowest and highest single value behind each of the ``points``."""
        low, high = self.bounds[:, self.sums[0] > 0]
        return low, -high

    def plain(self) -> list[Any]:
        return [self.width, self.sums.tolist(), self.bounds.tolist()]

    @staticmethod
    def from_plain(plain: Sequence[Any]) -> "Curve":
        return Curve(plain[0], *(np.asarray(rows, np.float64) for rows in plain[1:]))

    @staticmethod
    def pooled(curves: Sequence["Curve"]) -> "Curve":
        """Return the weighted mean of several curves, such as one metric's on each rank."""
        if len(curves) == 1:
            return curves[0]
        width, sums, bounds = _stacked(curves)
        with np.errstate(all="ignore"):
            return Curve(width, sums.sum(0), bounds.min(0))

    @staticmethod
    def spread(curves: Sequence["Curve"]) -> tuple[Floats, Floats]:
        """Return the lowest and highest of the curves' means, at each of their pooled ``points``."""
        weights, totals, _ = _stacked(curves)[1].transpose(1, 0, 2)
        with np.errstate(all="ignore"):
            means = (totals / weights)[:, weights.any(0)]
        return np.fmin.reduce(means), np.fmax.reduce(means)

    @staticmethod
    def ends(curves: Sequence["Curve"]) -> tuple[Floats, Floats]:
        """Return the curves' lowest and their highest values, averaged, at each of the pooled ``points``."""
        _, sums, bounds = _stacked(curves)
        weights = sums[:, :1]
        with np.errstate(all="ignore"):
            weighted = np.where(weights > 0, bounds * (weights / weights.sum(0)), 0)
        low, high = weighted.sum(0)[:, weights.any((0, 1))]
        return low, -high

    def _widened(self, width: int) -> "Curve":
        if width == self.width or not self.sums.size:
            return self if width == self.width else replace(self, width=width)
        starts = np.arange(0, self.sums.shape[1], width // self.width)
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(self.sums, starts, axis=1)
        return Curve(width, sums, np.minimum.reduceat(self.bounds, starts, axis=1))

    def _padded(self, length: int) -> tuple[Floats, Floats]:
        """Return copies of ``sums`` and ``bounds`` that have at least ``length`` buckets."""
        have = self.sums.shape[1]
        sums, bounds = np.zeros((3, max(have, length))), np.full((2, max(have, length)), np.inf)
        sums[:, :have], bounds[:, :have] = self.sums, self.bounds
        return sums, bounds


def _stacked(curves: Sequence[Curve]) -> tuple[int, Floats, Floats]:
    """Widen the curves to one width, and return it with their ``sums`` and ``bounds``, each stacked."""
    width = max(curve.width for curve in curves)
    parts = [curve._widened(width) for curve in curves]
    length = max(part.sums.shape[1] for part in parts)
    sums, bounds = np.zeros((len(parts), 3, length)), np.full((len(parts), 2, length), np.inf)
    for index, part in enumerate(parts):
        have = part.sums.shape[1]
        sums[index, :, :have], bounds[index, :, :have] = part.sums, part.bounds
    return width, sums, bounds


class MetricStats(NamedTuple):
    """One metric on one rank at one moment.

    ``nonfinite`` holds the step and the value of the first NaN or inf, and how many there have been.
    """

    value: float
    median: float
    samples: float
    total: float
    curve: Curve
    nonfinite: tuple[int, float, int] | None
    #: The steps to mark as NaN or inf on a chart. In a long run, only the first of each stretch is kept.
    bad_steps: tuple[int, ...] = ()
    #: For a metric of validation loops: the loops' name, and the name that it was logged under.
    held_out: tuple[str, str] | None = None
    #: Whether ``value`` and each point of the curve are a loop's mean, and the samples behind ``value``.
    by_loop: bool = False
    weight: float = 1.0
    #: In a branch, the part of the curve that it has logged itself. Its best value comes from there.
    own: Curve | None = None
    #: The latest single values, for a chart that is zoomed in. They are not stored.
    tail: Tail | None = None

    def plain_state(self) -> tuple[Any, ...]:
        """Return the fields in order, for a history's pickle. That order is part of the stored format."""
        curve, own = (each and [each.width, each.sums, each.bounds] for each in (self.curve, self.own))
        return *self[:4], curve, *self[5:10], own

    @classmethod
    def from_plain_state(cls, state: Sequence[Any]) -> "MetricStats":
        fields: list[Any] = [*state[:4], Curve.from_plain(state[4]), *state[5:10]]
        return cls(*fields, *(each and Curve.from_plain(each) for each in state[10:]))


@dataclass(eq=False)
class LoopSum:
    """What a tracker has received during one loop.

    It is summed separately, since after one huge value the difference of two totals would be rounding noise.
    """

    samples: float = 0.0
    total: float = 0.0


class MetricTracker:
    """Accumulates a metric's curve, sums and latest values.

    A meter mixes all the values that it gets. Training and each validation loop have their own trackers.
    """

    def __init__(self, window: int | None) -> None:
        self.recent: deque[float] = deque(maxlen=window)
        self.loop_sums: list[LoopSum] = []
        self.reset()

    def reset(self) -> None:
        self.recent.clear()
        for loop_sum in self.loop_sums:
            loop_sum.samples = loop_sum.total = 0.0
        self.samples = self.total = 0.0
        self.curve, self._singles = Curve(), RecentValues()
        self.nonfinite: tuple[int, float, int] | None = None
        self.bad_steps: tuple[int, ...] = ()
        #: What has come since the run branched, and the slot from which its buckets count.
        self.own: Curve | None = None
        self.first_own_slot = 0

    def begin_branch(self, slot: int) -> None:
        """Keep the values from now on in a curve of their own too."""
        self.own, self.first_own_slot = Curve(), slot

    def absorb(self, values: Floats, weights: Floats, steps: Floats, slots: Floats | None = None) -> LoopSum:
        """Add values, and return their samples and their sum. ``slots`` is as for ``Curve.extended``."""
        self.recent.extend(values[-(self.recent.maxlen or 0) :].tolist())
        with np.errstate(all="ignore"):
            samples, total = float(weights.sum()), float((values * weights).sum())
            self.samples += samples
            self.total += total
            for loop_sum in self.loop_sums:
                loop_sum.samples += samples
                loop_sum.total += total
            if not math.isfinite(total) and not (finite := np.isfinite(values)).all():
                self._note_bad(values[~finite], steps[~finite])
                values, weights, steps = values[finite], weights[finite], steps[finite]
                slots = None if slots is None else slots[finite]
            self.curve = self.curve.extended(steps, values, weights, slots)
            if self.own is not None:
                own_slots = np.maximum((steps if slots is None else slots) - self.first_own_slot, 0)
                self.own = self.own.extended(steps, values, weights, own_slots)
        self._singles.add(steps, values, weights)
        return LoopSum(samples, total)

    def stats(self) -> MetricStats:
        latest = self.recent[-1] if self.recent else math.nan
        median = window_statistic(self.recent, statistics.median)
        return MetricStats(
            latest,
            median,
            self.samples,
            self.total,
            self.curve,
            self.nonfinite,
            self.bad_steps,
            own=self.own,
            tail=self._singles.tail(),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "recent": list(self.recent),
            "sums": [self.samples, self.total],
            "curve": self.curve.plain(),
            "nonfinite": self.nonfinite,
            "bad_steps": list(self.bad_steps),
        } | ({"own": [self.own.plain(), self.first_own_slot]} if self.own else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> "MetricTracker":
        self.reset()
        self.recent.extend(state["recent"])
        self.samples, self.total = state["sums"]
        self.curve, self.nonfinite = Curve.from_plain(state["curve"]), state["nonfinite"]
        self.bad_steps = tuple(state["bad_steps"])
        if own := state.get("own"):
            self.own, self.first_own_slot = Curve.from_plain(own[0]), own[1]
        return self

    def _note_bad(self, values: Floats, steps: Floats) -> None:
        step, value, times = self.nonfinite or (int(steps[0]), float(values[0]), 0)
        self.nonfinite = (step, value, times + len(values))
        known = np.sort(np.concatenate([self.bad_steps, steps])).astype(np.int64)
        stretch = 1 << (int(known[-1]) // _MOST_MARKS).bit_length()
        self.bad_steps = tuple(known[np.unique(known // stretch, return_index=True)[1]].tolist())


def window_statistic(window: deque[float], statistic: Callable[[Any], float]) -> float:
    """Return ``statistic(window)``, or NaN if the window is empty or holds a NaN."""
    # Sorting and max() give arbitrary answers around a NaN.
    return math.nan if not window or any(map(math.isnan, window)) else statistic(window)
