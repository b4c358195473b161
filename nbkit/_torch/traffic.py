"""Noting each collective and transfer as it passes through ``ProcessGroup``, which this patches."""

import functools
import weakref
from collections import Counter, deque
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch import c10d

ANY_SOURCE = -1
_SAME_SIZE = {"all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}


class GroupTraffic:
    """The running notes on one process group."""

    def __init__(self) -> None:
        self.recent: deque[tuple[int, tuple[Any, ...]]] = deque(maxlen=32)
        self.numbers = self.signatures = self.transfers = self.counted_transfers = 0
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()

    def described(self) -> dict[int, str]:
        """The last collectives in words, by their numbers."""
        return {number: _describe(*signature) for number, signature in list(self.recent)}


class Traffic:
    """Notes this rank's traffic. Making one patches ``ProcessGroup``, at a few microseconds an operation."""

    def __init__(self) -> None:
        self._by_group: weakref.WeakKeyDictionary[Any, GroupTraffic] = weakref.WeakKeyDictionary()
        self.last: tuple[str, str, int] | None = None
        """The last operation: its group, "collective", "send" or "recv", and its number or peer."""
        self.transferring = 0
        """While above zero, a transfer is half booked, and a side thread must not trust the counts."""
        c10d.route_calls(
            {method: functools.partial(self._collective, name) for method, name in c10d.COLLECTIVES.items()}
            | {
                "monitored_barrier": self._uncounted,  # gloo builds it from sends, more of them on rank 0
                "send": functools.partial(self._transfer, "send"),
                "recv": functools.partial(self._transfer, "recv"),
                "recv_anysource": functools.partial(self._transfer, "any"),
            }
        )

    def reset(self) -> None:
        """Forget all, since new backends count from zero."""
        self._by_group.clear()

    def begin_call(self) -> None:
        """Forget which collectives were made, but not how many."""
        if self.last is None:
            return
        self.last = None
        for group_traffic in self._by_group.values():
            group_traffic.recent.clear()
            group_traffic.numbers = group_traffic.signatures = 0

    def group_traffic(self, group: Any) -> GroupTraffic:
        return self._by_group.get(group) or self._by_group.setdefault(group, GroupTraffic())

    def _collective(self, name: str, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = original(group, *args, **kwargs)
        group_traffic = self.group_traffic(group)
        number = c10d.operations_issued(group) - group_traffic.counted_transfers
        signature = _signature(name, args)
        group_traffic.recent.append((number, signature))
        # Ranks share one PYTHONHASHSEED, so these hashes can be compared.
        group_traffic.numbers = hash((group_traffic.numbers, number))
        group_traffic.signatures = hash((group_traffic.signatures, signature))
        self.last = group.group_name, "collective", number
        return work

    def _transfer(self, kind: str, original: Any, group: Any, tensors: Any, /, *args: Any) -> Any:
        group_traffic = self.group_traffic(group)
        members = c10d.members(group)
        if not members or (kind != "any" and not 0 <= args[0] < len(members)):
            return original(group, tensors, *args)
        peer = ANY_SOURCE if kind == "any" else members[args[0]]
        # Booked first: NCCL blocks inside a first transfer until the peer makes the matching one.
        (group_traffic.sent if kind == "send" else group_traffic.received)[peer] += 1
        group_traffic.transfers += 1
        self.last = group.group_name, "send" if kind == "send" else "recv", peer
        if not c10d.counts_transfers(group, tensors[0].device):
            return original(group, tensors, *args)
        return self._uncounted(original, group, tensors, *args)

    def _uncounted(self, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.transferring += 1
        before = c10d.operations_issued(group)
        try:
            return original(group, *args, **kwargs)
        finally:
            self.group_traffic(group).counted_transfers += c10d.operations_issued(group) - before
            self.transferring -= 1


def _signature(name: str, args: tuple[Any, ...]) -> tuple[str, int, str, int, int]:
    """What must be alike on all ranks: name, element count, dtype, reduction and root."""
    size, dtype, reduction, root = -1, "", -1, -1
    if args:
        first = args[0][0] if isinstance(args[0], list) and args[0] else args[0]
        if name == "all_gather" and isinstance(first, list):
            size, dtype = sum(part.numel() for part in first), str(first[0].dtype)
        elif name in _SAME_SIZE and isinstance(first, torch.Tensor):
            size, dtype = first.numel(), str(first.dtype)
        if hasattr(args[-1], "reduceOp"):
            reduction = int(args[-1].reduceOp.op)
        root = getattr(args[-1], "rootRank", -1)
    return name, size, dtype, reduction, root


def _describe(name: str, size: int, dtype: str, reduction: int, root: int) -> str:
    text = name if size < 0 else f"{name} of {size} {dtype.removeprefix('torch.')}"
    if reduction > 0:
        text += f" with {dist.ReduceOp.RedOpType(reduction).name}"
    return text if root < 0 else f"{text} rooted at {root}"
