"""Views that have controls, and the panels that turn any view into the parts of a widget."""

from typing import Any, NamedTuple, Protocol

from nbkit.display.sinks import is_live
from nbkit.display.view import View

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"


class Remote(Protocol):
    """The remote control of the run behind a view, which its buttons call. None of its methods blocks."""

    @property
    def running(self) -> bool: ...
    @property
    def pausing(self) -> bool: ...
    @property
    def paused(self) -> bool: ...
    def stop(self) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Part(NamedTuple):
    """A piece of a live view, which is sent to the page as a whole when it changes."""

    html: str
    #: Whether the part works only with a kernel, so that a still leaves it out.
    is_control: bool = False
    #: The id of a widget that a live page shows in place of the HTML.
    widget: str | None = None


class Panel:
    """Keeps one view for an output. This base class has no controls, and draws the view at once."""

    def __init__(self) -> None:
        self._bundle: dict[str, Any] = {}
        self._part = Part("")

    @property
    def is_running(self) -> bool:
        """Whether the view follows a run by itself, and so changes although ``show`` brings no new one."""
        return False

    @property
    def is_behind(self) -> bool:
        """Whether the last ``draw`` has put off something costly."""
        return False

    def show(self, view: View) -> None:
        self._bundle = view.bundle()
        html = self._bundle.get("text/html") or (view.html() if any(self._bundle.values()) else "")
        self._part = Part(html, widget=view.widget.model_id if isinstance(view, WithStill) else None)

    def draw(self, *, final: bool) -> list[Part]:
        """Return the view's parts from top to bottom. With ``final``, nothing is put off."""
        return [self._part]

    def act(self, action: str, value: Any) -> None:
        """Carry out what the user has done with a control."""

    def bundle(self) -> dict[str, Any]:
        """Return the view's MIME bundle. It may lack the HTML, which ``draw`` gives."""
        return self._bundle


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
        return Panel()


def widget_view(widget: Any) -> dict[str, Any]:
    """Return the entry by which a MIME bundle refers to a widget."""
    return {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}


def widget_bundle(widget: Any, still: View) -> dict[str, Any]:
    """Return a bundle that shows the widget where it can, and else the still. ipywidgets 7 makes none."""
    return ({WIDGET_TYPE: widget_view(widget)} if is_live() else {}) | still.bundle()
