"""Line charts as HTML and SVG without scripts. They stretch to their place, and their text keeps its size."""

from collections.abc import Sequence
from html import escape
from typing import Literal, NamedTuple

import numpy as np

from nbkit.display.axes import Axis
from nbkit.display.cells import ALERT, FAINT
from nbkit.display.legend import LEGEND_CSS, legend
from nbkit.display.traces import PlottedLine, Trace
from nbkit.display.units import format_number

Span = tuple[float, float]
_HEIGHT, _STILL_WIDTH, _CHARACTER = 170, 290, 6.7
# Jupyter strips styles and inline SVG from a notebook that is not trusted. Then the images show.
_STYLE = (
    "<style>.nbkit-plot{display:block!important;position:relative}.nbkit-picture{display:none!important}"
    ".nbkit-charts{display:grid;column-gap:12px;"
    "grid-template-columns:repeat(auto-fit,minmax(min(340px,100%),1fr))}"
    ".nbkit-chart{display:flex!important;flex-direction:column;max-width:720px!important;min-width:0;"
    f"--height:{_HEIGHT}px;--plot:(100% - var(--left) - 14px)}}"
    ".nbkit-mark>b{position:absolute;z-index:1;top:-4px;width:14px;margin-left:-7px;text-align:center;"
    "line-height:16px;cursor:help;left:calc(var(--left) + var(--plot)*var(--x)/100)}"
    ".nbkit-mark>span{display:none;position:absolute;z-index:2;top:12px;left:var(--left);right:14px;"
    f"max-height:{_HEIGHT}px;overflow:auto;padding:2px 6px;white-space:pre-wrap;font-size:11.5px;"
    "line-height:16px;border:1px solid #888;border-radius:4px;background:var(--jp-layout-color0,Canvas)}"
    f".nbkit-mark:hover>span{{display:block}}{LEGEND_CSS}</style>"
)


class Mark(NamedTuple):
    """Something that happened at a step. An event is a line with its text on hover, and a NaN is a cross."""

    step: float
    text: str
    kind: Literal["event", "nan"] = "event"
    colour: str = ALERT


def charts_html(charts: Sequence[str]) -> str:
    return f'{_STYLE}<div class="nbkit-charts">{"".join(charts)}</div>' if charts else ""


def chart(
    title: str,
    traces: Sequence[Trace],
    marks: Sequence[Mark],
    steps: Span,
    values: Span | None = None,
    *,
    log: bool = False,
) -> str:
    """Return HTML with a title, a plot of these ranges, and a legend. By default the values fit the lines."""
    x = Axis(steps[0], max(steps[1], steps[0] + 1))
    lines = [PlottedLine(trace, x, log) for trace in traces]
    marks = [mark for mark in marks if x.low <= mark.step <= x.high]
    seen = [line for line in lines if line.is_in_view]
    fitted = [line for line in seen if not line.trace.is_outlier] or seen
    ends = [end for line in fitted for end in line.extent()] or [1.0]
    if values and (values[0] > 0 or not log):
        y = Axis.around(*values, log=log, room=0)
    else:
        y = Axis.around(min(ends), max(ends), log=log)
    ticks = y.ticks() if seen else {}
    left = round(_CHARACTER * max([4, *map(len, ticks)])) + 8
    body = _grid(x, y, ticks) + "".join(line.svg(x, y) for line in seen) + _mark_shapes(marks, x)
    looks = 'overflow="visible" font-size="11" font-family="sans-serif"'
    # The data attributes tell widget.js what a drag over the plot selects.
    plot = (
        f'<div class="nbkit-plot" style="display:none;padding:8px 14px 20px {left}px" '
        f'data-title="{escape(title)}" data-x="{x.low} {x.high}" data-y="{y.low} {y.high}"'
        f"{' data-log' * log}>"
        f'<svg role="img" aria-label="{escape(title)}" width="100%" height="{_HEIGHT}" {looks} '
        f'fill="currentColor" style="display:block;overflow:visible;height:{_HEIGHT}px">{body}</svg>'
        f"{_mark_texts(marks, x)}</div>"
    )
    return (
        '<div class="nbkit-chart" style="display:inline-block;vertical-align:top;max-width:360px;'
        f'padding:4px 8px 8px;overflow-wrap:anywhere;--left:{left}px"><div><b style="font-weight:600">'
        f'{escape(title)}</b> <span style="opacity:0.65">by step{", log scale" * log}</span></div>'
        f"{plot}{_picture(body, looks, left)}{legend(lines, x, y)}{_notes(lines, marks, y)}</div>"
    )


