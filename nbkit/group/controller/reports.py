"""The messages for errors, deadlocks, interrupts and deaths."""

import re
import signal
from collections.abc import Collection, Mapping

from nbkit.display.ranks import joined, rank_label, ranks_by_value
from nbkit.errors import DeadlockError, GroupClosedError, GroupError, RankDiedError, RankError, briefly
from nbkit.group.controller.state import Death, Execution, Health, Phase
from nbkit.group.protocol import stack_frames
from nbkit.group.protocol.comm_log import Status
from nbkit.group.protocol.messages import Done, Failure
from nbkit.group.snapshot.index import LAST_ATTEMPT, LONGEST_ATTEMPT

_MOST_ERRORS = 3
_MOST_PLACES = 8


def error_of(execution: Execution, recovery_report: str) -> BaseException | None:
    """What a call raises, if anything. The first fault counts, and not its echoes on other ranks."""
    if execution.health.closed:
        return GroupClosedError("The group was closed or restarted while this call ran.")
    if execution.died:
        return death_error(execution.health, mismatch_behind_death(execution))
    recovery_report = f"{recovery_report} {within_reach(execution.outcomes)}".strip()
    if execution.saved_step is not None:
        recovery_report += (
            f" The attempt before, of step {execution.saved_step}, is in the snapshot {LAST_ATTEMPT!r}."
        )
    causes = {rank: failure for rank, failure in execution.causes.items() if not failure.transport}
    if causes or (execution.causes and not execution.verdict):
        nothing_ran = execution.health.whole and all(each.uncompiled for each in execution.causes.values())
        return rank_error(causes or execution.causes, "" if nothing_ran else recovery_report)
    if execution.verdict:
        return DeadlockError(f"{execution.verdict} {recovery_report}")
    return briefly(KeyboardInterrupt(_stopped(execution, recovery_report))) if execution.interrupted else None


def within_reach(dones: Mapping[int, Done]) -> str:
    """What the ranks have kept of a call that has ended or paused, by name."""
    news = ranks_by_value(
        (rank, each.scope.news) for rank, each in dones.items() if each.scope and each.scope.news
    )
    if not news:
        return ""
    text, ranks = max(news.items(), key=lambda pair: len(pair[1]))
    if sum(map(len, news.values())) < len(dones):
        return f"On {rank_label(ranks)}: {text[0].lower()}{text[1:]}"
    return text


def drifted_apart(run: Execution) -> str:
    """Why a paused run must not go on, if visits have changed a shared model on some ranks only."""
    for key in sorted({key for each in run.drifts.values() for key in each.now}):
        visited = {rank: each for rank, each in run.drifts.items() if key in each.now and rank in key[1]}
        before = {each.before[key] for each in visited.values()}
        now = {each.now[key] for each in visited.values()}
        if not run.parked.keys() & key[1] <= run.drifts.keys():  # a rank without a visit is as it was
            now |= before
        if len(before) == 1 and len(now) > 1:
            changed = [rank for rank, each in visited.items() if each.now[key] not in before]
            return (
                f"The run stays paused, since a visit has changed the {key[0]} of a shared model on "
                f"{rank_label(changed)}, and not alike on all. Make the same change on every rank, or run "
                "group.align(RANK) to make all like one of them. Then run group.resume()."
            )
    return ""


def not_saved(error: GroupError) -> str:
    return (
        "nbkit: what the last attempt has left stays in memory beside this one, since it could not be saved. "
        f"To free it, delete those variables, or `scope`. {error}"
    )


def _stopped(execution: Execution, recovery_report: str) -> str:
    """Where each rank was when it was stopped."""
    lines = {
        rank: f"  {each.place}\n    {each.source}" for rank, each in execution.failures.items() if each.place
    }
    if not lines:
        return f"The ranks stopped. {recovery_report}"
    alike = list(ranks_by_value(lines.items()).items())
    blocks = [
        f"{rank_label(ranks)} {'was' if len(ranks) == 1 else 'were'} at\n{line}".rstrip()
        for line, ranks in alike[:_MOST_PLACES]
    ]
    if others := [rank for _, ranks in alike[_MOST_PLACES:] for rank in ranks]:
        blocks.append(f"{rank_label(others)} stopped at other lines.")
    if finished := execution.outcomes.keys() - execution.failures.keys():
        blocks.append(f"{rank_label(finished)} had finished.")
    return "\n".join(["The ranks stopped.", *blocks, recovery_report])


