"""Line charts as SVG without scripts. They stretch to their place, and their text keeps its size."""

import itertools
import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from nbkit.display.axes import Axis, Floats
from nbkit.display.cells import ACCENT, ALERT, FAINT
from nbkit.display.units import format_number

# These mid-tones read on light and dark backgrounds alike. Red is kept for what went wrong.
COLOURS = (
    ACCENT,
    "#e8912d",
    "#2fa66a",
    "#a371f7",
    "#17a9b8",
    "#d966ac",
    "#a09a25",
    "#8b949e",
    "#b5764a",
    "#6c7ae0",
)
_POINTS, _STRIPS, _MOST_DOTS = 256, 40, 40
_HOVER_CHARACTERS = 36
_HEIGHT, _STILL_WIDTH, _CHARACTER = 150, 290, 6.7
# Jupyter strips styles and inline SVG from a notebook that is not trusted. Then the images show.
_STYLE = (
    "<style>.nbkit-plot{display:block!important}.nbkit-picture{display:none!important}"
    ".nbkit-hover>g:hover{visibility:visible}.nbkit-hover text{pointer-events:none;paint-order:stroke;"
    "stroke:var(--jp-layout-color0,var(--colab-primary-surface-color,Canvas));stroke-width:5px;"
    "stroke-linejoin:round}.nbkit-charts{display:grid;column-gap:12px;"
    "grid-template-columns:repeat(auto-fit,minmax(min(270px,100%),1fr))}"
    ".nbkit-chart{display:flex!important;flex-direction:column;max-width:640px!important}</style>"
)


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


class Mark(NamedTuple):
    """Something that happened at some steps: a fault is drawn as a line, and a NaN as a cross."""

    steps: Sequence[float]
    text: str
    is_fault: bool = False


def charts_html(charts: Sequence[str]) -> str:
    return f'{_STYLE}<div class="nbkit-charts">{"".join(charts)}</div>' if charts else ""


def chart(
    title: str,
    traces: Sequence[Trace],
    marks: Sequence[Mark],
    steps: tuple[float, float],
    *,
    log: bool = False,
    saved: bool = True,
) -> str:
    """Return HTML with a title, a plot of this range of steps, and a legend.

    A chart that is to be ``saved`` also holds an image of the plot, for a notebook that is not trusted.
    """
    x = Axis(steps[0], max(steps[1], steps[0] + 1))
    lines = [_PlottedLine(trace, x, log) for trace in traces]
    marks = [m._replace(steps=[s for s in m.steps if x.low <= s <= x.high]) for m in marks]
    marks = [mark for mark in marks if mark.steps]
    drawn = [line for line in lines if len(line.steps)]
    ends = [end for line in drawn for end in line.extent()] or [1.0]
    y = Axis.around(min(ends), max(ends), log=log)
    ticks = y.ticks() if drawn else {}
    left = round(_CHARACTER * max([4, *map(len, ticks)])) + 8
    body = _grid(x, y, ticks) + "".join([line.svg(x, y) for line in drawn] + [_mark(m, x) for m in marks])
    looks = 'overflow="visible" font-size="11" font-family="sans-serif"'
    plot = (
        f'<svg role="img" aria-label="{escape(title)}" width="100%" height="{_HEIGHT}" {looks} '
        f'fill="currentColor" style="display:block;overflow:visible;height:{_HEIGHT}px">'
        f"{body}{_hover(drawn, x, y)}</svg>"
    )
    picture = ""
    if saved:
        width, height = left + _STILL_WIDTH + 16, _HEIGHT + 30
        file = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{-left} -8 {width} {height}"><svg '
            f'width="{_STILL_WIDTH}" height="{_HEIGHT}" {looks} fill="#808080">{body}</svg></svg>'
        )
        source = file.replace('"', "'")
        for sign in "%#&<>":
            source = source.replace(sign, f"%{ord(sign):02X}")
        picture = f'<img class="nbkit-picture" alt="chart" width="{width}" src="data:image/svg+xml,{source}">'
    return (
        '<div class="nbkit-chart" style="display:inline-block;vertical-align:top;max-width:360px;'
        f'padding:4px 8px 8px;overflow-wrap:anywhere"><div><b style="font-weight:600">{escape(title)}</b> '
        f'<span style="opacity:0.65">by step{", log scale" * log}</span></div>'
        f'<div class="nbkit-plot" style="display:none;padding:8px 14px 20px {left}px">{plot}</div>'
        f"{picture}{_legend(lines, marks)}</div>"
    )


