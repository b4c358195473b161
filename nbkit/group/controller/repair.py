"""Deciding what must be done after a call for the next one to be right."""

from nbkit.distributed.loader import Place
from nbkit.group.controller.state import Attempt
from nbkit.group.controller.stopping import Stop
from nbkit.group.protocol.jobs import Disconnect, Job, Reconnect, TakeInventory
from nbkit.parallel import Inventory, aftermath

TIMEOUT_S = 120.0
"""For each job of a repair."""


class Repair:
    """The ``jobs`` that all ranks must do in turn. After most calls there are none."""

    def __init__(self, attempt: Attempt, stop: Stop | None) -> None:
        ledgers, failures = attempt.health.ledgers, attempt.failures.values()
        out_of_step = attempt.verdict or (stop and attempt.communicated and attempt.scene({}).verdict())
        cut = bool(out_of_step or (stop and stop.released) or any(each.transport for each in failures))
        self._steps = {rank: done.steps for rank, done in attempt.outcomes.items()}
        self._at_fault, snapshot = list(attempt.causes), attempt.health.shelf.latest
        self._rewind = f"group.restore(), which goes back to step {snapshot.step}" if snapshot else ""
        self._scaled = any(each.scaler_was_reset for each in failures)
        self._reset = cut or self._scaled or attempt.communicated or any(each.in_model for each in failures)
        self.jobs: list[Job] = []
        self._passes: list[Place] = []
        made = {ledger.groups_made for ledger in ledgers.values()}
        if cut or len(made) > 1:
            whole = {
                name
                for ledger in ledgers.values()
                for name, account in ledger.accounts.items()
                if all(name in ledgers[member].accounts for member in account.members)
            }
            self.jobs += [Disconnect(), Reconnect(sorted(whole), max(made))]
        if cut or failures:
            self._passes = sorted({place for done in attempt.outcomes.values() for place in done.passes})
            self.jobs.append(TakeInventory(self._reset, self._passes))

    def report(self, results: dict[int, object]) -> str:
        """What state things are in, given what the last job returned."""
        inventories = {rank: each for rank, each in results.items() if isinstance(each, Inventory)}
        state = aftermath(
            inventories,
            self._steps,
            reset=self._reset,
            scaled=self._scaled,
            at_fault=self._at_fault,
            rewind=self._rewind,
        )
        if self._passes:
            (length, *_), samples = self._passes[-1]
            state += f" A data_loader's next pass is shorter: it goes on after sample {samples} of {length}."
        return state
