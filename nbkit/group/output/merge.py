"""Lining up the ranks' output, so that what all say alike appears once."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

HOLD_S = 0.6


class _Item(NamedTuple):
    """A line or display that is held. Items with equal keys say the same."""

    key: Hashable
    payload: Any
    time: float


class Merger:
    """Holds each rank's items briefly, in case the others say the same.

    >>> merger = Merger([0, 1])
    >>> for rank, lines in enumerate(["a x b", "a y b"]):
    ...     for line in lines.split():
    ...         merger.add(rank, line, None, now=0)
    >>> [(key, list(by_rank)) for key, by_rank in merger.take(now=1)]
    [('a', [0, 1]), ('x', [0]), ('y', [1]), ('b', [0, 1])]
    """

    def __init__(self, ranks: Iterable[int]) -> None:
        self._queues: dict[int, deque[_Item]] = {rank: deque() for rank in ranks}
        self._held: dict[int, Counter[Hashable]] = {rank: Counter() for rank in self._queues}
        self.backlog = 0

    def add(self, rank: int, key: Hashable, payload: Any, now: float) -> None:
        self._queues[rank].append(_Item(key, payload, now))
        self._held[rank][key] += 1
        self.backlog += 1

    def take(self, now: float = math.inf) -> Iterator[tuple[Any, dict[int, Any]]]:
        """Each item that is ready, as its key and its payload by rank. By default, all that are held."""
        queues = self._queues
        while self.backlog:
            heads = [queue[0] for queue in queues.values() if queue]
            if len(heads) == len(queues) and all(head.key == heads[0].key for head in heads):
                yield heads[0].key, {rank: self._pop(rank).payload for rank in queues}
                continue
            if now - min(head.time for head in heads) < HOLD_S:
                return
            first = next(iter(queues.values()))
            shared = next((i for i in first if all(i.key in held for held in self._held.values())), None)
            runs: dict[tuple[Hashable, ...], dict[int, list[_Item]]] = {}
            for rank, queue in queues.items():
                run = []
                while queue and (queue[0].key != shared.key if shared else now - queue[0].time >= HOLD_S / 2):
                    run.append(self._pop(rank))
                runs.setdefault(tuple(item.key for item in run), {})[rank] = run
            for keys, by_rank in runs.items():
                for index, key in enumerate(keys):
                    yield key, {rank: run[index].payload for rank, run in by_rank.items()}

    def _pop(self, rank: int) -> _Item:
        item, held = self._queues[rank].popleft(), self._held[rank]
        if held[item.key] == 1:
            held.pop(item.key)
        else:
            held[item.key] -= 1
        self.backlog -= 1
        return item
