"""Steps that succeed on all ranks or fail on all, so that no rank is left waiting."""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any, TypeVar

import torch.distributed as dist

from nbkit.display import rank_label
from nbkit.distributed import barrier, get_rank
from nbkit.distributed.collectives import group_size
from nbkit.distributed.identity import is_supervised
from nbkit.errors import CheckpointError

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]

_ROLL_CALL_S = 30.0
_BACKGROUND_PATIENCE_S = 1800.0


def together(gather: Gather, action: str, step: Callable[[], T]) -> list[T]:
    """Run ``step`` and return every rank's result. If it raised on any rank, raise on all."""
    result, failure, message = None, None, None
    try:
        result = step()
    except Exception as error:
        failure = error
        is_explained = isinstance(error, CheckpointError)
        message = str(error) if is_explained else f"Could not {action}: {type(error).__name__}: {error}"
    outcomes = gather((result, message))
    if failed := {rank: text for rank, (_, text) in enumerate(outcomes) if text is not None}:
        where = "" if len(failed) == len(outcomes) else f" (on {rank_label(failed)})"
        cause = failure.__cause__ if isinstance(failure, CheckpointError) else failure
        raise CheckpointError((message or failed[min(failed)]) + where) from cause
    return [theirs for theirs, _ in outcomes]


def alone(value: Any) -> list[Any]:
    """Gather from this process only."""
    return [value]


def _wait(condition: Callable[[], object], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
    return True


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()


def roll_call(function: str, timeout: float | None) -> None:
    """Wait until all ranks have made the same call. A collective that one never enters would hang."""
    size = group_size()
    if size == 1:
        return
    if timeout is None and is_supervised():
        barrier()
        return
    store, key, timeout = _store(), f"nbkit/{function}", timeout or _ROLL_CALL_S
    full = -(-store.add(key, 1) // size) * size
    if _wait(lambda: store.add(key, 0) >= full, timeout):
        return
    present = store.add(key, -1) + 1
    if present >= full:  # The last rank came just as this one gave up.
        store.add(key, 1)
        return
    raise CheckpointError(
        f"Rank {get_rank()} called {function}, but not all {size} ranks did within {timeout:g} s. "
        "Every rank must call it: remove any `if rank == 0` around it. "
        "If the others are only slow, pass a longer timeout=."
    )


class StoreGather:
    """Gathers through the group's key-value store, which a background thread may use at any time.

    A collective there could pair with one of the training loop's, and would not survive a group's repair.
    """

    def __init__(self, name: str) -> None:
        self._name, self._rank, self._size = name, get_rank(), group_size()
        self._store: Any = _store() if self._size > 1 else dist.HashStore()  # type: ignore[attr-defined]
        self._sent: list[bytes] = []

    def __call__(self, value: Any) -> list[Any]:
        self._sent.append(pickle.dumps(value))
        received: list[bytes] = []
        if not _wait(lambda: self._exchange(received), _BACKGROUND_PATIENCE_S):
            raise CheckpointError(
                f"A background save waited {_BACKGROUND_PATIENCE_S:g} s for other ranks in vain."
            )
        return [pickle.loads(message) for message in received]

    def close(self) -> None:
        """Sign off. Rank 0 may host the store, so it waits until the others have."""
        self._sent.append(b"done")
        with suppress(RuntimeError):  # The store may be gone, or unable to delete.
            if self._rank != 0:
                self._store.set(self._key(len(self._sent) - 1, self._rank), self._sent[-1])
            elif _wait(lambda: self._exchange([]), _ROLL_CALL_S):
                for turn, rank in product(range(len(self._sent)), range(self._size)):
                    self._store.delete_key(self._key(turn, rank))

    def _key(self, turn: int, rank: int) -> str:
        return f"nbkit/{self._name}/{turn}/{rank}"

    def _exchange(self, received: list[bytes]) -> bool:
        """Add the latest turn's messages to ``received`` if all are there."""
        keys = [self._key(len(self._sent) - 1, rank) for rank in range(self._size)]
        try:
            for turn, message in enumerate(self._sent):
                if not self._store.check([key := self._key(turn, self._rank)]):
                    self._store.set(key, message)
            if self._store.check(keys):
                received += [self._store.get(key) for key in keys]
        except dist.DistError:
            raise
        except RuntimeError:
            # While a group is being repaired, its store refuses for a moment, and is then emptied.
            return False
        return bool(received)
