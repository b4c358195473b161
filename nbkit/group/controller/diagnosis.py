"""Reading the ranks' ledgers: is this wait certain never to end, or is somebody only slow?"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nbkit.display.ranks import joined
from nbkit.group.protocol.ledger import ANY_SOURCE, Account, Ledger, Status, is_host_group_of


@dataclass
class Scene:
    """All ranks at one moment. A running rank that did not answer is in neither mapping."""

    finished: Mapping[int, Ledger]
    running: Mapping[int, Status]
    absent: frozenset[int] = frozenset()
    """Finished ranks that the call was not for."""

    def __post_init__(self) -> None:
        self._ledgers = {**self.finished, **{rank: status.ledger for rank, status in self.running.items()}}
        self._groups: dict[str, dict[int, Account]] = {}
        for rank, ledger in sorted(self._ledgers.items()):
            for name, account in ledger.accounts.items():
                self._groups.setdefault(_key(name, ledger), {})[rank] = account

    def verdict(self, earlier: "Scene | None" = None) -> str | None:
        """What is certainly wrong, or None. Ranks that all run must be as in the earlier scene."""
        found = self._mismatch() or self._unanswered() or self._stray_transfer()
        if found or earlier is None:
            return found
        stalled = {
            rank
            for rank, status in self.running.items()
            if rank in earlier.running and earlier.running[rank].ledger == status.ledger
        }
        return self._unmet_ballot(stalled) or self._cycle(stalled)

    @functools.cached_property
    def waiting(self) -> dict[int, set[int]]:
        """For each running rank that is ahead of others, the ranks that it waits for."""
        waits: dict[int, set[int]] = {}
        for accounts in self._groups.values():
            behind: dict[int, set[int]] = {}
            for rank in accounts.keys() & self.running.keys():
                count = accounts[rank].count
                if count not in behind:
                    behind[count] = {peer for peer, other in accounts.items() if other.count < count}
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
        for key, accounts in self._groups.items():
            if rank in accounts and accounts[rank].count > (least := min(a.count for a in accounts.values())):
                return self._operation(rank, key, least + 1).partition(" of ")[0]
        return status.ledger.last[1] if status.ledger.last else "a collective"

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
        for key, accounts in self._groups.items():
            from_python = {rank: account.recent for rank, account in accounts.items()}
            for calls in (from_python, {rank: self._recorded(rank, key) for rank in accounts}):
                for number in sorted({number for recent in calls.values() for number in recent}):
                    made = {rank: recent[number] for rank, recent in calls.items() if number in recent}
                    if len(set(made.values())) > 1:
                        said = {r: f"called {self._operation(r, key, number)}{self._where(r)}" for r in made}
                        return f"the ranks' collectives do not match: {joined(said)}."
            if accounts.keys() <= self.finished.keys():
                alike = len({account.numbers for account in accounts.values()}) == 1
                if alike and len({account.signatures for account in accounts.values()}) > 1:
                    return (
                        "the ranks' collectives do not match: early in the call, one differed between ranks "
                        "in its kind, size, dtype, reduction or root."
                    )
        return None

    def _unanswered(self) -> str | None:
        for key, accounts in self._groups.items():
            done = {rank: account.count for rank, account in accounts.items() if rank in self.finished}
            least = min(done.values(), default=None)
            if least is not None and (
                ahead := [r for r, account in accounts.items() if account.count > least]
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
        for accounts in self._groups.values():
            for rank, operation, peers in self._open_transfers(accounts):
                if peers and peers <= self.finished.keys():
                    verb = "wait{s} in" if rank in self.running else "started"
                    return self._without({rank: f"{verb} {operation}{self._where(rank)}"}, sorted(peers))
        return None

    @staticmethod
    def _open_transfers(accounts: Mapping[int, Account]) -> Iterator[tuple[int, str, set[int]]]:
        """Sends and receives whose other half has not been issued, with the ranks that could issue it."""

        def spare(receiver: int) -> int:
            sent = sum(account.sent[receiver] for account in accounts.values())
            return accounts[receiver].received.total() - sent

        for rank, account in accounts.items():
            for peer, count in account.received.items():
                if peer == ANY_SOURCE:
                    if len(accounts) == len(account.members) and spare(rank) > 0:
                        yield rank, "recv", set(accounts) - {rank}
                elif peer in accounts and count > accounts[peer].sent[rank]:
                    yield rank, "recv", {peer}
            for peer, count in account.sent.items():
                unnamed = peer in accounts and count > accounts[peer].received[rank]
                if unnamed and (not accounts[peer].received[ANY_SOURCE] or spare(peer) < 0):
                    yield rank, "send", {peer}

    def _blocked_on(self, rank: int) -> set[int]:
        """Whom a rank needs before its main thread can go on, where that is known for sure."""
        status = self.running[rank]
        if status.waits_in_store:
            return {
                peer for peer, other in self._ledgers.items() if other.groups_made < status.ledger.groups_made
            }
        if not status.blocked_in or not status.ledger.last:
            return set()
        name, kind, detail = status.ledger.last
        if name not in status.ledger.accounts:
            return set()
        accounts = self._groups[_key(name, status.ledger)]
        if kind == "collective":
            return {peer for peer, account in accounts.items() if account.count < detail}
        return {detail} if (rank, kind, {detail}) in self._open_transfers(accounts) else set()

    def _unmet_ballot(self, stalled: set[int]) -> str | None:
        """A sharded model's ballots go by the host, but on all ranks in one order with its collectives."""
        for rank in sorted(stalled):
            ledger = self.running[rank].ledger
            for host, name in itertools.permutations(ledger.accounts, 2):
                if not is_host_group_of(host, name):
                    continue
                key = _key(name, ledger)
                ballots, others = self._groups[_key(host, ledger)], self._groups[key]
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


def _key(name: str, ledger: Ledger) -> str:
    """What tells a process group apart. Sibling groups made with split_group can share a name."""
    return f"{name}/{ledger.accounts[name].members[:1]}"
