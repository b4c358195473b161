"""Opens what earlier releases stored. No other module knows their layouts.

Layouts 1 and 2 pickled each object's attributes directly, so they name internal classes. Each such name is
answered here by a class that only holds data. ``upgrade_pickle`` then turns that data into the plain state
of layout 3, and ``upgrade_plain_state`` brings that up to date.
tests/test_stored_pickles.py opens real files of every layout.
"""

import sys
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

State = dict[str, Any]

_MAX_POINTS = 512


class _OldObject(SimpleNamespace):
    """Receives the attributes of any old internal object."""

    @staticmethod
    def branch(run: "_OldObject") -> "_OldObject":
        """Layout 2 pickled a blank logger's run as a call of ``Lineage.branch``."""
        return run


class _OldTuple(tuple[Any, ...]):
    """Receives the fields of any old named tuple."""

    def __new__(cls, *fields: Any) -> "_OldTuple":
        return super().__new__(cls, fields)


# The names that old pickles look for, by their module under nbkit.monitor. Live code must not reuse a pair.
_OLD_NAMES = {
    "curve": "Curve",
    "frames": "MetricFrame Pass Progress Reading",
    "history": "MetricHistory _Entry",
    "inbox": "Clock",
    "logger": "MetricLogger",
    "loop": "Lineage Loop",
    "meter": "SmoothedValue",
    "metrics.buffer": "Clock",
    "metrics.curve": "Curve",
    "metrics.frames": "MetricFrame",
    "metrics.history": "MetricHistory _Entry",
    "metrics.lineage": "Lineage Validation",
    "metrics.logger": "MetricLogger",
    "metrics.loop": "Loop",
    "metrics.meter": "SmoothedValue",
    "metrics.record": "Pass Progress Record",
    "metrics.track": "Reading Share Track",
}


def register_old_names(*public_classes: type) -> None:
    """Make the old names importable. Call it once ``nbkit.monitor`` has imported its own modules.

    That is early enough, because pickle imports a module's packages before the module itself.
    """
    known = {cls.__name__: cls for cls in public_classes} | dict.fromkeys(
        ("Pass", "Progress", "Reading"), _OldTuple
    )
    for suffix, names in _OLD_NAMES.items():
        path = f"nbkit.monitor.{suffix}"
        module = sys.modules.setdefault(path, ModuleType(path))
        for name in names.split():
            vars(module).setdefault(name, known.get(name, _OldObject))


def upgrade_pickle(kind: str, attributes: State) -> State | None:
    """Take the internal attributes out of an old pickle's, and return the plain state that they make.

    The result is None if there is nothing to convert. A schedule has only ordinary attributes, and an EMA's
    subclass may have a ``__getstate__`` of its own that stores the present ones.
    """
    convert = {"MetricLogger": _logger, "SmoothedValue": _meter, "MetricHistory": _history, "EMA": _ema}
    return convert[kind](attributes) if kind in convert else None


def upgrade_plain_state(kind: str, state: State) -> State:
    """Return a plain state in layout 4, in which a run has marks, and one id on all ranks."""
    if state.get("version", 3) > 3:
        return state
    if kind == "MetricLogger":
        return state | {"run": _run_with_marks(state["run"]), "log_branch": None}
    if kind == "MetricHistory":
        runs = (_entry_with_marks(each) for each in state["runs"] if each["records"])
        return state | {"runs": {next(iter(run["records"].values()))["run_id"]: run for run in runs}}
    return state


def _without(state: State, *names: str) -> State:
    return {name: value for name, value in state.items() if name not in names}


def _run_with_marks(run: State) -> State:
    validators = {key: _run_with_marks(each) for key, each in run["validators"].items()}
    return _without(run, "call") | {"validators": validators, "marks": []}


def _entry_with_marks(entry: State) -> State:
    return _without(entry, "began", "joined") | {
        "faults": [(step, "fault", text) for step, text in entry["faults"]],
        "records": {rank: _without(each, "call") | {"marks": []} for rank, each in entry["records"].items()},
    }