class _PlottedLine:
    """The part of a trace that is in view, in no more points than can be told apart."""

    def __init__(self, trace: Trace, x: Axis, log: bool) -> None:
        self.trace = trace
        spread = trace.spread or (trace.values, trace.values)
        smooth = _smoothed(trace.values, trace.smoothing)
        rows = np.array(
            [trace.steps, trace.values, smooth, trace.reach[0], spread[0], trace.reach[1], spread[1]]
        )
        rows = rows[:, (trace.steps >= x.low) & (trace.steps <= x.high)]
        self.unfit = int((rows[1] <= 0).sum()) if log else 0
        rows = rows[:, rows[1] > 0] if log else rows
        self.exact = rows
        if rows.shape[1] > _POINTS:
            starts = np.arange(0, rows.shape[1], math.ceil(rows.shape[1] / _POINTS))
            sizes = np.diff(starts, append=rows.shape[1])
            means = np.add.reduceat(rows[:3] / np.repeat(sizes, sizes), starts, axis=1)
            lows, highs = np.minimum.reduceat(rows[3:5], starts, 1), np.maximum.reduceat(rows[5:], starts, 1)
            rows = np.concatenate([means, lows, highs])
        self.steps, self.values, self.smooth, self.low, self.low_rank, self.high, self.high_rank = rows
        self.has_spread = bool((self.exact[4] != self.exact[6]).any())
        self.has_reach = bool(
            (self.low != self.high).any() and (rows is not self.exact or self._is_bucketed())
        )
        self._log = log

    def _is_bucketed(self) -> bool:
        """Whether points stand for several steps, which shows in single values beyond the ranks' means."""
        return bool(((self.low < self.low_rank) | (self.high > self.high_rank)).any() and not self.trace.dots)

    def extent(self) -> tuple[float, float]:
        lows = np.concatenate([self.low, self.values])
        return float((lows[lows > 0] if self._log else lows).min()), float(self.high.max())

    def svg(self, x: Axis, y: Axis) -> str:
        across, colour = x.place(self.steps), self.trace.colour

        def path(tag: str, xs: Floats, values: Floats, looks: str) -> str:
            places = np.array([xs * 999, (1 - y.place(values)) * 300]).T.round().astype(int).ravel().tolist()
            points = ("%d,%d " * len(xs) % tuple(places)).rstrip()
            return f'<{tag} {looks} vector-effect="non-scaling-stroke" points="{points}"/>'

        parts = []
        if self.has_spread:
            edges = (
                np.concatenate([across, across[::-1]]),
                np.concatenate([self.low_rank, self.high_rank[::-1]]),
            )
            parts.append(path("polygon", *edges, f'fill="{colour}" opacity=".16" stroke="none"'))
        if self.has_reach:
            zigzag = np.array([self.low, self.high]).T.ravel()
            parts.append(path("polyline", across.repeat(2), zigzag, 'opacity=".4"'))
        elif self.trace.smoothing:
            parts.append(path("polyline", across, self.values, 'opacity=".4"'))
        parts.append(path("polyline", across, self.smooth, 'stroke-width="1.7"'))
        dots = ""
        if len(across) == 1 or (self.trace.dots and len(across) <= _MOST_DOTS):
            places = zip(across.tolist(), y.place(self.values).tolist(), strict=True)
            dots = "".join(f'<circle cx="{a:.1%}" cy="{1 - b:.1%}" r="2.6"/>' for a, b in places)
        return (
            f'<g fill="{colour}"><svg viewBox="0 0 999 300" preserveAspectRatio="none" overflow="visible" '
            f'fill="none" stroke="{colour}" stroke-linejoin="round">{"".join(parts)}</svg>{dots}</g>'
        )

    def pointed_at(self, x: Axis) -> list[int]:
        """Return each hover strip's point: the one that stands out most, or else the nearest."""
        steps, values, _, low, _, high, _ = self.exact
        places, middles = x.place(steps) * _STRIPS, np.arange(_STRIPS) + 0.5
        chosen = np.searchsorted((places[1:] + places[:-1]) / 2, middles)
        strips = np.minimum(places.astype(int), _STRIPS - 1)
        usual = np.bincount(strips, values / len(values))[strips] / np.bincount(strips)[strips] * len(values)
        order = np.maximum(high / 2 - usual / 2, usual / 2 - low / 2).argsort(kind="stable")
        chosen[strips[order]] = order
        picked: list[int] = chosen.tolist()
        return picked

    def words(self, index: int) -> str:
        """Return the hover text of one point."""
        step, value, _, low, _, high, _ = self.exact[:, index].tolist()
        ends = format_number(low), format_number(high)
        reach = "" if ends[0] == ends[1] else " ({} … {})".format(*ends)
        label, figures = self.trace.label, f"{format_number(value)}{reach} at {step:,.0f}"
        # the label may be cut, since the colour also identifies the line
        room = _HOVER_CHARACTERS - len(figures)
        if len(label) > room:
            return figures if room < 6 else f"…{escape(label[1 - room :])}: {figures}"
        return f"{escape(label)}: {figures}"


