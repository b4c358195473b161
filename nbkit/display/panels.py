"""Views that have controls, and the widgets that show any view in a page."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from nbkit.display.sinks import is_live
from nbkit.display.view import View

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
# This undoes the style of an HTML widget, which is made for a form's label.
RESET = (
    "<style>.nbkit-live .widget-html-content{line-height:normal;min-width:0}"
    ".nbkit-live pre{margin:0;white-space:pre-wrap;font:var(--jp-code-font-size,13px)/1.3 "
    "var(--jp-code-font-family,monospace)}</style>"
)


class Remote(Protocol):
    """The remote control of the run behind a view, which its buttons call. None of its methods blocks."""

    @property
    def running(self) -> bool: ...
    @property
    def paused(self) -> bool: ...
    def stop(self) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Panel:
    """The widget and the still of one view. This base class has no controls, and draws the view at once."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        """A control calls this when it changes, so that ``draw`` runs."""
        self._bundle: dict[str, Any] = {}
        self._html = self._drawn = ""

    @functools.cached_property
    def widget(self) -> Any:
        return html_widget()

    @property
    def following(self) -> bool:
        """Whether ``draw`` must be called again, even if ``show`` brings no new view."""
        return False

    def show(self, view: View) -> None:
        self._bundle = view.bundle()
        self._html = self._bundle.get("text/html") or (view.html() if any(self._bundle.values()) else "")

    def draw(self, *, final: bool) -> bool:
        """Bring the widget up to date, and return whether that changed the still too."""
        if self._drawn is not self._html:
            self._drawn, self.widget.value = self._html, self._html and RESET + self._html
        return False

    def still(self) -> tuple[dict[str, Any], str]:
        """Return what a saved notebook keeps: a MIME bundle, and the same as HTML."""
        return self._bundle, self._html

    def close(self) -> None:
        if "widget" in vars(self):
            self.widget.close()


class Interactive(View):
    """A view that has controls where a page can show them."""

    remote: Remote | None = None
    is_from_ranks = False
    """For a view from ranks, the group calls ``call_ended``. For any other, the end of the cell does."""

    def panel(self) -> Panel:
        """Return a new panel that can ``show`` this view, and later ones of its class."""
        raise NotImplementedError

    def call_ended(self, fault: str, *, latest: bool) -> None:
        """Note that no frame follows. ``fault`` is any error, and ``latest`` marks the view updated last."""


class WithStill(Interactive):
    """Any widget, with the view that stands for it where widgets cannot run."""

    def __init__(self, widget: Any, still: View) -> None:
        self.widget, self._still = widget, still

    def text(self) -> str:
        return self._still.text()

    def html(self) -> str:
        return self._still.html()

    def bundle(self) -> dict[str, Any]:
        return self._still.bundle()

    def panel(self) -> Panel:
        return _GivenWidget(self.widget)


class _GivenWidget(Panel):
    """The panel of a widget that keeps itself up to date."""

    def __init__(self, widget: Any) -> None:
        super().__init__()
        self.widget = widget

    def draw(self, *, final: bool) -> bool:
        return False

    def close(self) -> None:
        """Leave the widget open, since the code that made it owns it."""


def html_widget() -> Any:
    import ipywidgets

    return ipywidgets.HTML(**_shared_looks())


@functools.lru_cache(1)
def _looks() -> dict[str, Any]:
    import ipywidgets

    return {"layout": ipywidgets.Layout(margin="0"), "style": ipywidgets.HTML.style.klass()}


def _shared_looks() -> dict[str, Any]:
    """Return a layout and a style for all HTML widgets, which would else make two more widgets each.

    They are made again if ``Widget.close_all()`` has closed them.
    """
    if _looks()["layout"].comm is None:
        _looks.cache_clear()
    return _looks()


def widget_view(widget: Any) -> dict[str, Any]:
    """Return the entry by which a MIME bundle refers to a widget."""
    return {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}


def widget_bundle(widget: Any, still: View) -> dict[str, Any]:
    """Return a bundle that shows the widget where it can, and else the still. ipywidgets 7 makes none."""
    return ({WIDGET_TYPE: widget_view(widget)} if is_live() else {}) | still.bundle()
