"""Run matching: which run a new loop belongs to.

Scripts often make a new logger for each epoch and each validation. Such loggers are joined only on evidence,
since two experiments must stay two runs. docs/reference/metrics.md has the rules.
"""

from collections.abc import Callable
from typing import NamedTuple

from nbkit.display.live import cell_state
from nbkit.monitor.metrics.headers import Header, is_validation
from nbkit.monitor.metrics.loops import LiveTable
from nbkit.monitor.metrics.run_state import RunState


class TrainingLogger(NamedTuple):
    """The logger that last trained in this cell: its run, and how to ask for its step and for a redraw."""

    run: RunState
    step: Callable[[], int]
    redraw: Callable[[], None]

    @staticmethod
    def of_this_cell() -> "TrainingLogger | None":
        training: TrainingLogger | None = cell_state().get("metrics/training")
        return training

    def remember(self) -> None:
        cell_state()["metrics/training"] = self


def earlier_epochs(table: LiveTable, header: Header, name: str | None) -> RunState | None:
    """Return the run that a new logger's first epoch continues, or None.

    The table's last training loop must have been an earlier epoch under the same header and name, and the
    first loop of its logger.
    """
    if table.trained is None or header.epoch is None:
        return None
    loop, run, last_name = table.trained
    last = Header.of(loop.header)
    follows = last.name == header.name and last.epoch is not None and last.epoch < header.epoch
    return run if follows and last_name == name and loop.is_loggers_first else None


def run_of_validator(
    own: RunState, table: LiveTable, header: Header, name: str, training: TrainingLogger | None
) -> RunState:
    """Return the run for a validation loop of a logger that has never trained. That may be its ``own``."""
    is_new = not own.validations
    if training:
        known = training.run.validators
        key = name, training.run.turn_of(name, training.step())
        if own in known.values():
            return own
        if key not in known or not known[key].is_validator:
            known[key] = RunState() if own.is_validator else own
            known[key].is_validator = True
        return known[key]
    if is_new and table.validated:
        loop, run, last_name = table.validated
        last = Header.of(loop.header)
        numbered = last.epoch is not None and header.epoch is not None
        again = (last.epoch or 0) < (header.epoch or 0) if numbered else is_validation(header.name or name)
        if again and (last.name, last_name) == (header.name, name) and not run.epochs:
            return run
    return own