def not_stopped(pending: Collection[int], statuses: Mapping[int, Status], *, interrupted: bool) -> str:
    where = {
        rank: f"(at {statuses[rank].place or 'the transfer of values'})"
        if rank in statuses
        else "(no answer)"
        for rank in pending
    }
    return (
        f"nbkit: not stopped yet, probably stuck in C code: {joined(where)}. Waiting keeps the state. "
        f"Interrupt {'again' if interrupted else 'twice'} to end {rank_label(pending)}."
    )


def waiting_behind(phase: Phase, pending: Collection[int]) -> str:
    return f"The {'repair' if phase is Phase.REPAIRING else 'stopped call'} waits for {rank_label(pending)}."


def abandoned_error(execution: Execution, phase: Phase, pending: Collection[int]) -> KeyboardInterrupt:
    """The error for a user who stops waiting while a repair or a transfer goes on."""
    if phase is Phase.REPAIRING:
        fault = error_of(execution, "") if execution.causes or execution.verdict else ""
        state, force = f"{fault}\n{waiting_behind(phase, pending)}".lstrip(), "gives the repair up"
    else:
        state, force = (
            f"Values are still in transit for {rank_label(pending)}.",
            f"ends {rank_label(pending)}",
        )
    advice = f"That goes on, and the next call waits for it. A further group.interrupt() {force}."
    return briefly(KeyboardInterrupt(f"{state} {advice}"))


def rank_error(failures: Mapping[int, Failure], recovery_report: str) -> RankError:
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
    error = RankError("\n".join([*blocks, recovery_report]).rstrip(), min(failures), tuple(sorted(failures)))
    vars(error)["_failure"] = failures[error.rank]
    return error


def with_cause(error: BaseException) -> BaseException:
    """Set the rank's original exception as the cause. Only the kernel can load a class of the notebook."""
    if failure := vars(error).pop("_failure", None):
        error.__cause__ = failure.exception()
    return error


RESTART = "Run group.restart() for fresh ranks."
DOCTOR = "Run `python -m nbkit doctor` for advice."


def recovery_advice(health: Health) -> str:
    """What to run once ranks are dead or cut off, to follow the word "run"."""
    if snapshot := health.snapshot_index.latest:
        named = f"the snapshot {snapshot.name!r}, of step {snapshot.step}"
        if snapshot.name in (LAST_ATTEMPT, LONGEST_ATTEMPT):
            return f"group.restart() for fresh ranks, or group.recover() for ones with {named}."
        return f"group.recover() for fresh ranks with {named}."
    return (
        "group.restart() for fresh ranks."
        + " The snapshots ended with the host." * health.snapshot_index.lost
    )


def dead(health: Health) -> str:
    return f"A rank is dead, so collectives fail. Run {recovery_advice(health)}"


def refusal(health: Health, ranks: Collection[int], by_number: bool) -> GroupError | None:
    """The error that says why these ranks cannot work, or None if they can.

    The survivors of a fault can still work if they are asked for by number.
    """
    if health.closed:
        return GroupClosedError(f"The ranks were ended before this call began. {RESTART}")
    if health.broken and not by_number:
        return GroupError(health.broken)
    return death_error(health) if health.deaths and health.deaths.keys() & ranks else None


def not_repaired(health: Health, problem: str) -> str:
    return (
        f"The group could not be repaired: {problem}\nIts collectives no longer work, but its "
        f"variables can still be pulled. Then run {recovery_advice(health)}"
    )


