"""Telling a call that can never end from one that is only slow.

The ``HangDetector`` polls the running ranks for their comm logs. A ``CollectiveState`` compares those: a rank
that has issued more collectives than a finished peer can never be answered, whereas a slow peer proves
nothing.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from nbkit.display import rank_label
from nbkit.display.ranks import joined
from nbkit.group.protocol.comm_log import ANY_SOURCE, CommLog, GroupCommLog, Status, is_host_group_of


@dataclass
class CollectiveState:
    """All ranks' comm logs at one moment. A running rank that did not answer is in neither mapping."""

    finished: Mapping[int, CommLog]
    running: Mapping[int, Status]
    absent: frozenset[int] = frozenset()
    """Finished ranks that the call was not for."""

    def __post_init__(self) -> None:
        self._comm_logs = {
            **self.finished,
            **{rank: status.comm_log for rank, status in self.running.items()},
        }
        self._groups: dict[str, dict[int, GroupCommLog]] = {}
        for rank, comm_log in sorted(self._comm_logs.items()):
            for name, group_log in comm_log.groups.items():
                self._groups.setdefault(_key(name, comm_log), {})[rank] = group_log

    def verdict(self, earlier: "CollectiveState | None" = None) -> str | None:
        """Why the call can never end, or None.

        A deadlock among running ranks counts only if they have not moved since the ``earlier`` state.
        """
        found = self._mismatch() or self._unanswered() or self._stray_transfer()
        if found or earlier is None:
            return found
        stalled = {
            rank
            for rank, status in self.running.items()
            if rank in earlier.running and earlier.running[rank].comm_log == status.comm_log
        }
        return self._unmet_ballot(stalled) or self._cycle(stalled)

    @functools.cached_property
    def waiting(self) -> dict[int, set[int]]:
        """For each running rank that is ahead of others, the ranks that it waits for."""
        waits: dict[int, set[int]] = {}
        for groups in self._groups.values():
            behind: dict[int, set[int]] = {}
            for rank in groups.keys() & self.running.keys():
                count = groups[rank].count
                if count not in behind:
                    behind[count] = {peer for peer, other in groups.items() if other.count < count}
                if behind[count]:
                    waits.setdefault(rank, set()).update(behind[count])
        for rank in self.running:
            if peers := self._blocked_on(rank):
                waits[rank] = peers
        return waits

    def describe(self, rank: int) -> str:
        status = self.running[rank]
        where = f" ({status.place})" if status.place else ""
        if rank not in self.waiting:
            return f"run{{s}} at {status.place}" if status.place else "still run{s}"
        return f"wait{{s}} in {status.blocked_in or self._last_operation(rank)}{where}"

    def _last_operation(self, rank: int) -> str:
        status = self.running[rank]
        if status.waits_in_store:
            return "new_group"
        for key, groups in self._groups.items():
            if rank in groups and groups[rank].count > (least := min(a.count for a in groups.values())):
                return self._operation(rank, key, least + 1).partition(" of ")[0]
        return status.comm_log.last[1] if status.comm_log.last else "a collective"

    def _operation(self, rank: int, key: str, number: int) -> str:
        known = self._groups[key][rank].recent.get(number)
        return known or self._recorded(rank, key).get(number, "a collective")

    def _recorded(self, rank: int, key: str) -> dict[int, str]:
        name, count = key.rpartition("/")[0], self._groups[key][rank].count
        entries = self.running[rank].recorded if rank in self.running else {}
        return {
            number: text for (group, _, number), text in entries.items() if group == name and number <= count
        }

    def _where(self, rank: int) -> str:
        return f" ({place})" if rank in self.running and (place := self.running[rank].place) else ""

    def _mismatch(self) -> str | None:
        for key, groups in self._groups.items():
            from_python = {rank: group_log.recent for rank, group_log in groups.items()}
            for calls in (from_python, {rank: self._recorded(rank, key) for rank in groups}):
                for number in sorted({number for recent in calls.values() for number in recent}):
                    made = {rank: recent[number] for rank, recent in calls.items() if number in recent}
                    if len(set(made.values())) > 1:
                        said = {r: f"called {self._operation(r, key, number)}{self._where(r)}" for r in made}
                        return f"the ranks' collectives do not match: {joined(said)}."
            if groups.keys() <= self.finished.keys():
                alike = len({group_log.numbers for group_log in groups.values()}) == 1
                if alike and len({group_log.signatures for group_log in groups.values()}) > 1:
                    return (
                        "the ranks' collectives do not match: early in the call, one differed between ranks "
                        "in its kind, size, dtype, reduction or root."
                    )
        return None

    def _unanswered(self) -> str | None:
        for key, groups in self._groups.items():
            done = {rank: group_log.count for rank, group_log in groups.items() if rank in self.finished}
            least = min(done.values(), default=None)
            if least is not None and (
                ahead := [r for r, group_log in groups.items() if group_log.count > least]
            ):
                said = {
                    rank: self.describe(rank)
                    if rank in self.running
                    else f"started {self._operation(rank, key, least + 1).partition(' of ')[0]}"
                    for rank in ahead
                }
                return self._without(said, [rank for rank, count in done.items() if count == least])
        return None

    def _without(self, waiting: Mapping[int, str], gone: list[int]) -> str:
        text = {
            rank: "did not run the cell" if rank in self.absent else "finished the cell without it"
            for rank in gone
        }
        return f"{joined(waiting)}, but {joined(text)}."

    def _stray_transfer(self) -> str | None:
        for groups in self._groups.values():
            for rank, operation, peers in self._open_transfers(groups):
                if peers and peers <= self.finished.keys():
                    verb = "wait{s} in" if rank in self.running else "started"
                    return self._without({rank: f"{verb} {operation}{self._where(rank)}"}, sorted(peers))
        return None

    @staticmethod
    def _open_transfers(groups: Mapping[int, GroupCommLog]) -> Iterator[tuple[int, str, set[int]]]:
        """Sends and receives whose other half has not been issued, with the ranks that could issue it."""

        def spare(receiver: int) -> int:
            sent = sum(group_log.sent[receiver] for group_log in groups.values())
            return groups[receiver].received.total() - sent

        for rank, group_log in groups.items():
            for peer, count in group_log.received.items():
                if peer == ANY_SOURCE:
                    if len(groups) == len(group_log.members) and spare(rank) > 0:
                        yield rank, "recv", set(groups) - {rank}
                elif peer in groups and count > groups[peer].sent[rank]:
                    yield rank, "recv", {peer}
            for peer, count in group_log.sent.items():
                unnamed = peer in groups and count > groups[peer].received[rank]
                if unnamed and (not groups[peer].received[ANY_SOURCE] or spare(peer) < 0):
                    yield rank, "send", {peer}

    def _blocked_on(self, rank: int) -> set[int]:
        """Whom a rank needs before its main thread can go on, where that is known for sure."""
        status = self.running[rank]
        if status.waits_in_store:
            return {
                peer
                for peer, other in self._comm_logs.items()
                if other.groups_made < status.comm_log.groups_made
            }
        if not status.blocked_in or not status.comm_log.last:
            return set()
        name, kind, detail = status.comm_log.last
        if name not in status.comm_log.groups:
            return set()
        groups = self._groups[_key(name, status.comm_log)]
        if kind == "collective":
            return {peer for peer, group_log in groups.items() if group_log.count < detail}
        return {detail} if (rank, kind, {detail}) in self._open_transfers(groups) else set()

    def _unmet_ballot(self, stalled: set[int]) -> str | None:
        """Find a rank that waits in a sharded model's vote while its peer waits in another collective.

        Those votes use a process group of their own, but all ranks make them in one order with their
        collectives.
        """
        for rank in sorted(stalled):
            comm_log = self.running[rank].comm_log
            for host, name in itertools.permutations(comm_log.groups, 2):
                if not is_host_group_of(host, name):
                    continue
                key = _key(name, comm_log)
                ballots, others = self._groups[_key(host, comm_log)], self._groups[key]
                for peer in sorted(stalled & ballots.keys() & others.keys()):
                    # A ballot always blocks, also on autograd's thread, whose stack is not looked at.
                    if ballots[peer].count < ballots[rank].count and others[peer].count > others[rank].count:
                        return (
                            f"the ranks' collectives do not match: rank {rank} is in a pass of a sharded "
                            f"model{self._where(rank)}; rank {peer} called "
                            f"{self._operation(peer, key, others[rank].count + 1)}{self._where(peer)}."
                        )
        return None

    def _cycle(self, stalled: set[int]) -> str | None:
        needs = {rank: self._blocked_on(rank) for rank in stalled}
        # Peel off every rank whose wait could end. Whoever is left waits for a finished or stuck rank.
        stuck = set(needs)
        while free := {rank for rank in stuck if not needs[rank] & (stuck | self.finished.keys())}:
            stuck -= free
        if not stuck:
            return None
        said = {rank: self.describe(rank) for rank in stuck}
        if gone := sorted(self.finished.keys() & {peer for rank in stuck for peer in needs[rank]}):
            return self._without(said, gone)
        return f"the ranks wait for each other: {joined(said)}."


