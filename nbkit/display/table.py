"""Tables and lines of text, and views that are laid out from them."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbkit.display.cells import FAINT, Cell, Tone
from nbkit.display.view import View

if TYPE_CHECKING:
    from rich.console import RenderableType

_RICH_STYLE = {"plain": "", "muted": "dim", "strong": "bold", "alert": "bold red"}
Column = tuple[str, Sequence[str | Cell]]
_UNFOLDED_CHARS, _NARROW_CHARS = 24, 74
_FRAME = (
    "font-family:var(--jp-code-font-family,ui-monospace,Menlo,Consolas,monospace);font-size:12.5px;"
    "line-height:20px;overflow-x:auto"
)


def _cell(value: str | Cell) -> Cell:
    cell = value if isinstance(value, Cell) else Cell(value)
    if cell.text.isprintable():
        return cell
    # A newline or an escape code in a user's name would break the layout, or restyle a terminal.
    return cell._replace(text="".join(c if c.isprintable() else repr(c)[1:-1] for c in cell.text))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") - bool(unicodedata.combining(c)) for c in text)


def _foldable(cell: Cell) -> str:
    """Return a cell's HTML, in which long text may wrap, so that it pushes no other column out of sight."""
    if len(cell.text) <= _UNFOLDED_CHARS or cell.markup is not None:
        return cell.html()
    return f'<div style="white-space:pre-wrap;overflow-wrap:anywhere;min-width:16ch">{cell.html()}</div>'


class Block:
    """Rows of cells that are drawn together."""

    def lines(self) -> list[list[Cell]]:
        """Return each line of the text form, as cells that carry their own spacing."""
        raise NotImplementedError

    def html(self) -> str:
        """Return the block as HTML."""
        raise NotImplementedError


class Line(Block):
    """Cells side by side on one line.

    Args:
        *cells: Strings or cells. Empty ones are left out.
        name: Gives the line the HTML class ``nbkit-<name>``.
    """

    _WRAPPING = "white-space:pre-wrap"

    def __init__(self, *cells: str | Cell, name: str = "line") -> None:
        self._cells = [cell for cell in map(_cell, cells) if cell.text]
        self._name = name

    def lines(self) -> list[list[Cell]]:
        return [[piece for cell in self._cells for piece in (Cell("  "), cell)][1:]]

    def html(self) -> str:
        content = "&ensp;&ensp;".join(cell.html() for cell in self._cells)
        return f'<div class="nbkit-{self._name}" style="padding:1px 8px;{self._WRAPPING}">{content}</div>'


class Sentence(Line):
    """A sentence in a view: the finding that heads it or, in the muted tone, a note on what it covers."""

    _WRAPPING = "white-space:normal;overflow-wrap:anywhere"

    def __init__(self, text: str, tone: Tone = "muted") -> None:
        super().__init__(Cell(text, tone), name="note" if tone == "muted" else "finding")


class Table(Block):
    """Rows under column headings. Columns that are blank in every row are left out.

    Args:
        columns: The headings.
        rows: The rows, each with a string or a cell for every column.
        align: A ``<`` for each column that is aligned left, and a ``>`` for each that is aligned right.

    >>> print(Page(Table(["name", "size", "note"], [["a", "1", ""], ["bcd", "22", ""]], "<><")))
    name  size
    a        1
    bcd     22
    """

    def __init__(self, columns: Sequence[str], rows: Iterable[Sequence[str | Cell]], align: str) -> None:
        body = [[_cell(value) for value in row] for row in rows]
        kept = [i for i in range(len(columns)) if not body or any(row[i].text for row in body)]
        self._head = [_cell(Cell(columns[i], "muted")) for i in kept]
        self._body = [[row[i] for i in kept] for row in body]
        self._align = [align[i] for i in kept]

    def lines(self) -> list[list[Cell]]:
        rows = [self._head, *self._body]
        sizes = [[_width(cell.text) for cell in row] for row in rows]
        widths = [max(column) for column in zip(*sizes, strict=True)]
        lines = []
        for row, row_sizes in zip(rows, sizes, strict=True):
            line: list[Cell] = []
            for cell, size, width, side in zip(row, row_sizes, widths, self._align, strict=True):
                gap, fill = "  " if line else "", " " * (width - size)
                line.append(Cell(gap + (cell.text + fill if side == "<" else fill + cell.text), cell.tone))
            lines.append(line)
        return lines

    def html(self) -> str:
        styles = [
            f"text-align:{'left' if side == '<' else 'right'};padding:2px 8px;white-space:pre;max-width:none"
            for side in self._align
        ]
        head = "".join(
            f'<th style="{style};font-weight:400">{_foldable(cell)}</th>'
            for cell, style in zip(self._head, styles, strict=True)
        )
        body = "".join(
            '<tr style="background:none">'
            + "".join([f'<td style="{css}">{_foldable(c)}</td>' for c, css in zip(row, styles, strict=True)])
            + "</tr>"
            for row in self._body
        )
        return (
            '<table style="border-collapse:collapse;table-layout:auto;margin:4px 0 8px;font-size:inherit;'
            f'color:inherit"><thead style="border-bottom:1px solid {FAINT}"><tr>{head}</tr></thead>'
            f"<tbody>{body}</tbody></table>"
        )


