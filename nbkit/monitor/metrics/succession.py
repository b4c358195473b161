"""Which run a loop belongs to. Loggers are joined only on evidence, since two experiments must stay two."""

from collections.abc import Callable
from typing import NamedTuple

from nbkit.display.live import cell_state
from nbkit.monitor.metrics.headers import Header, is_validation
from nbkit.monitor.metrics.lineage import Lineage
from nbkit.monitor.metrics.loop import LiveTable


class Trainer(NamedTuple):
    """The logger that last trained in this cell: its run, and how to ask for its step and for a redraw."""

    lineage: Lineage
    step: Callable[[], int]
    redraw: Callable[[], None]

    @staticmethod
    def of_this_cell() -> "Trainer | None":
        trainer: Trainer | None = cell_state().get("metrics/trainer")
        return trainer

    def announce(self) -> None:
        cell_state()["metrics/trainer"] = self


def earlier_epochs(table: LiveTable, header: Header, name: str | None) -> Lineage | None:
    """The run of the logger that did the epoch before, if that was its only one, for a new logger."""
    if table.trained is None or header.epoch is None:
        return None
    loop, lineage, last_name = table.trained
    last = Header.of(loop.header)
    follows = last.name == header.name and last.epoch is not None and last.epoch < header.epoch
    return lineage if follows and last_name == name and loop.is_loggers_first else None


def run_of_validator(
    own: Lineage, table: LiveTable, header: Header, name: str, trainer: Trainer | None
) -> Lineage:
    """The run for a validation loop of a logger that has never trained."""
    is_new = not own.validations
    if trainer:
        known = trainer.lineage.validators
        key = name, trainer.lineage.turn_of(name, trainer.step())
        if own in known.values():
            return own
        if key not in known or not known[key].is_validator:
            known[key] = Lineage() if own.is_validator else own
            known[key].is_validator = True
        return known[key]
    if is_new and table.validated:
        loop, lineage, last_name = table.validated
        last = Header.of(loop.header)
        numbered = last.epoch is not None and header.epoch is not None
        again = (last.epoch or 0) < (header.epoch or 0) if numbered else is_validation(header.name or name)
        if again and (last.name, last_name) == (header.name, name) and not lineage.epochs:
            return lineage
    return own
