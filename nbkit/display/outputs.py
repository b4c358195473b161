"""An output that is redrawn in place: a widget, and beside it a still, which is a static copy to save.

Only a widget goes on after the page is reloaded, and only a plain output is there without the kernel. So both
are sent, and a style in the still shows one of them.
"""

import functools
import logging
import os
import sys
import threading
import uuid
from collections import deque
from time import monotonic, sleep
from typing import Any

from nbkit.display.panels import WIDGET_TYPE, Interactive, Panel, widget_view
from nbkit.display.replay import PageReplayBuffer
from nbkit.display.sinks import is_live
from nbkit.display.view import View

TICK_S = 0.2
_BYTES_PER_S = 500_000
# A still that is hidden behind its widget is only there to be saved, so it is sent far less often.
_HIDDEN_BYTES_PER_S, _HIDDEN_WAIT_S, _SHARED_WAIT_S = 5_000, 20.0, 30.0
_MOST_KEPT = 200
_STAND_IN = {"nbkit/widget": True}
_BLANK = {"text/plain": ""}

_lock = threading.RLock()
_busy: dict["LiveOutput", None] = {}
_kept: deque["LiveOutput"] = deque()
_awake = threading.Event()


def is_watched(shell: Any) -> bool:
    """Whether someone may be looking. papermill, nbconvert and nbval say that nobody can answer a prompt."""
    return is_live() and (getattr(shell.kernel, "_allow_stdin", True) or "VOILA_KERNEL_ID" in os.environ)


def outputs_share_a_page(shell: Any) -> bool:
    """Whether one output can style another. In Colab and VS Code it cannot, so one holds widget and still."""
    return "google.colab" not in sys.modules and "__vsc_ipynb_file__" not in shell.user_ns


