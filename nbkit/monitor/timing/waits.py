"""Telling a section's own work from its waiting for other ranks."""

import statistics
import time
from typing import NamedTuple

from nbkit._torch.recorder import Collective, CollectiveLog
from nbkit.distributed import all_gather, get_rank, is_initialized


class SectionSpan(NamedTuple):
    """The start and end of one run of a section, by the wall clock."""

    section: str
    start_ns: int
    end_ns: int
    had_collective: bool


def find_waits(
    log: CollectiveLog, steps: list[list[SectionSpan]], hosts: list[str]
) -> tuple[list[tuple[int, int]], list[tuple[float, float]]]:
    """Return this rank's waits in collectives, and the times for which some rank's record is missing.

    A wait lasts from this rank's start of a collective until the last peer's. Every rank must call this.
    """
    now = time.time_ns()  # all ranks have just left a collective, so this is one moment on every clock
    if not is_initialized() or len(hosts) == 1:
        return [], []
    log.read()
    since = min(span.start_ns for span in steps[0]) - 10**9 if steps else now
    recent = {collective: start for collective, start in log.starts.items() if start >= since}
    everyone = all_gather((now, recent, log.gaps))
    host_clock = {host: clock for host, (clock, _, _) in zip(hosts, everyone, strict=True)}
    last_start: dict[Collective, int] = {}
    gaps: list[tuple[float, float]] = []
    for host, (_, starts, their_gaps) in zip(hosts, everyone, strict=True):
        shift = host_clock[hosts[get_rank()]] - host_clock[host]
        gaps += [(start + shift, end + shift) for start, end in their_gaps]
        for collective, start in starts.items():
            last_start[collective] = max(start + shift, last_start.get(collective, 0))
    waits: list[tuple[int, int]] = []
    for start, end in sorted((start, last_start[collective]) for collective, start in recent.items()):
        if waits and start <= waits[-1][1]:
            waits[-1] = (waits[-1][0], max(end, waits[-1][1]))
        elif end > start:
            waits.append((start, end))
    return waits, gaps


def busy_seconds(
    steps: list[list[SectionSpan]], waits: list[tuple[int, int]], gaps: list[tuple[float, float]]
) -> dict[str, float | None]:
    """Return each section's median time without waiting, or None if its waiting is known in no step."""
    per_step: dict[str, list[float]] = {}
    for spans in steps:
        busy: dict[str, float] = {}
        # Without a record of its collectives, a section's work cannot be told from its waiting.
        unknown = {
            section
            for section, start, end, had_collective in spans
            if had_collective and any(start < until and since < end for since, until in gaps)
        }
        for section, start, end, _ in spans:
            per_step.setdefault(section, [])
            if section not in unknown:
                waited = sum(max(min(end, until) - max(start, since), 0) for since, until in waits)
                busy[section] = busy.get(section, 0.0) + max(end - start - waited, 0) / 1e9
        for section, seconds in busy.items():
            per_step[section].append(seconds)
    return {section: statistics.median(values) if values else None for section, values in per_step.items()}
