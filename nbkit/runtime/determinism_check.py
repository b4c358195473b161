"""``check_determinism``: running a function again, to find the first operation that does not repeat.

A dispatch mode records checksums of the inputs and outputs of each tensor operation. Each later run's record
is then compared with the first's.
"""

import linecache
import os
import re
import sys
import textwrap
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from nbkit._torch.compiler import watching_operations
from nbkit.display import Block, Cell, Layout, Line
from nbkit.distributed import get_device
from nbkit.distributed.user_code import is_users
from nbkit.runtime.seeds import get_random_state, set_random_state
from nbkit.tensors import to_local
from nbkit.tensors.checksum import fingerprint
from nbkit.tensors.nested import leaves

# Uninitialised memory differs between runs, harmlessly. These patterns of operation names keep it out of the
# comparison.
_ALLOCATES = re.compile(r"aten\.(new_)?empty")
_NOT_COMPUTED = re.compile(
    r"(c10d|_c10d_functional|fsdp|profiler|prim)\.|aten\.(resize_|set_|record_stream|_unsafe_view)"
)
_WRITES_A_PART = re.compile(r"aten\._?(index_\w+|scatter\w*|masked_\w+|put)_\.")
_RETURNS_SCRATCH = re.compile(
    r"(?!.*backward).*(rnn|attention|cudnn|miopen|batch_norm|embedding_bag|ctc_loss)"
)
_OVERWRITES = re.compile(r"aten\.(copy|fill|zero|normal|uniform|bernoulli|random|exponential)_\.")


class _Operation(NamedTuple):
    """One tensor operation, where it was called, and checksums of what went in and came out."""

    operation: str
    place: tuple[str, int]
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Difference:
    """Where a run first departed from run 1, and what that suggests."""

    run: int
    index: int
    operation: str
    file: str
    line: int
    source: str
    cause: str


class DeterminismReport(Layout):
    """What ``check_determinism`` returns. It is true if ``ok``; otherwise see ``difference``."""

    def __init__(self, runs: int, operations: int, difference: Difference | None) -> None:
        self.runs, self.operations, self.difference = runs, operations, difference
        self.ok = difference is None

    def __bool__(self) -> bool:
        return self.ok

    def blocks(self) -> Sequence[Block]:
        found = self.difference
        if found is None:
            return [Line(Cell("Repeatable", "strong"), f"{self.runs} runs agree bit for bit.")]
        lines = [Line(Cell("Not repeatable", "alert"), f"run {found.run} first differs at {found.operation}")]
        if found.file:
            # A notebook cell's file has a made-up name.
            name = os.path.basename(found.file)
            where = f"{name}, line" if os.path.exists(found.file) else "line"
            lines.append(Line(Cell(f"{where} {found.line}", "muted"), Cell(found.source, "strong")))
        return [*lines, *map(Line, textwrap.wrap(found.cause, 96))]


def check_determinism(fn: Callable[[], object], *, runs: int = 2) -> DeterminismReport:
    """Run a function several times from one random state, and name the first operation whose output differs.

    Every tensor operation, forward and backward, is compared bit for bit, and so is the return value. On
    ranks, each checks its own operations.

    Args:
        fn: A function of no arguments. It should build whatever it changes, such as its model.
        runs: How often to run it.

    Returns:
        A report that displays itself. It has ``ok``, and the first ``difference``.

    Raises:
        TypeError: ``fn`` cannot be called.
        ValueError: ``runs`` is less than 2.

    Examples:
        >>> check_determinism(lambda: torch.randn(3).sum()).ok
        True
        >>> fresh = np.random.default_rng
        >>> check_determinism(lambda: torch.ones(3) * fresh().random()).difference.operation
        'aten.mul.Tensor'
    """
    if not callable(fn):
        raise TypeError(f"check_determinism takes a function of no arguments, not {fn!r:.80}.")
    if not isinstance(runs, int) or runs < 2:
        raise ValueError(f"runs={runs!r} leaves nothing to compare. Use 2 or more.")
    if get_device().type == "cuda":
        torch.cuda.init()
    state = get_random_state()
    first = _OperationRecorder().run(fn)
    difference = None
    # Every run is made even after a difference, since other ranks may be waiting in its collectives.
    for run in range(2, runs + 1):
        set_random_state(state)
        operations = _OperationRecorder().run(fn)
        difference = difference or _compare(first, operations, run)
    return DeterminismReport(runs, len(first) - 1, difference)