def upgrade_logger_state_dict(state: Mapping[str, Any]) -> State:
    """Return a logger's ``state_dict`` in the present form. Layout 1 did not keep validation apart."""
    return {"validations": {}, **state}


def upgrade_meter_state_dict(state: Mapping[str, Any]) -> State:
    """Return a meter's ``state_dict`` in the present form. Layout 1 had only a curve where the tracker is."""
    if "track" in state:
        return dict(state)
    tracker = {
        "recent": state["recent"],
        "sums": state["totals"][:2],
        "curve": _curve(_OldObject(width=state["curve"][0], sums=np.array(state["curve"][1]))),
        "nonfinite": state["nonfinite"],
        "bad_steps": state["nonfinite"][:1] if state["nonfinite"] else [],
    }
    return {**state, "track": tracker}


def _ema(old: State) -> State | None:
    if "_keys" not in old:
        return None
    return {
        "names": list(old.pop("_keys").values()),  # in layout 1, the keys have the wrappers' prefixes
        "averages": old.pop("_averages"),
        "is_applied": old.pop("_is_applied"),
        "own_weights": old.pop("_own", ()),
    }


def _meter(old: State) -> State:
    for name in ("_queue", "_queue_has_tensors", "_in_flight", "_route", "_collect", "_diverted"):
        old.pop(name, None)
    recent = old.pop("_recent")
    state = {
        "window_size": recent.maxlen,
        "fmt": old.pop("fmt"),
        "recent": list(recent),
        "updates": old.pop("_updates"),
        "totals": [old.pop(name) for name in ("_count", "_total", "_peer_count", "_peer_total")],
    }
    if "_track" in old:
        return state | {"track": _tracker(old.pop("_track"))}
    curve, nonfinite = old.pop("_curve"), old.pop("_nonfinite")
    return upgrade_meter_state_dict(state | {"curve": [curve.width, curve.sums], "nonfinite": nonfinite})


def _logger(old: State) -> State:
    for name in ("_journal", "_loop", "_board_key", "_table_key"):
        old.pop(name, None)
    run, clock, last_loop = old.pop("_lineage"), old.pop("_clock"), old.pop("_last_loop")
    meters = old.pop("_inbox" if "_inbox" in old else "_meters")
    # Layout 1 counted each logger's steps from 0, and kept what earlier epochs' loggers had logged apart.
    earlier_steps = getattr(run, "step", 0)
    for name, meter in meters.items() if earlier_steps else ():
        if getattr(meter, "_STORED_AS", None) == "SmoothedValue":
            _continue_curve(meter, run.curves.get(name), earlier_steps)
    return {
        "name": old.pop("_name"),
        "is_named": old.pop("_is_named", True),
        "epochs": old.pop("_epochs", None),
        "log_file": old.pop("_log_file"),
        "alerted": old.pop("_alerted"),
        "step": earlier_steps + clock.step,
        "names_this_step": list(clock.names),
        "meters": meters,
        "last_loop": last_loop and _loop(last_loop),
        "run": _run(run),
    }


