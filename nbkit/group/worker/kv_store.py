"""torch's rendezvous store as a rank sees it. The data is with the controller."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbkit._torch.c10d import Store
from nbkit.group.protocol.messages import StoreCall


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class OwnerStoreClient(Store):
    """Forwards each operation to the group's owner through ``ask``, which waits for the answer."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        super().__init__()
        self._ask = ask

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(StoreCall("set", [key], _as_bytes(value)))

    def get(self, key: str) -> bytes:
        return bytes(self._ask(StoreCall("get", [key]))[0])

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return list(self._ask(StoreCall("get", keys)))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        try:
            self._ask(StoreCall("get", keys), timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise dist.DistStoreError(f"wait timeout after {timeout}, keys: {keys}") from None

    def add(self, key: str, value: int) -> int:
        return int(self._ask(StoreCall("add", [key], value)))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        call = StoreCall("compare_set", [key], _as_bytes(desired_value), _as_bytes(expected_value))
        return bytes(self._ask(call))

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask(StoreCall("check", keys)))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask(StoreCall("delete", [key])))

    def num_keys(self) -> int:
        return int(self._ask(StoreCall("count", [])))

    # The names by which torch's C++ looks these up.
    deleteKey = delete_key
    getNumKeys = num_keys

    def clone(self) -> "OwnerStoreClient":
        return self
