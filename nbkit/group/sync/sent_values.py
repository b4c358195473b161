"""The kernel's record of what each rank has been sent."""

import copy
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbkit.display.ranks import ranks_by_value
from nbkit.group.codec.definitions import NOTEBOOK
from nbkit.group.protocol.deltas import Contents, Receipt, Stamp
from nbkit.group.sync.outbound import ValueInfo


@dataclass
class SentValue:
    """A notebook object as it was when surveyed. Two are equal if it is the same object, unchanged."""

    value: Any
    survey: ValueInfo

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SentValue)
            and self.value is other.value
            and self.survey.digest == other.survey.digest
        )


@dataclass
class SentValues:
    """What some ranks have of the notebook."""

    variables: dict[str, SentValue] = field(default_factory=dict)
    definitions: dict[int, bytes] = field(default_factory=dict)
    """Digests by token."""
    links: set[int] = field(default_factory=set)
    """The ids of the parts of ``variables`` that a later variable can refer to."""
    sources: set[str] = field(default_factory=set)
    changes: int = 0
    """How many of the changes to the kernel's environment these ranks have been sent."""
    retired: int = 0
    """How many of the tokens of dead units they have been sent."""

    def take(self, receipt: Receipt) -> None:
        for name in receipt.dropped:
            self.variables.pop(name, None)
        for token in receipt.lost_definitions:
            self.definitions.pop(token, None)
        self.links.difference_update(receipt.dead_links)
        self.drop_unheld_links()

    def start_from(self, contents: Contents, origins: "Origins") -> None:
        """Replace the record by what a rank has after a restore.

        Copies of replaced objects count as stale.
        """
        self.variables = {name: origins.sent(name, stamp) for name, stamp in contents.stamps.items()}
        self.definitions, self.sources, self.retired, self.links = {}, set(), 0, set(contents.links)
        self.drop_unheld_links()

    def copy(self) -> "SentValues":
        return SentValues(*map(copy.copy, vars(self).values()))

    def drop_unheld_links(self) -> None:
        """Forget links that no variable holds, since a dead object's id may go to another."""
        self.links &= {key for sent in self.variables.values() for key in sent.survey.parts}


_origin_numbers = itertools.count()
"""One count for all groups, since a snapshot takes its stamps to another."""


class Origins:
    """By name, the notebook's object that was last sent, under a number that no other gets.

    It outlasts the ranks, so that those restored from a snapshot need not be sent what they have.
    """

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, SentValue]] = {}

    def stamp(self, name: str, sent: SentValue) -> Stamp:
        number, last = self._last.get(name, (0, None))
        if last is None or last.value is not sent.value:
            number = next(_origin_numbers)
        self._last[name] = number, sent
        return Stamp(NOTEBOOK, number, sent.survey.digest)

    def sent(self, name: str, stamp: Stamp) -> SentValue:
        number, last = self._last.get(name, (0, None))
        if last is None or (NOTEBOOK, number) != stamp[:2]:
            return out_of_date(object())
        return last if last.survey.digest == stamp.digest else out_of_date(last.value)

    def numbers(self) -> list[int]:
        return [number for number, _ in self._last.values()]

    def prune(self, namespace: Mapping[str, Any]) -> None:
        for name in [n for n, (_, sent) in self._last.items() if namespace.get(n, self) is not sent.value]:
            del self._last[name]


def out_of_date(value: Any) -> SentValue:
    """A record that equals nothing in the notebook, so that the value is sent again."""
    return SentValue(value, ValueInfo(b"out of date", set(), {}, set()))


class SentValuesByRank:
    """Ranks that hold the same share one record, so that a call to all of them is packed once."""

    def __init__(self, size: int) -> None:
        self._records = {tuple(range(size)): SentValues()}

    def of(self, ranks: Collection[int]) -> dict[tuple[int, ...], SentValues]:
        """The records of these ranks, parted from those of all others so that they can be changed."""
        chosen, found = set(ranks), {}
        for sharers, record in list(self._records.items()):
            if chosen.issuperset(sharers):
                found[sharers] = record
            elif inside := tuple(rank for rank in sharers if rank in chosen):
                self._records[tuple(rank for rank in sharers if rank not in chosen)] = self._records.pop(
                    sharers
                )
                found[inside] = self._records[inside] = record.copy()
        return found

    def copy(self) -> "SentValuesByRank":
        twin = copy.copy(self)
        twin._records = {sharers: record.copy() for sharers, record in self._records.items()}
        return twin

    def merge(self) -> None:
        """Let ranks that have come to hold the same share a record again."""
        if len(self._records) > 1:
            records = list(self._records.values())
            alike = ranks_by_value(
                (rank, first)
                for sharers, first in zip(self._records, map(records.index, records), strict=True)
                for rank in sharers
            )
            self._records = {tuple(ranks): records[first] for first, ranks in alike.items()}
