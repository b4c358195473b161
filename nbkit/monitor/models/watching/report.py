"""The view that ``watch_layers`` shows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from nbkit.display import Block, Cell, Layout, Table, rank_label, sparkline
from nbkit.display.table import Sentence, shortened
from nbkit.monitor.models.watching.nonfinite import BACKWARD, FORWARD, UNKNOWN, NonFinite
from nbkit.monitor.models.watching.step_stats import StepStats, figures

_PHASES = (FORWARD, BACKWARD, UNKNOWN)
_ROWS_SHOWN = 24
_MOSTLY_DEAD = 0.9


class Figures(NamedTuple):
    """One layer's figures in one step. None is a figure that the layer does not have."""

    step: int
    activation: float | None
    gradient: float | None
    update: float | None
    dead: float | None


class LayerRow(NamedTuple):
    """A layer's latest figures, and in ``history`` those of all the steps that were kept."""

    name: str
    kind: str
    activation: float | None
    gradient: float | None
    update: float | None
    dead: float | None
    history: list[Figures]


class RankLayerStats(NamedTuple):
    """Everything that one rank has measured of the layers."""

    rank: int
    world_size: int
    layers: list[tuple[str, str]]
    step_stats: list[StepStats]
    steps: int
    every: int
    nonfinite: NonFinite | None
    remarks: tuple[str, ...]


