"""Marking code that an interrupt must not cut short. On an nbkit rank, the interrupt waits for its end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_threads: list[int] = []


@contextmanager
def uninterruptible() -> Iterator[None]:
    _threads.append(threading.get_ident())
    try:
        yield
    finally:
        _threads.remove(threading.get_ident())


class Interruptible:
    """Lifts the enclosing ``uninterruptible`` for a block. As a class, it takes no interrupt as it exits."""

    def __enter__(self) -> None:
        _threads.remove(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        _threads.append(threading.get_ident())


def is_uninterruptible() -> bool:
    return threading.get_ident() in _threads
