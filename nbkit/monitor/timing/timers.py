"""Timing a block, a function, or the sections of a training step."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import ParamSpec, Self, TypeVar

import torch

from nbkit.display import Block, Cell, Layout, Line, Table, View, bar, format_duration, show
from nbkit.display.live import show_merged

P = ParamSpec("P")
T = TypeVar("T")
SectionPath = tuple[str, ...]

MAX_SECTIONS = 1000


def wait_for_device() -> None:
    """Let queued GPU work finish. A process that has not used CUDA gets no context from this."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def check_section(name: object, known: int) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A section's name is a string, not {name!r}. Write section('forward').")
    if known >= MAX_SECTIONS:
        raise ValueError(
            f"{name!r} would be section number {known + 1}. Use the same few names in every step, "
            "without a step number in them."
        )


@contextlib.contextmanager
def profile_range(name: str) -> Iterator[None]:
    """Name a block or function in torch.profiler traces and, with a GPU, for Nsight (NVTX).

    Args:
        name: The range's name in the trace.

    Returns:
        A context manager, which also works as a decorator.

    Examples:
        >>> with profile_range("forward"):
        ...     _ = torch.ones(2) + 1
    """
    with torch.profiler.record_function(name):
        if not torch.cuda.is_available():
            yield
            return
        torch.cuda.nvtx.range_push(name)
        try:
            yield
        finally:
            torch.cuda.nvtx.range_pop()


class timer(Layout):
    """Time a block or a function. The result is ``seconds``.

    Args:
        name: With a name, the time is displayed. As a decorator, the default is the function's name.
        sync: Wait for the GPU before and after. Without that, only the launching of kernels is timed.
        quiet: Display nothing, even with a name.

    Raises:
        TypeError: It was used as a decorator without parentheses.

    Examples:
        >>> with timer("sum"):
        ...     _ = sum(range(1000))
        sum ...s
    """

    def __init__(self, name: str | None = None, *, sync: bool = False, quiet: bool = False) -> None:
        if callable(name):
            raise TypeError("timer needs parentheses as a decorator: write @timer().")
        self.name = name
        self._sync = sync
        self._quiet = quiet
        self._seconds = 0.0
        self._starts: list[float] = []

    @property
    def seconds(self) -> float:
        """The time of the last block or call, or so far if it is still running."""
        return perf_counter() - self._starts[-1] if self._starts else self._seconds

    def __enter__(self) -> Self:
        if self._sync:
            wait_for_device()
        self._starts.append(perf_counter())
        return self

    def __exit__(self, *_: object) -> None:
        if self._sync:
            wait_for_device()
        self._seconds = perf_counter() - self._starts.pop()
        if self.name and not self._quiet and not self._starts:
            show(self)

    def __call__(self, fn: Callable[P, T]) -> Callable[P, T]:
        self.name = self.name or getattr(fn, "__qualname__", repr(fn))

        @functools.wraps(fn)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return fn(*args, **kwargs)

        return timed

    def blocks(self) -> Sequence[Block]:
        return [Line(Cell(self.name or "", "strong"), format_duration(self.seconds))]


@dataclass
class Section:
    """The time spent in one named section, over all its calls."""

    calls: int = 0
    total_s: float = 0.0
    longest_s: float = 0.0


