"""``memory_holders``: which variables hold the memory."""

import inspect
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import torch

from nbkit.display import Block, Cell, Layout, Table, bar, format_bytes, notebook_shell
from nbkit.display.table import Sentence, shortened
from nbkit.monitor.memory import census
from nbkit.monitor.memory.census import Census, Trail

NO_NAME = "(no name)"
_ROWS_SHOWN = 12
_NODE_BYTES = 700  # resident memory grows by 650 to 830 bytes a node, for a perceptron and a transformer
_LEAKING_PASSES = 10  # fewer are an ordinary step's, as with a `loss` or several views of a batch
_CELL_RESULT = re.compile(r"_{1,3}|_\d+|Out|_oh")
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|CUDA (error: )?out of memory"
    r"|Cuda failure \d* ?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|could not create a memory\b"
    r"|^\[enforce fail a$",  # all that is left of the CPU allocator's message when there is no room for it
)
_ADVICE = {
    census.GRAPH: "Store loss.item() or a detached tensor, and evaluate under torch.no_grad().",
    census.NODES: "A graph's nodes outlast backward(). Store loss.item() or a detached tensor.",
    census.RESULT: "Free one with %xdel: `%xdel _7` frees Out[7].",
    census.FAILED: "Its traceback keeps the variables of the functions that it came through.",
}


class Holder(NamedTuple):
    """The memory of one ``kind`` that a name keeps alive on one device."""

    name: str
    nbytes: int
    kind: str
    device: str
    shared_with: tuple[str, ...] = ()
    """Other variables that hold most of it too, so that deleting this one alone would not free it."""

    def described(self) -> str:
        name = f"`{self.name}`"
        return {
            census.GRAPH: f"autograd graphs kept alive by {name}",
            census.NODES: f"the nodes of autograd graphs kept alive by {name}",
            census.TENSORS: name,
            census.ARRAYS: name,
            census.RESULT: f"the old cell result {name}",
            census.STATE: f"the state of {name}",
            census.FAILED: "the variables of the functions that raised",
            census.UNNAMED: "tensors that no name reaches",
        }.get(self.kind, f"the {self.kind} of {name}")


@dataclass(frozen=True, repr=False)
class MemoryHolders(Layout):
    """What ``memory_holders`` found. ``rows`` has a ``Holder`` for each name and kind, the largest first."""

    rows: list[Holder]
    resident_bytes: int = 0
    """The process's resident memory before the count."""
    _graphs: Mapping[str, census.KeptGraphs] = field(default_factory=dict)

    @property
    def unexplained_bytes(self) -> int:
        """The resident memory beyond that of the rows on the CPU."""
        return max(self.resident_bytes - sum(row.nbytes for row in self.rows if row.device == "cpu"), 0)

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self.rows)

    @property
    def finding(self) -> str:
        """The sentence that heads the view. If a GPU is in use, the sentence is about the GPU."""
        if not (first := self._first()):
            return "No tensor holds any memory."
        if first.kind == census.NODES:
            return f"The largest holder is {first.described()}: about {format_bytes(first.nbytes)}."
        total = sum(
            row.nbytes for row in self.rows if row.device == first.device and row.kind != census.NODES
        )
        where = "the CPU" if first.device == "cpu" else first.device
        return (
            f"The largest holder is {first.described()}: {format_bytes(first.nbytes)}, or "
            f"{first.nbytes / total:.0%} of the {format_bytes(total)} of tensors on {where}."
        )

    def _first(self) -> Holder | None:
        return min(self.rows, key=lambda row: row.device == "cpu", default=None)

    def blocks(self) -> Sequence[Block]:
        if not (first := self._first()):
            return [Sentence(self.finding, "strong"), Sentence(self._unexplained())]
        shown = sorted(self.rows, key=lambda row: row.device == "cpu")[:_ROWS_SHOWN]
        several = len({row.device for row in self.rows}) > 1
        rows: list[list[str | Cell]] = [
            [
                shortened(row.name, 32),
                Cell(row.kind, "muted"),
                row.device * several,
                "~" * (row.kind == census.NODES) + format_bytes(row.nbytes),
                bar(row.nbytes / self.nbytes, pixels=70, alert=row is first and row.kind in _ADVICE),
                Cell(shortened(", ".join(row.shared_with), 22), "muted"),
            ]
            for row in shown
        ]
        leaks = [row for row in self.rows if row.kind == census.NODES]
        advised = first if first.kind in _ADVICE else next(iter(leaks), first)
        notes = [_ADVICE[advised.kind]] if advised.kind in _ADVICE else []
        if more := len(self.rows) - len(shown):
            rest = format_bytes(self.nbytes - sum(row.nbytes for row in shown))
            notes.append(f"{more} more, with {rest} in all, are in .rows.")
        return [
            Sentence(self.finding, "alert" if first.kind in _ADVICE else "strong"),
            *(Sentence(self._leak(row), "alert") for row in leaks[:1]),
            Table(["name", "holds", "device", "size", "", "also held by"], rows, "<<<><<"),
            *map(Sentence, [*notes, self._unexplained()]),
        ]

    def _leak(self, row: Holder) -> str:
        holder = "Tensors that no name reaches keep" if row.name == NO_NAME else f"`{row.name}` keeps"
        if (kept := self._graphs[row.name]).results >= _LEAKING_PASSES:
            return f"{holder} the autograd graphs of {kept.results:,} results."
        return (
            f"{holder} an autograd graph that uses one weight {kept.uses:,} times, as a sum of losses does."
        )

    def _unexplained(self) -> str:
        resident = f"The process has {format_bytes(self.resident_bytes)} resident"
        if not self.unexplained_bytes:
            return f"{resident}, which is less than these rows: some of their pages are not in memory."
        return (
            f"{resident}, of which {format_bytes(self.unexplained_bytes)} is unexplained: libraries, "
            "other Python objects, what only C++ holds, and freed memory that the allocator keeps."
        )


