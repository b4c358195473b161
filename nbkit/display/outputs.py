"""An output that is redrawn in place: a widget, and beside it a still, which is a static copy to save.

Only a widget goes on after the page is reloaded, and only a plain output is there without the kernel. So both
are sent, and a style in the still shows one of them. Both are made of the same parts. The kernel updates the
still now and then, and in JupyterLab the widget itself writes it before each save.
"""

import functools
import itertools
import logging
import os
import sys
import threading
import uuid
from collections import deque
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from nbkit.display.page_messages import own_controls
from nbkit.display.panels import WIDGET_TYPE, Interactive, Panel, Part, widget_view
from nbkit.display.replay import CellRecording
from nbkit.display.sinks import is_live
from nbkit.display.view import View

if TYPE_CHECKING:
    from nbkit.display.widget import ViewWidget

TICK_S = 0.2
# How often a view is asked for changes that come with no frame, such as a pause that has landed.
_POLL_S = 0.5
_BYTES_PER_S = 500_000
# A still that is hidden behind its widget is only there to be saved, so it is sent far less often.
_HIDDEN_BYTES_PER_S, _HIDDEN_WAIT_S, _SHARED_WAIT_S = 5_000, 20.0, 30.0
_MOST_KEPT = 200
_NOT_LIVE = (
    '<div class="nbkit-not-live" style="padding:2px 8px;font:600 12.5px/20px sans-serif;color:#c9811a">'
    "Not live: this is a still from while it was running.</div>"
)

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
        self.recording: CellRecording | None = None
        self.id = uuid.uuid4().hex[:12]
        self._shell, self._has_widget = shell, widgets
        self._paired = widgets and outputs_share_a_page(shell)
        self._widget: ViewWidget | None = None
        self._kinds: dict[object, type] = {}
        #: Each panel's name in the page, and the parts as they were last drawn, by names that begin with it.
        self._names: dict[object, str] = {}
        self._parts: dict[str, Part] = {}
        self._numbers = itertools.count()
        self._version, self._text = 0, ""
        self._published = self._settled = self._has_ended = self._undrawn = self._unsaved = False
        self._is_replay_wanted = False
        self._drawn_at = self._still_due = 0.0

    def put(self, key: object, view: View) -> None:
        """Show a view, in place of the one with its key."""
        with _lock:
            has_controls = self._has_widget and isinstance(view, Interactive)
            kind = type(view) if has_controls else View
            if self._kinds.get(key) is not kind:
                self.panels[key] = view.panel() if has_controls and isinstance(view, Interactive) else Panel()
                self._kinds[key], self._names[key] = kind, f"part {next(self._numbers)}"
            self.panels[key].show(view)
            self.touch()
            self.flush()

    def remove(self, *keys: object) -> None:
        """Remove the views with these keys."""
        with _lock:
            for key in self.panels.keys() & keys:
                del self.panels[key], self._kinds[key], self._names[key]
                self.touch()

    def lost(self) -> None:
        """Note that the cell's outputs were cleared, so that the next view comes in a new one."""
        with _lock:
            self._published = False
            _busy.pop(self, None)

    def touch(self) -> None:
        """Have the output drawn again soon."""
        with _lock:
            self._undrawn = True
            if self._published:  # else a thread would make the output, in whichever cell is running
                _busy[self] = None
            _start_ticking()
            _awake.set()

    def flush(self, *, final: bool = False) -> None:
        """Send what is due. The first call makes the output, in the cell that is running."""
        with _lock:
            now = monotonic()
            has_ended = self._settled and not any(panel.is_running for panel in self.panels.values())
            final |= has_ended != self._has_ended
            self._has_ended = has_ended
            wait = TICK_S * 0.9 * self._has_widget if self._undrawn else _POLL_S
            is_at_once = final or not self._published
            may_send = now >= self._still_due and is_live()
            # A still takes its text from the panels, so its parts must not be older than those.
            is_needed = may_send and self._unsaved and self._undrawn
            if is_at_once or is_needed or (self._wants_drawing and now >= self._drawn_at + wait):
                self._draw(final)
                self._drawn_at = now
            if is_at_once or (may_send and self._unsaved):
                self._send_still()
            if self._wants_drawing or (self._unsaved and is_live()):
                _busy[self] = None
            else:
                _busy.pop(self, None)

    def settle(self) -> None:
        """Send the last state. Unless a view has controls, the widget goes and only the still remains."""
        with _lock:
            self._settled = True
            if self._published:
                self.flush(final=True)
            if self._widget is not None and self not in _kept:
                _kept.append(self)
            if len(_kept) > _MOST_KEPT:
                _kept.popleft()._retire()

    @property
    def _wants_drawing(self) -> bool:
        panels = self.panels.values()
        is_changing = any(panel.is_running or panel.is_behind for panel in panels)
        return self._undrawn or is_changing or self._is_replay_wanted or self._settled != self._has_ended

    def _act(self, part: str, action: str, value: Any) -> None:
        """Carry out what the user has done in the page, and show the outcome at once."""
        with _lock:
            self._is_replay_wanted |= action == "replay"
            panels = [self.panels[key] for key, name in self._names.items() if part.startswith(f"{name}.")]
        for panel in panels:
            panel.act(action, value)
        with _lock:
            self._drawn_at = 0.0
            self.touch()
            if self._published:
                self.flush(final=self._has_ended and bool(panels))

    def _draw(self, final: bool) -> None:
        parts = {
            f"{self._names[key]}.{position}": part
            for key, panel in self.panels.items()
            for position, part in enumerate(panel.draw(final=final))
        }
        self._undrawn = False
        if final or parts != self._parts or not self._published:
            self._parts, self._version, self._unsaved = parts, self._version + 1, True
        elif not self._is_replay_wanted:
            return
        if self._has_widget:
            self._update_widget(final)

    def _update_widget(self, final: bool) -> None:
        if final or self._widget is None or (self._unsaved and monotonic() >= self._still_due):
            self._text = self._plain_text()
        state: dict[str, Any] = {"still": {"head": self._head(), "text": self._text, "mark": self._mark()}}
        if self.recording:
            state["origin"] = self.recording.origin
            if self._is_replay_wanted:
                state["recorded"] = self.recording.state()
                self._is_replay_wanted = not state["recorded"]["is_complete"]
        if self._widget is None:
            from nbkit.display.widget import ViewWidget

            self._widget = ViewWidget(self._act, self._parts, **state)
            own_controls[self._widget.model_id] = self._widget
        else:
            self._widget.show(self._parts, **state)

    def _send_still(self) -> None:
        publish = functools.partial(self._shell.display_pub.publish, update=self._published)
        html = "".join(part.html for part in self._parts.values() if not part.is_control)
        is_shown = self._widget is None or (self._settled and set(self._kinds.values()) <= {View})
        widget = {} if is_shown else {WIDGET_TYPE: self._widget_view()}
        if self._paired and (is_shown or not self._published):
            stand_in = widget | {"text/plain": ""}
            publish(stand_in, {"nbkit/widget": True}, transient={"display_id": f"{self.id}-widget"})
        if not is_shown:
            self._text = self._plain_text()
            data: dict[str, Any] = {"text/plain": self._text, "text/html": f"{self._head()}{html}</div>"}
            data |= {} if self._paired else widget
        elif len(self.panels) == 1:
            data = next(iter(self.panels.values())).bundle()
        else:
            data = {"text/plain": self._plain_text()} | ({"text/html": html} if html else {})
        publish(
            data, {"nbkit/still": self._mark()} if self._paired else {}, transient={"display_id": self.id}
        )
        wait = len(html) / _BYTES_PER_S
        if self._has_widget:
            hidden = min(len(html) / _HIDDEN_BYTES_PER_S, _HIDDEN_WAIT_S)
            wait = max(wait, hidden if self._paired else _SHARED_WAIT_S)
        self._published, self._unsaved, self._still_due = True, False, monotonic() + max(wait, TICK_S)

    def _widget_view(self) -> dict[str, Any]:
        """Return the reference to the widget. On Colab and in VS Code, a lone ipywidget is not wrapped."""
        view, parts = widget_view(self._widget), list(self._parts.values())
        is_lone = not self._paired and len(parts) == 1 and parts[0].widget
        return view | {"model_id": parts[0].widget} if is_lone else view

    def _plain_text(self) -> str:
        return "\n".join(filter(None, (panel.bundle().get("text/plain") for panel in self.panels.values())))

    def _mark(self) -> dict[str, Any]:
        """Return the metadata by which the widget finds its still, and tells whether that is up to date."""
        return {"id": self.id, "version": self._version, "has_ended": self._has_ended}

    def _head(self) -> str:
        """Return what precedes the parts in a still, up to the ``div`` that holds them.

        Its style hides the still while the widget is there, and otherwise hides "model not found".
        """
        live, still, child = f".nbkit-live-{self.id}", f".nbkit-still-{self.id}", ".jp-OutputArea-child"
        hidden = (
            f"{child}:has({live})~{child}:has({still}),.output:has({live}) {still},{still} .nbkit-while-live,"
            f"{child}:has(.nbkit-not-live)~{child} .nbkit-not-live,"  # one note is enough for a cell
            f"{child}:has(.jupyter-widgets):not(:has({live})):has(+{child} {still})"
        )
        note = _NOT_LIVE if not self._has_ended and any(part.html for part in self._parts.values()) else ""
        return f'<style>{hidden}{{display:none}}</style><div class="nbkit-still {still[1:]}">{note}'

    def _retire(self) -> None:
        """Close the widget, after which the page shows the still."""
        _busy.pop(self, None)
        if self._widget is not None:
            self._widget.close()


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
