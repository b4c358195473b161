"""Views with charts, and their controls in a page."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from time import monotonic, thread_time
from typing import Any

from nbkit.display import Block, Layout, Page, page_messages
from nbkit.display.live import display_live
from nbkit.display.panels import RESET, Interactive, Panel, html_widget
from nbkit.display.table import framed
from nbkit.monitor.metrics.charts import CHARTS_SHOWN, ChartOptions, draw_charts, quantities
from nbkit.monitor.metrics.records import RunRecords

# Charts are drawn once a second, or less often if that would take more than this share of a core.
_CHART_INTERVAL_S, _CHART_SHARE, _LONGEST_WAIT_S = 1.0, 0.0025, 5.0


class ChartedView(Layout, Interactive):
    """A view of tables with charts between them. Its text form has only the tables."""

    @property
    def has_buttons(self) -> bool:
        return True

    def parts(self) -> tuple[Sequence[Block], Sequence[Block]]:
        """Return the blocks above the charts, and those below."""
        raise NotImplementedError

    def runs_to_chart(self) -> tuple[list[RunRecords], list[str]]:
        """Return the runs to choose from, and the names of those to show until the user chooses."""
        raise NotImplementedError

    def html(self) -> str:
        (above, below), (runs, shown) = self.parts(), self.runs_to_chart()
        return Page(*above).html() + framed(draw_charts(runs, ChartOptions(tuple(shown)))) + _html(below)

    def bundle(self) -> dict[str, Any]:
        return {"text/plain": self.text(), "text/html": self.html()}

    def panel(self) -> Panel:
        return ChartPanel()

    def _ipython_display_(self) -> None:
        display_live(self)


def _html(blocks: Sequence[Block]) -> str:
    return Page(*blocks).html() if blocks else ""


class ChartPanel(Panel):
    """The widgets of a ``ChartedView``: the run's buttons, its tables, its charts and their controls."""

    def __init__(self) -> None:
        super().__init__()
        self._view: ChartedView
        self._tabled: ChartedView | None = None
        self._charted: tuple[ChartedView, ChartOptions] | None = None
        self._charts_due = 0.0
        self._is_syncing = False
        self._own: list[Any] = []
        #: What this panel last selected in each list. If the selection differs, the user has chosen.
        self._defaults: dict[str, tuple[str, ...]] = {"metrics": (), "runs": ()}

    @functools.cached_property
    def widget(self) -> Any:
        import ipywidgets as w

        def button(label: str, icon: str) -> Any:
            made = self._keep(
                w.Button(description=label, icon=icon, layout={"width": "auto", "height": "26px"})
            )
            made.on_click(lambda _: self._press(label.lower()))
            return made

        def looks(width: str) -> dict[str, Any]:
            return {"layout": {"width": width, "max_width": "98%"}, "style": {"description_width": "76px"}}

        self._above, self._charts, self._below = html_widget(), html_widget(), html_widget()
        self._buttons = button("Stop", "stop"), button("Pause", "pause"), button("Resume", "play")
        self._metrics = self._keep(w.SelectMultiple(description="metrics", rows=4, **looks("210px")))
        self._runs = self._keep(w.SelectMultiple(description="runs", rows=4, **looks("210px")))
        self._log = self._keep(w.Checkbox(description="log scale", **looks("250px")))
        slider = looks("280px") | {"continuous_update": False}
        self._smoothing = self._keep(
            w.FloatSlider(
                value=ChartOptions(()).smoothing, max=0.99, step=0.01, description="smoothing", **slider
            )
        )
        self._span = self._keep(w.IntRangeSlider(value=(0, 100), description="range, %", **slider))
        for control in (self._metrics, self._runs, self._log, self._smoothing, self._span):
            control.observe(self._changed, "value")
        scales = self._keep(w.VBox([self._smoothing, self._span, self._log]))
        self._remote = self._keep(w.HBox(self._buttons, layout={"display": "none", "margin": "0 6px"}))
        self._controls = self._keep(w.Box([self._metrics, self._runs, scales], layout={"flex_flow": "wrap"}))
        return self._keep(w.VBox([self._remote, self._above, self._charts, self._controls, self._below]))

    @property
    def following(self) -> bool:
        is_behind = self._charted is not None and self._charted[0] is not self._view
        return is_behind or bool(self._own and self._remote.layout.display != "none")

    def show(self, view: Any) -> None:
        self._view = view

    def draw(self, *, final: bool) -> bool:
        view, is_first = self._view, not self._own
        self.widget  # noqa: B018  (makes the controls)
        self._draw_buttons(final)
        if final or view is not self._tabled:
            self._tabled, (above, below) = view, view.parts()
            self._above.value, self._below.value = RESET + _html(above), _html(below)
        chosen = self._charted is not None and self._options() != self._charted[1]
        is_behind = self._charted is None or self._charted[0] is not view
        if final or is_first or chosen or (is_behind and monotonic() >= self._charts_due):
            self._draw_charts()
        return chosen

    def still(self) -> tuple[dict[str, Any], str]:
        (above, below), (runs, shown) = self._view.parts(), self._view.runs_to_chart()
        self._offer(runs, shown)
        html = _html(above) + framed(draw_charts(runs, self._options())) + _html(below)
        return {"text/plain": self._view.text(), "text/html": html}, html

    def close(self) -> None:
        for widget in self._own:
            for part in (widget.layout, getattr(widget, "style", None), widget):
                if part is not None:
                    part.close()
        for widget in (self._above, self._charts, self._below) if self._own else ():
            widget.close()

    def _keep(self, widget: Any) -> Any:
        self._own.append(widget)
        page_messages.own_controls[widget.model_id] = widget
        return widget

    def _press(self, action: str) -> None:
        if remote := self._view.remote:
            press: Callable[[], None] = getattr(remote, action)
            press()
        self.wake()

    def _changed(self, _: object) -> None:
        if not self._is_syncing:
            self.wake()

    def _draw_buttons(self, final: bool) -> None:
        remote = self._view.remote
        running = bool(remote and remote.running and self._view.has_buttons and not final)
        paused = bool(remote and remote.paused)
        self._remote.layout.display = None if running else "none"
        self._buttons[1].disabled, self._buttons[2].disabled = paused, not paused
        self._buttons[2].button_style = "warning" if paused else ""

    def _draw_charts(self) -> None:
        began, (runs, shown) = thread_time(), self._view.runs_to_chart()
        self._offer(runs, shown)
        self._charted = self._view, self._options()
        html = draw_charts(runs, self._charted[1], saved=False)
        self._charts.value = html and framed(html)
        self._controls.layout.display = None if self._metrics.options or len(runs) > 1 else "none"
        wait = min(max((thread_time() - began) / _CHART_SHARE, _CHART_INTERVAL_S), _LONGEST_WAIT_S)
        self._charts_due = monotonic() + wait if html else 0.0

    def _options(self) -> ChartOptions:
        chosen = tuple(self._runs.value), tuple(self._metrics.value)
        return ChartOptions(*chosen, self._log.value, self._smoothing.value, self._span.value)

    def _offer(self, runs: Sequence[RunRecords], shown: Sequence[str]) -> None:
        """Fill the lists of runs and metrics that the user chooses from."""
        self.widget  # noqa: B018
        with self._syncing():
            self._set_options("runs", self._runs, [run.name for run in runs], shown)
            known = quantities([run for run in runs if run.name in self._runs.value])
            self._set_options("metrics", self._metrics, known, known[:CHARTS_SHOWN])

    def _set_options(self, name: str, control: Any, options: Sequence[str], default: Sequence[str]) -> None:
        """Give a list new options, and restore its selection, which ipywidgets would clear."""
        untouched = set(control.value) == set(self._defaults[name])
        kept = [each for each in control.value if each in options]
        wanted = default if untouched or (control.value and not kept) else kept
        self._defaults[name] = tuple(default) if wanted is default else self._defaults[name]
        if tuple(options) != tuple(control.options):
            control.options = options
            control.layout.width = f"{130 + 7 * max([10, *map(len, options)])}px"
        if set(wanted) != set(control.value):
            control.value = tuple(each for each in options if each in wanted)

    @contextlib.contextmanager
    def _syncing(self) -> Iterator[None]:
        self._is_syncing = True
        try:
            yield
        finally:
            self._is_syncing = False
