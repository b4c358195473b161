"""Keeping a rank's ledger."""

import functools
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch import c10d
from nbkit.group.protocol.ledger import ANY_SOURCE, Account, Ledger
from nbkit.group.worker.any_source import AnySourceWork

# ProcessGroup's methods, with the names that users know them by.
_COLLECTIVES = {
    "allreduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "barrier": "barrier",
    "allgather": "all_gather",
    "_allgather_base": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "gather": "gather",
    "scatter": "scatter",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "all_to_all_single": "all_to_all_single",
}
_SAME_SIZE = {"all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}


class _Book:
    """The running notes on one process group, from which an ``Account`` is drawn up."""

    def __init__(self) -> None:
        self.recent: deque[tuple[int, tuple[Any, ...]]] = deque(maxlen=32)
        self.numbers = self.signatures = self.counted_transfers = 0
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()


class Bookkeeper:
    """Notes each operation as it passes through ``ProcessGroup``, at a few microseconds apiece."""

    def __init__(self) -> None:
        self._books: weakref.WeakKeyDictionary[Any, _Book] = weakref.WeakKeyDictionary()
        self._last: tuple[str, str, int] | None = None
        self._settled: tuple[Any, ...] = ()
        self.transferring = 0
        """While above zero, a transfer is half booked, and a side thread must not trust the counts."""
        for method, name in _COLLECTIVES.items():
            self._wrap(method, functools.partial(self._collective, name))
        self._wrap("monitored_barrier", self._uncounted)  # gloo builds it from sends, more of them on rank 0
        self._wrap("send", functools.partial(self._transfer, "send"))
        self._wrap("recv", functools.partial(self._transfer, "recv"))
        self._wrap("recv_anysource", functools.partial(self._transfer, "any"))

    def reset(self) -> None:
        self._books.clear()
        self._settled = ()

    def begin_call(self) -> None:
        if self._last is None:
            return
        self._last = None
        for book in self._books.values():
            book.recent.clear()
            book.numbers = book.signatures = 0

    def closing_ledger(self) -> Ledger | None:
        """The ledger at the end of a call, or None if neither it nor the call before communicated."""
        groups = c10d.process_groups()
        state = (
            self._last,
            c10d.groups_made(),
            [(name, c10d.operations_issued(g)) for name, g in groups.items()],
        )
        unchanged, self._settled = state == self._settled and not self._last, state
        return None if unchanged else self.ledger()

    def ledger(self) -> Ledger:
        accounts = {}
        for name, group in c10d.process_groups().items():
            book = self._book(group)
            accounts[name] = Account(
                c10d.members(group),
                c10d.operations_issued(group) - book.counted_transfers,
                {number: _describe(*signature) for number, signature in list(book.recent)},
                book.numbers,
                book.signatures,
                book.sent.copy(),
                book.received.copy(),
            )
        return Ledger(accounts, c10d.groups_made(), self._last)

    def _book(self, group: Any) -> _Book:
        return self._books.get(group) or self._books.setdefault(group, _Book())

    def _wrap(self, method: str, booked: Callable[..., Any]) -> None:
        if original := getattr(dist.ProcessGroup, method, None):
            setattr(dist.ProcessGroup, method, lambda *args, **kwargs: booked(original, *args, **kwargs))

    def _collective(self, name: str, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = original(group, *args, **kwargs)
        book = self._book(group)
        number = c10d.operations_issued(group) - book.counted_transfers
        signature = _signature(name, args)
        book.recent.append((number, signature))
        # Ranks share one PYTHONHASHSEED, so these hashes can be compared.
        book.numbers = hash((book.numbers, number))
        book.signatures = hash((book.signatures, signature))
        self._last = group.group_name, "collective", number
        return work

    def _transfer(self, kind: str, original: Any, group: Any, tensors: Any, /, *args: Any) -> Any:
        book = self._book(group)
        members = c10d.members(group)
        if not members or (kind != "any" and not 0 <= args[0] < len(members)):
            return original(group, tensors, *args)
        peer = ANY_SOURCE if kind == "any" else members[args[0]]
        # Booked first: NCCL blocks inside a first transfer until the peer makes the matching one.
        (book.sent if kind == "send" else book.received)[peer] += 1
        self._last = group.group_name, "send" if kind == "send" else "recv", peer
        if not c10d.counts_transfers(group, tensors[0].device):
            return original(group, tensors, *args)
        work = self._uncounted(original, group, tensors, *args)
        return AnySourceWork(work) if kind == "any" else work

    def _uncounted(self, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.transferring += 1
        before = c10d.operations_issued(group)
        try:
            return original(group, *args, **kwargs)
        finally:
            self._book(group).counted_transfers += c10d.operations_issued(group) - before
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
