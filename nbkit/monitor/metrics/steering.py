"""How a rank's loggers hear of what steers their runs: a visit that changed something, or a restore."""

import weakref
from typing import Literal, NamedTuple, Protocol

from nbkit.display.live import cell_state
from nbkit.monitor.metrics.run_ids import RunIds
from nbkit.monitor.metrics.run_state import RunState


class Branch(NamedTuple):
    """What begins with a restore. One that has the ``id`` of an earlier one goes on with that one's runs."""

    id: str
    name: str | None
    #: The call that made it, as a user would write that.
    code: str


class Logger(Protocol):
    """What this module and the rank need of a ``MetricLogger``."""

    @property
    def _loop(self) -> object: ...
    def _enter_branch(self, branch: Branch) -> None: ...
    def _add_mark(self, kind: Literal["visit", "restore"], code: str) -> None: ...


restored_loggers: "weakref.WeakValueDictionary[int, Logger]" = weakref.WeakValueDictionary()
"""Those that a snapshot has loaded, until the restore has ended."""
_branch: Branch | None = None
_call_that_logged: str | None = None
_MOST_BRANCHES = 100
_last_runs: dict[str, dict[str | None, RunState]] = {}
"""By a named branch's id and a logger's name, the run that a new logger last trained after its restore."""
_earlier_round: dict[str | None, RunState] = {}


def present_branch() -> Branch | None:
    return _branch


def enter_branch(branch: Branch | None) -> None:
    """End a restore between calls. Without a ``branch``, the restored loggers go on with their runs."""
    global _branch, _call_that_logged, _earlier_round
    loggers = list(restored_loggers.values())
    restored_loggers.clear()
    if branch:
        _branch, _call_that_logged = branch, None
        _earlier_round = _last_runs.pop(branch.id, {})
        for logger in loggers:
            logger._enter_branch(branch)


def name_for_new_runs() -> str | None:
    """Return the branch's name, within the first call that logs anything after the restore."""
    global _call_that_logged
    if not (_branch and (ids := RunIds.of_this_call())):
        return None
    _call_that_logged = _call_that_logged or ids.call
    return _branch.name if _call_that_logged == ids.call else None


def run_for_new_logger(name: str | None, own: RunState) -> RunState:
    """Return the run for a logger's first training loop. That is its ``own``, except in a later round.

    A sweep enters a trial's branch again for each round. There, a new logger goes on with the run that the
    last round's logger of that name left.
    """
    if not (_branch and name_for_new_runs()):
        return own
    run = _last_runs.setdefault(_branch.id, {})[name] = _earlier_round.pop(name, own)
    if len(_last_runs) > _MOST_BRANCHES:
        del _last_runs[next(iter(_last_runs))]
    return run


def active_loggers() -> dict[RunState, Logger]:
    """Return this cell's runs that are under way, each with its latest logger.

    A run is under way if it is in a loop, or has logged since another run last began.
    """
    loggers: dict[RunState, Logger] = cell_state().setdefault("metrics/active", {})
    return loggers
