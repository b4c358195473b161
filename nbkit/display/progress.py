"""Lines of progress, for places where a live view cannot be redrawn: a log file, or a batch job's log."""

from collections.abc import Callable
from time import monotonic

LOG_INTERVAL_S = 10.0
_LONGEST_INTERVAL_S = 600.0


def _print(line: str) -> None:
    print(line, flush=True)


class ProgressLog:
    """Writes at most one line of progress in each interval, and never the same line twice in a row.

    Args:
        write: Takes each line, without a newline. By default the line is printed.
        first_at_once: Write the first line without waiting for an interval to pass.
        slows_down: Stretch the interval to a tenth of the log's age, up to ten minutes.
    """

    def __init__(
        self, write: Callable[[str], None] = _print, *, first_at_once: bool = False, slows_down: bool = False
    ) -> None:
        self._write, self._slows_down = write, slows_down
        self._began = monotonic()
        self._written_at = None if first_at_once else self._began
        self._last_line = ""

    @property
    def interval_s(self) -> float:
        """The least time between two lines that are not forced."""
        stretched = (monotonic() - self._began) / 10 if self._slows_down else 0.0
        return min(max(stretched, LOG_INTERVAL_S), _LONGEST_INTERVAL_S)

    def offer(self, make_line: Callable[[], str | None], *, force: bool = False) -> None:
        """Write ``make_line()`` if a line is due, or with ``force``. Otherwise the line is not even made."""
        is_due = force or self._written_at is None or monotonic() >= self._written_at + self.interval_s
        if is_due and (line := make_line()) and line != self._last_line:
            self._written_at, self._last_line = monotonic(), line
            self._write(line)
