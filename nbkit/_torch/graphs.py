"""Tracking CUDA graphs that have captured collectives. NCCL's abort waits for as long as one exists."""

import functools
import sys
import weakref
from typing import Any

import torch

from nbkit._torch.backends import collectives_so_far

_communicating: weakref.WeakSet[Any] = weakref.WeakSet()


def watch_captures() -> None:
    """From now on, note each graph during whose capture a collective is issued."""
    kind: Any = torch.cuda.CUDAGraph
    begin, end = kind.capture_begin, kind.capture_end
    before: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **options: Any) -> None:
        before[graph] = collectives_so_far()
        begin(graph, *args, **options)

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        if before.pop(graph, None) != collectives_so_far():
            _communicating.add(graph)
        end(graph)

    kind.capture_begin, kind.capture_end = capture_begin, capture_end


def hold_collectives() -> bool:
    """Whether any living graph has captured a collective."""
    return bool(_communicating)


def reset_captures() -> None:
    """Reset the graphs that hold collectives, before an abort. Replaying one afterwards raises."""
    graphs = list(_communicating)
    _communicating.clear()
    for graph in graphs:
        graph.reset()
    if graphs:
        print(
            "nbkit: CUDA graphs that hold collectives were reset along with the connections. Capture them "
            "again, or for a compiled model run torch.compiler.reset().",
            file=sys.stderr,
        )
