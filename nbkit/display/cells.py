"""What a table holds beside plain strings: toned text, bars and sparklines."""

import math
from collections.abc import Sequence
from html import escape
from typing import Literal, NamedTuple

Tone = Literal["plain", "muted", "strong", "alert"]

# Mid-tones and translucent greys, which read on light and on dark backgrounds alike.
ACCENT = "#3b8eea"
ALERT = "#e5534b"
FAINT = "rgba(128,128,128,0.25)"
TONE_CSS = {
    "plain": "",
    "muted": "opacity:0.65",
    "strong": "font-weight:600",
    "alert": f"color:{ALERT};font-weight:600",
}
_LEVELS = "▁▂▃▄▅▆▇█"


class Cell(NamedTuple):
    """One entry of a table or a line: text with a tone, or a drawing.

    Args:
        text: What the text form shows. It is escaped in HTML.
        tone: "plain", "muted", "strong" or "alert".
        markup: Trusted HTML that a page shows in place of the text.
    """

    text: str
    tone: Tone = "plain"
    markup: str | None = None

    def html(self) -> str:
        """Return the cell as HTML."""
        if self.markup is not None:
            return self.markup
        style = TONE_CSS[self.tone]
        return f'<span style="{style}">{escape(self.text)}</span>' if style else escape(self.text)


def while_live(text: str, tone: Tone = "plain") -> Cell:
    """Return a cell that is true only at the moment, such as an ETA. A view that is not live hides it."""
    return Cell(text, tone, f'<span class="nbkit-while-live">{Cell(text, tone).html()}</span>')


def bar(fraction: float, *, chars: int = 10, pixels: int = 90, alert: bool = False) -> Cell:
    """Return a cell with a bar that is filled to ``fraction``.

    Args:
        fraction: The filled part, from 0 to 1.
        chars: The bar's width in text.
        pixels: The bar's width in a page.
        alert: Draw the bar in red.

    >>> bar(0.3).text
    '███░░░░░░░'
    """
    fraction = min(max(fraction, 0.0), 1.0) if math.isfinite(fraction) else 0.0
    filled = round(fraction * chars)
    markup = (
        f'<span style="display:inline-block;width:{pixels}px;height:8px;border-radius:4px;overflow:hidden;'
        f'background-color:{FAINT}"><span style="display:block;height:8px;width:{fraction:.1%};'
        f'background-color:{ALERT if alert else ACCENT}"></span></span>'
    )
    return Cell("█" * filled + "░" * (chars - filled), "alert" if alert else "plain", markup)


def sparkline(
    values: Sequence[float],
    *,
    chars: int = 16,
    pixels: int = 130,
    limits: tuple[float, float] | None = None,
) -> Cell:
    """Return a cell with a small line through ``values``.

    Args:
        values: The values in order. NaN and inf are left out.
        chars: The line's greatest width in text.
        pixels: The line's width in a page.
        limits: The values at the bottom and the top. By default, the lowest and the highest.

    >>> sparkline([8, 4, 2, 1, float("nan")]).text
    '█▄▂▁'
    """
    finite = [value for value in values if math.isfinite(value)]
    if not finite:
        return Cell("")
    low, high = limits or (min(finite), max(finite))
    # The values are halved, so that the span of huge ones cannot overflow. Rounding noise is drawn flat.
    span = high / 2 - low / 2
    if span <= 1e-9 * max(abs(low), abs(high)):
        heights = [0.5] * len(finite)
    else:
        heights = [min(max((value / 2 - low / 2) / span, 0.0), 1.0) for value in finite]
    text = "".join(_LEVELS[round(height * 7)] for height in _thin(heights, chars))
    line = _thin(heights, pixels // 2)
    line = line * 2 if len(line) == 1 else line
    stride = (pixels - 2) / (len(line) - 1)
    points = " ".join([f"{1 + i * stride:.0f},{18 - 16 * height:.1f}" for i, height in enumerate(line)])
    # The line is an image, since Jupyter strips inline SVG from a notebook that is not yet trusted.
    colour = ACCENT.replace("#", "%23")
    markup = (
        f'<img alt="{text}" width="{pixels}" height="20" style="vertical-align:middle;margin:0;'
        f"max-width:none\" src=\"data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' "
        f"viewBox='0 0 {pixels} 20'%3E%3Cpolyline fill='none' stroke='{colour}' stroke-width='1.5' "
        f"stroke-linejoin='round' points='{points}'/%3E%3C/svg%3E\">"
    )
    return Cell(text, markup=markup)


def _thin(values: list[float], count: int) -> list[float]:
    if len(values) <= count:
        return values
    edges = [len(values) * i // count for i in range(count + 1)]
    return [sum(values[edges[i] : edges[i + 1]]) / (edges[i + 1] - edges[i]) for i in range(count)]
