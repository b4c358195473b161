"""``profile()``, and the view that it leaves."""

import contextlib
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from nbkit._torch.kineto import Kineto
from nbkit.display import Block, Cell, Layout, Table, bar, format_duration, rank_label, show
from nbkit.display.live import show_merged
from nbkit.display.table import Sentence, shortened
from nbkit.distributed import all_gather, barrier, get_rank, get_world_size
from nbkit.distributed.collectives import group_size
from nbkit.distributed.identity import is_supervised
from nbkit.distributed.rendezvous import all_are_here
from nbkit.distributed.uninterruptible import uninterruptible
from nbkit.monitor.timing.profiling.breakdown import NOTABLE, Breakdown, Operation, RankTime
from nbkit.monitor.timing.profiling.chrome_trace import write_trace
from nbkit.monitor.timing.profiling.rank_timeline import RankTimeline, build_timeline
from nbkit.monitor.timing.profiling.recorder import Recorder
from nbkit.monitor.timing.profiling.timeline_chart import TimelineChart
from nbkit.storage import PathLike

_RANKS_SHOWN, _OPERATIONS_SHOWN = 16, 8


def profile() -> "Profile":
    """Profile a block on all ranks, and display where their time went and who held up whom.

    All ranks should enter it together. Of a long block, the operations are sampled.

    Returns:
        A context manager, which gives the ``Profile``. That has its figures once the block has ended.

    Examples:
        >>> import torch
        >>> with profile() as result:
        ...     _ = torch.linalg.svd(torch.rand(300, 300))
        Nothing waits long for data: ...
        >>> "linalg_svd" in [operation.name for operation in result.operations]
        True
    """
    return Profile()


