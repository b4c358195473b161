"""Where views go: a notebook cell, a terminal or a log file. A rank installs a sink of its own."""

import os
import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Any, Protocol

from nbkit.display.progress import ProgressLog
from nbkit.display.view import View

if TYPE_CHECKING:
    import rich.live


class Sink(Protocol):
    """A destination for views."""

    def show(self, view: View) -> None:
        """Add a view that will not change.

        Args:
            view: The view to add under the output so far.
        """

    def frame(self, key: str, view: View, *, final: bool) -> None:
        """Put a view in one of this cell's live outputs.

        Args:
            key: Names the output, which is made on first use.
            view: The frame, which replaces the one before.
            final: Marks a frame worth keeping, such as the end of an epoch. More may follow under the key.
        """

    def end_cell(self) -> None:
        """Settle all live outputs; the next frame under any key starts a new one."""


def is_live() -> bool:
    """Return False under ``NBKIT_LIVE=0``, which shows only final frames and orders output by rank."""
    return os.environ.get("NBKIT_LIVE", "1").strip().lower() not in ("0", "false", "no", "off")


def notebook_shell() -> Any:
    """Return the IPython shell if this process is a Jupyter kernel, else None. It never imports IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython() if get_ipython else None
    return shell if hasattr(shell, "kernel") else None


class StreamSink:
    """Shows views on standard output. A terminal is redrawn in place, and a file gets lines of progress."""

    def __init__(self) -> None:
        self._open: dict[str, View] = {}
        self._progress: dict[str, ProgressLog] = defaultdict(ProgressLog)
        self._screen: rich.live.Live | None = None

    def show(self, view: View) -> None:
        print(view.text(), flush=True)

    def frame(self, key: str, view: View, *, final: bool) -> None:
        self._open[key] = view
        if final:
            del self._open[key]
            self._erase()
            self.show(view)
        if self._open and is_live() and sys.stdout.isatty():
            self._redraw()
        elif not final and is_live():
            self._progress[key].offer(view.log_line)

    def end_cell(self) -> None:
        for key, view in list(self._open.items()):
            self.frame(key, view, final=True)

    def _redraw(self) -> None:
        from rich.console import Group
        from rich.live import Live

        if self._screen is None:
            self._screen = Live(auto_refresh=False, transient=True)
            self._screen.start()
        self._screen.update(Group(*(view.terminal() for view in self._open.values())), refresh=True)

    def _erase(self) -> None:
        if self._screen is not None:
            self._screen.stop()
            self._screen = None
