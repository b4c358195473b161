"""Where merged output lands: the running cell or terminal, or one display for a background call."""

import re
import sys
import time
import uuid
from typing import Any

from nbkit.display import View, get_sink, is_live, notebook_shell
from nbkit.group.output.bundle import BundleView

_ANSI = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


class Text(View):
    def __init__(self, text: str) -> None:
        self._text = _ANSI.sub("", text)

    def text(self) -> str:
        return self._text

    def bundle(self) -> dict[str, Any]:
        return {"text/plain": self._text}


class Console:
    """The cell that is waiting, or a script's own streams."""

    def __init__(self) -> None:
        self._shell = notebook_shell()

    @property
    def redraws(self) -> bool:
        """Whether output that is later taken back, such as a progress bar, makes sense here."""
        return is_live() and (self._shell is not None or sys.stdout.isatty())

    def write(self, stream: str, text: str) -> None:
        getattr(sys, stream).write(text)
        if self._shell is None:  # a kernel batches its writes, which keeps under the server's message limit
            getattr(sys, stream).flush()

    def display(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        if self._shell:
            self._shell.display_pub.publish(data, metadata)
        else:
            get_sink().show(BundleView(data))

    def frame(self, key: str, view: View, *, final: bool) -> None:
        get_sink().frame(key, view, final=final)

    def clear(self, wait: bool) -> None:
        if self._shell:
            get_sink().end_cell()  # live outputs are cleared too, so their next frames need new ones
            self._shell.display_pub.clear_output(wait)

    def read_line(self, prompt: str) -> str:
        return input(prompt)

    def flush(self, *, final: bool) -> None:
        """Everything written so far is already on its way."""


class Board(Console):
    """A background call's single display, made by the cell that starts it.

    Which cell receives new output from a thread depends on the ipykernel version, but an update always
    finds its display.
    """

    _MOST_PARTS = 20

    def __init__(self) -> None:
        super().__init__()
        self._parts: dict[object, View | str] = {}
        self._changed = False
        self._due = 0.0
        self._id = {"display_id": uuid.uuid4().hex}
        self._shell.display_pub.publish({"text/plain": "Running in the background."}, transient=self._id)

    def write(self, stream: str, text: str) -> None:
        key = next(reversed(self._parts), None)
        if isinstance(last := self._parts.get(key), str):
            self._put(key, last + text)
        else:
            self._put(object(), text)

    def display(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._put(object(), BundleView(data))

    def frame(self, key: str, view: View, *, final: bool) -> None:
        self._put(key, view)

    def clear(self, wait: bool) -> None:
        self._parts.clear()

    def read_line(self, prompt: str) -> str:
        raise EOFError("the call runs in the background")

    def flush(self, *, final: bool) -> None:
        if not final and not (self._changed and is_live() and time.monotonic() >= self._due):
            return
        self._changed, self._due = False, time.monotonic() + 0.25
        views = [Text(part.rstrip("\n")) if isinstance(part, str) else part for part in self._parts.values()]
        views = [view for view in views if view.text() or not isinstance(view, Text)]
        data = {"text/plain": "\n".join(view.text() for view in views)}
        data["text/html"] = "".join(view.html() for view in views) or "<pre>Done.</pre>" * final
        self._shell.display_pub.publish(data, transient=self._id, update=True)

    def _put(self, key: object, part: View | str) -> None:
        self._parts[key], self._changed = part, True
        fixed = [each for each in self._parts if not isinstance(each, str)]
        for old in fixed[: -self._MOST_PARTS]:
            del self._parts[old]
