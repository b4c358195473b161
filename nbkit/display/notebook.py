"""The sink of a Jupyter kernel."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbkit.display.outputs import LiveOutput, is_watched, outputs_share_a_page
from nbkit.display.panels import Interactive, WithStill
from nbkit.display.progress import ProgressLog
from nbkit.display.replay import CellRecording
from nbkit.display.sinks import is_live
from nbkit.display.view import BundleView, View
from nbkit.errors import fault_of


@dataclass
class _CellOutputs:
    """The live outputs of one cell. ``views`` has the latest frames, in the order of their last update."""

    result_before: object
    views: dict[str, View] = field(default_factory=dict)
    outputs: dict[str, LiveOutput | None] = field(default_factory=dict)
    #: papermill's log leaves out updates of a display. The notebook keeps these lines, so they grow rarer.
    progress: ProgressLog = field(default_factory=lambda: ProgressLog(slows_down=True))


class NotebookSink:
    """Shows views in the running cell, with one live output for each key."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell: _CellOutputs | None = None

    def show(self, view: View) -> None:
        if self.has_controls(view):
            output = LiveOutput(self._shell, widgets=True)
            output.put(None, view)
            output.settle()
        else:
            self._shell.display_pub.publish(view.bundle())

    def has_controls(self, view: View) -> bool:
        """Whether a view would be shown as a widget."""
        return is_live() if isinstance(view, WithStill) else isinstance(view, Interactive) and self._watched

    def frame(self, key: str, view: View, *, final: bool) -> None:
        cell = self._cell = self._cell or _CellOutputs(self._shell.last_execution_result)
        cell.views.pop(key, None)
        cell.views[key] = view
        output = cell.outputs.setdefault(key, None)
        if not is_live():
            return
        (output or self._open(cell, key, view)).put(None, view)
        if not final and not self._watched:
            cell.progress.offer(view.log_line)

    def output_of(self, key: str) -> LiveOutput | None:
        """Return the running cell's live output with this key, if it has been opened."""
        return self._cell.outputs.get(key) if self._cell else None

    def cleared(self) -> None:
        """Note that the cell's outputs are about to be cleared, so that later frames get new ones."""
        if cell := self._cell:
            cell.views.clear()
            for output in filter(None, cell.outputs.values()):
                output.lost()

    def end_cell(self) -> None:
        cell, self._cell = self._cell, None
        if cell is None:
            return
        result = self._shell.last_execution_result
        error = None if result is cell.result_before else result.error_in_exec
        for view in cell.views.values():
            if isinstance(view, Interactive) and not view.is_from_ranks:
                view.call_ended(fault_of(error), latest=view is next(reversed(cell.views.values())))
        for key, output in cell.outputs.items():
            if output is None and key in cell.views:
                self.show(cell.views[key])
            elif output:
                if key in cell.views and isinstance(cell.views[key], Interactive):
                    # redraw it, as other runs or its faults may have changed
                    output.put(None, cell.views[key])
                output.settle()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Hide the cell's outputs from a widget's callback, whose end would otherwise settle them."""
        cell, self._cell = self._cell, None
        try:
            yield
        finally:
            self.end_cell()
            self._cell = cell

    @property
    def _watched(self) -> bool:
        return is_watched(self._shell)

    def _open(self, cell: _CellOutputs, key: str, view: View) -> LiveOutput:
        paired = outputs_share_a_page(self._shell)
        # A widget shows only HTML, and what comes from display() may be anything.
        plain = isinstance(view, BundleView) or key.startswith("once:") or not self._watched
        widgets = not plain and (paired or isinstance(view, Interactive))
        output = cell.outputs[key] = LiveOutput(self._shell, widgets=widgets)
        if widgets and paired:
            output.recording = CellRecording.unless_begun(self._shell.kernel, output.id)
        return output