def device_lost(health: Health, ranks: Collection[int]) -> str:
    return (
        f"CUDA cannot go on after this, so all that {rank_label(ranks)} held on the GPU is lost. "
        f"Other ranks' variables can still be pulled. Then run {recovery_advice(health)}"
    )


def death_error(health: Health, circumstances: str = "", *, starting: bool = False) -> RankDiedError:
    rank, death = next(iter(health.deaths.items()))  # the first to go
    name = _signal_name(death)
    who = f"rank {rank} on {health.hosts[rank]}" if death.status is None else f"rank {rank}"
    if death.status is None:
        lines = [f"{who} was lost: its host went silent, or its launcher ended it."]
    else:
        how = f"was killed by {name}" if name else f"exited with status {death.status}"
        lines = [f"{who} {how}{death.site}."]
    if others := health.deaths.keys() - {rank}:
        lines.append(f"Also gone: {rank_label(others)}.")
    if health.killed:
        lines.append(f"nbkit ended {rank_label(health.killed)} on your second interrupt.")
    elif circumstances:
        lines.append(circumstances)
    elif name == "SIGKILL":
        lines.append("That is often the out-of-memory killer.")
    if last := death.last_output.strip().splitlines()[-8:]:
        lines += ["Its last output:", *(f"  {line[-400:]}" for line in last)]
    if starting:
        lines.append(f"The group could not start. {DOCTOR}")
    elif health.living:
        survivor = health.living[0]
        model = scope.model if (scope := health.scopes.get(survivor)) else ""
        quoted = (f"'{model}'" if '"' in model else f'"{model}"') if model else "NAME"
        lines.append(
            f"Its variables are lost. Those of {rank_label(health.living)} can still be rescued, as with "
            f"group.pull({quoted}, rank={survivor}). Then run {recovery_advice(health)}"
        )
    else:
        lines.append(f"The ranks' variables are lost. Run {recovery_advice(health)}")
    return RankDiedError("\n".join(lines), rank, name, None if name else death.status)


def mismatch_behind_death(execution: Execution) -> str:
    """Name the mismatched collectives that may have killed a rank.

    gloo aborts a process that is sent more than it expects.
    """
    health, failures, last = execution.health, execution.failures, {}
    if not any("gloo" in death.last_output for death in health.deaths.values()):
        return ""
    for rank, comm_log in execution.comm_logs.items():
        if rank in execution.outcomes and comm_log.last and comm_log.last[1] == "collective":
            where = f" ({failures[rank].place})" if rank in failures and failures[rank].place else ""
            last[rank] = f"called {comm_log.groups[comm_log.last[0]].recent[comm_log.last[2]]}{where}"
    return "gloo ends a rank when collectives do not match" + (f": {joined(last)}." if last else ".")


def _signal_name(death: Death) -> str | None:
    if death.status is None or death.status >= 0:
        return None
    return signal.Signals(-death.status).name if -death.status in set(signal.Signals) else str(-death.status)


def crash_site(crash: str, labels: Mapping[str, str]) -> str:
    """Where the main thread was, from faulthandler's dump, and the thread that crashed if that is another."""
    stacks = {
        heading: [(f, int(n), name) for f, n, name in re.findall(r'File "(.*)", line (\d+) in (.*)', lines)]
        for heading, lines in re.findall(r"(?m)^((?:Current t|T)hread .*)\n((?: .*\n)*)", crash)
    }
    crashed = next((stack for heading, stack in stacks.items() if heading.startswith("Current")), [])
    for stack in stacks.values():
        if frames := stack_frames.within_call(stack[::-1]):
            operation, place = stack_frames.blocking_call(frames), stack_frames.place(frames, labels)
            site = (f" in {operation}" if operation else "") + (f" ({place})" if place else "")
            if stack is crashed:
                return site
            if not crashed:
                return f"{site}. The signal came in another thread, which was running no Python code"
            filename, line, function = crashed[0]
            where = f"{labels.get(filename, filename)}, line {line}"
            return f"{site}. The signal came in another thread, in {function} ({where})"
    return ""
