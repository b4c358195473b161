"""One line of a chart: its data, and the SVG of the part that is in view."""

import math
from typing import NamedTuple

import numpy as np

from nbkit.display.axes import Axis, Floats
from nbkit.display.units import format_number

_POINTS, _MOST_DOTS = 256, 40
DASHES = ("", "5 4", "1.5 3.5", "9 3 2 3")


class Trace(NamedTuple):
    """The data of one line. Each array has a finite value for each of the steps, which are in order."""

    label: str
    colour: str
    steps: Floats
    values: Floats
    #: The lowest and highest single value behind each point.
    reach: tuple[Floats, Floats]
    #: The lowest and highest rank at each point.
    spread: tuple[Floats, Floats] | None = None
    smoothing: float = 0.0
    dots: bool = False
    #: One of ``DASHES``, which tell the lines of one colour apart.
    dashes: str = ""
    #: Whether the scale need not make room for the line, which then leaves the chart.
    is_outlier: bool = False


class PlottedLine:
    """The part of a trace that is in view, in no more points than can be told apart.

    ``exact`` has every point in view. The drawn line also has the next one on each side, to reach the edges.
    """

    def __init__(self, trace: Trace, x: Axis, log: bool) -> None:
        self.trace, self._log = trace, log
        spread = trace.spread or (trace.values, trace.values)
        smooth = _smoothed(trace.values, trace.smoothing)
        rows = np.array(
            [trace.steps, trace.values, smooth, trace.reach[0], spread[0], trace.reach[1], spread[1]]
        )
        in_view = (trace.steps >= x.low) & (trace.steps <= x.high)
        self.unfit = int((rows[1, in_view] <= 0).sum()) if log else 0
        if log:
            rows, in_view = rows[:, rows[1] > 0], in_view[rows[1] > 0]
        self.exact = drawn = rows[:, in_view]
        is_thinned = drawn.shape[1] > _POINTS
        if is_thinned:
            starts = np.arange(0, drawn.shape[1], math.ceil(drawn.shape[1] / _POINTS))
            sizes = np.diff(starts, append=drawn.shape[1])
            means = np.add.reduceat(drawn[:3] / np.repeat(sizes, sizes), starts, axis=1)
            lows, highs = (
                np.minimum.reduceat(drawn[3:5], starts, 1),
                np.maximum.reduceat(drawn[5:], starts, 1),
            )
            drawn = np.concatenate([means, lows, highs])
        before, after = rows[:, rows[0] < x.low][:, -1:], rows[:, rows[0] > x.high][:, :1]
        self._drawn = np.concatenate([before, drawn, after], axis=1)
        _, _, _, low, low_rank, high, high_rank = drawn
        self.has_spread = bool((self.exact[4] != self.exact[6]).any())
        # Single values lie beyond the ranks' means only where a point stands for several steps.
        is_bucketed = ((low < low_rank) | (high > high_rank)).any() and not trace.dots
        self._has_reach = bool((low != high).any() and (is_thinned or is_bucketed))

    @property
    def is_in_view(self) -> bool:
        return bool(self.exact.shape[1])

    def extent(self) -> tuple[float, float]:
        """Return the lowest and the highest value in view."""
        lows = np.concatenate([self.exact[3], self.exact[1]])
        return float((lows[lows > 0] if self._log else lows).min()), float(self.exact[5].max())

    def svg(self, x: Axis, y: Axis) -> str:
        steps, values, smooth, low, low_rank, high, high_rank = self._drawn
        across, trace = x.place(steps), self.trace

        def path(tag: str, xs: Floats, values: Floats, looks: str) -> str:
            places = np.array([xs * 999, (1 - y.place(values)) * 300]).T.round().astype(int).ravel().tolist()
            points = ("%d,%d " * len(xs) % tuple(places)).rstrip()
            return f'<{tag} {looks} vector-effect="non-scaling-stroke" points="{points}"/>'

        parts = []
        if self.has_spread:
            edges = np.concatenate([across, across[::-1]]), np.concatenate([low_rank, high_rank[::-1]])
            parts.append(path("polygon", *edges, f'fill="{trace.colour}" opacity=".14" stroke="none"'))
        if self._has_reach:
            parts.append(path("polyline", across.repeat(2), np.array([low, high]).T.ravel(), 'opacity=".28"'))
        elif trace.smoothing:
            parts.append(path("polyline", across, values, 'opacity=".3"'))
        dashes = f' stroke-dasharray="{trace.dashes}"' * bool(trace.dashes)
        parts.append(path("polyline", across, smooth, f'stroke-width="1.8"{dashes}'))
        dots = ""
        if len(across) == 1 or (trace.dots and len(across) <= _MOST_DOTS):
            places = zip(across.tolist(), y.place(values).tolist(), strict=True)
            dots = "".join(
                f'<circle cx="{a:.1%}" cy="{1 - b:.1%}" r="2.6"/>'
                for a, b in places
                if 0 <= a <= 1 and 0 <= b <= 1
            )
        # The inner SVG cuts off what lies beyond the axes.
        return (
            f'<g fill="{trace.colour}"><svg viewBox="0 0 999 300" preserveAspectRatio="none" '
            f'style="overflow:hidden" fill="none" stroke="{trace.colour}" stroke-linejoin="round">'
            f"{''.join(parts)}</svg>{dots}</g>"
        )

    def pointed_at(self, x: Axis, count: int) -> list[int]:
        """Return a point for each of ``count`` strips: the one that stands out most, or else the nearest."""
        steps, values, _, low, _, high, _ = self.exact
        places, middles = x.place(steps) * count, np.arange(count) + 0.5
        chosen = np.searchsorted((places[1:] + places[:-1]) / 2, middles)
        strips = np.minimum(places.astype(int), count - 1)
        usual = np.bincount(strips, values / len(values))[strips] / np.bincount(strips)[strips] * len(values)
        order = np.maximum(high / 2 - usual / 2, usual / 2 - low / 2).argsort(kind="stable")
        chosen[strips[order]] = order
        picked: list[int] = chosen.tolist()
        return picked

    def figures(self, index: int) -> str:
        """Return one point's value and step, and the range of the single values behind it."""
        step, value, _, low, _, high, _ = self.exact[:, index].tolist()
        reach = "" if low == high else f" ({format_number(low)}…{format_number(high)})"
        return f"{format_number(value)}{reach} at {step:,.0f}"


def _smoothed(values: Floats, weight: float) -> Floats:
    """Return an exponential moving average, corrected so that it does not lean towards zero at its start."""
    if not weight or not len(values):
        return values
    decay = weight ** np.arange(min(len(values), math.ceil(-14 / math.log(weight))))
    decay /= decay.sum()
    return np.convolve(values, decay)[: len(values)] / np.convolve(np.ones(len(values)), decay)[: len(values)]
