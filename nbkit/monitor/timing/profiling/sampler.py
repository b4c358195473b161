"""Looking at the profiled thread from the side, every few milliseconds for the whole of a block."""

import enum
import functools
import resource
import sys
import threading
import time
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nbkit._torch import c10d
from nbkit._torch.stacks import TORCH
from nbkit.distributed import is_initialized
from nbkit.distributed.thread_stacks import thread_stacks
from nbkit.distributed.user_code import is_ours, is_users, name_line

SAMPLE_S = 0.002
MOST_SAMPLES = 20_000
"""Beyond this many samples between stretches, every second one is dropped, and later ones are spaced out."""
_LONG_NS = 20_000_000
_LEAST_CPU_SHARE = 0.1
_DATA = TORCH + "utils/data/"
_COMMUNICATING = (TORCH + "distributed/", TORCH + "autograd/")  # DDP waits at the end of the backward pass


class ThreadState(enum.IntFlag):
    """What can be told of a thread without the profiler."""

    STALLED = 1
    """It has used next to no CPU time since the last look."""
    IN_PYTHON = 2
    """It kept the GIL until it was made to give it up, which torch's operations do not."""
    MAY_COMMUNICATE = 4
    """Its innermost frame is in code that can wait for a collective."""
    LASTING = 8
    """It stays on this line, stalled or not, for 20 ms or more."""


class StackSample(NamedTuple):
    """Where the profiled thread was at one moment."""

    time: int
    place: str
    """The user's innermost line."""
    loading: bool
    groups: tuple[str, ...]
    """The process groups in which something has been issued since the last sample."""
    state: int = 0
    """The flags of ``ThreadState``."""
    issued: Mapping[str, int] = types.MappingProxyType({})
    """By process group, how many operations the rank has issued so far."""


class Sampler:
    """Takes samples of one thread. ``shift`` leads to the common clock, on which all ranks thin out alike."""

    def __init__(self, thread: threading.Thread, shift: int) -> None:
        self._ident, self._shift = thread.ident or 0, shift
        self._cpu_ns: Callable[[], int] = time.process_time_ns
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_ns = functools.partial(time.clock_gettime_ns, time.pthread_getcpuclockid(self._ident))
        self._places: dict[tuple[str, int], str] = {}
        self._within: list[StackSample] = []  # the stretches, which keep all their samples
        self._between: list[StackSample] = []
        self._spacing_ns = round(SAMPLE_S * 1e9) // 2
        self.issued: Mapping[str, int] = {}
        self.restart()

    def restart(self) -> None:
        """Begin the block."""
        self._groups_used()
        self._first = StackSample(time.time_ns(), "", False, (), 0, self.issued)
        self._time, self._cpu, self._sleeps = self._first.time, self._cpu_ns(), 0
        self._visit: tuple[object, int] = None, 0  # what the thread has been doing, and since when

    def samples(self, end: int) -> list[StackSample]:
        """Return all samples in order, with one at each end of the block."""
        last = StackSample(end, "", False, self._groups_used(), 0, self.issued)
        return [self._first, *sorted(self._within + self._between, key=lambda each: each.time), last]

    def look(self, *, is_recording: bool) -> None:
        """Take one sample."""
        frames, now, cpu = thread_stacks(self._ident).get(self._ident, []), time.time_ns(), self._cpu_ns()
        # To take the GIL by force, this thread sleeps twice more. A busy machine delays it without that.
        sleeps, self._sleeps = self._sleeps, _own_sleeps()
        has_fought = self._sleeps - sleeps not in (1, 2)
        state, innermost = 0, frames[0].f_code.co_filename if frames else ""
        if cpu - self._cpu < _LEAST_CPU_SHARE * (now - self._time):
            state |= ThreadState.STALLED
        elif has_fought and now - self._time >= (SAMPLE_S + sys.getswitchinterval()) * 1e9:
            state |= ThreadState.IN_PYTHON
        if innermost.startswith(_COMMUNICATING) or is_ours(innermost):
            state |= ThreadState.MAY_COMMUNICATE
        place, loading = self._where(frames)
        if self._visit[0] != (visit := (place, loading, state & ThreadState.STALLED)):
            self._visit = visit, now
        elif now - (since := self._visit[1]) >= _LONG_NS:
            state |= ThreadState.LASTING
            if self._time - since < _LONG_NS:
                self._mark_lasting(since)
        self._time, self._cpu = now, cpu
        sample = StackSample(now, place, loading, self._groups_used(), int(state), self.issued)
        (self._within.append if is_recording else self._keep_some)(sample)

    def _mark_lasting(self, since: int) -> None:
        for samples in (self._within, self._between):
            for index in reversed(range(len(samples))):
                if samples[index].time < since:
                    break
                samples[index] = samples[index]._replace(
                    state=samples[index].state | ThreadState.LASTING.value
                )

    def _keep_some(self, sample: StackSample) -> None:
        """Keep the first sample in each window of the common clock."""
        if not self._between or self._window(sample) != self._window(self._between[-1]):
            self._between.append(sample)
        if len(self._between) > MOST_SAMPLES:
            self._spacing_ns *= 2
            self._between = list({self._window(each): each for each in reversed(self._between)}.values())[
                ::-1
            ]

    def _window(self, sample: StackSample) -> int:
        return (sample.time + self._shift) // self._spacing_ns

    def _where(self, frames: list[types.FrameType]) -> tuple[str, bool]:
        """Return the user's innermost line, and whether a ``DataLoader`` is at work."""
        place, loading = "", False
        for frame in frames:
            filename = frame.f_code.co_filename
            loading |= filename.startswith(_DATA)
            if not place and is_users(filename) and _is_written_by_hand(filename):
                line = filename, frame.f_lineno or 0
                place = self._places.get(line) or self._places.setdefault(line, name_line(*line))
        return place, loading

    def _groups_used(self) -> tuple[str, ...]:
        groups = c10d.process_groups() if is_initialized() else {}
        before, now = self.issued, {name: c10d.operations_issued(group) for name, group in groups.items()}
        self.issued = before if now == before else now
        return tuple(name for name, count in now.items() if count != before.get(name, 0))


def _own_sleeps() -> int:
    """Return how often the calling thread has gone to sleep, or 0 where the system does not tell."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if hasattr(resource, "RUSAGE_THREAD") else 0


def _is_written_by_hand(filename: str) -> bool:
    return "torchinductor" not in filename and not filename.startswith("<eval_with_key")
