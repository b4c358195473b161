"""How a rank's ipywidgets travel: their changes go as frames, and the page's input as probes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from nbkit.display import View
from nbkit.distributed import get_rank

KEY = "nbkit/widget"


@dataclass(repr=False)
class WidgetEvent(View):
    """Something that has happened to a widget.

    ``content`` is a widget's state or the changed part of it, or a custom message and its buffers.
    For "replace", it is the id of the widget that this one was restored from.
    """

    kind: Literal["open", "update", "custom", "close", "replace"]
    model_id: str
    content: Any = None

    def text(self) -> str:
        return f"{self.kind} of widget {self.model_id}"


receivers: list[Callable[[WidgetEvent], None]] = []


living_widgets: dict[str, Any] = {}
"""A rank's open widgets, by their ids."""


def widget_states() -> list[WidgetEvent]:
    """Describe this rank's widgets to a kernel that has just attached. It runs beside the main thread."""
    return [
        WidgetEvent("open", key, portable(each.get_state())) for key, each in list(living_widgets.items())
    ]


def deliver_to_rank(by_rank: dict[int, WidgetEvent]) -> None:
    """Give this rank's widgets their input from the page. It runs beside the main thread."""
    for receive in receivers:
        receive(by_rank[get_rank()])


def portable(value: Any) -> Any:
    """Replace memory views, in which widgets hold binary data, by bytes, which can be pickled."""
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    return bytes(value) if isinstance(value, memoryview) else value
