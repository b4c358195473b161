"""Noticing that a loop has stopped making progress."""

import faulthandler
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from types import FrameType
from typing import Any, Self

from nbkit.distributed.identity import get_rank
from nbkit.distributed.thread_stacks import thread_stacks

# A signal that nothing else uses: SIGALRM, SIGUSR1 and SIGUSR2 belong to test runners and schedulers.
_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2


class Watchdog:
    """Raise ``TimeoutError``, with every thread's stack, when ``step()`` is not called within ``timeout_s``.

    The stacks go to stderr at once, even while the loop is blocked in C code. The exception follows as soon
    as Python can deliver it: immediately in a sleep, a lock or a read, but in a collective only when that
    returns.

    Args:
        timeout_s: The longest allowed time between two calls of ``step()``.
        on_timeout: Replaces the stacks and the exception. It is called with the report on another thread,
            once per stall, and may end the process.

    Raises:
        ValueError: ``timeout_s`` is not a positive, finite number.

    Examples:
        >>> with Watchdog(60) as watchdog:
        ...     for batch in range(3):
        ...         watchdog.step()
    """

    def __init__(self, timeout_s: float, on_timeout: Callable[[str], object] | None = None) -> None:
        if not 0 < timeout_s < 1e9:
            raise ValueError(f"timeout_s={timeout_s!r} must be a positive, finite number of seconds.")
        self.timeout_s = timeout_s
        self._on_timeout = on_timeout
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._last_step = monotonic()
        self._report: str | None = None
        self._outer_handler: Any = None

    def start(self) -> Self:
        """Begin watching. Entering a ``with`` block calls this.

        Returns:
            This watchdog.
        """
        self._last_step = monotonic()
        if self._thread is None:
            self._stopping.clear()
            self._report = None
            # Only the main thread can take a signal. Any other gets the error from its next step().
            if self._on_timeout is None and threading.current_thread() is threading.main_thread():
                self._outer_handler = signal.signal(_SIGNAL, self._handle_signal) or signal.SIG_DFL
            self._thread = threading.Thread(target=self._watch, name="nbkit-watchdog", daemon=True)
            self._thread.start()
        return self

    def step(self) -> None:
        """Report progress, which restarts the time limit."""
        self._last_step = monotonic()
        self._raise_if_stalled()

    def stop(self) -> None:
        """Stop watching. Leaving a ``with`` block calls this.

        Raises:
            TimeoutError: A step was late, and the exception had not been delivered yet.
        """
        report, self._report = self._report, None
        self._stopping.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        self._thread = None
        if self._outer_handler is not None:
            # The default action would end the process if a signal were still on its way.
            outer, self._outer_handler = self._outer_handler, None
            signal.signal(_SIGNAL, signal.SIG_IGN if outer == signal.SIG_DFL else outer)
        if report:
            raise TimeoutError(report)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _raise_if_stalled(self) -> None:
        if report := self._report:
            self._report = None
            raise TimeoutError(report)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self._raise_if_stalled()
        if callable(self._outer_handler):
            self._outer_handler(number, frame)

    def _watch(self) -> None:
        reported = None
        pause = min(self.timeout_s / 10, 1)
        while True:
            # C code that holds the GIL stops this thread too. faulthandler's timer needs no GIL.
            with suppress(OSError, ValueError):
                faulthandler.dump_traceback_later(self.timeout_s + 1 + pause, file=2)
            if self._stopping.wait(pause):
                break
            if (last := self._last_step) != reported and monotonic() - last > self.timeout_s:
                reported = last
                self._fire()
        faulthandler.cancel_dump_traceback_later()

    def _fire(self) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        report = f"Rank {get_rank()} reported no step for {self.timeout_s:g} s. Its threads were here:\n"
        for ident, frames in thread_stacks().items():
            if ident != threading.get_ident():
                stack = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in reversed(frames))
                report += f"\n{names.get(ident, ident)}:\n{''.join(stack.format())}"
        if self._on_timeout is not None:
            self._on_timeout(report)
            return
        print(report, file=sys.stderr, flush=True)
        self._report = report
        if self._outer_handler is not None and not self._stopping.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
