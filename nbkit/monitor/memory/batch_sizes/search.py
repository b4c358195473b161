"""The search for the largest batch size: which size to try next, and the table of those tried."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nbkit.display import Block, Cell, Layout, Table, bar, format_bytes, format_number, rank_label
from nbkit.display.table import Sentence
from nbkit.monitor.memory.batch_sizes.trial import Measurement


@dataclass(repr=False)
class Search(Layout):
    """The state and the view of a search, which doubles the size until one fails, and then bisects."""

    start: int
    limit: int
    measured: dict[int, list[Measurement]] = field(default_factory=dict)
    """Each rank's measurement, for each size that ran to its end."""
    failed: dict[int, str] = field(default_factory=dict)
    """For each size that does not fit, the reason in words."""
    was_stopped: bool = False

    @property
    def best(self) -> int:
        """The largest size that has fitted, or 0."""
        return max(self.measured.keys() - self.failed.keys(), default=0)

    def next_size(self) -> int | None:
        """Return the size to try next, or None once the search is over.

        >>> Search(3, 10).next_size(), Search(3, 10, {6: []}).next_size()
        (3, 10)
        """
        size = (
            (self.best + min(self.failed)) // 2
            if self.failed
            else min(2 * self.best or self.start, self.limit)
        )
        return size if size > self.best else None

    def note_run(self, size: int, by_rank: list[Measurement]) -> None:
        self.measured[size] = by_rank
        if unsafe := [rank for rank, each in enumerate(by_rank) if not each.is_safe]:
            self.failed[size] = f"nearly fills the memory on {rank_label(unsafe)}"

    def note_failure(self, size: int, ranks: Sequence[int]) -> None:
        self.failed[size] = f"runs out of memory on {rank_label(ranks)}"

    @property
    def finding(self) -> str:
        if size := self.next_size():
            so_far = f", and {self.best:,} fits" if self.best else ""
            doing = "The search ended early, at" if self.was_stopped else "Trying"
            return f"{doing} a batch of {size:,}{so_far}."
        if not self.failed:
            return f"A batch of {self.best:,}, the limit, fits on every rank."
        if not self.best:
            return f"Even a batch of 1 {self.failed[1]}."
        beyond = f"{self.best + 1:,} {self.failed[self.best + 1]}"
        return f"The largest batch that fits on every rank is {self.best:,}: {beyond}."

    def log_line(self) -> str:
        return self.finding

    def blocks(self) -> Sequence[Block]:
        blocks: list[Block] = [Sentence(self.finding, "strong")]
        if sizes := sorted({*self.measured, *self.failed}):
            columns = ["batch", "samples/s", "", "peak", "on", ""]
            blocks.append(Table(columns, map(self._row, sizes), ">><><<"))
        if self.measured:
            memory = "GPU memory" if self.measured[min(self.measured)][0].on_gpu else "resident memory"
            note = f"For one rank: the slowest one's speed in one step, and the fullest one's {memory}."
            blocks.append(Sentence(note))
        return blocks

    def _speed(self, size: int) -> float:
        return size / max(1e-9, *(each.seconds for each in self.measured[size]))

    def _row(self, size: int) -> list[str | Cell]:
        label = Cell(f"{size:,}", "strong" if size == self.best else "plain")
        verdict = Cell(self.failed.get(size, ""), "alert")
        if size not in self.measured:
            return [label, "", "", "", "", verdict]
        peaks, speed = [each.peak_bytes for each in self.measured[size]], self._speed(size)
        share = bar(speed / max(map(self._speed, self.measured)), pixels=60)
        fullest = Cell(f"rank {peaks.index(max(peaks))}" * (len(peaks) > 1), "muted")
        return [label, format_number(speed), share, format_bytes(max(peaks)), fullest, verdict]
