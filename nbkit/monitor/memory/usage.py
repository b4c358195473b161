"""This process's memory: the allocator's figures on a GPU, resident memory on a CPU."""

import contextlib
import functools
import resource
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, Self, TypeVar

import psutil
import torch

from nbkit._torch.peaks import peak_since_restart, restart_peaks
from nbkit.display import Block, Cell, Layout, Line, Table, format_bytes, show
from nbkit.distributed import get_device

P = ParamSpec("P")
T = TypeVar("T")
Device = torch.device | str | int | None

# A device has only one peak counter. So before it is reset, its value is added to each open ``track_memory``
# block, and to the process's own peak.
_lock = threading.RLock()
_open_blocks: list["track_memory"] = []
_peak_before_blocks: dict[torch.device, int] = {}


@dataclass(frozen=True, repr=False)
class MemoryStats(Layout):
    """Memory at one moment. None is a figure that the device cannot give.

    For the CPU, ``allocated_bytes`` and ``peak_bytes`` are the process's resident memory, and
    ``free_bytes`` and ``total_bytes`` are the host's.
    """

    device: str
    allocated_bytes: int
    reserved_bytes: int | None
    peak_bytes: int
    free_bytes: int | None
    total_bytes: int | None

    @property
    def kind(self) -> str:
        """What ``allocated_bytes`` measures: ``"resident"`` or ``"allocated"``."""
        return "resident" if self.device == "cpu" else "allocated"

    def blocks(self) -> Sequence[Block]:
        reserved = "" if self.device == "cpu" else format_bytes(self.reserved_bytes)
        row = [self.device, format_bytes(self.allocated_bytes), reserved]
        row += map(format_bytes, (self.peak_bytes, self.free_bytes, self.total_bytes))
        return [Table(["device", self.kind, "reserved", "peak", "free", "total"], [row], "<>>>>>")]


def resolve(device: Device) -> torch.device:
    resolved = get_device() if device is None else torch.device(device)
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"Memory cannot be measured on {str(resolved)!r} here. Pass 'cpu' or a CUDA device.")
    if resolved.index is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return resolved


def device_in_use() -> torch.device:
    """Return this process's GPU once it has begun to use CUDA, and else the CPU."""
    if not torch.cuda.is_initialized():
        return torch.device("cpu")
    device = resolve(None)
    # A script may have picked another card with set_device. Side threads do not see that choice.
    if device.type == "cuda" and not torch.cuda.max_memory_reserved(device):
        cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        return max([device, *cards], key=torch.cuda.max_memory_reserved)
    return device


def memory_stats(device: Device = None) -> MemoryStats:
    """Read allocated, reserved, peak and free memory. It creates no CUDA context and empties no cache.

    Args:
        device: A CUDA device, or "cpu" for resident memory. By default, ``nbkit.get_device()``.

    Returns:
        A view with ``allocated_bytes``, ``reserved_bytes``, ``peak_bytes``, ``free_bytes`` and
        ``total_bytes``.

    Examples:
        >>> stats = memory_stats("cpu")
        >>> stats.kind, 0 < stats.allocated_bytes <= stats.peak_bytes
        ('resident', True)
    """
    device = resolve(device)
    used = _in_use(device)
    peak = max(used, peak_bytes(device))
    if device.type == "cpu":
        host = psutil.virtual_memory()
        return MemoryStats("cpu", used, None, peak, host.available, host.total)
    reserved = torch.cuda.memory_reserved(device)
    # Asking for free memory would create a context on a card that this process has not touched.
    free, total = torch.cuda.mem_get_info(device) if torch.cuda.max_memory_reserved(device) else (None, None)
    return MemoryStats(str(device), used, reserved, peak, free, total)


def peak_bytes(device: torch.device) -> int:
    """Return the most memory in use since the process began or ``reset_peak`` was called."""
    with _lock:
        return max(_counter(device), _peak_before_blocks.get(device, 0))


def reset_peak(device: torch.device) -> None:
    with _lock:
        _restart_counter(device)
        _peak_before_blocks.pop(device, None)


def _reset_card(card: int) -> None:
    reset_peak(torch.device("cuda", card))


def _in_use(device: torch.device) -> int:
    return psutil.Process().memory_info().rss if device.type == "cpu" else torch.cuda.memory_allocated(device)


def _counter(device: torch.device) -> int:
    if device.type == "cuda":
        return peak_since_restart(device.index)
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _restart_counter(device: torch.device) -> bool:
    """Start the device's peak counter again from the present use. Return False if the system refuses."""
    peak = _counter(device)
    _peak_before_blocks[device] = max(peak, _peak_before_blocks.get(device, 0))
    for block in _open_blocks:
        if block.device == device and block.exact:
            block.peak_bytes = max(block.peak_bytes, peak)
    if device.type == "cuda":
        if torch.cuda.is_initialized():
            restart_peaks(device.index, before_reset=_reset_card)
        return True
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


class track_memory(Layout):
    """Measure the peak memory within a block or a function. Blocks nest, and the cache is left alone.

    Afterwards the object has ``start_bytes``, ``peak_bytes``, ``end_bytes`` and ``extra_bytes``.

    Args:
        name: With a name, the result is displayed. As a decorator, the default is the function's name.
        device: A CUDA device, or "cpu" for resident memory. By default, ``nbkit.get_device()``.
        quiet: Display nothing, even with a name.

    Raises:
        TypeError: It was used as a decorator without parentheses.

    Examples:
        >>> with track_memory(device="cpu") as used:
        ...     _ = torch.ones(2**24).sum()
        >>> used.extra_bytes > 2**25
        True
    """

    def __init__(self, name: str | None = None, *, device: Device = None, quiet: bool = False) -> None:
        if callable(name):
            raise TypeError("track_memory needs parentheses as a decorator: write @track_memory().")
        self.name = name
        self.device = resolve(device)
        self.start_bytes = self.peak_bytes = self.end_bytes = 0
        #: False if the system could not restart its peak counter, so that ``peak_bytes`` is a lower bound.
        self.exact = True
        self._quiet = quiet

    @property
    def extra_bytes(self) -> int:
        """How far the peak rose above the start."""
        return self.peak_bytes - self.start_bytes

    def __enter__(self) -> Self:
        with _lock:
            self._counter_at_start = _counter(self.device)
            self.exact = _restart_counter(self.device)
            self.start_bytes = self.peak_bytes = _in_use(self.device)
            _open_blocks.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _open_blocks.remove(self)
            counter, self.end_bytes = _counter(self.device), _in_use(self.device)
            self.exact |= counter > self._counter_at_start
            self.peak_bytes = max(self.peak_bytes, self.end_bytes, counter if self.exact else 0)
        if self.name and not self._quiet:
            show(self)

    def __call__(self, fn: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(fn)
        def tracked(*args: P.args, **kwargs: P.kwargs) -> T:
            block = track_memory(self.name or fn.__qualname__, device=self.device, quiet=self._quiet)
            try:
                with block:
                    return fn(*args, **kwargs)
            finally:
                self.start_bytes, self.end_bytes = block.start_bytes, block.end_bytes
                self.peak_bytes, self.exact = block.peak_bytes, block.exact

        return tracked

    def blocks(self) -> Sequence[Block]:
        kind = "resident" if self.device.type == "cpu" else f"allocated on {self.device}"
        peak = f"peak {'' if self.exact else 'at least '}+{format_bytes(self.extra_bytes)}"
        detail = f"{kind}: {format_bytes(self.start_bytes)} before, {format_bytes(self.end_bytes)} after"
        return [Line(Cell(self.name or "", "strong"), peak, Cell(detail, "muted"))]
