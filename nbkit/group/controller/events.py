"""What the ranks have sent, in order, for the one thread that sees a call through."""

import contextlib
import queue
from collections import deque

from nbkit.group.protocol.wire import Message


class Events:
    """A queue in which news that can wait wakes nobody, since each waking is a tenth of a small call.

    >>> events = Events()
    >>> events.put(0, ("done",), urgent=False)
    >>> events.get(timeout=0), events.get(timeout=0)
    ((0, ('done',)), None)
    """

    def __init__(self) -> None:
        self._items: deque[tuple[int, Message]] = deque()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, rank: int, message: Message, *, urgent: bool = True) -> None:
        self._items.append((rank, message))
        if urgent:
            self.ring()

    def ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def get(self, timeout: float) -> tuple[int, Message] | None:
        """The oldest event. If there is none, wait for an urgent one; None may come before the time is up."""
        if not self._items:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=timeout)
        return self._items.popleft() if self._items else None
