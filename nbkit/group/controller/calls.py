"""One call from start to end: it leaves the ranks in step, or raises and leaves them repaired."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from nbkit.display import rank_label
from nbkit.errors import DeadlockError, GroupClosedError, GroupError
from nbkit.group.controller import reports
from nbkit.group.controller.aftermath import aftermath
from nbkit.group.controller.diagnosis import joined
from nbkit.group.controller.driver import Crew
from nbkit.group.controller.machine import StopButton, Supervisor
from nbkit.group.output.cell import CellOutput
from nbkit.group.protocol.wire import Message
from nbkit.group.serialization.shipper import Shipment, Shipper

CONNECT_TIMEOUT_S = 300.0
_REPAIR_TIMEOUT_S = 120.0


class _RepairFailed(Exception):
    pass


class Call:
    def __init__(self, crew: Crew, shipper: Shipper, output: CellOutput, button: StopButton) -> None:
        self._crew, self._shipper, self._output = crew, shipper, output
        self.button = button
        self.shipped = False
        """Whether the job came with a shipment, as the user's own do."""
        self.ended = threading.Event()
        self.supervisor = Supervisor(crew, output, button)

    def connect(self, determinism: dict[str, Any] | None) -> None:
        """Bring new ranks to their first checked collective."""
        crew = self._crew
        self.begin(crew.living, ("connect", None, crew.backend, determinism))
        try:
            problem = self.supervisor.wait_for_upkeep(CONNECT_TIMEOUT_S, interruptible=True)
        finally:
            self._end()
        if crew.deaths:
            raise reports.death_error(crew, {}, starting=True)
        if problem:
            raise GroupError(
                f"The group could not start: {problem}\nRun `python -m nbkit doctor` for advice."
            )
        crew.pids = [self.supervisor.outcomes[rank].value for rank in range(crew.size)]

    def begin(self, ranks: Sequence[int], job: Message) -> None:
        """Send a job to some ranks. The others take its shipment, so that all have the same names."""
        jobs = {tuple(ranks): job}
        shipment: Shipment | None = job[1]
        self.shipped = shipment is not None
        if shipment and (others := tuple(rank for rank in self._crew.living if rank not in ranks)):
            jobs[others] = "idle", dataclasses.replace(shipment, payload=None)
        self._crew.attended = True
        self.supervisor.begin(jobs)

    def finish(self) -> dict[int, Any]:
        """Wait for the job, and return each rank's value."""
        try:
            self.supervisor.wait()
            for rank, outcome in self.supervisor.outcomes.items():
                if outcome.receipt:
                    self._shipper.settle(rank, outcome.receipt)
            self._conclude()
        except (GroupError, KeyboardInterrupt) as error:
            self._output.failed(error)
            raise
        finally:
            if self.supervisor.pending:  # whatever went wrong here, no later call may meet this one
                self._crew.broken = f"nbkit lost track of a call that was still running. {reports.RESTART}"
                self._crew.stop(self._crew.living, "request")
                self._crew.stop(self._crew.living, "release")
            self._end()
        return {rank: outcome.value for rank, outcome in self.supervisor.outcomes.items()}

    def _end(self) -> None:
        self._crew.attended = False
        self.button.on_again = None
        self._output.close()

    def _conclude(self) -> None:
        crew, seen = self._crew, self.supervisor
        if seen.uneventful and not (crew.dismissed or crew.broken or self.button.pressed_at):
            return
        aftermath = ""
        if lost := [r for r, each in seen.outcomes.items() if each.failure and each.failure.device_lost]:
            crew.broken = (
                f"CUDA cannot go on after this, so all that {rank_label(lost)} held on the GPU is lost. "
                "Other ranks' variables can still be pulled. Then run group.restart() for fresh ranks."
            )
        if not (crew.deaths or crew.broken or crew.dismissed):
            try:
                aftermath = self._mend()
            except _RepairFailed as problem:
                crew.broken = (
                    f"The group could not be repaired: {problem}\nIts collectives no longer work, but its "
                    f"variables can still be pulled. Then run group.restart() for fresh ranks."
                )
        if crew.dismissed:
            raise GroupClosedError("The group was closed or restarted while this call ran.")
        if seen.died or (crew.broken and not aftermath):
            crew.stop(crew.living, "release")
        if seen.died:
            raise reports.death_error(crew, self._shipper.labels, self._circumstances())
        aftermath = aftermath or crew.broken or f"A rank is dead, so collectives fail. {reports.RESTART}"
        causes = {rank: failure for rank, failure in seen.causes.items() if not failure.transport}
        if causes or (seen.causes and not seen.verdict):
            raise reports.rank_error(causes or seen.causes, aftermath)
        if seen.verdict and not crew.deaths:
            raise DeadlockError(f"{seen.verdict} {aftermath}")
        if self.button.pressed_at:
            raise reports.briefly(KeyboardInterrupt(f"The ranks stopped. {aftermath}"))

    def _circumstances(self) -> str:
        seen = self.supervisor
        if not any("gloo" in death.last_output for death in self._crew.deaths.values()):
            return ""
        # gloo aborts a process that is sent more than it expects.
        last = {}
        for rank, ledger in self._crew.ledgers.items():
            if rank not in self._crew.deaths and ledger.last and ledger.last[1] == "collective":
                failure = seen.outcomes[rank].failure if rank in seen.outcomes else None
                where = f" ({failure.place})" if failure and failure.place else ""
                last[rank] = f"called {ledger.accounts[ledger.last[0]].recent[ledger.last[2]]}{where}"
        return "gloo ends a rank when collectives do not match" + (f": {joined(last)}." if last else ".")

    def _mend(self) -> str:
        """Do what is needed for the next call to be right, and say what state things are in."""
        seen, ledgers = self.supervisor, self._crew.ledgers
        failures = [outcome.failure for outcome in seen.outcomes.values() if outcome.failure]
        destroyed = any(not ledger.accounts for ledger in ledgers.values())
        out_of_step = bool(failures or seen.stopped_at) and seen.final_verdict() is not None
        cut = bool(seen.released or seen.verdict or out_of_step or any(each.transport for each in failures))
        if cut or destroyed or len({ledger.groups_made for ledger in ledgers.values()}) > 1:
            self._reconnect(afresh=destroyed)
        scaled, inventories, reset = any(each.scaler_was_reset for each in failures), {}, False
        if not destroyed and (failures or cut):
            reset = cut or scaled or seen.communicated or any(each.in_model for each in failures)
            inventories = self._upkeep("inventory", reset)
        steps = {rank: each.steps for rank, each in seen.outcomes.items()}
        words = aftermath(inventories, steps, reset=reset, scaled=scaled)
        return (
            words + " The process group was destroyed and made anew, so wrap your models again." * destroyed
        )

    def _reconnect(self, *, afresh: bool) -> None:
        ledgers = self._crew.ledgers
        whole = {
            name
            for ledger in ledgers.values()
            for name, account in ledger.accounts.items()
            if not afresh and _all_have(ledgers, name, account.members)
        }
        made = max(ledger.groups_made for ledger in ledgers.values())
        self._upkeep("release")
        self._crew.store.clear()
        self._upkeep("reconnect", sorted(whole), made)

    def _upkeep(self, job: str, *args: Any) -> dict[int, Any]:
        supervisor = Supervisor(self._crew, self._output, StopButton())
        supervisor.begin({tuple(self._crew.living): (job, None, *args)})
        if problem := supervisor.wait_for_upkeep(_REPAIR_TIMEOUT_S):
            raise _RepairFailed(problem)
        return {rank: outcome.value for rank, outcome in supervisor.outcomes.items()}


def _all_have(ledgers: Mapping[int, Any], name: str, members: Sequence[int]) -> bool:
    return all(name in ledgers[member].accounts for member in members)
