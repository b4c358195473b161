"""Views: one data object drawn as text or HTML, shown once or updated in place."""

from nbkit.display.cells import Cell, bar, sparkline
from nbkit.display.live import Live, end_cell, get_sink, set_sink, show
from nbkit.display.ranks import rank_label
from nbkit.display.sinks import Sink, is_live, notebook_shell
from nbkit.display.table import Block, Layout, Line, Page, Table
from nbkit.display.units import format_bytes, format_duration, format_number
from nbkit.display.view import ByRank, View

__all__ = [
    "Block",
    "ByRank",
    "Cell",
    "Layout",
    "Line",
    "Live",
    "Page",
    "Sink",
    "Table",
    "View",
    "bar",
    "end_cell",
    "format_bytes",
    "format_duration",
    "format_number",
    "get_sink",
    "is_live",
    "notebook_shell",
    "rank_label",
    "set_sink",
    "show",
    "sparkline",
]
