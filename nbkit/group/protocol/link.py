"""What the owner needs of the ranks that were started for it, wherever they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nbkit.group.protocol.board import BoardAddress
from nbkit.group.protocol.messages import FromRank, ToRank
from nbkit.group.protocol.wire import encode

EXIT_GRACE_S = 3.0


class Link(Protocol):
    """The owner's connection to one rank."""

    host: str
    device: str

    @property
    def transferring(self) -> bool:
        """Whether a long message is moving to the rank or from it."""

    def listen(self, receive: Callable[[FromRank], None]) -> None:
        """Pass on each message from a thread. The last is an ``Exit``."""

    def send(self, message: ToRank, pieces: list[Any]) -> None:
        """Send a message, which ``pieces`` encode. This never waits for the rank."""

    def wait(self, timeout: float) -> bool:
        """Whether the rank has ended within the time."""


class GroupLayout(NamedTuple):
    """Where the ranks are, and whether a launcher put them there."""

    devices: list[str]
    backend: str
    launched: bool
    board: BoardAddress | None


@dataclass
class RankLinks:
    """The links to all ranks of one generation."""

    links: Sequence[Link]
    backend: str
    release: Callable[[], None] | None = None
    """Frees what a launcher holds, once the ranks have ended."""
    board: BoardAddress | None = None

    def layout(self) -> GroupLayout:
        return GroupLayout([link.device for link in self.links], self.backend, bool(self.release), self.board)

    def transferring(self) -> list[int]:
        """The ranks to or from which a long message is moving."""
        return [rank for rank, link in enumerate(self.links) if link.transferring]

    def start_again(self) -> bool:
        """Start new ranks under the same launcher. Returns False unless all their relays are still there."""
        return False

    def send(self, ranks: Sequence[int], message: ToRank) -> None:
        pieces = encode(message)
        for rank in ranks:
            self.links[rank].send(message, pieces)
