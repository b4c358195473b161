"""The replay buffer: a running cell's later output, for a page that was reloaded and would never get it.

The output is kept in numbered pieces, in a widget under the cell's first live output. That output's still
hides the pieces that there were when it was sent. So a page that gets every still shows none of them, and a
reloaded page shows those that its saved notebook lacks.
"""

import functools
import re
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import Any

from nbkit.display import page_messages
from nbkit.display.panels import html_widget
from nbkit.display.view import BundleView

_MOST_PIECES = 100
_MOST_CHARACTERS = 20_000
_MOST_PICTURE_BYTES = 1_000_000
_INVISIBLE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|^[^\n]*\r(?=[^\n])", re.MULTILINE)
_PRE = "margin:0;white-space:pre-wrap;font:13px/1.3 var(--jp-code-font-family,monospace)"
_ALERT = "background:var(--jp-rendermime-error-background,rgba(229,83,75,.2))"
_LEFT_OUT = "[Some output is left out here.]\n"


@dataclass
class _Piece:
    """One piece of output: text from one stream, or a function that draws HTML."""

    number: int
    stream: str = ""
    text: str = ""
    draw: Callable[[], str] | None = None

    def html(self) -> str:
        if self.draw:
            return self.draw()
        style = f"{_PRE};{_ALERT}" if self.stream == "stderr" else _PRE
        return f'<pre style="{style}">{escape(_INVISIBLE.sub("", self.text))}</pre>'


class PageReplayBuffer:
    """Records what its creating thread prints and displays until ``stop``, and calls ``changed`` for each."""

    def __init__(self, shell: Any, name: str, changed: Callable[[], None]) -> None:
        self._shell, self._class, self._changed = shell, f"nbkit-{name[:6]}", changed
        self._pieces: deque[_Piece] = deque(maxlen=_MOST_PIECES)
        self._count = self._sent = self._picture_bytes = 0
        self._connections = page_messages.connections
        self._thread: int | None = threading.get_ident()
        self._lock = threading.RLock()
        self._taps = [self._tap(name) for name in ("stdout", "stderr")]
        shell.display_pub.register_hook(self._displayed)

    @functools.cached_property
    def widget(self) -> Any:
        return html_widget()

    @property
    def has_new_page(self) -> bool:
        """Whether a page has connected since the recording began."""
        return page_messages.connections != self._connections

    def write(self, stream: str, text: str) -> None:
        with self._lock:
            if not (self._count > self._sent and self._pieces[-1].stream == stream):
                self._add(stream=stream)
            piece = self._pieces[-1]
            piece.text += text
            if len(piece.text) > 2 * _MOST_CHARACTERS:
                piece.text = _LEFT_OUT + piece.text[-_MOST_CHARACTERS:]
        self._changed()

    def follow(self, draw: Callable[[], str]) -> None:
        """Add a piece that is drawn anew each time."""
        with self._lock:
            self._add(draw=draw)
        self._changed()

    def style(self) -> str:
        """Return the CSS that hides all pieces so far, for the still that is about to be sent."""
        with self._lock:
            self._sent = self._count
            numbers = range(max(self._count - _MOST_PIECES, 1), self._count + 1)
        return (
            ",".join(f".{self._class}-{number}" for number in numbers) + "{display:none}" if numbers else ""
        )

    def draw(self, *, final: bool) -> None:
        """Put the pieces in the widget, once a new page has connected or the cell has ended."""
        if final or self.has_new_page:
            with self._lock:
                pieces = [piece for piece in self._pieces if piece.number <= self._sent]
            if pieces and pieces[0].number > 1:
                pieces.insert(0, _Piece(pieces[0].number - 1, text=_LEFT_OUT))
            self.widget.value = "".join(
                f'<div class="{self._class}-{piece.number}">{piece.html()}</div>' for piece in pieces
            )

    def stop(self) -> None:
        self._thread = None
        self._shell.display_pub.unregister_hook(self._displayed)
        for stream, tap, before in self._taps:
            if stream.write is tap:  # else IPython has already put back the one from before the cell
                stream.write = before

    def close(self) -> None:
        self.widget.close()

    def _add(self, **fields: Any) -> None:
        self._count += 1
        self._pieces.append(_Piece(self._count, **fields))

    def _is_the_cells(self) -> bool:
        return threading.get_ident() == self._thread and not page_messages.is_answering

    def _tap(self, name: str) -> tuple[Any, Any, Any]:
        stream = getattr(sys, name)
        before = stream.write

        def tap(text: str) -> Any:
            written = before(text)
            if text and self._is_the_cells():
                self.write(name, text)
            return written

        if hasattr(stream, "__dict__"):
            stream.write = tap
        return stream, tap, before

    def _displayed(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message["content"]
        if message["msg_type"] == "display_data" and not content.get("transient") and self._is_the_cells():
            view = BundleView(content["data"])
            html = view.html()
            self._picture_bytes += len(html)
            if self._picture_bytes <= _MOST_PICTURE_BYTES:
                self.follow(lambda: html)
            else:
                self.write("stdout", view.text() + "\n")
        return message
