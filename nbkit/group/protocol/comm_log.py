"""A rank's log of its collectives and transfers, from which the controller tells slow from stuck."""

import math
from collections import Counter
from dataclasses import dataclass, field

from nbkit._torch.remade_groups import is_host_group_of as is_host_group_of
from nbkit._torch.traffic import ANY_SOURCE as ANY_SOURCE


@dataclass
class GroupCommLog:
    """One rank's use of one process group since it was last connected."""

    members: tuple[int, ...]
    count: int = 0
    """Collectives issued, from Python or C++."""
    recent: dict[int, str] = field(default_factory=dict)
    """This call's last collectives from Python, by their number in ``count``."""
    numbers: int = 0
    """A hash of the numbers of all this call's collectives from Python."""
    signatures: int = 0
    """A hash of those collectives' kinds, sizes, dtypes, reductions and roots."""
    sent: Counter[int] = field(default_factory=Counter)
    received: Counter[int] = field(default_factory=Counter)


@dataclass
class CommLog:
    """One rank's communication so far, by the name of the process group."""

    groups: dict[str, GroupCommLog]
    groups_made: int
    last: tuple[str, str, int] | None = None
    """The last operation from Python: its group, "collective", "send" or "recv", and its number or peer."""

    @property
    def counts(self) -> list[int]:
        return [group_log.count for group_log in self.groups.values()]


@dataclass
class Status:
    """What a rank is doing right now. ``recorded`` is its flight recorder, by group, backend and number."""

    comm_log: CommLog
    recorded: dict[tuple[str, str, int], str] = field(default_factory=dict)
    place: str = ""
    blocked_in: str | None = None
    waits_in_store: bool = False
    steps: int = 0
    headroom: float = math.inf
    """The free memory of its host."""
