"""How a MIME bundle refers to a widget."""

from typing import Any

from nbkit.display.sinks import is_live
from nbkit.display.view import View

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"


def widget_view(widget: Any) -> dict[str, Any]:
    """Return the entry by which a MIME bundle refers to a widget."""
    return {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}


def widget_bundle(widget: Any, still: View) -> dict[str, Any]:
    """Return a bundle that shows the widget where it can, and else the still. ipywidgets 7 makes none."""
    return ({WIDGET_TYPE: widget_view(widget)} if is_live() else {}) | still.bundle()
