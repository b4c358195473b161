"""Views: one data object drawn as text or HTML, shown once or updated in place."""

from nbkit.display.live import Live, end_cell, show
from nbkit.display.ranks import rank_label
from nbkit.display.sinks import Sink, get_sink, is_live, notebook_shell, set_sink
from nbkit.display.view import ByRank, View

__all__ = [
    "ByRank",
    "Live",
    "Sink",
    "View",
    "end_cell",
    "get_sink",
    "is_live",
    "notebook_shell",
    "rank_label",
    "set_sink",
    "show",
]
