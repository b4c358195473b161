"""Putting a fault into words."""

from collections.abc import Collection, Mapping

from nbkit.display.ranks import joined, rank_label, ranks_by_value
from nbkit.errors import DeadlockError, GroupClosedError, RankError, briefly
from nbkit.group.controller import losses
from nbkit.group.controller.state import Attempt, Phase
from nbkit.group.protocol.failure import Failure
from nbkit.group.protocol.ledger import Status

_MOST_ERRORS = 3
_MOST_PLACES = 8


def error_of(attempt: Attempt, aftermath: str) -> BaseException | None:
    """What a call raises, if anything. The first fault counts, and not its echoes on other ranks."""
    if attempt.health.closed:
        return GroupClosedError("The group was closed or restarted while this call ran.")
    if attempt.died:
        return losses.death_error(attempt.health, losses.mismatch_behind_death(attempt))
    causes = {rank: failure for rank, failure in attempt.causes.items() if not failure.transport}
    if causes or (attempt.causes and not attempt.verdict):
        nothing_ran = attempt.health.whole and all(each.uncompiled for each in attempt.causes.values())
        return rank_error(causes or attempt.causes, "" if nothing_ran else aftermath)
    if attempt.verdict:
        return DeadlockError(f"{attempt.verdict} {aftermath}")
    return briefly(KeyboardInterrupt(_stopped(attempt, aftermath))) if attempt.pressed else None


def _stopped(attempt: Attempt, aftermath: str) -> str:
    """Where each rank was when it was stopped."""
    lines = {
        rank: f"  {each.place}\n    {each.source}" for rank, each in attempt.failures.items() if each.place
    }
    if not lines:
        return f"The ranks stopped. {aftermath}"
    alike = list(ranks_by_value(lines.items()).items())
    blocks = [
        f"{rank_label(ranks)} {'was' if len(ranks) == 1 else 'were'} at\n{line}".rstrip()
        for line, ranks in alike[:_MOST_PLACES]
    ]
    if others := [rank for _, ranks in alike[_MOST_PLACES:] for rank in ranks]:
        blocks.append(f"{rank_label(others)} stopped at other lines.")
    if finished := attempt.outcomes.keys() - attempt.failures.keys():
        blocks.append(f"{rank_label(finished)} had finished.")
    return "\n".join(["The ranks stopped.", *blocks, aftermath])


def not_stopped(pending: Collection[int], statuses: Mapping[int, Status], *, pressed: bool) -> str:
    where = {
        rank: f"(at {statuses[rank].place or 'the transfer of values'})"
        if rank in statuses
        else "(no answer)"
        for rank in pending
    }
    return (
        f"nbkit: not stopped yet, probably stuck in C code: {joined(where)}. Waiting keeps the state. "
        f"Interrupt {'again' if pressed else 'twice'} to end {rank_label(pending)}."
    )


def waiting_behind(phase: Phase, pending: Collection[int]) -> str:
    return f"The {'repair' if phase is Phase.REPAIRING else 'stopped call'} waits for {rank_label(pending)}."


def left_behind(attempt: Attempt, phase: Phase, pending: Collection[int]) -> KeyboardInterrupt:
    """For a user who stops waiting, while the group goes on mending."""
    if phase is Phase.REPAIRING:
        fault = error_of(attempt, "") if attempt.causes or attempt.verdict else ""
        state, force = f"{fault}\n{waiting_behind(phase, pending)}".lstrip(), "gives the repair up"
    else:
        state, force = (
            f"Values are still in transit for {rank_label(pending)}.",
            f"ends {rank_label(pending)}",
        )
    advice = f"That goes on, and the next call waits for it. A further group.interrupt() {force}."
    return briefly(KeyboardInterrupt(f"{state} {advice}"))


def rank_error(failures: Mapping[int, Failure], aftermath: str) -> RankError:
    alike = ranks_by_value((rank, (each.summary, each.trace)) for rank, each in failures.items())
    blocks = [
        f"{rank_label(ranks)} raised {summary}\n{trace}".rstrip() for (summary, trace), ranks in alike.items()
    ]
    if others := [rank for ranks in list(alike.values())[_MOST_ERRORS:] for rank in ranks]:
        blocks[_MOST_ERRORS:] = [f"{rank_label(others)} raised other errors."]
    if full := [rank for rank, each in failures.items() if each.holders]:
        blocks.append(
            f"The largest holders of memory on rank {min(full)}: {failures[min(full)].holders}. "
            "nbkit.monitor.memory_holders() on the ranks lists all."
        )
    error = RankError("\n".join([*blocks, aftermath]).rstrip(), min(failures), tuple(sorted(failures)))
    vars(error)["_failure"] = failures[error.rank]
    return error


def with_cause(error: BaseException) -> BaseException:
    """Load the original exception. Only the kernel can, as its class may be the notebook's."""
    if failure := vars(error).pop("_failure", None):
        error.__cause__ = failure.exception()
    return error
