"""What a rank keeps of a run. It outlasts each loop, and may pass from one logger to the next."""

import re
import uuid
from collections import Counter, deque
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbkit.monitor.metrics.headers import is_held_out
from nbkit.monitor.metrics.records import MARKS_KEPT, LoopProgress, LoopSummary, RunMark
from nbkit.monitor.metrics.run_ids import RunIds
from nbkit.monitor.metrics.tracker import Curve, MetricStats, MetricTracker

SUMMARIES_KEPT = 30


@dataclass
class ValidationHistory:
    """The results of a run's validation loops of one name. Each adds its mean as a point to ``trackers``."""

    trackers: dict[str, MetricTracker] = field(default_factory=dict)
    loops: int = 0
    #: Each metric's values, step by step, in the last loop that logged it.
    latest: dict[str, MetricTracker] = field(default_factory=dict)

    def add(self, trackers: Mapping[str, MetricTracker], step: int) -> None:
        """Add a loop that has ended. Ranks may be at different steps, so its number chooses the bucket."""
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
    """One run on one rank. ``MetricRecord`` explains the fields that the two have in common."""

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: On a rank, where the run gets the id that all ranks share. It does so when it first logs.
    ids: RunIds | None = field(default_factory=RunIds.of_this_call)
    has_begun: bool = False
    #: The name that the user gave it, and the one that its headers give.
    name: str | None = None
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
    #: The runs of other loggers that validate this one, by name and by ``turn_of``.
    validators: dict[tuple[str, int], "RunState"] = field(default_factory=dict)
    is_validator: bool = False
    #: The step at which this run was last validated, and how many loops of each name ran at that step.
    validated: tuple[int, Counter[str]] = field(default_factory=lambda: (-1, Counter()))
    compare_with: tuple[str, ...] = ()
    marks: tuple[RunMark, ...] = ()
    first_step: int = 0
    #: The time in the loops that have ended, and the last of those that trained.
    elapsed_s: float = 0.0
    trained: LoopProgress | None = None
    #: The id of the restore that this run follows.
    branch_id: str | None = None

    def begin(self, name: str) -> None:
        """Take the id under which the ranks report this run."""
        self.run_id = self.ids.take(name) if self.ids else self.run_id
        self.ids, self.has_begun = None, True

    def add_mark(self, mark: RunMark) -> None:
        self.marks = (*self.marks, mark)[-MARKS_KEPT:]

    def number_for(self, header: str) -> int:
        """Count a loop, and return its number among those whose headers differ only in their numbers."""
        kind = re.sub(r"\d+", "#", header)
        self.loops[kind] += 1
        return self.loops[kind]

    def add_summary(self, one: LoopSummary) -> None:
        self.earlier_loops += len(self.summaries) == SUMMARIES_KEPT
        self.summaries.append(one)

    def turn_of(self, name: str, step: int) -> int:
        """Count a validation loop, and return how many of that name came before it at this step.

        Two loops of one name with no training between them validate different things, such as a model and its
        EMA.
        """
        if self.validated[0] != step:
            self.validated = step, Counter()
        self.validated[1][name] += 1
        return self.validated[1][name] - 1

    def stats(self, name: str | None, running: Mapping[str, MetricTracker]) -> dict[str, MetricStats]:
        """Return each metric's figures by label. ``running`` has the trackers of a validation loop under way.

        A run that is one validation loop and nothing else is shown step by step. Otherwise each validation
        loop is one point.
        """
        stats = {metric: tracker.stats() for metric, tracker in self.trackers.items() if tracker.samples}
        running = {metric: tracker for metric, tracker in running.items() if tracker.samples}
        validations = self.validations | (
            {name: ValidationHistory()} if name and name not in self.validations else {}
        )
        alone = self.is_one_validation(running=bool(running))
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
        """Return the validators that this run's charts show.

        A second validator of one name is left out until it has run twice, because it may belong to the next
        experiment, which validates before it trains.
        """
        return {
            (name, turn): other
            for (name, turn), other in self.validators.items()
            if other.is_validator and (not turn or sum(each.loops for each in other.validations.values()) > 1)
        }

    def validator_stats(self, taken: Mapping[str, object]) -> dict[str, MetricStats]:
        """Return what the validators have measured, under labels that are not ``taken``."""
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

    def renew(self, branch_id: str | None = None) -> None:
        """Give this run and its validators new ids, so that what they log leaves the old curves alone.

        All ranks have the id of a restore, so after one the new ids are known at once.
        """
        self.compare_with, self.branch_id = (self.run_id,), branch_id
        if branch_id and self.has_begun:
            self.run_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{self.run_id}/{branch_id}").hex
        else:
            self.run_id, self.ids, self.has_begun = uuid.uuid4().hex, RunIds.of_this_call(), False
        for other in self.validators.values():
            other.renew(branch_id)

    def begin_branch(self, step: int) -> None:
        """Count all that has been logged as another run's, so that it is not this one's best."""
        self.first_step = step
        for tracker in self.trackers.values():
            tracker.begin_branch(step)
        for run in (self, *self.validators.values()):
            for validation in run.validations.values():
                for tracker in validation.trackers.values():
                    tracker.begin_branch(validation.loops)

    def is_one_validation(self, *, running: bool) -> bool:
        """Whether this run is one validation loop and nothing else. It is then shown batch by batch."""
        loops = sum(each.loops for each in self.validations.values()) + running
        has_trained = self.epochs or any(tracker.samples for tracker in self.trackers.values())
        return loops == 1 and not (has_trained or self.is_validator)

    def plain_state(self, held_by_meters: Container[str] = (), *, is_nested: bool = False) -> dict[str, Any]:
        """Return this run as built-in values, for a logger's pickle.

        The meters in that pickle store their own trackers, so for those only the names' order is kept. A
        validator's own validators are never shown, and may lead back here, so they are left out.
        """
        validators = {} if is_nested else self.validators
        return {
            "run_id": self.run_id,
            "has_begun": self.has_begun,
            "name": self.name,
            "title": self.title,
            "reached": self.reached,
            "trackers": {
                name: None if name in held_by_meters else tracker.state_dict()
                for name, tracker in self.trackers.items()
            },
            "validations": {name: each.state_dict() for name, each in self.validations.items()},
            "summaries": [tuple(each) for each in self.summaries],
            "elapsed_s": self.elapsed_s,
            "trained": self.trained and tuple(self.trained),
            "earlier_loops": self.earlier_loops,
            "loops": dict(self.loops),
            "epochs": self.epochs,
            "counts_from_0": self.counts_from_0,
            "validators": {key: other.plain_state(is_nested=True) for key, other in validators.items()},
            "is_validator": self.is_validator,
            "validated": (self.validated[0], dict(self.validated[1])),
            "compare_with": self.compare_with,
            "marks": [tuple(each) for each in self.marks],
            "first_step": self.first_step,
            "branch_id": self.branch_id,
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
            "trained": (trained := state.get("trained")) and LoopProgress(*trained),
            "loops": Counter(state["loops"]),
            "validators": {key: cls.from_plain_state(each) for key, each in state["validators"].items()},
            "validated": (state["validated"][0], Counter(state["validated"][1])),
            "marks": tuple(RunMark(*each) for each in state["marks"]),
        }
        return cls(**state | parts)


def _with_running(ended: MetricStats | None, running: MetricStats) -> MetricStats:
    """Add a running validation loop's figures to those of earlier ones. The curve waits for its end."""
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
