"""Showing a widget together with a still view of it."""

from typing import Any

from nbkit.display.sinks import is_live, notebook_shell
from nbkit.display.view import View

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"


def widget_bundle(widget: Any, still: View) -> dict[str, Any]:
    """A front end shows the widget if it can, and else the still. ipywidgets 7 makes no bundle itself."""
    live = is_live() and notebook_shell() is not None
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id} if live else None
    return ({WIDGET_TYPE: view} if view else {}) | still.bundle()
