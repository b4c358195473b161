"""A background call's output, in live outputs that the cell which starts it has made.

Which cell receives new output from a thread depends on the ipykernel version, but an update always finds its
display. An update resends all that the display holds, so tables are kept apart from text and pictures.
"""

import functools
from collections.abc import Callable
from typing import Any

from nbkit.display import View
from nbkit.display.outputs import LiveOutput, is_watched
from nbkit.display.panels import Interactive
from nbkit.display.view import BundleView
from nbkit.group.output.console import Console, PlainText

_SMALL_BYTES = 50_000
_MOST_BYTES = 8_000_000
_STATE = object()
ENDINGS = DONE, STOPPED, FAILED = "Done.", "Stopped.", "Failed."


class _Part(View):
    """One piece of a display, drawn once."""

    def __init__(self, view: View) -> None:
        self._text = view.text()
        self._html = view.html() if self._text or not isinstance(view, PlainText) else ""

    def text(self) -> str:
        return self._text

    def html(self) -> str:
        return self._html


class _State(PlainText):
    """How the call stands. Unless it has ended, that is true only while the view is live."""

    def bundle(self) -> dict[str, Any]:
        has_ended = self.text() in ENDINGS
        html = self.html() if has_ended else f'<div class="nbkit-while-live">{self.html()}</div>'
        return {"text/plain": self.text(), "text/html": html}


_DROPPED = _Part(PlainText("[An earlier output was dropped here, to keep the notebook small.]"))


class BackgroundConsole(Console):
    """Two outputs, made now and updated for as long as the call runs: its log, and its tables."""

    def __init__(self) -> None:
        super().__init__()
        self._log, self._tables = (LiveOutput(self._shell, widgets=is_watched(self._shell)) for _ in "12")
        self.state("Waiting for its turn, in the background.")
        self._tables.flush()
        self._paragraph: tuple[object, str] = object(), ""
        self._picture_bytes: dict[object, int] = {}
        self._with_controls: dict[str, View] = {}

    def state(self, words: str) -> None:
        self._log.put(_STATE, _State(words))

    def write(self, stream: str, text: str) -> None:
        if self._job:
            self._job.write(text)
        key, before = self._paragraph
        if next(reversed(self._log.panels), None) is not key:
            key, before = object(), ""
        self._paragraph = key, before + text
        self._log.put(key, _Part(PlainText((before + text).rstrip("\n"))))

    def display(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._add_picture(object(), _Part(BundleView(data)))

    def widget(self, view: View) -> None:
        self._log.put(object(), view)

    def frame(self, key: str, view: View, *, final: bool) -> None:
        if self._job:
            self._job.frame(view, final=final)
        if isinstance(view, Interactive):
            self._with_controls[key] = view
            self._tables.put(key, view)
            return
        part = _Part(view)
        if key in self._log.panels or (key not in self._tables.panels and len(part.html()) > _SMALL_BYTES):
            self._add_picture(key, part)
        else:
            self._tables.put(key, part)

    def redrawer(self, key: str) -> Callable[[View], None]:
        return functools.partial(self.frame, key, final=True)

    def clear(self, wait: bool) -> None:
        for output in (self._log, self._tables):
            output.remove(*output.panels.keys() - {_STATE})
        self._picture_bytes.clear()
        self._with_controls.clear()

    def read_line(self, prompt: str) -> str:
        raise EOFError("the call runs in the background")

    def flush(self, *, final: bool) -> None:
        if final:
            for key, view in self._with_controls.items():
                self._tables.put(key, view)  # other runs may have moved, or a fault come
            self._tables.settle()
            self._log.settle()

    def _add_picture(self, key: object, part: _Part) -> None:
        if not part.html().startswith("<pre>"):  # text is capped already
            self._picture_bytes[key] = len(part.html())
        for old in list(self._picture_bytes):
            if old != key and sum(self._picture_bytes.values()) > _MOST_BYTES:
                del self._picture_bytes[old]
                self._log.put(old, _DROPPED)
        self._log.put(key, part)