@dataclass(repr=False)
class LayerReport(Layout):
    """Some ranks' layer statistics, combined into one finding and one table."""

    notes: list[RankLayerStats]

    @classmethod
    def merge(cls, by_rank: Mapping[int, Self]) -> "LayerReport":
        notes = {each.rank: each for report in by_rank.values() for each in report.notes}
        return cls([notes[rank] for rank in sorted(notes)])

    @cached_property
    def rows(self) -> list[LayerRow]:
        # The stages of a pipeline have different layers.
        alike: dict[tuple[tuple[str, str], ...], list[RankLayerStats]] = defaultdict(list)
        for own in self.notes:
            alike[tuple(own.layers)].append(own)
        rows = []
        for layers, peers in alike.items():
            by_step = defaultdict(list)
            for stats in (stats for own in peers for stats in own.step_stats):
                by_step[stats.step].append(stats)
            whole = {
                step: figures(parts).tolist() for step, parts in by_step.items() if len(parts) == len(peers)
            }
            for index, (name, kind) in enumerate(layers):
                history = [
                    Figures(step, *(None if value < 0 else value for value in table[index]))
                    for step, table in whole.items()
                    if any(value != -1 for value in table[index])
                ]
                if history:
                    columns = list(zip(*history, strict=True))[1:]
                    latest = [
                        next((v for v in reversed(column) if v is not None), None) for column in columns
                    ]
                    rows.append(LayerRow(name, kind, latest[0], latest[1], latest[2], latest[3], history))
        return rows

    @cached_property
    def _firsts(self) -> list[NonFinite]:
        """The earliest NaN or inf, once for each rank where it arose. Later ones only followed from it."""
        found = [own.nonfinite for own in self.notes if own.nonfinite]
        found.sort(key=lambda each: (each.step, _PHASES.index(each.phase), each.order))
        return [each for each in found if each[1:-1] == found[0][1:-1]]

    @property
    def nonfinite(self) -> NonFinite | None:
        return self._firsts[0] if self._firsts else None

    @property
    def finding(self) -> str:
        if first := self.nonfinite:
            who = rank_label(each.rank for each in self._firsts)
            return f"The first {first.value} arose on {who} at step {first.step}, {first.where}."
        if not (steps := max(own.steps for own in self.notes)):
            return "No pass of the model has been seen."
        calm = f"No NaN or inf in {steps:,} step{'s' * (steps != 1)}"
        if dead := self._most_dead():
            return f"{calm}, but {dead.dead:.0%} of the units of layer {dead.name} ({dead.kind}) are dead."
        return f"{calm}."

    def _most_dead(self) -> LayerRow | None:
        dead = [row for row in self.rows if (row.dead or 0) >= _MOSTLY_DEAD]
        return max(dead, key=lambda row: row.dead or 0, default=None)

    def log_line(self) -> str:
        return self.finding

    def blocks(self) -> Sequence[Block]:
        is_wrong = self.nonfinite or self._most_dead()
        blocks: list[Block] = [Sentence(self.finding, "alert" if is_wrong else "strong")]
        if self.rows:
            shown = self._shown()
            columns = ["layer", "class", "activation", "gradient", "update/weight", "dead"]
            blocks += [Sentence(self._coverage(len(shown))), Table(columns, map(self._row, shown), "<<>>>>")]
        remarks = dict.fromkeys(remark for own in self.notes for remark in own.remarks)
        if self.rows and not self.nonfinite:
            blocks.append(
                Sentence("Checked: layers' outputs, gradients, and each loss that had a backward pass.")
            )
        return [*blocks, *map(Sentence, remarks)]

    def _shown(self) -> list[LayerRow]:
        """Choose the rows to show: a NaN's source, those with an extreme figure, and evenly spaced ones."""
        rows = self.rows
        chosen = {index for index, row in enumerate(rows) if self._is_source(row)}
        for column in zip(*(row[2:6] for row in rows), strict=True):
            if known := [(v, index) for index, v in enumerate(column) if v is not None and math.isfinite(v)]:
                chosen |= {min(known)[1], max(known)[1]}
        others = [index for index in range(len(rows)) if index not in chosen]
        room = min(max(_ROWS_SHOWN - len(chosen), 0), len(others))
        chosen |= {others[round(each)] for each in np.linspace(0, len(others) - 1, room)}
        return [rows[index] for index in sorted(chosen)]

    def _is_source(self, row: LayerRow) -> bool:
        return self.nonfinite is not None and self.nonfinite[2:4] == row[:2]

    def _coverage(self, shown: int) -> str:
        last, ranks = max(row.history[-1].step for row in self.rows), [own.rank for own in self.notes]
        text = f"Root mean squares at step {last:,}, and their course until then."
        if len(ranks) < self.notes[0].world_size:
            text += f" They cover only the samples and shards of {rank_label(ranks)}."
        elif len(ranks) > 1:
            text += f" They cover all {len(ranks)} ranks."
        if shown < len(self.rows):
            text += f" Shown: {shown} of {len(self.rows)} layers, the extremes among them. All are in .rows."
        return text

    def _row(self, row: LayerRow) -> list[str | Cell]:
        name = Cell(row.name or "(model)", "alert" if self._is_source(row) else "plain")
        # A name is never cut, since blocks differ only in its middle. On a narrow page it wraps.
        name = name._replace(
            markup=f'<span style="white-space:normal;overflow-wrap:anywhere">{name.html()}</span>'
        )
        courses = list(zip(*row.history, strict=True))[1:]
        cells = [
            _figure(latest, course, is_share=False) for latest, course in zip(row[2:5], courses, strict=False)
        ]
        return [
            name,
            Cell(shortened(row.kind, 14), "muted"),
            *cells,
            _figure(row.dead, courses[3], is_share=True),
        ]


def _figure(latest: float | None, course: Sequence[float | None], *, is_share: bool) -> Cell:
    if latest is None:
        return Cell("")
    is_wrong = not math.isfinite(latest) or (is_share and latest >= _MOSTLY_DEAD)
    plain = f"{latest:.0%}" if is_share and math.isfinite(latest) else f"{latest:.1e}" if latest else "0"
    number = Cell(plain, "alert" if is_wrong else "plain")
    known = [value for value in course if value is not None]
    if is_share:
        line = sparkline(known, chars=6, pixels=36, limits=(0, 1))
    else:
        # The scale is logarithmic and spans at least a factor of two, so that noise does not look like a
        # trend.
        logs = [math.log2(value) for value in known if 0 < value < math.inf]
        low, high = min(logs, default=0), max(logs, default=0)
        margin = max(1 - (high - low), 0) / 2
        line = sparkline(logs, chars=6, pixels=36, limits=(low - margin, high + margin))
    return Cell(f"{number.text} {line.text:<6}", number.tone, f"{number.html()} {line.html()}")
