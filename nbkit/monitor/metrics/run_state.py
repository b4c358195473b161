"""A run as its rank knows it: what outlasts one loop, and may pass from one logger to the next."""

import re
import uuid
from collections import Counter, deque
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbkit.display.live import cell_state
from nbkit.monitor.metrics.headers import is_held_out
from nbkit.monitor.metrics.records import LoopSummary
from nbkit.monitor.metrics.tracker import Curve, MetricStats, MetricTracker

SUMMARIES_KEPT = 30


@dataclass
class ValidationHistory:
    """Validation loops of one name. Each adds its mean as a point to ``tracks``."""

    trackers: dict[str, MetricTracker] = field(default_factory=dict)
    loops: int = 0
    #: Each metric in the last loop that logged it, step by step.
    latest: dict[str, MetricTracker] = field(default_factory=dict)

    def add(self, trackers: Mapping[str, MetricTracker], step: int) -> None:
        """Points are pooled over ranks by the loop's number, since ranks may be at different steps."""
        for name, tracker in trackers.items():
            if tracker.samples:
                kept, self.latest[name] = self.trackers.setdefault(name, MetricTracker(1)), tracker
                before = kept.nonfinite
                kept.absorb(
                    *np.array([[tracker.total / tracker.samples], [tracker.samples], [step], [self.loops]])
                )
                if tracker.nonfinite:
                    first, value, times = before or (step, tracker.nonfinite[1], 0)
                    kept.nonfinite = first, value, times + tracker.nonfinite[2]
        self.loops += 1

    def stats(self) -> dict[str, MetricStats]:
        return {
            name: tracker.stats()._replace(by_loop=True, weight=self.latest[name].samples)
            for name, tracker in self.trackers.items()
        }

    def state_dict(self) -> dict[str, Any]:
        trackers = {
            name: [t.state_dict(), self.latest[name].state_dict()] for name, t in self.trackers.items()
        }
        return {"loops": self.loops, "tracks": trackers}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "ValidationHistory":
        trackers, latest = {}, {}
        for name, (means, last_loop) in state["tracks"].items():
            trackers[name] = MetricTracker(1).load_state_dict(means)
            latest[name] = MetricTracker(None).load_state_dict(last_loop)
        return cls(trackers, state["loops"], latest)


