"""Finding the rank that holds the others up."""

import contextlib
import math
import socket
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch.distributed as dist

from nbkit._torch.backends import collectives_so_far
from nbkit._torch.recorder import CollectiveLog
from nbkit.display import Block, Cell, Layout, Line, Live, Table, View, format_duration, get_sink
from nbkit.display.sinks import StreamSink
from nbkit.distributed import all_gather, get_rank, is_initialized
from nbkit.monitor.timing.timers import check_section, wait_for_device
from nbkit.monitor.timing.waits import SectionSpan, busy_seconds, find_waits

_STEPS_KEPT = 20
_REPORTS_KEPT = 20
_LINES_SHOWN = 8
_RECORD_LOST = "Torch's flight recorder lost collectives. Start the ranks with a larger TORCH_FR_BUFFER_SIZE."


class Streak:
    """Counts truthy values in a row.

    Args:
        length: How many in a row make a streak.
        callback: Called without arguments, once for each streak, when it reaches that length.

    Raises:
        ValueError: ``length`` is less than 1.

    Examples:
        >>> streak = Streak(2)
        >>> [streak.update(value) for value in ([3], 0, "slow", 1.5, True)]
        [False, False, False, True, True]
    """

    def __init__(self, length: int, callback: Callable[[], object] | None = None) -> None:
        if length < 1:
            raise ValueError(f"A streak of {length!r} is not possible. Pass 1 or more.")
        self.length = length
        self.count = 0
        self._callback = callback

    def update(self, value: object) -> bool:
        """Take the next value.

        Args:
            value: A truthy value adds to the streak, and a falsy one ends it.

        Returns:
            Whether the streak has reached its length.
        """
        self.count = self.count + 1 if value else 0
        if self.count == self.length and self._callback is not None:
            self._callback()
        return self.count >= self.length

    def reset(self) -> None:
        """Count from zero again."""
        self.count = 0


class Straggler(NamedTuple):
    """A slow rank, and the section where it loses most. ``against`` is ``"peers"`` or ``"past"``."""

    rank: int
    host: str
    section: str
    seconds: float
    expected_s: float
    against: str

    def __str__(self) -> str:
        others = "on its peers" if self.against == "peers" else "earlier"
        return (
            f"rank {self.rank} on {self.host} is slow in {self.section}: "
            f"{format_duration(self.seconds)} against {format_duration(self.expected_s)} {others}"
        )


@dataclass(repr=False)
class StragglerReport(Layout):
    """One comparison of the ranks, the same on every rank. It is truthy if a rank is slow.

    ``seconds`` holds each section's median time per step by rank, without waiting in collectives.
    ``unmeasured`` names the sections that are left out because the record of that waiting was incomplete.
    """

    step: int
    seconds: dict[str, dict[int, float]]
    stragglers: list[Straggler]
    unmeasured: list[str] = field(default_factory=list)

    @property
    def slow_ranks(self) -> list[int]:
        return sorted(straggler.rank for straggler in self.stragglers)

    def __bool__(self) -> bool:
        return bool(self.stragglers)

    def blocks(self) -> Sequence[Block]:
        rows: list[list[str | Cell]] = []
        for section, by_rank in self.seconds.items():
            slowest = max(by_rank, key=by_rank.__getitem__)
            named = any(straggler.section == section for straggler in self.stragglers)
            worst = Cell(format_duration(by_rank[slowest]), "alert" if named else "plain")
            typical = format_duration(statistics.median_low(by_rank.values()))
            rows.append([section, typical, worst, Cell(f"rank {slowest}", "muted")])
        verdict = [Cell(str(straggler), "alert") for straggler in self.stragglers[:_LINES_SHOWN]]
        if len(self.stragglers) > _LINES_SHOWN:
            verdict.append(Cell(f"and {len(self.stragglers) - _LINES_SHOWN} more ranks", "alert"))
        rows += [[section, "", Cell("not measured", "alert"), ""] for section in self.unmeasured]
        table = Table(["section", "typical", "slowest", "on"], rows, "<>><")
        scope = " in the measured sections" if self.unmeasured else ""
        all_clear = Cell(f"No slow rank{scope} at step {self.step:,}", "strong")
        advice = [Line(Cell(_RECORD_LOST, "muted"))] if self.unmeasured else []
        return [*map(Line, verdict or [all_clear]), table, *advice]

    @classmethod
    def merge(cls, by_rank: Mapping[int, Self]) -> View:
        return max(by_rank.values(), key=lambda report: report.step)