def _smoothed(values: Floats, weight: float) -> Floats:
    """Return an exponential moving average, corrected so that it does not lean towards zero at its start."""
    if not weight or not len(values):
        return values
    decay = weight ** np.arange(min(len(values), math.ceil(-14 / math.log(weight))))
    decay /= decay.sum()
    return np.convolve(values, decay)[: len(values)] / np.convolve(np.ones(len(values)), decay)[: len(values)]


def _grid(x: Axis, y: Axis, ticks: dict[str, float]) -> str:
    steps = x.ticks(whole=True)
    if sum(map(len, steps)) > 30:
        steps = dict(list(steps.items())[::2])
    heights = [f"{1 - at:.1%}" for at in y.place(np.array([*ticks.values()])).tolist()]
    places = [f"{at:.1%}" for at in x.place(np.array([*steps.values()])).tolist()]
    rules = [f'<line x2="100%" y1="{at}" y2="{at}"/>' for at in heights]
    rules += [f'<line y2="102%" x1="{at}" x2="{at}"/>' for at in places]
    beside = [f'<text x="-6" dy="4" y="{at}">{text}</text>' for text, at in zip(ticks, heights, strict=True)]
    under = [f'<text y="100%" dy="15" x="{at}">{text}</text>' for text, at in zip(steps, places, strict=True)]
    return (
        f'<g stroke="{FAINT}">{"".join(rules)}<line x2="100%" y1="100%" y2="100%" stroke="#888"/></g>'
        f'<g class="nbkit-y" opacity=".75" text-anchor="end">{"".join(beside)}</g>'
        f'<g class="nbkit-x" opacity=".75" text-anchor="middle">{"".join(under)}</g>'
    )


def _mark(mark: Mark, x: Axis) -> str:
    places = [f"{at:.1%}" for at in x.place(np.array(mark.steps, np.float64)).tolist()]
    if mark.is_fault:
        shapes = [f'<line x1="{at}" x2="{at}" y2="100%"/>' for at in places]
        return f'<g class="nbkit-fault" stroke="{ALERT}" stroke-dasharray="4 3">{"".join(shapes)}</g>'
    shapes = [f'<text x="{at}" y="4">&#215;</text>' for at in places]
    return f'<g class="nbkit-nan" fill="{ALERT}" font-size="16" text-anchor="middle">{"".join(shapes)}</g>'


def _hover(lines: Sequence[_PlottedLine], x: Axis, y: Axis) -> str:
    """Return hidden vertical strips. CSS reveals the one under the pointer, with the lines' values."""
    if not lines:
        return ""
    places = [(x.place(line.exact[0]).tolist(), y.place(line.exact[1]).tolist()) for line in lines]
    strips, start = [], 0
    for picks, alike in itertools.groupby(zip(*(line.pointed_at(x) for line in lines), strict=True)):
        width, parts = len(list(alike)), []
        side = 'x="1%"' if start + width / 2 > _STRIPS / 2 else 'x="99%" text-anchor="end"'
        for row, (line, (xs, ys), pick) in enumerate(zip(lines, places, picks, strict=True), 1):
            parts.append(
                f'<g fill="{line.trace.colour}"><circle cx="{xs[pick]:.1%}" cy="{1 - ys[pick]:.1%}" r="4"/>'
                f'<text {side} y="{13 * row}">{line.words(pick)}</text></g>'
            )
        area = f'x="{start / _STRIPS:.1%}" width="{width / _STRIPS:.1%}" height="100%"'
        strips.append(f'<g><rect {area} pointer-events="all"/>{"".join(parts)}</g>')
        start += width
    return f'<g class="nbkit-hover" visibility="hidden" fill="none">{"".join(strips)}</g>'


def _legend(lines: Sequence[_PlottedLine], marks: Sequence[Mark]) -> str:
    keys = [(line.trace.colour, "●" if line.trace.dots else "━", line.trace.label) for line in lines]
    if any(line.has_spread for line in lines):
        keys.append(("rgba(128,128,128,0.4)", "■", "over ranks"))
    keys += [(ALERT, "┆" if mark.is_fault else "&#215;", mark.text) for mark in marks]
    if unfit := sum(line.unfit for line in lines):
        keys.append((ALERT, "", f"{unfit:,} point{'s' * (unfit > 1)} at or below 0 not drawn"))
    entries = [
        f'<span style="display:inline-block;margin-right:10px"><span style="color:{colour}">{sign}</span> '
        f"{escape(text)}</span>"
        for colour, sign, text in keys
    ]
    return f'<div class="nbkit-legend" style="font-size:11.5px;line-height:16px">{"".join(entries)}</div>'
