"""What views show of one metric on one rank. Unlike a meter, it keeps training and validation apart."""

import copy
import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbkit.monitor.metrics.curve import Curve, Floats

_MOST_MARKS = 64


class Reading(NamedTuple):
    """One metric on one rank. ``nonfinite`` is the first NaN or inf's step and value, and how many came."""

    value: float
    median: float
    samples: float
    total: float
    curve: Curve
    nonfinite: tuple[int, float, int] | None
    #: Steps at which those came: the first in each stretch.
    bad_steps: tuple[int, ...] = ()
    #: If it comes from validation loops: their name, and the name that it was logged under.
    held_out: tuple[str, str] | None = None
    #: Whether ``value`` and each point of the curve are a loop's mean, and the samples behind ``value``.
    by_loop: bool = False
    weight: float = 1.0


@dataclass(eq=False)
class Share:
    """The part of a track that came during one loop. A difference of totals would drown in a huge one."""

    samples: float = 0.0
    total: float = 0.0


class Track:
    """A metric's curve, sums and latest values."""

    def __init__(self, window: int | None) -> None:
        self.recent: deque[float] = deque(maxlen=window)
        self.shares: list[Share] = []
        self.reset()

    def reset(self) -> None:
        self.recent.clear()
        for share in self.shares:
            share.samples = share.total = 0.0
        self.samples = self.total = 0.0
        self.curve = Curve()
        self.nonfinite: tuple[int, float, int] | None = None
        self.bad_steps: tuple[int, ...] = ()

    def absorb(self, values: Floats, weights: Floats, steps: Floats, slots: Floats | None = None) -> Share:
        """Returns what these values add up to."""
        self.recent.extend(values[-(self.recent.maxlen or 0) :].tolist())
        with np.errstate(all="ignore"):
            samples, total = float(weights.sum()), float((values * weights).sum())
            self.samples += samples
            self.total += total
            for share in self.shares:
                share.samples += samples
                share.total += total
            if not math.isfinite(total) and not (finite := np.isfinite(values)).all():
                self._note_bad(values[~finite], steps[~finite])
                values, weights, steps = values[finite], weights[finite], steps[finite]
                slots = None if slots is None else slots[finite]
            self.curve = self.curve.extended(steps, values, weights, slots)
        return Share(samples, total)

    def reading(self) -> Reading:
        latest = self.recent[-1] if self.recent else math.nan
        median = over(self.recent, statistics.median)
        return Reading(latest, median, self.samples, self.total, self.curve, self.nonfinite, self.bad_steps)

    def copy(self) -> "Track":
        other = copy.copy(self)
        other.recent, other.shares = self.recent.copy(), []
        return other

    def state_dict(self) -> dict[str, Any]:
        return {
            "recent": list(self.recent),
            "sums": [self.samples, self.total],
            "curve": self.curve.plain(),
            "nonfinite": self.nonfinite,
            "bad_steps": list(self.bad_steps),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> "Track":
        self.reset()
        self.recent.extend(state["recent"])
        self.samples, self.total = state["sums"]
        self.curve, self.nonfinite = Curve.from_plain(state["curve"]), state["nonfinite"]
        self.bad_steps = tuple(state["bad_steps"])
        return self

    def _note_bad(self, values: Floats, steps: Floats) -> None:
        step, value, times = self.nonfinite or (int(steps[0]), float(values[0]), 0)
        self.nonfinite = (step, value, times + len(values))
        known = np.sort(np.concatenate([self.bad_steps, steps])).astype(np.int64)
        stretch = 1 << (int(known[-1]) // _MOST_MARKS).bit_length()
        self.bad_steps = tuple(known[np.unique(known // stretch, return_index=True)[1]].tolist())


def over(window: deque[float], statistic: Callable[[Any], float]) -> float:
    # Sorting and max() give arbitrary answers around a NaN.
    return math.nan if not window or any(map(math.isnan, window)) else statistic(window)
