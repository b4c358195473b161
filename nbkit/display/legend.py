"""A chart's legend, which is also its tooltip: each line's name, and its value at the pointer.

It needs no script. The legend is a grid with the names in its first column. Over the plot lie invisible
strips, and the strip under the pointer fills the second column. Otherwise that has each line's last value.
"""

import itertools
from collections.abc import Sequence
from html import escape

from nbkit.display.axes import Axis
from nbkit.display.traces import DASHES, PlottedLine

_STRIPS = 48
_SWATCHES = dict(zip(DASHES, ("━━", "╍╍", "┉┉", "━┉"), strict=True))
#: ``--x`` and ``--y`` are a place in the plot in percent, and ``--w`` is a width.
LEGEND_CSS = (
    ".nbkit-legend{display:grid!important;grid-auto-flow:dense;column-gap:8px;position:relative;"
    "grid-template-columns:minmax(10ch,1fr) fit-content(70%)}"
    ".nbkit-legend>div{grid-column:1;padding-left:2.6ch;text-indent:-2.6ch}"
    ".nbkit-legend i{grid-column:2;font-style:normal;text-align:right;min-width:min(var(--chars),55vw)}"
    ".nbkit-hover,.nbkit-hover>span,.nbkit-last{display:contents!important}"
    ".nbkit-hover>span:not(:hover)>i,.nbkit-hover:hover+.nbkit-last>i{display:none}"
    ".nbkit-hover b,.nbkit-hover i[style]::before{position:absolute;"
    "left:calc(var(--left) + var(--plot)*var(--x)/100)}"
    ".nbkit-hover b{bottom:calc(100% + 20px);height:var(--height);"
    "width:calc(var(--plot)*var(--w)/100 + .5px)}"
    ".nbkit-hover i{font-weight:600}"
    ".nbkit-hover i[style]::before{content:'';bottom:calc(100% + 20px + var(--height)*var(--y)/100);"
    "width:9px;height:9px;margin:-4.5px;border-radius:50%;background:var(--c);pointer-events:none;"
    "box-shadow:0 0 0 1.5px var(--jp-layout-color0,Canvas)}"
)


def legend(lines: Sequence[PlottedLine], x: Axis, y: Axis) -> str:
    """Return the legend's HTML. It must come directly under the plot."""
    names = "".join(
        f'<div><span style="color:{line.trace.colour}">{_SWATCHES[line.trace.dashes]}</span> '
        f"{escape(line.trace.label)}</div>"
        for line in lines
    )
    picks = [line.pointed_at(x, _STRIPS) if line.is_in_view else [-1] * _STRIPS for line in lines]
    last = [line.figures(-1) if line.is_in_view else "not in view" for line in lines]
    figures = [
        {index: line.figures(index) for index in set(own) if index >= 0}
        for line, own in zip(lines, picks, strict=True)
    ]
    cells = [_cells(line, own, x, y) for line, own in zip(lines, figures, strict=True)]
    strips, start = [], 0
    for chosen, alike in itertools.groupby(zip(*picks, strict=True)):
        width = len(list(alike))
        area = f'<b style="--x:{100 * start / _STRIPS:.1f};--w:{100 * width / _STRIPS:.1f}"></b>'
        values = "".join([own.get(index, "<i></i>") for own, index in zip(cells, chosen, strict=True)])
        strips.append(f"<span>{area}{values}</span>")
        start += width
    # The column is as wide as its widest entry, so that the names do not move with the pointer.
    chars = max(map(len, itertools.chain(last, *(own.values() for own in figures))), default=0)
    return (
        f'<div class="nbkit-legend" style="font-size:11.5px;line-height:16px;--chars:{chars}ch">{names}'
        f'<span class="nbkit-hover" style="display:none">{"".join(strips)}</span>'
        f'<span class="nbkit-last" style="display:none"><i>{"</i><i>".join(last)}</i></span></div>'
    )


def _cells(line: PlottedLine, figures: dict[int, str], x: Axis, y: Axis) -> dict[int, str]:
    """Return the cell of each of these points. It also puts a dot on the point, if that is on the scale."""
    steps, values = line.exact[:2, list(figures)]
    places = zip(figures.items(), x.place(steps).tolist(), y.place(values).tolist(), strict=True)
    return {
        index: f'<i style="--x:{100 * a:.1f};--y:{100 * b:.1f};--c:{line.trace.colour}">{text}</i>'
        if 0 <= b <= 1
        else f"<i>{text}</i>"
        for (index, text), a, b in places
    }
