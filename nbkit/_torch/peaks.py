"""Restarting a card's peak counters without the program noticing.

The allocator has one set of peaks for each card. nbkit restarts them to measure a block, and patches torch's
readers so that ``max_memory_allocated()`` still gives the peak since the program's own last reset.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

_READERS = "_cuda_memoryStats", "_accelerator_getDeviceStats"
_RESETTERS = "_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"
_originals: dict[str, Any] = {}
_earlier: dict[int, dict[str, Any]] = {}
"""By card, the allocator's statistics from before nbkit restarted its peaks."""


def peak_since_restart(card: int) -> int:
    """The most bytes allocated since the counter was last restarted, by nbkit or by the program."""
    if card not in _earlier:
        return torch.cuda.max_memory_allocated(card)
    return int(_originals[_READERS[0]](card)["allocated_bytes"]["all"]["peak"])


def restart_peaks(card: int, before_reset: Callable[[int], object]) -> None:
    """Restart a card's counters. From now on, ``before_reset`` hears of each reset that the program makes."""
    if not _originals:
        _patch(before_reset)
    _earlier[card] = getattr(torch._C, _READERS[0])(card)
    _originals[_RESETTERS[0]](card)


def _patch(before_reset: Callable[[int], object]) -> None:
    def read(name: str, card: int) -> Any:
        return _with_peaks(_originals[name](card), _earlier.get(card, {}))

    def reset(name: str, card: int) -> None:
        before_reset(card)
        _earlier.pop(card, None)
        _originals[name](card)

    for names, patched in (_READERS, read), (_RESETTERS, reset):
        for name in filter(functools.partial(hasattr, torch._C), names):
            _originals[name] = getattr(torch._C, name)
            setattr(torch._C, name, functools.partial(patched, name))


def _with_peaks(stats: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Raise each peak in torch's nested statistics to the earlier one."""
    for key in stats.keys() & earlier.keys():
        if key == "peak":
            stats[key] = max(stats[key], earlier[key])
        elif isinstance(stats[key], dict):
            _with_peaks(stats[key], earlier[key])
    return stats
