"""Views that have controls, and the widgets that show any view in a page."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from nbkit.display.view import View

# A widget's own style is that of a form's label.
RESET = (
    "<style>.nbkit-live .widget-html-content{line-height:normal;min-width:0}"
    ".nbkit-live pre{margin:0;white-space:pre-wrap;font:var(--jp-code-font-size,13px)/1.3 "
    "var(--jp-code-font-family,monospace)}</style>"
)


class Remote(Protocol):
    """The buttons of whatever is running behind a view. None of them waits."""

    @property
    def running(self) -> bool: ...
    @property
    def paused(self) -> bool: ...
    def stop(self) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Panel:
    """One view in a page. This kind has no controls, and draws its view at once, before that can change."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        """For a control to call, so that ``draw`` runs."""
        self._bundle: dict[str, Any] = {}
        self._html = self._drawn = ""

    @functools.cached_property
    def widget(self) -> Any:
        return html_widget()

    @property
    def following(self) -> bool:
        """Whether ``draw`` may yet have news without a call of ``show``."""
        return False

    def show(self, view: View) -> None:
        self._bundle = view.bundle()
        self._html = self._bundle.get("text/html") or (view.html() if any(self._bundle.values()) else "")

    def draw(self, *, final: bool) -> bool:
        """Bring the widget up to date. Returns whether that changed the still, too."""
        if self._drawn is not self._html:
            self._drawn, self.widget.value = self._html, self._html and RESET + self._html
        return False

    def still(self) -> tuple[dict[str, Any], str]:
        """What a saved notebook keeps: a MIME bundle, and the same as HTML."""
        return self._bundle, self._html

    def close(self) -> None:
        if "widget" in vars(self):
            self.widget.close()


class Interactive(View):
    """A view that has controls where a page can show them."""

    remote: Remote | None = None
    is_from_ranks = False
    """If so, whoever follows their call says when it has ended. Else the end of the cell does."""

    def panel(self) -> Panel:
        """A panel that can ``show`` this view, and later ones of its class."""
        raise NotImplementedError

    def call_ended(self, fault: str, *, latest: bool) -> None:
        """No frame follows. ``fault`` says what went wrong, and the ``latest`` view moved last."""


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
        """The widget is its maker's."""


def html_widget() -> Any:
    import ipywidgets

    return ipywidgets.HTML(**_shared_looks())


@functools.lru_cache(1)
def _looks() -> dict[str, Any]:
    import ipywidgets

    return {"layout": ipywidgets.Layout(margin="0"), "style": ipywidgets.HTML.style.klass()}


def _shared_looks() -> dict[str, Any]:
    """Each widget would else bring two more. ``Widget.close_all()`` closes these too."""
    if _looks()["layout"].comm is None:
        _looks.cache_clear()
    return _looks()
