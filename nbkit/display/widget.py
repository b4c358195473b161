"""The one widget of a live view. ``widget.js`` is its half in the page. Importing this loads ipywidgets.

The two halves share this state:

- ``order``: the names of the view's parts. Each part is a key of its own, so that it is sent only if changed.
- ``still``: what the page needs beside the parts to save the view.
- ``origin``, ``recorded``: the page that ran the cell, and for any other page the cell's later outputs.
- ``model_id``: the widget's own id, which anywidget does not tell its module.
- ``answered``: how many of the page's actions have been carried out.
"""

import threading
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import anywidget

from nbkit.display.panels import Part
from nbkit.display.sinks import notebook_shell

OnAction = Callable[[str, str, Any], None]
"""Takes the name of the part that the user acted on, the action, and its value."""


class ViewWidget(anywidget.AnyWidget):
    """Shows parts of HTML, and passes what the user does with them to ``on_action``."""

    _esm = (files(__package__) / "widget.js").read_text(encoding="utf-8")
    _css = (files(__package__) / "widget.css").read_text(encoding="utf-8")

    def __init__(self, on_action: OnAction, parts: Mapping[str, Part], **state: Any) -> None:
        self._on_action, self._sending = on_action, threading.RLock()
        self._shared: dict[str, Any] = {"answered": 0, "still": {"mark": {}}} | _as_state(parts) | state
        self._kernel = shell.kernel if (shell := notebook_shell()) else None
        self._cell = self._kernel and self._kernel.get_parent("shell")
        super().__init__()
        self._shared["model_id"] = self.model_id
        self.on_msg(self._received)

    def show(self, parts: Mapping[str, Part], **state: Any) -> None:
        """Send the page those of these parts, and of the other state, that have changed."""
        with self._sending:
            state = dict.fromkeys(self._shared["order"]) | _as_state(parts) | state
            self._update({key: value for key, value in state.items() if self._shared.get(key) != value})

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> dict[str, Any]:
        if isinstance(key, dict):  # the changes from ``_update``
            return key
        state: dict[str, Any] = super().get_state(key, drop_defaults)
        return state | self._shared if key is None else state

    def close(self) -> None:
        if getattr(self, "comm", None) is not None:
            self.layout.close()
        super().close()

    def _update(self, changes: dict[str, Any]) -> None:
        self._shared = {key: value for key, value in (self._shared | changes).items() if value is not None}
        if not changes or self.comm is None:
            return
        if self._kernel is None:  # on a rank, which passes the changes on to the kernel's copy
            self.send_state(changes)
            return
        # send_state() would name the kernel's latest request as the parent. If that is a reloaded page's
        # request for this widget, the page takes these changes for the whole state, and loses the widget.
        data = {"method": "update", "state": changes, "buffer_paths": []}
        content = {"comm_id": self.model_id, "data": data}
        self._kernel.session.send(self._kernel.iopub_socket, "comm_msg", content, self._cell, self.comm.topic)

    def _received(self, _: object, content: dict[str, Any], buffers: object) -> None:
        if content["action"] == "resend":
            with self._sending:
                self._update(self._shared)
            return
        try:
            self._on_action(content.get("part", ""), content["action"], content.get("value"))
        finally:
            with self._sending:
                self._update({"answered": self._shared["answered"] + 1})


def _as_state(parts: Mapping[str, Part]) -> dict[str, Any]:
    return {"order": list(parts)} | {name: part._asdict() for name, part in parts.items()}
