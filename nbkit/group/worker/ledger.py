"""Keeping a rank's ledger."""

from typing import Any

from nbkit._torch import c10d
from nbkit._torch.traffic import Traffic
from nbkit.group.protocol.ledger import Account, Ledger


class Bookkeeper(Traffic):
    """Draws up ledgers from the notes on this rank's traffic."""

    _settled: tuple[Any, ...] = ()

    def reset(self) -> None:
        super().reset()
        self._settled = ()

    def closing_ledger(self) -> Ledger | None:
        """The ledger at the end of a call, or None if neither it nor the call before communicated."""
        counts = [(name, c10d.operations_issued(group)) for name, group in c10d.process_groups().items()]
        state = self.last, c10d.groups_made(), counts
        unchanged, self._settled = state == self._settled and not self.last, state
        return None if unchanged else self.ledger()

    def ledger(self) -> Ledger:
        accounts = {}
        for name, group in c10d.process_groups().items():
            book = self.book(group)
            accounts[name] = Account(
                c10d.members(group),
                c10d.operations_issued(group) - book.counted_transfers,
                book.described(),
                book.numbers,
                book.signatures,
                book.sent.copy(),
                book.received.copy(),
            )
        return Ledger(accounts, c10d.groups_made(), self.last)