def _continue_curve(meter: Any, earlier: _OldObject | None, earlier_steps: int) -> None:
    """Move a meter's curve and its first NaN ``earlier_steps`` later, and put the earlier curve before it."""
    state = meter._plain_state()
    tracker = state["track"]
    own = np.array(tracker["curve"][1])
    own[2] += own[0] * earlier_steps
    both = np.concatenate([earlier.sums, own], axis=1) if earlier else own
    both = both[:, both[0] > 0]
    steps, width = (both[2] / both[0]).astype(np.int64), earlier.width if earlier else 1
    while steps.max(initial=0) >= width * _MAX_POINTS:
        width *= 2
    sums = np.array([np.bincount(steps // width, row) for row in both], np.float64)
    tracker["curve"] = _curve(_OldObject(width=width, sums=sums))
    if bad := tracker["nonfinite"]:
        tracker["nonfinite"], tracker["bad_steps"] = (
            (earlier_steps + bad[0], *bad[1:]),
            [earlier_steps + bad[0]],
        )
    meter._load_plain_state(state)


def _loop(old: _OldObject) -> State:
    return {
        "total": old.total,
        "done": old.done,
        "data_s": old.data_s,
        "started": old.started,
        "ended": old.ended,
        "epochs_left": getattr(old, "epochs_left", None),
        "between_s": getattr(old, "between_s", 0.0),
        "summary": tuple(getattr(old, "result", (0, old.header, {}))),
    }


def _run(old: _OldObject, *, is_nested: bool = False) -> State:
    get = vars(old).get  # layout 1 has only the run's id
    validators = {} if is_nested else get("validators", {})
    step, turns = get("validated", (-1, {}))
    return {
        "run_id": old.run_id,
        "title": get("title"),
        "reached": get("reached", 0),
        "trackers": {name: _tracker(each) for name, each in get("tracks", {}).items()},
        "validations": {name: _validation(each) for name, each in get("validations", {}).items()},
        "summaries": [tuple(each) for each in get("passes", ())],
        "earlier_loops": get("earlier_passes", 0),
        "loops": dict(get("loops", {})),
        "epochs": get("epochs", 0),
        "counts_from_0": get("counts_from_0", False),
        "validators": {key: _run(each, is_nested=True) for key, each in validators.items()},
        "is_validator": get("is_validator", False),
        "validated": (step, dict(turns)),
        "compare_with": get("beside", ()),
    }


def _validation(old: _OldObject) -> State:
    trackers = {name: [_tracker(each), _tracker(old.latest[name])] for name, each in old.tracks.items()}
    return {"loops": old.loops, "tracks": trackers}


def _tracker(old: _OldObject) -> State:
    return {
        "recent": list(old.recent),
        "sums": [old.samples, old.total],
        "curve": _curve(old.curve),
        "nonfinite": old.nonfinite,
        "bad_steps": old.bad_steps,
    }


def _curve(old: _OldObject) -> list[Any]:
    """Layout 1 kept no lowest and highest values, so each bucket's mean stands for both."""
    if (bounds := getattr(old, "floors", None)) is None:
        with np.errstate(all="ignore"):
            means = old.sums[1] / old.sums[0]
        bounds = np.where(old.sums[0] > 0, [means, -means], np.inf)
    return [old.width, old.sums, bounds]


def _history(old: State) -> State:
    entries = old.pop("_entries")
    del old["_owners"]
    runs = [
        {
            "name": entry.name,
            "updated": entry.updated,
            "faults": getattr(entry, "faults", ()),
            "title": getattr(entry, "title", None),
            "records": {rank: _record(frame) for rank, frame in entry.frames.items()},
        }
        for entry in entries
    ]
    return {
        "max_runs": old.pop("_max_runs"),
        "runs": runs,
        "name_counts": old.pop("_name_counts"),
    }


def _record(old: _OldObject) -> State:
    get = vars(old).get
    return {
        "rank": old.rank,
        "run_id": old.run_id,
        "run_name": old.run_name,
        "step": old.step,
        "stats": _stats(old.readings),
        "progress": old.progress and tuple(old.progress),
        "summaries": [tuple(each) for each in old.passes],
        "peak_bytes": old.peak_bytes,
        "memory_kind": old.memory_kind,
        "current": get("current") and tuple(old.current),
        "earlier_loops": get("earlier_passes", 0),
        "title": get("title"),
        "validation": _stats(get("validation") or {}),
        "validators": get("validators", ()),
        "is_validator": get("is_validator", False),
        "compare_with": get("beside", ()),
    }


def _stats(old: Mapping[str, _OldTuple]) -> State:
    return {name: (*each[:4], _curve(each[4]), *each[5:]) for name, each in old.items()}
