"""A background call's output, in displays that the cell which starts it has made.

Which cell receives new output from a thread depends on the ipykernel version, but an update always finds its
display. An update resends all that the display holds, so tables are kept apart from text and pictures.
"""

import time
import uuid
from typing import Any, NamedTuple

from nbkit.display import View, is_live
from nbkit.display.bundle import BundleView
from nbkit.display.live import FRAME_INTERVAL_S
from nbkit.group.output.console import Console, Text

_SMALL_BYTES = 50_000
_MOST_BYTES = 8_000_000
_BYTES_PER_S = 500_000


class _Part(NamedTuple):
    """One piece of a display."""

    text: str
    html: str

    @classmethod
    def of(cls, view: View) -> "_Part":
        return cls(view.text(), view.html() if view.text() or not isinstance(view, Text) else "")


_DROPPED = _Part.of(Text("[An earlier output was dropped here, to keep the notebook small.]"))


class _Pane:
    """A display, and the pieces that it holds."""

    def __init__(self, shell: Any, placeholder: str) -> None:
        self.parts: dict[object, _Part] = {}
        self.changed = False
        self._publish = shell.display_pub.publish
        self._id = {"display_id": uuid.uuid4().hex}
        self._due = 0.0
        self._publish({"text/plain": placeholder}, transient=self._id)

    def put(self, key: object, part: _Part) -> None:
        self.parts[key], self.changed = part, True
        excess = sum(len(each.html) for each in self.parts.values()) - _MOST_BYTES
        for old, each in self.parts.items() if excess > 0 else ():
            if excess > 0 and old != key and not each.html.startswith("<pre>"):  # text is capped already
                self.parts[old], excess = _DROPPED, excess - len(each.html)

    def send(self, *, final: bool, otherwise: str = "") -> None:
        if final or (self.changed and is_live() and time.monotonic() >= self._due):
            parts = [part for part in self.parts.values() if part.html]
            html = "".join(part.html for part in parts) or otherwise
            data = {"text/plain": "\n".join(part.text for part in parts), "text/html": html}
            self._publish(data, transient=self._id, update=True)
            self.changed = False
            self._due = time.monotonic() + max(FRAME_INTERVAL_S, len(html) / _BYTES_PER_S)


class BackgroundConsole(Console):
    """Two displays, made now and updated for as long as the call runs: its log, and its tables."""

    def __init__(self) -> None:
        super().__init__()
        self._log = _Pane(self._shell, "Running in the background.")
        self._tables = _Pane(self._shell, "")
        self._paragraph: tuple[object, str] = object(), ""

    def write(self, stream: str, text: str) -> None:
        key, before = self._paragraph
        if next(reversed(self._log.parts), None) is not key:
            key, before = object(), ""
        self._paragraph = key, before + text
        self._log.put(key, _Part.of(Text((before + text).rstrip("\n"))))

    def display(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._log.put(object(), _Part.of(BundleView(data)))

    def frame(self, key: str, view: View, *, final: bool) -> None:
        part = _Part.of(view)
        is_large = key in self._log.parts or (key not in self._tables.parts and len(part.html) > _SMALL_BYTES)
        (self._log if is_large else self._tables).put(key, part)

    def clear(self, wait: bool) -> None:
        for pane in (self._log, self._tables):
            pane.parts, pane.changed = {}, True

    def read_line(self, prompt: str) -> str:
        raise EOFError("the call runs in the background")

    def flush(self, *, final: bool) -> None:
        self._log.send(final=final, otherwise="<pre>Done.</pre>" if final and not self._tables.parts else "")
        self._tables.send(final=final)
