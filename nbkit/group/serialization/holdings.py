"""The kernel's record of what each rank has been sent."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from nbkit.display.ranks import ranks_by_value
from nbkit.group.protocol.shipment import Receipt
from nbkit.group.serialization.outbound import Survey


@dataclass
class Sent:
    """A notebook object as it was when surveyed. Two are equal if it is the same object, unchanged."""

    value: Any
    survey: Survey

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Sent)
            and self.value is other.value
            and self.survey.digest == other.survey.digest
        )


@dataclass
class Holdings:
    """What some ranks have of the notebook."""

    variables: dict[str, Sent] = field(default_factory=dict)
    definitions: dict[int, bytes] = field(default_factory=dict)
    """Digests by token."""
    links: set[int] = field(default_factory=set)
    """The ids of the parts of ``variables`` that a later variable can refer to."""
    sources: set[str] = field(default_factory=set)
    changes: int = 0
    """How many of the changes to the kernel's surroundings."""
    retired: int = 0
    """Likewise of the units that have died."""

    def take(self, receipt: Receipt) -> None:
        for name in receipt.dropped:
            self.variables.pop(name, None)
        for token in receipt.lost_definitions:
            self.definitions.pop(token, None)
        self.links.difference_update(receipt.dead_links)
        self.drop_unheld_links()

    def drop_unheld_links(self) -> None:
        """An id may go to another object once no variable here keeps its own alive."""
        self.links &= {key for sent in self.variables.values() for key in sent.survey.parts}


class HoldingsByRank:
    """Ranks that hold the same share one record, so that a call to all of them is packed once."""

    def __init__(self, size: int) -> None:
        self._records = {tuple(range(size)): Holdings()}

    def of(self, ranks: Collection[int]) -> dict[tuple[int, ...], Holdings]:
        """The records of these ranks, parted from those of all others so that they can be changed."""
        chosen, found = set(ranks), {}
        for sharers, record in list(self._records.items()):
            if chosen.issuperset(sharers):
                found[sharers] = record
            elif inside := tuple(rank for rank in sharers if rank in chosen):
                self._records[tuple(rank for rank in sharers if rank not in chosen)] = self._records.pop(
                    sharers
                )
                found[inside] = self._records[inside] = Holdings(*map(copy.copy, vars(record).values()))
        return found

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
