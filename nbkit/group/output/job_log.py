"""The log of a job that papermill or nbconvert runs. Neither shows a display's updates there."""

import contextlib
import functools
import os
import sys
from typing import Any

import psutil

from nbkit.display import View
from nbkit.display.progress import ProgressLog

_RUNNERS_MARK = "--HistoryManager.hist_file=:memory:"  # nbclient gives it to each kernel


def is_batch_job(shell: Any) -> bool:
    return bool(shell) and _RUNNERS_MARK in sys.orig_argv and not getattr(shell.kernel, "_allow_stdin", True)


class JobLog:
    """It writes to the standard error that the kernel was started with, and not to the notebook."""

    def __init__(self, *, in_background: bool) -> None:
        self._progress = ProgressLog(lambda line: self.write(line + "\n"), first_at_once=True)
        self._finals_only = not in_background and _runner_logs_cells()

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            descriptor = getattr(sys.stderr, "_original_stdstream_copy", None) or 2
            os.write(descriptor, text.encode(errors="replace"))

    def frame(self, view: View, *, final: bool) -> None:
        if final or not self._finals_only:
            self._progress.offer(view.log_line, force=final)


@functools.cache
def _runner_logs_cells() -> bool:
    with contextlib.suppress(psutil.Error):
        return "--log-output" in psutil.Process(os.getppid()).cmdline()
    return False
