"""Sentences in a view. Unlike a table's lines, they wrap."""

from nbkit.display import Cell, Line
from nbkit.display.cells import Tone


class Sentence(Line):
    """The finding that heads a view, or with a muted tone, a note on what the view covers."""

    def __init__(self, text: str, tone: Tone = "muted") -> None:
        super().__init__(Cell(text, tone), name="note" if tone == "muted" else "finding")

    def html(self) -> str:
        return super().html().replace("white-space:pre", "white-space:normal;overflow-wrap:anywhere", 1)


def shortened(name: str, most: int = 40) -> str:
    """A long name without its middle, so that a table fits a narrow page.

    >>> shortened("model.encoder.layers.11.attention", 20)
    'model.e…11.attention'
    """
    return name if len(name) <= most else f"{name[: most // 3 + 1]}…{name[most // 3 + 2 - most :]}"
