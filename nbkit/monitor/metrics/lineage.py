"""A run as its rank knows it: what outlasts one loop, and may pass from one logger to the next."""

import copy
import re
import uuid
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbkit.display.live import cell_state
from nbkit.monitor.metrics.headers import is_held_out
from nbkit.monitor.metrics.record import Pass
from nbkit.monitor.metrics.track import Reading, Track

PASSES_KEPT = 30


@dataclass
class Validation:
    """Validation loops of one name. Each adds its mean as a point to ``tracks``."""

    tracks: dict[str, Track] = field(default_factory=dict)
    loops: int = 0
    #: Each metric in the last loop that logged it, step by step.
    latest: dict[str, Track] = field(default_factory=dict)

    def add(self, tracks: Mapping[str, Track], step: int) -> None:
        """Points are pooled over ranks by the loop's number, since ranks may be at different steps."""
        for name, track in tracks.items():
            if track.samples:
                kept, self.latest[name] = self.tracks.setdefault(name, Track(1)), track
                before = kept.nonfinite
                kept.absorb(*np.array([[track.total / track.samples], [track.samples], [step], [self.loops]]))
                if track.nonfinite:
                    first, value, times = before or (step, track.nonfinite[1], 0)
                    kept.nonfinite = first, value, times + track.nonfinite[2]
        self.loops += 1

    def readings(self) -> dict[str, Reading]:
        return {
            name: track.reading()._replace(by_loop=True, weight=self.latest[name].samples)
            for name, track in self.tracks.items()
        }

    def state_dict(self) -> dict[str, Any]:
        tracks = {name: [t.state_dict(), self.latest[name].state_dict()] for name, t in self.tracks.items()}
        return {"loops": self.loops, "tracks": tracks}

    @classmethod
    def loaded(cls, state: Mapping[str, Any]) -> "Validation":
        tracks, latest = (
            {
                name: Track(None if which else 1).load_state_dict(both[which])
                for name, both in state["tracks"].items()
            }
            for which in (0, 1)
        )
        return cls(tracks, state["loops"], latest)


@dataclass(eq=False)
class Lineage:
    """One run on one rank."""

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    call: int | None = field(default_factory=lambda: cell_state().get("call"))
    title: str | None = None
    #: The step at which the next logger would go on.
    reached: int = 0
    tracks: dict[str, Track] = field(default_factory=dict)
    validations: dict[str, Validation] = field(default_factory=dict)
    passes: deque[Pass] = field(default_factory=lambda: deque(maxlen=PASSES_KEPT))
    earlier_passes: int = 0
    loops: Counter[str] = field(default_factory=Counter)
    #: How many training loops have begun, and whether one was called epoch 0.
    epochs: int = 0
    counts_from_0: bool = False
    #: The runs of other loggers that validate this one: by name, and by turn if several share a name.
    validators: dict[tuple[str, int], "Lineage"] = field(default_factory=dict)
    is_validator: bool = False
    #: The step at which it was last validated, and how often by each name.
    validated: tuple[int, Counter[str]] = field(default_factory=lambda: (-1, Counter()))
    beside: tuple[str, ...] = ()

    def number_for(self, header: str) -> int:
        kind = re.sub(r"\d+", "#", header)
        self.loops[kind] += 1
        return self.loops[kind]

    def add_pass(self, one: Pass) -> None:
        self.earlier_passes += len(self.passes) == PASSES_KEPT
        self.passes.append(one)

    def turn_of(self, name: str, step: int) -> int:
        """Count a validation. Two of one name with no training between them are of different things."""
        if self.validated[0] != step:
            self.validated = step, Counter()
        self.validated[1][name] += 1
        return self.validated[1][name] - 1

    def readings(self, name: str | None, running: Mapping[str, Track]) -> dict[str, Reading]:
        """All that this run logged, with what the validation loop called ``name`` has so far."""
        readings = {metric: track.reading() for metric, track in self.tracks.items() if track.samples}
        running = {metric: track for metric, track in running.items() if track.samples}
        validations = self.validations | (
            {name: Validation()} if name and name not in self.validations else {}
        )
        loops = sum(each.loops for each in validations.values()) + bool(running)
        alone = loops == 1 and not (self.epochs or self.is_validator)
        for source, validation in validations.items():
            own = validation.readings()
            if alone:
                own = {metric: track.reading() for metric, track in validation.latest.items()}
            for metric, track in running.items() if source == name else ():
                own[metric] = track.reading() if alone else _with_running(own.get(metric), track.reading())
            for metric, reading in own.items():
                label = f"{source} {metric}" if metric in readings else metric
                readings[label] = reading._replace(held_out=(source, metric))
        return readings

    def shown_validators(self) -> dict[tuple[str, int], "Lineage"]:
        """A second of one name that came only once may be the next experiment's, taken before it trains."""
        return {
            (name, turn): other
            for (name, turn), other in self.validators.items()
            if other.is_validator and (not turn or sum(each.loops for each in other.validations.values()) > 1)
        }

    def validation_readings(self, taken: Mapping[str, object]) -> dict[str, Reading]:
        """What the validators have measured, under names that are not ``taken``."""
        readings: dict[str, Reading] = {}
        for (_, turn), other in self.shown_validators().items():
            for source, validation in other.validations.items():
                for metric, reading in validation.readings().items():
                    label = metric if is_held_out(metric) and not turn else f"{source} {metric}"
                    number = turn + 1
                    while label in taken or label in readings:
                        number = max(number, 2)
                        label, number = f"{source} ({number}) {metric}", number + 1
                    readings[label] = reading._replace(held_out=(source, metric))
        return readings

    def branch(self) -> "Lineage":
        """Give this run and its validators new ids, so that what they log leaves the old curves alone."""
        self.beside, self.run_id, self.call = (self.run_id,), uuid.uuid4().hex, cell_state().get("call")
        for other in self.validators.values():
            other.branch()
        return self

    def without_tracks(self, names: Mapping[str, object]) -> "Lineage":
        """A copy for a pickle, in which the meters hold these tracks."""
        other = copy.copy(self)
        other.tracks = {name: Track(1) if name in names else t.copy() for name, t in self.tracks.items()}
        for part in ("validations", "passes", "loops", "validators", "validated"):
            setattr(other, part, copy.deepcopy(getattr(self, part)))
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(Lineage()) | state)


def _with_running(ended: Reading | None, running: Reading) -> Reading:
    """The running loop's figures. It becomes a point of the curve when it ends."""
    if ended is None:
        return running._replace(curve=type(running.curve)(), bad_steps=())
    return ended._replace(
        value=running.value,
        median=running.median,
        samples=ended.samples + running.samples,
        total=ended.total + running.total,
        nonfinite=ended.nonfinite or running.nonfinite,
        by_loop=False,
        weight=1.0,
    )


class Branch:
    """Loads as a lineage under a new id, so that a rewound logger leaves the later curve alone."""

    is_wanted = True

    def __init__(self, trunk: Lineage) -> None:
        self._trunk = trunk

    def __reduce__(self) -> tuple[Any, ...]:
        return (Lineage.branch if Branch.is_wanted else _itself), (self._trunk,)


def want_branches(wanted: bool) -> None:
    """Not in a snapshot whose restoring will undo only what was never reported."""
    Branch.is_wanted = wanted


def _itself(trunk: Lineage) -> Lineage:
    return trunk