def _picture(body: str, looks: str, left: int) -> str:
    """Return an image of the plot, for a notebook that is not trusted."""
    width, height = left + _STILL_WIDTH + 16, _HEIGHT + 30
    source = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{-left} -8 {width} {height}"><svg '
        f'width="{_STILL_WIDTH}" height="{_HEIGHT}" {looks} fill="#808080">{body}</svg></svg>'
    ).replace('"', "'")
    for sign in "%#&<>":
        source = source.replace(sign, f"%{ord(sign):02X}")
    return f'<img class="nbkit-picture" alt="chart" width="{width}" src="data:image/svg+xml,{source}">'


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


def _places(marks: Sequence[Mark], x: Axis) -> list[tuple[Mark, float]]:
    return list(
        zip(marks, x.place(np.array([mark.step for mark in marks], np.float64)).tolist(), strict=True)
    )


def _mark_shapes(marks: Sequence[Mark], x: Axis) -> str:
    places = _places(marks, x)
    events = "".join(
        f'<line x1="{at:.1%}" x2="{at:.1%}" y2="100%" stroke="{mark.colour}"/>'
        for mark, at in places
        if mark.kind == "event"
    )
    crosses = "".join(f'<text x="{at:.1%}" y="4">&#215;</text>' for mark, at in places if mark.kind == "nan")
    return (
        f'<g class="nbkit-events" stroke-dasharray="2 3">{events}</g>'
        f'<g class="nbkit-nan" fill="{ALERT}" font-size="16" text-anchor="middle">{crosses}</g>'
    )


def _mark_texts(marks: Sequence[Mark], x: Axis) -> str:
    """Return a handle over each event, with its text on hover. Events that lie close share one."""
    groups: list[tuple[float, list[Mark]]] = []
    for mark, at in _places(sorted(mark for mark in marks if mark.kind == "event"), x):
        if not groups or at > groups[-1][0] + 0.025:
            groups.append((at, []))
        groups[-1][1].append(mark)
    return "".join(
        f'<span class="nbkit-mark"><b style="--x:{100 * at:.1f};color:{own[-1].colour}">▼</b>'
        f"<span>{escape(chr(10).join(mark.text for mark in own))}</span></span>"
        for at, own in groups
    )


def _notes(lines: Sequence[PlottedLine], marks: Sequence[Mark], y: Axis) -> str:
    """Return the lines under the legend, which explain signs and say what the plot does not show."""
    notes = [("rgba(128,128,128,0.4)", "■", "over ranks")] * any(line.has_spread for line in lines)
    notes += [(ALERT, "&#215;", text) for text in dict.fromkeys(m.text for m in marks if m.kind == "nan")]
    for line in lines:
        if line.trace.is_outlier and line.is_in_view and y.place(np.array(top := line.extent()[1])) > 1:
            notes.append((line.trace.colour, "▲", f"{line.trace.label} goes up to {format_number(top)}"))
    if unfit := sum(line.unfit for line in lines):
        notes.append((ALERT, "", f"{unfit:,} point{'s' * (unfit > 1)} at or below 0 not drawn"))
    entries = "".join(
        f'<span style="display:inline-block;margin-right:10px"><span style="color:{colour}">{sign}</span> '
        f"{escape(text)}</span>"
        for colour, sign, text in notes
    )
    return f'<div style="font-size:11.5px;line-height:16px;opacity:0.8">{entries}</div>' if notes else ""