@dataclass(eq=False)
class RunState:
    """One run on one rank."""

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    call: int | None = field(default_factory=lambda: cell_state().get("call"))
    title: str | None = None
    #: The step at which the next logger would go on.
    reached: int = 0
    trackers: dict[str, MetricTracker] = field(default_factory=dict)
    validations: dict[str, ValidationHistory] = field(default_factory=dict)
    summaries: deque[LoopSummary] = field(default_factory=lambda: deque(maxlen=SUMMARIES_KEPT))
    earlier_loops: int = 0
    loops: Counter[str] = field(default_factory=Counter)
    #: How many training loops have begun, and whether one was called epoch 0.
    epochs: int = 0
    counts_from_0: bool = False
    #: The runs of other loggers that validate this one: by name, and by turn if several share a name.
    validators: dict[tuple[str, int], "RunState"] = field(default_factory=dict)
    is_validator: bool = False
    #: The step at which it was last validated, and how often by each name.
    validated: tuple[int, Counter[str]] = field(default_factory=lambda: (-1, Counter()))
    compare_with: tuple[str, ...] = ()

    def number_for(self, header: str) -> int:
        kind = re.sub(r"\d+", "#", header)
        self.loops[kind] += 1
        return self.loops[kind]

    def add_summary(self, one: LoopSummary) -> None:
        self.earlier_loops += len(self.summaries) == SUMMARIES_KEPT
        self.summaries.append(one)

    def turn_of(self, name: str, step: int) -> int:
        """Count a validation. Two of one name with no training between them are of different things."""
        if self.validated[0] != step:
            self.validated = step, Counter()
        self.validated[1][name] += 1
        return self.validated[1][name] - 1

    def stats(self, name: str | None, running: Mapping[str, MetricTracker]) -> dict[str, MetricStats]:
        """All that this run logged, with what the validation loop called ``name`` has so far."""
        stats = {metric: tracker.stats() for metric, tracker in self.trackers.items() if tracker.samples}
        running = {metric: tracker for metric, tracker in running.items() if tracker.samples}
        validations = self.validations | (
            {name: ValidationHistory()} if name and name not in self.validations else {}
        )
        loops = sum(each.loops for each in validations.values()) + bool(running)
        alone = loops == 1 and not (self.epochs or self.is_validator)
        for source, validation in validations.items():
            own = validation.stats()
            if alone:
                own = {metric: tracker.stats() for metric, tracker in validation.latest.items()}
            for metric, tracker in running.items() if source == name else ():
                own[metric] = tracker.stats() if alone else _with_running(own.get(metric), tracker.stats())
            for metric, stat in own.items():
                label = f"{source} {metric}" if metric in stats else metric
                stats[label] = stat._replace(held_out=(source, metric))
        return stats

    def shown_validators(self) -> dict[tuple[str, int], "RunState"]:
        """A second of one name that came only once may be the next experiment's, taken before it trains."""
        return {
            (name, turn): other
            for (name, turn), other in self.validators.items()
            if other.is_validator and (not turn or sum(each.loops for each in other.validations.values()) > 1)
        }

    def validator_stats(self, taken: Mapping[str, object]) -> dict[str, MetricStats]:
        """What the validators have measured, under names that are not ``taken``."""
        stats: dict[str, MetricStats] = {}
        for (_, turn), other in self.shown_validators().items():
            for source, validation in other.validations.items():
                for metric, stat in validation.stats().items():
                    label = metric if is_held_out(metric) and not turn else f"{source} {metric}"
                    number = turn + 1
                    while label in taken or label in stats:
                        number = max(number, 2)
                        label, number = f"{source} ({number}) {metric}", number + 1
                    stats[label] = stat._replace(held_out=(source, metric))
        return stats

    def branch(self) -> "RunState":
        """Give this run and its validators new ids, so that what they log leaves the old curves alone."""
        self.compare_with, self.run_id, self.call = (self.run_id,), uuid.uuid4().hex, cell_state().get("call")
        for other in self.validators.values():
            other.branch()
        return self

    def plain_state(self, held_by_meters: Container[str] = (), *, is_nested: bool = False) -> dict[str, Any]:
        """Return this run as built-in values, for a logger's pickle.

        The meters in that pickle store their own trackers, so for those only the names' order is kept. A
        validator's own validators are never shown, and may lead back here, so they are left out.
        """
        validators = {} if is_nested else self.validators
        return {
            "run_id": self.run_id,
            "call": self.call,
            "title": self.title,
            "reached": self.reached,
            "trackers": {
                name: None if name in held_by_meters else tracker.state_dict()
                for name, tracker in self.trackers.items()
            },
            "validations": {name: each.state_dict() for name, each in self.validations.items()},
            "summaries": [tuple(each) for each in self.summaries],
            "earlier_loops": self.earlier_loops,
            "loops": dict(self.loops),
            "epochs": self.epochs,
            "counts_from_0": self.counts_from_0,
            "validators": {key: other.plain_state(is_nested=True) for key, other in validators.items()},
            "is_validator": self.is_validator,
            "validated": (self.validated[0], dict(self.validated[1])),
            "compare_with": self.compare_with,
        }

    @classmethod
    def from_plain_state(cls, state: dict[str, Any]) -> "RunState":
        parts: dict[str, Any] = {
            "trackers": {
                name: MetricTracker(None).load_state_dict(each) if each else MetricTracker(None)
                for name, each in state["trackers"].items()
            },
            "validations": {
                name: ValidationHistory.from_state_dict(each) for name, each in state["validations"].items()
            },
            "summaries": deque((LoopSummary(*each) for each in state["summaries"]), SUMMARIES_KEPT),
            "loops": Counter(state["loops"]),
            "validators": {key: cls.from_plain_state(each) for key, each in state["validators"].items()},
            "validated": (state["validated"][0], Counter(state["validated"][1])),
        }
        return cls(**state | parts)


def _with_running(ended: MetricStats | None, running: MetricStats) -> MetricStats:
    """The running loop's figures. It becomes a point of the curve when it ends."""
    if ended is None:
        return running._replace(curve=Curve(), bad_steps=())
    return ended._replace(
        value=running.value,
        median=running.median,
        samples=ended.samples + running.samples,
        total=ended.total + running.total,
        nonfinite=ended.nonfinite or running.nonfinite,
        by_loop=False,
        weight=1.0,
    )