class LiveOutput:
    """One output of a cell, with a view for each key. A thread sends what the rate limit has held back."""

    def __init__(self, shell: Any, *, widgets: bool) -> None:
        self.panels: dict[object, Panel] = {}
        self.replay: PageReplayBuffer | None = None
        self.id = uuid.uuid4().hex[:12]
        self._shell, self._has_widget = shell, widgets
        self._paired = widgets and outputs_share_a_page(shell)
        self._box: Any = None
        self._kinds: dict[object, type] = {}
        self._published = self._settled = self._undrawn = self._unsaved = False
        self._draw_due = self._still_due = 0.0

    def put(self, key: object, view: View) -> None:
        """Show a view, in place of the one with its key."""
        with _lock:
            has_controls = self._has_widget and isinstance(view, Interactive)
            kind = type(view) if has_controls else View
            if self._kinds.get(key) is not kind:
                panel = view.panel() if has_controls and isinstance(view, Interactive) else Panel()
                panel.wake = self._woken
                self.panels[key], self._kinds[key] = panel, kind
            self.panels[key].show(view)
            self.touch()
            self.flush()

    def remove(self, *keys: object) -> None:
        """Remove the views with these keys."""
        with _lock:
            for key in self.panels.keys() & keys:
                del self._kinds[key]
                self.panels.pop(key).close()
                self.touch()

    def lost(self) -> None:
        """Note that the cell's outputs were cleared, so that the next view comes in a new one."""
        with _lock:
            self._published = False
            _busy.pop(self, None)

    def touch(self) -> None:
        """Have the output drawn again soon."""
        with _lock:
            self._undrawn = self._unsaved = True
            if self._published:  # else a thread would make the output, in whichever cell is running
                _busy[self] = None
            _start_ticking()
            _awake.set()

    def flush(self, *, final: bool = False) -> None:
        """Send what is due. The first call makes the output, in the cell that is running."""
        with _lock:
            now = monotonic()
            following = any(panel.following for panel in self.panels.values())
            is_due = (self._undrawn or following) and now >= self._draw_due
            if self._has_widget and (final or is_due or not self._published):
                self._draw(final)
                self._draw_due = now + TICK_S * 0.9
            if final or not self._published or (self._unsaved and now >= self._still_due and is_live()):
                self._send_still()
            following = any(panel.following for panel in self.panels.values())
            if following or (self._unsaved and is_live()) or (self._undrawn and self._has_widget):
                _busy[self] = None
            else:
                _busy.pop(self, None)

    def settle(self) -> None:
        """Send the last state. Unless a view has controls, the widget goes and only the still remains."""
        with _lock:
            self._settled = True
            if self._published:
                self.flush(final=True)
            if self._box is not None and self not in _kept:
                _kept.append(self)
            if len(_kept) > _MOST_KEPT:
                _kept.popleft()._retire()

    def html(self) -> str:
        with _lock:
            return "".join(panel.still()[1] for panel in self.panels.values())

    def _woken(self) -> None:
        with _lock:
            self._draw_due = 0.0
            self.touch()
            self.flush()

    def _draw(self, final: bool) -> None:
        if self._box is None:
            import ipywidgets

            self._box = ipywidgets.VBox(_dom_classes=["nbkit-live", f"nbkit-live-{self.id}"])
        for panel in self.panels.values():
            self._unsaved |= panel.draw(final=final)
        self._box.children = [each.widget for each in (*self.panels.values(), self.replay) if each]
        self._undrawn = False

    def _send_still(self) -> None:
        data, html = self._still()
        publish = functools.partial(self._shell.display_pub.publish, update=self._published)
        alone = self._settled and all(kind is View for kind in self._kinds.values())
        seen = self.replay.style() if self.replay else ""
        if self._paired and (alone or not self._published):
            widget = {} if alone else {WIDGET_TYPE: widget_view(self._box)}
            publish(widget | _BLANK, _STAND_IN, transient={"display_id": f"{self.id}-widget"})
        if self._has_widget and not alone:
            data = (
                data | {"text/html": self._hiding(html, seen)}
                if self._paired
                else data | {WIDGET_TYPE: widget_view(self._box)}
            )
        publish(data, transient={"display_id": self.id})
        if self.replay:
            self.replay.draw(final=self._settled)
        wait = len(html) / _BYTES_PER_S
        if self._has_widget:
            hidden = min(len(html) / _HIDDEN_BYTES_PER_S, _HIDDEN_WAIT_S)
            wait = max(wait, hidden if self._paired else _SHARED_WAIT_S)
        self._published, self._unsaved, self._still_due = True, False, monotonic() + max(wait, TICK_S)

    def _still(self) -> tuple[dict[str, Any], str]:
        stills = [panel.still() for panel in self.panels.values()]
        if len(stills) == 1:
            return stills[0]
        if not stills:
            return {"text/plain": ""}, ""
        html = "".join(html for _, html in stills)
        text = "\n".join(data.get("text/plain", "") for data, html in stills if html)
        return {"text/plain": text, "text/html": html}, html

    def _hiding(self, html: str, seen: str) -> str:
        """Add a style that hides the still while its widget is there, and else hides "model not found"."""
        live, still, child = f".nbkit-live-{self.id}", f".nbkit-still-{self.id}", ".jp-OutputArea-child"
        hidden = (
            f"{child}:has({live})~{child}:has({still}),.output:has({live}) {still},"
            f"{child}:has(.jupyter-widgets):not(:has({live})):has(+{child} {still})"
        )
        return (
            f'<style>{hidden}{{display:none}}{seen}</style><div class="nbkit-still {still[1:]}">{html}</div>'
        )

    def _retire(self) -> None:
        """Close the widgets that are nbkit's own, after which the page shows the still."""
        _busy.pop(self, None)
        for each in (*self.panels.values(), self.replay):
            if each:
                each.close()
        self._box.layout.close()
        self._box.close()


@functools.cache
def _start_ticking() -> None:
    threading.Thread(target=_tick, name="nbkit-views", daemon=True).start()


def _tick() -> None:
    while _awake.wait():
        sleep(TICK_S)
        with _lock:
            for output in list(_busy):
                try:
                    output.flush()
                except Exception:
                    _busy.pop(output, None)
                    logging.getLogger("nbkit").exception("A view could not be drawn.")
            if not _busy:
                _awake.clear()
