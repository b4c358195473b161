"""Pairing answers with the questions that wait for them. Both the kernel and the ranks ask."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any


class PendingReplies:
    """The open questions of one asker."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, tuple[object, Future[Any]]] = {}

    @contextmanager
    def open(self, topic: object) -> Iterator[tuple[int, Future[Any]]]:
        """A number to send with a question, and the future that its answer will fill."""
        number = next(self._numbers)
        future: Future[Any] = Future()
        self._open[number] = topic, future
        try:
            yield number, future
        finally:
            del self._open[number]

    def answer(self, number: int, value: Any) -> None:
        """Fill a request's future. An answer that nobody waits for any more is dropped."""
        if request := self._open.get(number):
            with suppress(InvalidStateError):
                request[1].set_result(value)

    def answer_all(self, value: Any) -> None:
        for number in list(self._open):
            self.answer(number, value)

    def waiting(self, kind: type) -> list[int]:
        """The numbers of the unanswered requests whose topic is of a kind."""
        return [
            n
            for n, (topic, future) in list(self._open.items())
            if isinstance(topic, kind) and not future.done()
        ]