class StepTimer(Layout):
    """Times nested, named sections of a step, averaged over the steps since the last ``reset``.

    Args:
        sync: Wait for the GPU at each section's edges, so that kernels are charged to their section.

    Examples:
        >>> steps = StepTimer()
        >>> for _ in range(3):
        ...     with steps.section("forward"), steps.section("attention"):
        ...         pass
        ...     steps.step()
        >>> list(steps.averages), steps.steps
        (['forward', 'forward/attention'], 3)
    """

    def __init__(self, *, sync: bool = False) -> None:
        self._sync = sync
        self._path: SectionPath = ()
        self.reset()

    def reset(self) -> None:
        """Start the averages again, for example after warm-up."""
        self.steps = 0
        self._sections: dict[SectionPath, Section] = {}

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time a block, under whichever section is open. It also works as a decorator.

        Args:
            name: The section's name. Use the same few names in every step.

        Returns:
            A context manager for the block.
        """
        outer = self._path
        path = (*outer, name)
        if path not in self._sections:
            check_section(name, len(self._sections))
            self._sections[path] = Section()
        if self._sync:
            wait_for_device()
        self._path, start = path, perf_counter()
        try:
            yield
        finally:
            self._path = outer
            if self._sync:
                wait_for_device()
            elapsed = perf_counter() - start
            if section := self._sections.get(path):  # it is gone if reset() was called inside it
                section.calls += 1
                section.total_s += elapsed
                section.longest_s = max(section.longest_s, elapsed)

    def step(self) -> None:
        """Mark the end of a step. If it is never called, the busiest top section's calls count as steps."""
        self.steps += 1

    @property
    def averages(self) -> dict[str, float]:
        """Seconds per step in each section, by path, such as ``"forward/attention"``."""
        return {"/".join(path): seconds for path, seconds in self._report().per_step().items()}

    def show(self) -> None:
        """Display the table. Called on several ranks, it gives one table with their spread."""
        show_merged("steps", self._report())

    def blocks(self) -> Sequence[Block]:
        return self._report().blocks()

    def _report(self) -> "StepReport":
        sections = {path: Section(**vars(one)) for path, one in self._sections.items() if one.calls}
        calls = max((one.calls for path, one in sections.items() if len(path) == 1), default=0)
        return StepReport(self.steps or calls, sections)


@dataclass(repr=False)
class StepReport(Layout):
    """One rank's ``StepTimer`` at one moment."""

    steps: int
    sections: dict[SectionPath, Section]

    def per_step(self) -> dict[SectionPath, float]:
        return {path: one.total_s / max(self.steps, 1) for path, one in self.sections.items()}

    def blocks(self) -> Sequence[Block]:
        return StepTable({0: self}).blocks()

    @classmethod
    def merge(cls, by_rank: Mapping[int, Self]) -> View:
        return StepTable(by_rank)


class StepTable(Layout):
    """All ranks' reports as one table of the time per step in each section."""

    def __init__(self, reports: Mapping[int, StepReport]) -> None:
        self._reports = dict(sorted(reports.items()))

    def blocks(self) -> Sequence[Block]:
        times: dict[SectionPath, dict[int, float]] = {}
        for rank, report in self._reports.items():
            for path, seconds in report.per_step().items():
                times.setdefault(path, {})[rank] = seconds
        if not times:
            return [Line(Cell("No sections have been timed yet.", "muted"))]
        means = {path: sum(by_rank.values()) / len(self._reports) for path, by_rank in times.items()}
        whole = sum(mean for path, mean in means.items() if len(path) == 1)
        order = {path: index for index, path in enumerate(times)}
        rows: list[list[str | Cell]] = []
        for path in sorted(times, key=lambda p: [order.get(p[: i + 1], -1) for i in range(len(p))]):
            owners = [(self._reports[rank].steps, self._reports[rank].sections[path]) for rank in times[path]]
            calls = sum(one.calls for _, one in owners) / max(sum(steps for steps, _ in owners), 1)
            slowest = max(times[path], key=times[path].__getitem__)
            spread = f"{format_duration(times[path][slowest])} on rank {slowest}"
            share = means[path] / whole if whole else 0.0
            rows.append(
                [
                    "  " * (len(path) - 1) + path[-1],
                    Cell(format_duration(means[path]), "strong"),
                    bar(share),
                    f"{share:.0%}",
                    f"{calls:.3g}",
                    format_duration(max(one.longest_s for _, one in owners)),
                    Cell(spread if len(self._reports) > 1 else "", "muted"),
                ]
            )
        steps = max(report.steps for report in self._reports.values())
        columns = ["section", "per step", "share", "", "calls", "longest", "slowest"]
        heading = Line(Cell(f"{format_duration(whole)} per step", "strong"), f"over {steps:,} steps")
        return [heading, Table(columns, rows, "<><>>>>")]