class Profile(Layout):
    """Where the ranks' time went. ``monitor.profile()`` and ``%%ranks --profile`` make one."""

    def __init__(self, timelines: Iterable[RankTimeline] = ()) -> None:
        self._timelines = sorted(timelines, key=lambda timeline: timeline.rank)

    @property
    def finding(self) -> str:
        """The sentence that heads the view."""
        return self._breakdown.finding()[0]

    @property
    def seconds(self) -> float:
        """How long the block took."""
        return self._breakdown.clock.seconds

    @property
    def ranks(self) -> list[RankTime]:
        """Each ``rank``'s seconds of ``compute``, ``communication``, ``waiting``, ``data`` and ``idle``."""
        return self._breakdown.ranks

    @property
    def operations(self) -> list[Operation]:
        """The costliest first, each with its ``name``, ``seconds`` on its slowest ``rank``, and ``place``."""
        return self._breakdown.operations

    def export(self, path: PathLike) -> None:
        """Write all ranks' events as one trace, in the format that Perfetto opens.

        Args:
            path: A local path or an fsspec URL. If it ends in ``.gz``, the file is compressed.
        """
        write_trace(self._breakdown, self.finding, path)

    def __enter__(self) -> Self:
        _check_alone()
        self._together = all_are_here("profile")
        self._recording = record_timeline(together=self._together)
        self._timelines = self._recording.__enter__()
        vars(self).pop("_breakdown", None)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        vars(self).pop("_recording").__exit__(kind, *details)
        if kind is None:  # after an error, the peers may be anywhere
            if is_supervised():
                show_merged("profile", Profile(self._timelines))
            if self._together:
                self._timelines = all_gather(self._timelines[0])
            if not is_supervised() and self._timelines[0].rank == get_rank():
                show(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Profile, (self._timelines,)

    @classmethod
    def merge(cls, by_rank: Mapping[int, Self]) -> "Profile":
        """Combine the profiles that ranks have made of one block.

        Args:
            by_rank: Each rank's profile.

        Returns:
            One profile of them all.
        """
        return cls(
            {timeline.rank: timeline for each in by_rank.values() for timeline in each._timelines}.values()
        )

    @cached_property
    def _breakdown(self) -> Breakdown:
        if not self._timelines:
            raise RuntimeError("This profile has no figures yet. Read it after `with profile() as p:` ends.")
        return Breakdown(self._timelines)

    def blocks(self) -> Sequence[Block]:
        if not self._timelines:
            return [Sentence("Nothing is profiled yet. Use it as `with profile():`.")]
        finding, is_wrong = self._breakdown.finding()
        # Of many ranks, those that wait least and most: the causes and their victims.
        by_waiting = sorted(self.ranks, key=lambda times: times.waiting)
        shown = sorted({*by_waiting[: _RANKS_SHOWN // 2], *by_waiting[-_RANKS_SHOWN // 2 :]})
        columns = ["", "compute", "communication", "waiting for a rank", "waiting for data", "idle"]
        return [
            Sentence(finding, "alert" if is_wrong else "strong"),
            Sentence(self._coverage(len(shown))),
            TimelineChart(self._breakdown, [times.rank for times in shown]),
            Table(columns, map(self._rank_row, shown), "<>>>>>"),
            *self._costliest(),
        ]

    def _coverage(self, shown: int) -> str:
        clock, timelines = self._breakdown.clock, self._timelines
        text = f"{format_duration(clock.seconds)} on {rank_label(timeline.rank for timeline in timelines)}"
        text += ", as the GPU spent it." if timelines[0].on_gpu else ", as the CPU spent it."
        if any(timeline.stretches != [(timeline.start, timeline.end)] for timeline in timelines):
            count = len(clock.stretches)
            text += (
                f" Sampled: each line's time is measured throughout, and its operations are estimated from "
                f"{format_duration(clock.recorded_s)} in {count} stretch{'es' * (count > 1)}."
            )
        if absent := set(range(timelines[0].world_size)) - {timeline.rank for timeline in timelines}:
            text += (
                f" There is no timeline of {rank_label(absent)}, so waiting there counts as communication."
            )
        if shown < len(timelines):
            text += f" Shown: the {shown} that wait least and most."
        return text

    def _rank_row(self, times: RankTime) -> list[str | Cell]:
        shares = [seconds / self.seconds for seconds in times[1:]]
        cells = [
            Cell(f"{share:.0%}", "alert" if column in (2, 3) and share >= NOTABLE else "plain")
            for column, share in enumerate(shares)
        ]
        return [Cell(f"rank {times.rank}", "muted"), *cells]

    def _costliest(self) -> list[Block]:
        rows: list[list[str | Cell]] = [
            [
                shortened(each.name, 24),
                format_duration(each.seconds),
                bar(each.seconds / self.seconds, pixels=50),
                f"rank {each.rank}" if len(self._timelines) > 1 else "",
                format_duration(each.mean_seconds) if len(self._timelines) > 1 else "",
                Cell(shortened(each.place, 26) + " +" * each.elsewhere, "muted"),
            ]
            for each in self.operations[:_OPERATIONS_SHOWN]
        ]
        notes = ["+ also on other lines."] * any(each.elsewhere for each in self.operations[: len(rows)])
        if more := len(self.operations) - len(rows):
            notes.append(f"{more} cheaper operations are in .operations.")
        return [
            Table(["operation", "time", "", "on", "mean", "where"], rows, "<><<><"),
            Sentence(" ".join(notes)),
        ]


@contextlib.contextmanager
def record_timeline(*, together: bool) -> Iterator[list[RankTimeline]]:
    """Record a block. The list then holds this rank's timeline, which is displayed if the block raised.

    ``together`` says that all ranks do so, and may make a collective to start at once and compare clocks.
    """
    _check_alone()
    timelines: list[RankTimeline] = []
    recorder = Recorder(shift := _clock_shift() if together else 0)
    recorder.start(barrier if together else bool)
    failed = True
    try:
        yield timelines
        failed = False
    finally:
        # The block's own error matters more. And reading takes a second, in which a stop is sent again.
        with contextlib.suppress(*[Exception, KeyboardInterrupt] * failed), uninterruptible():
            timelines.append(build_timeline(recorder.stop(), get_rank(), get_world_size(), shift))
            if failed:
                show_merged("profile", Profile(timelines))


def _check_alone() -> None:
    if Kineto.is_running():
        raise RuntimeError(
            "A profiler is running already, and torch allows only one. Use just one of %%ranks --profile, "
            "monitor.profile() and torch.profiler, or stop the one that was started."
        )


def _clock_shift() -> int:
    """What leads from this host's clock to rank 0's. All ranks leave a barrier at nearly one moment."""
    if group_size() == 1:
        return 0
    moments = []
    for _ in range(5):
        barrier()
        moments.append(time.time_ns())
    everyone = all_gather((socket.gethostname(), moments))
    ours = next(theirs for host, theirs in everyone if host == socket.gethostname())
    return sorted(first - own for first, own in zip(everyone[0][1], ours, strict=True))[len(ours) // 2]
