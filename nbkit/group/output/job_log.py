"""The log of a job that papermill or nbconvert runs. Neither of them shows a display's updates in it."""

import contextlib
import functools
import os
import sys
from typing import Any

import psutil

from nbkit.display import View
from nbkit.display.progress import ProgressLog

_RUNNERS_MARK = "--HistoryManager.hist_file=:memory:"  # nbclient passes this argument to each kernel


def is_batch_job(shell: Any) -> bool:
    """Whether this kernel was started by nbclient, which papermill and nbconvert run notebooks with."""
    return bool(shell) and _RUNNERS_MARK in sys.orig_argv and not getattr(shell.kernel, "_allow_stdin", True)


class JobLog:
    """Writes to the standard error that the kernel was started with, and not to the notebook."""

    def __init__(self, *, in_background: bool) -> None:
        self._progress = ProgressLog(lambda line: self.write(line + "\n"), first_at_once=True)
        self._finals_only = not in_background and _runner_logs_cells()

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            descriptor = getattr(sys.stderr, "_original_stdstream_copy", None) or 2
            os.write(descriptor, text.encode(errors="replace"))

    def frame(self, view: View, *, final: bool) -> None:
        """Write a live view's line of progress, if one is due or the frame is final."""
        if final or not self._finals_only:
            self._progress.offer(view.log_line, force=final)


@functools.cache
def _runner_logs_cells() -> bool:
    """Whether papermill copies cells' output to its log, which then has their lines of progress already."""
    with contextlib.suppress(psutil.Error):
        return "--log-output" in psutil.Process(os.getppid()).cmdline()
    return False