def _key(name: str, comm_log: CommLog) -> str:
    """A key that tells process groups apart. Sibling groups made with split_group can share a name."""
    return f"{name}/{comm_log.groups[name].members[:1]}"


ANSWER_S = 0.25
SLOW_NOTE_S = 5.0


class HangDetector:
    """Polls one call's ranks for their status. A poll is open until all have answered, or time is up."""

    def __init__(self, now: float) -> None:
        self.due = now + 0.3
        self.heard: set[int] = set()
        """The ranks that have printed since the last poll. A flood of output can hold up their answers."""
        self._answers: dict[int, Status | None] = {}
        self._closes = math.inf
        self._earlier: CollectiveState | None = None
        self._stalled_since = now

    @property
    def is_open(self) -> bool:
        return self._closes < math.inf

    def open(self, now: float) -> None:
        self._answers, self._closes, self.due = {}, now + ANSWER_S, math.inf

    def receive(self, rank: int, status: Status | None) -> None:
        self._answers[rank] = status

    def close(self, pending: Set[int], now: float) -> dict[int, Status] | None:
        """End the open poll and return the running ranks' statuses, or return None if it is too early."""
        if not self.is_open or (now < self._closes and not pending <= self._answers.keys()):
            return None
        self._closes = math.inf
        return {rank: status for rank, status in self._answers.items() if status and rank in pending}

    def judge(
        self, collectives: CollectiveState, pending: Set[int], now: float, *, hurry: bool
    ) -> tuple[str | None, str]:
        """Why the call can never end, if that is certain, and a note on who waits if it is only slow."""
        earlier, self._earlier = self._earlier, collectives
        verdict = collectives.verdict(earlier)
        if (
            verdict and earlier and earlier.verdict(collectives)
        ):  # answers are not simultaneous: it must hold twice
            return verdict, ""
        self.due = now + (0.05 if verdict or hurry else 0.6)
        before = {rank: status.comm_log for rank, status in earlier.running.items()} if earlier else {}
        silent, self.heard = pending - collectives.running.keys() - self.heard, set()
        moved = any(before.get(rank) != collectives.running[rank].comm_log for rank in collectives.waiting)
        if moved or not (collectives.waiting or silent):
            self._stalled_since = now
        if now - self._stalled_since < SLOW_NOTE_S:
            return None, ""
        said = {
            rank: collectives.describe(rank)
            + (f" for {rank_label(collectives.waiting[rank])}" if rank in collectives.waiting else "")
            for rank in collectives.running
        } | dict.fromkeys(silent, "give{s} no answer, as when C code holds the GIL")
        return None, f"For {now - self._stalled_since:.0f} s: {joined(said)}."
