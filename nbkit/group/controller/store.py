"""torch's rendezvous store, kept in the kernel and reached over the group's own connections.

Unlike a TCPStore it opens no port, and a rank that waits in it (in ``new_group``) can be seen and released.
"""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbkit._torch.c10d import Store


class StoreServer:
    """The kernel's side."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiting: list[tuple[Sequence[str], Callable[[Any], None]]] = []
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._waiting.clear()

    def serve(self, reply: Callable[[Any], None], operation: str, *args: Any) -> None:
        with self._lock:
            answers = []
            if operation == "get":
                self._waiting.append((args[0], reply))
            else:
                answers.append((reply, self._apply(operation, *args)))
            waiting, self._waiting = self._waiting, []
            for keys, waiter in waiting:
                if all(key in self._values for key in keys):
                    answers.append((waiter, [self._values[key] for key in keys]))
                else:
                    self._waiting.append((keys, waiter))
        for waiter, answer in answers:
            waiter(answer)

    def _apply(self, operation: str, key: Any = None, value: Any = None, expected: bytes = b"") -> Any:
        values = self._values
        if operation == "set":
            values[key] = value
        elif operation == "add":
            values[key] = b"%d" % (int(values.get(key, b"0")) + value)
            return int(values[key])
        elif operation == "compare_set":
            if values.get(key, b"") == expected:
                values[key] = value
            return values.get(key, expected)
        elif operation == "check":
            return all(each in values for each in key)
        elif operation == "delete":
            return values.pop(key, None) is not None
        return len(values)


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class KernelStore(Store):
    """A rank's side. ``ask`` sends a request to the kernel and waits for the answer."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        super().__init__()
        self._ask = ask

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("store", "set", key, _as_bytes(value))

    def get(self, key: str) -> bytes:
        return bytes(self._ask("store", "get", [key])[0])

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        try:
            self._ask("store", "get", keys, timeout=timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise dist.DistStoreError(f"wait timeout after {timeout}, keys: {keys}") from None

    def add(self, key: str, value: int) -> int:
        return int(self._ask("store", "add", key, value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return bytes(
            self._ask("store", "compare_set", key, _as_bytes(desired_value), _as_bytes(expected_value))
        )

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask("store", "check", keys))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("store", "delete", key))

    def num_keys(self) -> int:
        return int(self._ask("store", "count"))

    # The names by which torch's C++ looks these up.
    deleteKey = delete_key
    getNumKeys = num_keys

    def clone(self) -> "KernelStore":
        return self
