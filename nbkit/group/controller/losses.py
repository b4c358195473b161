"""Putting into words that ranks are dead or cut off, and the way back."""

import re
import signal
from collections.abc import Collection, Mapping

from nbkit.display.ranks import joined, rank_label
from nbkit.errors import GroupClosedError, GroupError, RankDiedError
from nbkit.group.controller.state import Attempt, Death, Health
from nbkit.group.protocol import places

RESTART = "Run group.restart() for fresh ranks."
DOCTOR = "Run `python -m nbkit doctor` for advice."


def way_back(health: Health) -> str:
    """What to run once ranks are dead or cut off, to follow the word "run"."""
    if snapshot := health.shelf.latest:
        return (
            f"group.recover() for fresh ranks with the snapshot {snapshot.name!r}, of step {snapshot.step}."
        )
    return "group.restart() for fresh ranks." + " The snapshots ended with the host." * health.shelf.lost


def dead(health: Health) -> str:
    return f"A rank is dead, so collectives fail. Run {way_back(health)}"


def refusal(health: Health, ranks: Collection[int], by_number: bool) -> GroupError | None:
    """Why these ranks cannot work. The survivors of a fault can still be asked for by number."""
    if health.closed:
        return GroupClosedError(f"The ranks were ended before this call began. {RESTART}")
    if health.broken and not by_number:
        return GroupError(health.broken)
    return death_error(health) if health.deaths and health.deaths.keys() & ranks else None


def not_repaired(health: Health, problem: str) -> str:
    return (
        f"The group could not be repaired: {problem}\nIts collectives no longer work, but its "
        f"variables can still be pulled. Then run {way_back(health)}"
    )


def device_lost(health: Health, ranks: Collection[int]) -> str:
    return (
        f"CUDA cannot go on after this, so all that {rank_label(ranks)} held on the GPU is lost. "
        f"Other ranks' variables can still be pulled. Then run {way_back(health)}"
    )


def death_error(health: Health, circumstances: str = "", *, starting: bool = False) -> RankDiedError:
    rank, death = next(iter(health.deaths.items()))  # the first to go
    name = _signal_name(death)
    who = f"rank {rank} on {health.hosts[rank]}" if death.status is None else f"rank {rank}"
    if death.status is None:
        lines = [f"{who} was lost: its host went silent, or its launcher ended it."]
    else:
        how = f"was killed by {name}" if name else f"exited with status {death.status}"
        lines = [f"{who} {how}{_crash_site(death.crash, health.labels)}."]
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
        lines.append(
            f"Its variables are lost. Those of {rank_label(health.living)} can still be rescued, as with "
            f'group.pull("model", rank={health.living[0]}). Then run {way_back(health)}'
        )
    else:
        lines.append(f"The ranks' variables are lost. Run {way_back(health)}")
    return RankDiedError("\n".join(lines), rank, name, None if name else death.status)


def mismatch_behind_death(attempt: Attempt) -> str:
    """gloo aborts a process that is sent more than it expects."""
    health, failures, last = attempt.health, attempt.failures, {}
    if not any("gloo" in death.last_output for death in health.deaths.values()):
        return ""
    for rank, ledger in health.ledgers.items():
        if rank in attempt.outcomes and ledger.last and ledger.last[1] == "collective":
            where = f" ({failures[rank].place})" if rank in failures and failures[rank].place else ""
            last[rank] = f"called {ledger.accounts[ledger.last[0]].recent[ledger.last[2]]}{where}"
    return "gloo ends a rank when collectives do not match" + (f": {joined(last)}." if last else ".")


def _signal_name(death: Death) -> str | None:
    if death.status is None or death.status >= 0:
        return None
    return signal.Signals(-death.status).name if -death.status in set(signal.Signals) else str(-death.status)


def _crash_site(crash: str, labels: Mapping[str, str]) -> str:
    """Where the main thread was, from faulthandler's dump."""
    for block in crash.split("\n\n"):
        frames = [(f, int(n), name) for f, n, name in re.findall(r'File "(.*)", line (\d+) in (.*)', block)]
        if frames := places.within_call(frames[::-1]):
            operation, place = places.blocking_call(frames), places.place(frames, labels)
            return (f" in {operation}" if operation else "") + (f" ({place})" if place else "")
    return ""