class Layout(View):
    """A view that defines only ``blocks``, and gets its text, HTML and terminal forms from those."""

    def blocks(self) -> Sequence[Block]:
        """Return the tables and lines that make up the view, from top to bottom."""
        raise NotImplementedError

    def text(self) -> str:
        return Page(*self.blocks()).text()

    def html(self) -> str:
        return Page(*self.blocks()).html()

    def terminal(self) -> "RenderableType":
        return Page(*self.blocks()).terminal()

    def bundle(self) -> dict[str, Any]:
        return Page(*self.blocks()).bundle()


class Page(View):
    """A view of some blocks, one under another.

    Args:
        *blocks: The tables and lines, from top to bottom.
    """

    def __init__(self, *blocks: Block) -> None:
        self._blocks = blocks

    @cached_property
    def _lines(self) -> list[list[Cell]]:
        return [line for block in self._blocks for line in block.lines()]

    def text(self) -> str:
        return "\n".join("".join([cell.text for cell in line]).rstrip() for line in self._lines)

    def html(self) -> str:
        return framed("".join(block.html() for block in self._blocks))

    def terminal(self) -> "RenderableType":
        from rich.text import Text

        lines = (Text.assemble(*((c.text, _RICH_STYLE[c.tone]) for c in line)) for line in self._lines)
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def framed(html: str) -> str:
    return f'<div style="{_FRAME}">{html}</div>'


def side_by_side(heading: str, labels: Sequence[str], groups: Iterable[Sequence[Column]]) -> list[Table]:
    """Lay out groups of columns beside the rows' labels, in as many tables as fit a narrow window.

    >>> print(Page(*side_by_side("", ["row"], [[("a" * 40, ["1"])], [("b" * 40, ["2"])]])))
         aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
    row                                         1
         bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb
    row                                         2
    """
    room = _NARROW_CHARS - min(max(map(_width, [heading, *labels])), _UNFOLDED_CHARS)
    sheets: list[list[Column]] = []
    used = 0
    for group in groups:
        width = sum(2 + max(_width(_cell(cell).text) for cell in (name, *cells)) for name, cells in group)
        if not sheets or used + width > room:
            sheets.append([])
            used = 0
        sheets[-1] += group
        used += width
    return [
        Table(
            [heading, *(name for name, _ in sheet)],
            zip(labels, *(cells for _, cells in sheet), strict=True),
            "<" + ">" * len(sheet),
        )
        for sheet in sheets
    ]


def shortened(name: str, most: int = 40) -> str:
    """Cut the middle out of a name of more than ``most`` characters, so that a table fits a narrow page.

    >>> shortened("model.encoder.layers.11.attention", 20)
    'model.e…11.attention'
    """
    return name if len(name) <= most else f"{name[: most // 3 + 1]}…{name[most // 3 + 2 - most :]}"


def branches(depths: Sequence[int]) -> list[str]:
    """Return the lines that join rows into a tree, given each row's depth.

    >>> branches([0, 1, 2, 1])
    ['', '├─ ', '│  └─ ', '└─ ']
    """
    drawn = []
    continuing: set[int] = set()
    for depth in reversed(depths):
        trunk = "".join("│  " if level in continuing else "   " for level in range(1, depth))
        drawn.append(trunk + ("├─ " if depth in continuing else "└─ ") if depth else "")
        continuing = {level for level in continuing if level < depth} | {depth}
    return drawn[::-1]
