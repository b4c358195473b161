"""The log of a job that papermill or nbconvert runs. Neither shows a display's updates there."""

import contextlib
import functools
import os
import sys
from time import monotonic
from typing import Any

import psutil

from nbkit.display import View
from nbkit.display.sinks import LOG_INTERVAL_S

_RUNNERS_MARK = "--HistoryManager.hist_file=:memory:"  # nbclient gives it to each kernel


def is_batch_job(shell: Any) -> bool:
    return bool(shell) and _RUNNERS_MARK in sys.orig_argv and not getattr(shell.kernel, "_allow_stdin", True)


class JobLog:
    """It writes to the standard error that the kernel was started with, and not to the notebook."""

    def __init__(self, *, in_background: bool) -> None:
        self._due, self._last = 0.0, ""
        self._finals_only = not in_background and _runner_logs_cells()

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            descriptor = getattr(sys.stderr, "_original_stdstream_copy", None) or 2
            os.write(descriptor, text.encode(errors="replace"))

    def frame(self, view: View, *, final: bool) -> None:
        is_due = final or (not self._finals_only and monotonic() >= self._due)
        if is_due and (line := view.log_line()) and line != self._last:
            self._due, self._last = monotonic() + LOG_INTERVAL_S, line
            self.write(line + "\n")


@functools.cache
def _runner_logs_cells() -> bool:
    with contextlib.suppress(psutil.Error):
        return "--log-output" in psutil.Process(os.getppid()).cmdline()
    return False