class StragglerError(RuntimeError):
    """A rank stayed slow. Every rank raises it at the same step, so none is left in a collective.

    Args:
        message: Says which rank is slow, and in what.
        report: The report that raised it, which is kept as ``report``.
    """

    def __init__(self, message: str, report: StragglerReport | None = None) -> None:
        super().__init__(message)
        self.report = report


class StragglerDetector:
    """Compares the time that ranks spend in named sections, with each other and with their own past.

    Args:
        every: Steps between reports. A report is a collective, so all ranks must call ``step`` alike.
        threshold: A slow section takes at least this many times as long as expected.
        min_seconds: A slow section also takes at least this much longer than expected.
        patience: Slow reports in a row before ``on_slow`` is called or the error is raised.
        on_slow: Called on every rank with the report, once for each streak.
        raises: Raise ``StragglerError`` on every rank.
        sync: Wait for the GPU at the edges of sections, in the 20 steps before each report.
        quiet: Do not display the reports.

    Raises:
        ValueError: ``every`` or ``patience`` is less than 1, or ``threshold`` is not above 1.
    """

    def __init__(
        self,
        *,
        every: int = 100,
        threshold: float = 1.5,
        min_seconds: float = 0.005,
        patience: int = 3,
        on_slow: Callable[[StragglerReport], object] | None = None,
        raises: bool = False,
        sync: bool = True,
        quiet: bool = False,
    ) -> None:
        if every < 1 or patience < 1:
            raise ValueError(f"every={every!r} and patience={patience!r} are counts. Pass 1 or more.")
        if not threshold > 1:
            raise ValueError(f"threshold={threshold!r} is a ratio of times. Pass more than 1, such as 1.5.")
        self._every, self._threshold, self._min_seconds = every, threshold, min_seconds
        self._patience, self._on_slow, self._raises = patience, on_slow, raises
        self._sync, self._quiet = sync, quiet
        self._step = 0
        self._names: set[str] = set()
        self._spans: deque[SectionSpan] = deque(maxlen=10_000)
        self._steps: deque[list[SectionSpan]] = deque(maxlen=_STEPS_KEPT)
        self._past: dict[tuple[str, int], deque[float]] = {}
        self._streaks: dict[int, Streak] = {}
        self._log = CollectiveLog()
        self._open_sections = 0
        self._saw_collective = False
        self._said_unmeasured: set[str] = set()
        #: The latest report, or None before the first.
        self.last_report: StragglerReport | None = None

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time a block. It also works as a decorator.

        Args:
            name: The section's name. Use the same few names in every step and on every rank.

        Returns:
            A context manager for the block.
        """
        if name not in self._names:
            check_section(name, len(self._names))
            self._names.add(name)
        reported = self._every - self._step % self._every <= _STEPS_KEPT
        sync = self._sync and reported
        if sync:
            wait_for_device()
        collectives = collectives_so_far()
        self._keep_up(collectives, reported)
        self._open_sections += 1
        start = time.time_ns()
        try:
            yield
        finally:
            self._open_sections -= 1
        if sync:
            wait_for_device()
        end, after = time.time_ns(), collectives_so_far()
        self._spans.append(SectionSpan(name, start, end, after != collectives))
        self._saw_collective |= after != collectives
        self._keep_up(after, reported)

    def _keep_up(self, collectives: int, reported: bool) -> None:
        if not self._open_sections:  # inside a section, reading the recorder would count as the user's work
            self._log.keep_up(collectives, wanted=reported and self._saw_collective)

    def step(self) -> StragglerReport | None:
        """Mark the end of a step. All ranks must call it equally often.

        Returns:
            A report once in ``every`` steps, and otherwise None.
        """
        self._step += 1
        self._close_step()
        return None if self._step % self._every else self.report()

    def report(self) -> StragglerReport:
        """Compare the latest steps now. Every rank must call it.

        Returns:
            The report, whose ``stragglers`` lists each slow rank and section.
        """
        self._close_step()
        steps = list(self._steps)
        self._steps.clear()
        # Reading torch's record of collectives is slow, so it is left unread if no section can have waited.
        may_have_waited = any(span.had_collective for spans in steps for span in spans) or (
            is_initialized() and dist.get_pg_count() > 1
        )
        answers = all_gather((socket.gethostname(), may_have_waited))
        hosts = [host for host, _ in answers]
        waits, gaps = (
            find_waits(self._log, steps, hosts) if any(waited for _, waited in answers) else ([], [])
        )
        self._log.clear()
        everyone = all_gather(busy_seconds(steps, waits, gaps))
        # Comparing only the ranks that were measured could leave out the slow one.
        unmeasured = sorted({section for own in everyone for section, value in own.items() if value is None})
        seconds: dict[str, dict[int, float]] = {}
        for rank, sections in enumerate(everyone):
            for section, value in sections.items():
                if value is not None and section not in unmeasured:
                    seconds.setdefault(section, {})[rank] = value
        stragglers = self._judge(seconds, hosts)
        report = self.last_report = StragglerReport(self._step, seconds, stragglers, unmeasured)
        self._display(report)
        self._act(report, len(hosts))
        return report

    def _close_step(self) -> None:
        if self._spans:
            self._steps.append(list(self._spans))
            self._spans.clear()

    def _judge(self, seconds: dict[str, dict[int, float]], hosts: list[str]) -> list[Straggler]:
        """Return the slow ranks, each with the section in which it loses most time."""
        found = []
        for section, by_rank in seconds.items():
            typical = statistics.median_low(by_rank.values())
            for rank, value in by_rank.items():
                past = self._past.setdefault((section, rank), deque(maxlen=_REPORTS_KEPT))
                earlier = statistics.median_low(past) if past else math.inf
                for against, expected in (("peers", typical), ("past", earlier)):
                    if value > max(expected * self._threshold, expected + self._min_seconds):
                        found.append(Straggler(rank, hosts[rank], section, value, expected, against))
                        break
                else:
                    past.append(value)  # a slow spell must not become the rank's normal
        # Ranks that are slower than their peers come first. One that is only slower than its own past may
        # just be sharing a link with them.
        suspects = [straggler for straggler in found if straggler.against == "peers"] or found
        worst: dict[int, Straggler] = {}
        for straggler in sorted(suspects, key=lambda one: one.expected_s - one.seconds):
            worst.setdefault(straggler.rank, straggler)
        return list(worst.values())

    def _display(self, report: StragglerReport) -> None:
        in_script = isinstance(get_sink(), StreamSink)
        has_news = bool(report) or not self._said_unmeasured.issuperset(report.unmeasured)
        self._said_unmeasured.update(report.unmeasured)
        if self._quiet or (in_script and (get_rank() != 0 or not has_news)):
            return
        live = Live("stragglers", lambda: report)
        if in_script:
            live.finish()
        else:
            live.refresh()

    def _act(self, report: StragglerReport, size: int) -> None:
        slow = set(report.slow_ranks)
        streaks = [self._streaks.setdefault(rank, Streak(self._patience)) for rank in range(size)]
        lasting = {rank for rank, streak in enumerate(streaks) if streak.update(rank in slow)}
        if self._on_slow and any(streak.count == self._patience for streak in streaks):
            self._on_slow(report)
        if self._raises and lasting:
            named = [str(one) for one in report.stragglers if one.rank in lasting][:_LINES_SHOWN]
            raise StragglerError(
                f"For {self._patience} report(s) in a row, {'; '.join(named)}. "
                "Check that host's load, storage and GPU clocks.",
                report,
            )
