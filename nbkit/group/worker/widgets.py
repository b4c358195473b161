"""Connecting a rank's ipywidgets to the kernel, which keeps a copy of each for the page."""

import functools
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from nbkit.distributed import get_device
from nbkit.group.protocol import stack_frames
from nbkit.group.protocol.widgets import WidgetEvent, living_widgets, portable, receivers
from nbkit.group.worker.streams import capture

# The kernel waits this long for a callback, so that the next cell sees what a quick one did.
_PATIENCE_S = 0.2


def connect_widgets(tell: Callable[[WidgetEvent], None]) -> None:
    """Patch ipywidgets to send its messages to the kernel. Call it once ipywidgets is imported."""
    ipywidgets = sys.modules["ipywidgets"]
    known = living_widgets
    base = ipywidgets.Widget
    open_, close, notify = base.open, base.close, base.notify_change

    def opened(self: Any) -> None:
        open_(self)
        if known.setdefault(self.model_id, self) is self:
            tell(WidgetEvent("open", self.model_id, portable(self.get_state())))

    def closed(self: Any) -> None:
        if self.comm is not None and known.pop(self.model_id, None) is not None:
            tell(WidgetEvent("close", self.model_id))
        close(self)

    def send_state(self: Any, key: Any = None) -> None:
        if self.comm is not None and (state := self.get_state(key=key)):
            tell(WidgetEvent("update", self.model_id, portable(state)))

    def send(self: Any, content: Any, buffers: Any = None) -> None:
        if self.comm is not None:
            tell(WidgetEvent("custom", self.model_id, portable([content, buffers or []])))

    def notify_change(self: Any, change: Any) -> None:
        name = change["name"]
        stays_silent = getattr(self.comm, "kernel", True) is None  # as ipywidgets 7 does
        if stays_silent and name in self.keys and self._should_send_property(name, getattr(self, name)):
            self.send_state(name)
        notify(self, change)

    base._nbkit_replace = lambda self, earlier: tell(WidgetEvent("replace", self.model_id, earlier))
    base.open, base.close, base.notify_change = opened, closed, notify_change
    base.send_state, base.send = send_state, send
    ipywidgets.Output.__enter__, ipywidgets.Output.__exit__ = _capture, _release
    receivers.append(_Input(known).take)


class _Input:
    """Gives the page's input to the widgets in order, on a thread, since the main one may be training."""

    def __init__(self, widgets: dict[str, Any]) -> None:
        self._widgets = widgets
        self._waiting: queue.SimpleQueue[tuple[WidgetEvent, threading.Event]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="nbkit-widgets", daemon=True).start()

    def take(self, event: WidgetEvent) -> None:
        self._waiting.put((event, done := threading.Event()))
        done.wait(_PATIENCE_S)

    def _serve(self) -> None:
        while True:
            event, done = self._waiting.get()
            try:
                if get_device().type == "cuda":
                    torch.cuda.set_device(get_device())  # the current device is a setting of each thread
                if (widget := self._widgets.get(event.model_id)) is None:
                    continue
                if event.kind == "update":
                    widget.set_state(event.content)
                else:
                    widget._handle_custom_msg(*event.content)
            except BaseException as error:
                _report(error)
            finally:
                done.set()


def _report(error: BaseException) -> None:
    summary = "".join(traceback.format_exception_only(error))
    print(summary + stack_frames.render(stack_frames.frames_of(error.__traceback__)), file=sys.stderr)


def _capture(widget: Any) -> None:
    """Begin ``with output:``. In a kernel the page does that by the cell's request, which a rank lacks."""
    capture.targets.append(functools.partial(_append, widget))


def _release(widget: Any, kind: Any, error: BaseException | None, trace: Any) -> bool:
    if isinstance(error, Exception):  # as in a kernel, it is shown and not raised
        _report(error)
    capture.targets.pop()
    return isinstance(error, Exception)


def _append(widget: Any, output: dict[str, Any]) -> None:
    if output["output_type"] == "clear_output":
        widget._nbkit_clears = output["wait"]
        widget.outputs = widget.outputs if output["wait"] else ()
        return
    kept = () if vars(widget).pop("_nbkit_clears", False) else widget.outputs
    if kept and "name" in output and kept[-1].get("name") == output["name"]:
        kept, output = kept[:-1], output | {"text": kept[-1]["text"] + output["text"]}
    widget.outputs = (*kept, output)