class _OperationRecorder:
    """Runs each tensor operation of one run, and records it as an ``_Operation``."""

    def __init__(self) -> None:
        self.operations: list[_Operation] = []
        self.unwritten: set[int] = set()

    def run(self, fn: Callable[[], object]) -> list[_Operation]:
        with watching_operations(self.call):
            result = fn()
        return [*self.operations, _Operation("the return value", ("", 0), 0, _digest(result))]

    def call(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(operation)
        # lift_fresh is a view, but it is how data from Python and numpy enters torch.
        is_view = getattr(operation, "is_view", False) and "lift_fresh" not in name
        if _ALLOCATES.match(name):
            result = operation(*args, **kwargs)
            self.unwritten.add(_address(result))
            return result
        if (
            is_view
            or _NOT_COMPUTED.match(name)
            or (_WRITES_A_PART.match(name) and _address(args[0]) in self.unwritten)
        ):
            return operation(*args, **kwargs)

        inputs = _digest(args[1:] if _OVERWRITES.match(name) else args)
        result = operation(*args, **kwargs)
        # In-place operations on lists of tensors, which optimizers use, return nothing.
        outputs = kwargs.get("out", args[:1]) if result is None else result
        if isinstance(outputs, tuple) and _RETURNS_SCRATCH.match(name):
            outputs = outputs[0]
        if isinstance(result, torch.Tensor) and not (args and result is args[0]):
            self.unwritten.discard(_address(result))
        if place := self.place():
            self.operations.append(_Operation(name, place, inputs, _digest(outputs)))
        return result

    def place(self) -> tuple[str, int] | None:
        """Return the innermost line of user code, or None for a device mesh's cached operations."""
        frame: types.FrameType | None = sys._getframe()
        last = None
        while frame is not None and frame.f_code is not _OperationRecorder.run.__code__:
            last = frame.f_code.co_filename, frame.f_lineno
            if last[0].endswith("device_mesh.py"):
                return None
            if is_users(last[0]):
                return last
            frame = frame.f_back
        # CUDA runs backward on a thread of its own, where the best guess is the line before.
        return (
            last if frame is not None and last else self.operations[-1].place if self.operations else ("", 0)
        )


def _address(tensor: torch.Tensor) -> int:
    return to_local(tensor).untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _digest(data: object) -> int:
    parts: list[object] = []
    for name, leaf in leaves(data):
        if isinstance(leaf, torch.Tensor):
            parts.append((name, fingerprint(leaf)))
        elif isinstance(leaf, np.ndarray | np.generic):
            parts.append((name, leaf.shape, repr(leaf.tolist()) if leaf.dtype == object else leaf.tobytes()))
        elif isinstance(leaf, set | frozenset):
            parts.append((name, *sorted(map(_digest, leaf))))
        elif isinstance(leaf, int | float | complex | str | bytes | None):
            parts.append((name, repr(leaf)))
    return hash(tuple(parts))


def _compare(first: list[_Operation], later: list[_Operation], run: int) -> Difference | None:
    for index, (before, now) in enumerate(zip_longest(first, later)):
        if before.operation != now.operation:
            cause = (
                f"Run 1 had {before.operation} here, so the code took another path. Look for a branch "
                "on something unseeded. If the first run only filled a cache, call fn once beforehand."
            )
        elif before.outputs == now.outputs:
            continue
        elif not now.place[0] and index == len(later) - 1:
            cause = (
                "All tensor operations agree, so look at the Python code: a clock, or an unseeded generator."
            )
        elif before.inputs != now.inputs:
            cause = (
                "Its input already differed, so that came from outside these operations: an unseeded "
                "generator, a clock, a file, another rank, or state that an earlier run changed."
            )
        else:
            cause = (
                "Its inputs were equal, so it draws from a generator of its own or is not deterministic. "
                "Seed that generator, or call nbkit.set_determinism()."
            )
        file, line = now.place if now.place[0] else before.place
        return Difference(run, index, now.operation, file, line, linecache.getline(file, line).strip(), cause)
    return None
