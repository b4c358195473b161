"""Drawing the ranks' timelines, one under another on the common clock."""

from html import escape
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from nbkit.display import Block, Cell, format_duration
from nbkit.display.cells import ACCENT, ALERT
from nbkit.monitor.timing.profiling.breakdown import Breakdown
from nbkit.monitor.timing.profiling.rank_timeline import Activity

LABELS = ("compute", "communication", "waiting for a rank", "waiting for data", "idle")
_COLOURS = (ACCENT, "#9a6fd8", ALERT, "#e0a526", "rgba(128,128,128,0.3)")
_MARKS = "█▒w▚·"
_COLUMNS, _CHARS, _HEIGHT = 600, 72, 24
_GREY = "#888"


class TimelineChart(Block):
    """A row for each rank. Each column is a stacked bar of what the rank did in that slice of time."""

    def __init__(self, breakdown: Breakdown, ranks: list[int]) -> None:
        self._breakdown, self._ranks, self._clock = breakdown, ranks, breakdown.clock

    def _shares(self, rank: int, columns: int) -> NDArray[np.float64]:
        """Return the share of each column's time that a rank spent on each activity, a row for each."""
        timeline, slices = (
            self._breakdown.timelines[rank],
            np.linspace(0, self._clock.seconds, columns + 1),
        )
        edges = (timeline.edges - self._clock.start) / 1e9
        so_far = [np.cumsum([0, *np.diff(edges) * (timeline.kinds == kind)]) for kind in Activity]
        seconds: NDArray[np.float64] = np.diff([np.interp(slices, edges, each) for each in so_far])
        return seconds * (columns / self._clock.seconds)

    def lines(self) -> list[list[Cell]]:
        width = len(f"rank {max(self._ranks)}")
        drawn = {
            rank: "".join(_MARKS[k] for k in self._shares(rank, _CHARS).argmax(0)) for rank in self._ranks
        }
        legend = "  ".join(f"{mark} {label}" for mark, label in zip(_MARKS, LABELS, strict=True))
        timelines = [
            [Cell(f"{f'rank {rank}':<{width}}  ", "muted"), Cell(text)] for rank, text in drawn.items()
        ]
        return [*timelines, [Cell(" " * (width + 2) + legend, "muted")]]

    def html(self) -> str:
        left = 12 + 7 * len(f"rank {max(self._ranks)}")
        bottom = len(self._ranks) * (_HEIGHT + 4)
        parts = []
        for row, rank in enumerate(self._ranks):
            top = row * (_HEIGHT + 4)
            parts.append(f"<text x='0' y='{top + 16}'>rank {rank}</text>")
            parts.append(f"<g transform='translate({left} {top})'>{self._row(rank)}</g>")
        for x, text, anchor in self._ticks():
            parts.append(f"<path d='M{left + x:.1f} {bottom - 4}v6' stroke='{_GREY}'/>")
            parts.append(f"<text x='{left + x:.1f}' y='{bottom + 14}' text-anchor='{anchor}'>{text}</text>")
        width = left + _COLUMNS + 1
        picture = (
            f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {bottom + 18}' fill='{_GREY}' "
            f"font-family='monospace' font-size='11.5'>{''.join(parts)}</svg>"
        )
        legend = " ".join(
            f'<span style="white-space:nowrap;margin-right:8px"><span style="color:{colour}">■</span> '
            f"{Cell(label, 'muted').html()}</span>"
            for colour, label in zip(_COLOURS, LABELS, strict=True)
        )
        # The chart is an image, since Jupyter strips inline SVG from a notebook that is not yet trusted.
        source = escape(quote(picture, safe=" '=/:,()"), quote=False)
        return (
            f'<div class="nbkit-timeline" style="padding:6px 8px 2px"><img alt="timeline" width="{width}" '
            f'style="display:block;max-width:100%;margin:0" src="data:image/svg+xml,{source}">{legend}</div>'
        )

    def _row(self, rank: int) -> str:
        tops = _HEIGHT - np.rint(np.cumsum(self._shares(rank, _COLUMNS), axis=0) * _HEIGHT).astype(int)
        floors = [np.full(_COLUMNS, _HEIGHT), *tops]
        return "".join(
            f"<path fill='{colour}' d='M0 {top[0]}{_steps(top)}{_steps(floor, backward=True)}z'/>"
            for colour, top, floor in zip(_COLOURS, tops, floors, strict=False)
            if (top != floor).any()
        )

    def _ticks(self) -> list[tuple[float, str, str]]:
        return [(0, "0", "start")] + [
            (_COLUMNS * n / 4, format_duration(self._clock.seconds * n / 4), "middle" if n < 4 else "end")
            for n in range(1, 5)
        ]


def _steps(heights: NDArray[np.int64], *, backward: bool = False) -> str:
    """Return an SVG path along the tops of columns.

    >>> _steps(np.array([5, 5, 2])), _steps(np.array([5, 5, 2]), backward=True)
    ('V5H2V2H3', 'V2H2V5H0')
    """
    cuts = [0, *np.flatnonzero(np.diff(heights)) + 1, len(heights)]
    if backward:
        return "".join(f"V{heights[start]}H{start}" for start in reversed(cuts[:-1]))
    return "".join(f"V{heights[end - 1]}H{end}" for end in cuts[1:])
