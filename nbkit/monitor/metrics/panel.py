"""Views with charts, and their controls in a page."""

from collections.abc import Sequence
from time import monotonic, thread_time
from typing import Any

from nbkit.display import Block, Layout, Page
from nbkit.display.controls import button, checkbox, control_row, folded, slider
from nbkit.display.live import display_live
from nbkit.display.panels import Interactive, Panel, Part, Remote
from nbkit.display.table import framed
from nbkit.monitor.metrics.charts import CHARTS_SHOWN, ChartOptions, draw_charts, quantities
from nbkit.monitor.metrics.colours import run_colours
from nbkit.monitor.metrics.records import RunRecords

# Charts are drawn once a second, or less often if that would take more than this share of a core.
_CHART_INTERVAL_S, _CHART_SHARE, _LONGEST_WAIT_S = 1.0, 0.0025, 5.0
_FOLLOWING_INTERVAL_S = 1.0
# A sweep has no call between two trials. Its buttons stay meanwhile, so that the view does not jump.
_BUTTONS_LINGER_S = 2.0
_HINT = '<span style="opacity:0.65">drag to zoom</span>'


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

    def is_about(self, run: RunRecords) -> bool:
        """Whether a reader expects a run in the charts, so that it is named if it is left out."""
        return True

    def refreshed(self) -> "ChartedView | None":
        """Return the view as it is by now, if it follows a run by itself and is sent no frames."""
        return None

    def html(self) -> str:
        (above, below), (runs, shown) = self.parts(), self.runs_to_chart()
        return _html(above) + _charts(self, runs, ChartOptions(tuple(shown))) + _html(below)

    def bundle(self) -> dict[str, Any]:
        return {"text/plain": self.text(), "text/html": self.html()}

    def panel(self) -> Panel:
        return ChartPanel()

    def _ipython_display_(self) -> None:
        display_live(self)


def _html(blocks: Sequence[Block]) -> str:
    return Page(*blocks).html() if blocks else ""


def _charts(view: ChartedView, runs: Sequence[RunRecords], options: ChartOptions) -> str:
    left_out = [run.name for run in runs if run.name not in options.runs and view.is_about(run)]
    html = draw_charts(runs, options, left_out)
    return html and framed(html)


class ChartPanel(Panel):
    """The parts of a ``ChartedView``: the run's buttons, its tables, its charts and their controls."""

    def __init__(self) -> None:
        super().__init__()
        self._view: ChartedView
        self._options = ChartOptions(())
        #: The boxes of runs and metrics that the user has ticked or cleared. The view decides for the others.
        self._ticked: dict[str, dict[str, bool]] = {"run": {}, "metric": {}}
        #: The views that the tables and the charts were last drawn from, and what came of that.
        self._tabled: ChartedView | None = None
        self._charted: ChartedView | None = None
        self._above = self._below = self._charts = self._controls = Part("")
        self._charts_due = self._refresh_due = self._buttons_until = 0.0
        self._is_following = self._has_new_choice = False

    @property
    def is_running(self) -> bool:
        return self._is_following or self._remote is not None

    @property
    def is_behind(self) -> bool:
        return self._charted is not self._view or bool(self._buttons_until)

    def show(self, view: Any) -> None:
        self._view, self._tabled, self._is_following = view, None, view.refreshed() is not None
        if self._charted is view:  # its data may have changed
            self._charted = None

    def draw(self, *, final: bool) -> list[Part]:
        remote = self._remote
        if self._is_following and (monotonic() >= self._refresh_due or not remote):
            self._view, self._is_following = self._view.refreshed() or self._view, remote is not None
            self._refresh_due = monotonic() + _FOLLOWING_INTERVAL_S
        if self._tabled is not self._view:
            self._tabled = self._view
            self._above, self._below = (Part(_html(blocks)) for blocks in self._view.parts())
        if self._has_new_choice or (
            self._charted is not self._view and (final or monotonic() >= self._charts_due)
        ):
            self._draw_charts()
        if remote and self._view.has_buttons:
            self._buttons_until = monotonic() + _BUTTONS_LINGER_S
        elif final or monotonic() >= self._buttons_until:
            self._buttons_until = 0.0
        return [
            control_row(*_buttons(remote) if self._buttons_until else ()),
            self._above,
            self._controls,
            self._charts,
            self._below,
        ]

    def act(self, action: str, value: Any) -> None:
        options = self._options
        match action:
            case "stop" | "pause" | "resume":
                if remote := self._remote:
                    getattr(remote, action)()
                return
            case "run" | "metric":
                self._ticked[action][value[0]] = value[1]
            case "log":
                options = options._replace(log=value[1])
            case "outliers":
                options = options._replace(ignores_outliers=value[1])
            case "smoothing":
                options = options._replace(smoothing=value)
            case "zoom":
                values = {**options.values, value["chart"]: value["values"]} if value["values"] else {}
                options = options._replace(steps=value["steps"] or options.steps, values=values)
            case "reset zoom":
                options = options._replace(steps=None, values={})
        self._options, self._has_new_choice = options, True

    def bundle(self) -> dict[str, Any]:
        return {"text/plain": self._view.text()}

    @property
    def _remote(self) -> Remote | None:
        """The remote control of the view's run, while that is running."""
        remote = self._view.remote
        return remote if remote and remote.running else None

    def _draw_charts(self) -> None:
        began, self._charted, self._has_new_choice = thread_time(), self._view, False
        runs, shown = self._view.runs_to_chart()
        chosen = [run for run in runs if self._ticked["run"].get(run.name, run.name in shown)]
        known = quantities(chosen)
        metrics = [
            name for at, name in enumerate(known) if self._ticked["metric"].get(name, at < CHARTS_SHOWN)
        ]
        options = self._options._replace(runs=tuple(run.name for run in chosen), metrics=tuple(metrics))
        self._charts = Part(_charts(self._view, runs, options))
        self._controls = control_row(
            *_controls(options, runs, known) if known or len(chosen) < len(runs) else ()
        )
        wait = min(max((thread_time() - began) / _CHART_SHARE, _CHART_INTERVAL_S), _LONGEST_WAIT_S)
        self._charts_due = monotonic() + wait if known else 0.0


def _buttons(remote: Remote | None) -> list[str]:
    pause = "Paused" if remote and remote.paused else "Pausing" if remote and remote.pausing else "Pause"
    return [
        button("Stop", enabled=bool(remote)),
        button(pause, enabled=bool(remote) and pause == "Pause", pressed="Pausing"),
        button("Resume", enabled=pause != "Pause"),
    ]


def _controls(options: ChartOptions, runs: Sequence[RunRecords], metrics: Sequence[str]) -> list[str]:
    colours, charted = run_colours(runs), options.metrics or ()
    run_boxes = [checkbox("run", run.name, run.name in options.runs, colours[run.name]) for run in runs]
    metric_boxes = [checkbox("metric", name, name in charted) for name in metrics]
    return [
        slider("smoothing", options.smoothing, 0.99),
        checkbox("log", "log scale", options.log),
        checkbox("outliers", "ignore outliers", options.ignores_outliers) * (len(options.runs) > 1),
        button("Reset zoom") if options.steps or options.values else _HINT,
        folded(f"runs: {len(options.runs)} of {len(runs)}", *run_boxes) * (len(runs) > 1 or not options.runs),
        folded(f"metrics: {len(charted)} of {len(metrics)}", *metric_boxes)
        * (len(metrics) > 1 or not charted),
    ]