def memory_holders() -> MemoryHolders:
    """Find which of the caller's variables hold this process's tensors. Shared memory counts once.

    Returns:
        A view whose ``rows`` has each holder's ``name``, ``nbytes``, ``kind``, ``device`` and
        ``shared_with``, the largest first. ``unexplained_bytes`` is the part of ``resident_bytes`` in no row.

    Examples:
        >>> weights = torch.zeros(2**24); half = weights[::2]
        >>> [row for row in memory_holders().rows if row.name in ("weights", "half")]
        [Holder(name='weights', nbytes=67108864, kind='tensors', device='cpu', shared_with=('half',))]
    """
    caller, main = sys._getframe(1), vars(sys.modules["__main__"])
    is_users = not str(caller.f_globals.get("__name__")).startswith("nbkit.group")
    namespaces = [caller.f_locals, caller.f_globals, main] if is_users else [main]
    holders = holders_in(namespaces, getattr(sys, "last_value", None))
    if is_users and caller.f_code.co_flags & inspect.CO_OPTIMIZED and type(namespaces[0]) is dict:
        # Before Python 3.13, f_locals is a copy, which would keep alive what the caller deletes.
        namespaces[0].clear()
    return holders


def holders_in(
    namespaces: Sequence[Mapping[str, Any]], error: BaseException | None, spare_bytes: int = 0
) -> MemoryHolders:
    """Find the holders among these namespaces' variables, old cell results and the frames of ``error``."""
    shell, walker = notebook_shell(), Census(spare_bytes)
    variables, results, resident = [], [], psutil.Process().memory_info().rss
    for namespace in {id(each): each for each in namespaces}.values():
        walker.avoid(namespace)
        for name, value in list(namespace.items()):
            if shell and namespace is shell.user_ns and _CELL_RESULT.fullmatch(name):
                results.append((value, Trail(name, census.RESULT, 0)))
            elif not str(name).startswith("__"):
                variables.append((value, Trail(str(name))))
    walker.walk(variables)
    numbered = list(shell.user_ns.get("_oh", {}).items()) if shell else []
    walker.walk((value, Trail(f"Out[{number}]", census.RESULT, 0)) for number, value in numbered)
    walker.walk(results)
    hidden = shell.user_ns_hidden if shell else {}  # %reset leaves the last three results here
    walker.walk((hidden.get(name), Trail(name, census.RESULT, 0)) for name in ("_", "__", "___"))
    walker.walk([(error, Trail("(traceback)", census.FAILED, 0))])
    walker.walk_the_rest(NO_NAME)
    leaks = {
        name: kept
        for name, kept in walker.kept_graphs().items()
        if max(kept.results, kept.uses) >= _LEAKING_PASSES
    }
    rows = _rows(walker.claims().items())
    rows += [Holder(name, kept.nodes * _NODE_BYTES, census.NODES, "cpu") for name, kept in leaks.items()]
    rows.sort(key=lambda row: (-row.nbytes, row.name, row.kind))
    return MemoryHolders(rows, resident, leaks)


def _rows(claims: Iterable[tuple[census.Allocation, list[Trail]]]) -> list[Holder]:
    sizes: Counter[tuple[str, str, str]] = Counter()
    shares: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    known: Counter[str] = Counter()
    for block, (first, *others) in claims:
        key = first.name, first.kind, block.device
        sizes[key] += block.nbytes
        known[block.device] += block.nbytes
        named = (each for each in others if each.kind not in (census.UNNAMED, census.FAILED, census.GRAPH))
        for name in {_variable(each.name) for each in named} - {_variable(first.name)}:
            if not _CELL_RESULT.fullmatch(name) or (name == "Out" and first.kind != census.RESULT):
                shares[key][name] += block.nbytes
    # What only C++ holds, such as DDP's buckets, is known to a GPU's allocator alone.
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if (rest := torch.cuda.memory_allocated(index) - known[f"cuda:{index}"]) > 0:
            sizes[NO_NAME, census.UNNAMED, f"cuda:{index}"] += rest
    rows = [
        Holder(
            key[0], nbytes, *key[1:], tuple(sorted(n for n, part in shares[key].items() if 2 * part > nbytes))
        )
        for key, nbytes in sizes.items()
    ]
    return rows


def _variable(path: str) -> str:
    return re.split(r"[.\[]", path, maxsplit=1)[0]


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """Return the out-of-memory error that ``error`` is or was caused by, on the CPU or a GPU, or None.

    >>> failed_allocation(MemoryError()), failed_allocation(ValueError("CUDA out of memory"))
    (MemoryError(), None)
    """
    seen, found = set(), None
    while error is not None and id(error) not in seen:
        says_so = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
        if says_so or isinstance(error, MemoryError | torch.OutOfMemoryError):
            found = error
        seen.add(id(error))
        error = error.__cause__
    return found


def largest_holders(
    error: BaseException, namespace: Mapping[str, Any], device: torch.device, spare_bytes: int = 0
) -> str:
    """Describe the three largest holders after an out-of-memory error. Return "" otherwise, or on failure."""
    try:
        if (cause := failed_allocation(error)) is None:
            return ""
        on_host = isinstance(cause, MemoryError) or re.search(
            "CPUAllocator|bad_alloc|enforce fail", str(cause)
        )
        full = "cpu" if on_host else str(device)
        rows = [row for row in holders_in([namespace], error, spare_bytes).rows if row.device == full][:3]
    except Exception:  # counting needs memory too
        return ""
    return "; ".join(f"{row.described()}, {format_bytes(row.nbytes)}" for row in rows)
