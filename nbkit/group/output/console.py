"""Where merged output lands: the running cell or terminal, or one display for a background call."""

import functools
import io
import sys
from collections.abc import Callable
from typing import Any

from nbkit.display import View, get_sink, is_live, notebook_shell
from nbkit.display.notebook import NotebookSink
from nbkit.display.view import BundleView
from nbkit.group.output.job_log import JobLog, is_batch_job
from nbkit.group.output.screen import without_codes


class PlainText(View):
    """Plain text, without a terminal's control codes."""

    def __init__(self, text: str) -> None:
        self._text = without_codes(text)

    def text(self) -> str:
        return self._text

    def bundle(self) -> dict[str, Any]:
        return {"text/plain": self._text}


class Console:
    """The cell that is waiting, or a script's own streams."""

    def __init__(self) -> None:
        self._shell = notebook_shell()
        self.in_place = self._shell is not None
        """Whether a frame replaces the one before. A terminal or a log keeps each final frame."""
        self._job = JobLog(in_background=type(self) is not Console) if is_batch_job(self._shell) else None

    @property
    def redraws(self) -> bool:
        """Whether output that is later taken back, such as a progress bar, makes sense here."""
        return is_live() and not self.is_captured and (self._shell is not None or sys.stdout.isatty())

    @property
    def is_captured(self) -> bool:
        """Whether what is written goes into a variable, as under ``%%capture``, and so floods no page."""
        return type(self) is Console and isinstance(sys.stdout, io.StringIO)

    def write(self, stream: str, text: str) -> None:
        getattr(sys, stream).write(text)
        if self._shell is None:  # a kernel batches its writes, which keeps under the server's message limit
            getattr(sys, stream).flush()

    def display(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        if self._shell:
            self._shell.display_pub.publish(data, metadata)
        else:
            get_sink().show(BundleView(data))

    def widget(self, view: View) -> None:
        get_sink().show(view)

    def frame(self, key: str, view: View, *, final: bool) -> None:
        get_sink().frame(key, view, final=final)
        if self._job:
            self._job.frame(view, final=final)

    def redrawer(self, key: str) -> Callable[[View], None] | None:
        """A function that replaces a frame after this cell has ended, if that can be done."""
        output = sink.output_of(key) if isinstance(sink := get_sink(), NotebookSink) else None
        return functools.partial(output.put, None) if output else None

    def state(self, words: str) -> None:
        """Show how the call stands. This console shows nothing, since its cell is waiting for the call."""

    def clear(self, wait: bool) -> None:
        if self._shell:
            if isinstance(sink := get_sink(), NotebookSink):
                sink.cleared()
            self._shell.display_pub.clear_output(wait)

    def read_line(self, prompt: str) -> str:
        return input(prompt)

    def flush(self, *, final: bool) -> None:
        """Everything written so far is already on its way."""
