"""Putting a fault into words."""

import re
import signal
from collections.abc import Mapping
from typing import TypeVar

from nbkit.display import rank_label
from nbkit.errors import RankDiedError, RankError
from nbkit.group.controller.driver import Crew, Death
from nbkit.group.protocol import places
from nbkit.group.worker.failure import Failure

RESTART = "Run group.restart() for fresh ranks."
_MOST_ERRORS = 3
_Error = TypeVar("_Error", bound=BaseException)


def briefly(error: _Error) -> _Error:
    """Have IPython show an error's message alone, as it does for a GroupError."""
    vars(error)["_render_traceback_"] = lambda: [f"\x1b[31m{type(error).__name__}\x1b[0m: {error}"]
    return error


def rank_error(failures: Mapping[int, Failure], aftermath: str) -> RankError:
    alike: dict[tuple[str, str], list[int]] = {}
    for rank in sorted(failures):
        alike.setdefault((failures[rank].summary, failures[rank].trace), []).append(rank)
    blocks = [
        f"{rank_label(ranks)} raised {summary}\n{trace}".rstrip() for (summary, trace), ranks in alike.items()
    ]
    if others := [rank for ranks in list(alike.values())[_MOST_ERRORS:] for rank in ranks]:
        blocks[_MOST_ERRORS:] = [f"{rank_label(others)} raised other errors."]
    error = RankError("\n".join([*blocks, aftermath]), min(failures), tuple(sorted(failures)))
    error.__cause__ = failures[error.rank].exception()
    return error


def death_error(
    crew: Crew, labels: Mapping[str, str], circumstances: str = "", *, starting: bool = False
) -> RankDiedError:
    rank, death = next(iter(crew.deaths.items()))  # the first to go
    name = _signal_name(death)
    who = f"rank {rank} on {crew.links[rank].host}" if death.status is None else f"rank {rank}"
    if death.status is None:
        lines = [f"{who} was lost: its host went silent, or its launcher ended it."]
    else:
        how = f"was killed by {name}" if name else f"exited with status {death.status}"
        lines = [f"{who} {how}{_crash_site(death.crash, labels)}."]
    if others := crew.deaths.keys() - {rank}:
        lines.append(f"Also gone: {rank_label(others)}.")
    if crew.killed:
        lines.append(f"nbkit ended {rank_label(crew.killed)} on your second interrupt.")
    elif circumstances:
        lines.append(circumstances)
    elif name == "SIGKILL":
        lines.append("That is often the out-of-memory killer.")
    if last := death.last_output.strip().splitlines()[-8:]:
        lines += ["Its last output:", *(f"  {line[-400:]}" for line in last)]
    if starting:
        lines.append("The group could not start. Run `python -m nbkit doctor` for advice.")
    elif crew.living:
        lines.append(
            f"Its variables are lost. Those of {rank_label(crew.living)} can still be rescued, as with "
            f'group.pull("model", rank={crew.living[0]}). Then run group.restart() for fresh ranks.'
        )
    else:
        lines.append(f"The ranks' variables are lost. {RESTART}")
    return RankDiedError("\n".join(lines), rank, name, None if name else death.status)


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
