"""Deciding what must be done after a call for the next one to be right."""

from nbkit.distributed.loader import Place
from nbkit.group.controller.hold import Stop
from nbkit.group.controller.state import Execution
from nbkit.group.protocol.holds import steps_begun
from nbkit.group.protocol.jobs import Disconnect, InspectState, Job, Reconnect
from nbkit.group.snapshot.index import LAST_ATTEMPT
from nbkit.parallel.recovery import StateSummary, inconsistencies, left_apart, recovery_report

TIMEOUT_S = 120.0
"""The time limit for each job of a repair."""


class Repair:
    """The ``jobs`` that all ranks must do in turn. After most calls there are none."""

    def __init__(self, execution: Execution, stop: Stop | None) -> None:
        comm_logs, failures = execution.comm_logs, execution.failures.values()
        out_of_step = execution.verdict or (
            stop and execution.communicated and execution.collectives({}).verdict()
        )
        cut = bool(out_of_step or (stop and stop.released) or any(each.transport for each in failures))
        self._steps = {rank: steps_begun(done.positions) for rank, done in execution.outcomes.items()}
        self._at_fault, snapshot = list(execution.causes), execution.health.snapshot_index.latest
        self._rewind = (
            f"group.restore(step={snapshot.step})" if snapshot and snapshot.name != LAST_ATTEMPT else ""
        )
        self._index = execution.health.snapshot_index
        self._scaled = any(each.scaler_was_reset for each in failures)
        self._reset = cut or self._scaled or execution.communicated or any(each.in_model for each in failures)
        self.jobs: list[Job] = []
        self._passes: list[Place] = []
        made = {comm_log.groups_made for comm_log in comm_logs.values()}
        if cut or len(made) > 1:
            whole = {
                name
                for comm_log in comm_logs.values()
                for name, group_log in comm_log.groups.items()
                if all(name in comm_logs[member].groups for member in group_log.members)
            }
            self.jobs += [Disconnect(), Reconnect(sorted(whole), max(made))]
        if cut or failures:
            self._passes = sorted({place for done in execution.outcomes.values() for place in done.passes})
            self.jobs.append(InspectState(self._reset, self._passes, execution.request.ranks))

    def report(self, results: dict[int, object]) -> str:
        """Describe the state that the repair has left, from the results of its last job."""
        summaries = {rank: each for rank, each in results.items() if isinstance(each, StateSummary)}
        if inconsistencies(summaries, self._steps):
            self._index.left_apart = frozenset(left_apart(summaries)).union(self._index.left_apart or ())
        state = recovery_report(
            summaries,
            self._steps,
            reset=self._reset,
            scaled=self._scaled,
            at_fault=self._at_fault,
            rewind=self._rewind,
        )
        if self._passes:
            (length, *_), samples = self._passes[-1]
            state += (
                f" A data_loader's pass ended after sample {samples} of {length}. A new loop is a whole pass;"
                " for the rest of this one, call loader.resume() first."
            )
        return state
