"""Taking memory readings of ranks and cards, and drawing them. The sampling functions run on the ranks."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import psutil
import torch

from nbkit.display import Block, Cell, Layout, Line, Table, bar, format_bytes, sparkline
from nbkit.display.cells import ACCENT, FAINT
from nbkit.distributed import get_device
from nbkit.monitor.memory import nvml, usage

TIMELINE_POINTS = 120
_ROWS_SHOWN = 16
_NEARLY_FULL = 0.9
_RESERVED, _PEAK, _EVERYONE = "#9cc6f4", "#e8912d", "rgba(128,128,128,0.45)"


class Watchable(Protocol):
    """What the dashboard needs of a group."""

    @property
    def name(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    @property
    def hosts(self) -> Sequence[str]: ...
    def probe(self, fn: Callable[..., Any], /, *args: Any, timeout: float = ...) -> list[Any]: ...


class MemorySample(NamedTuple):
    """One reading of one device. On the CPU, ``allocated_bytes`` is resident memory and ``card`` the host."""

    device: str
    allocated_bytes: int | None
    reserved_bytes: int | None
    peak_bytes: int | None
    card: nvml.Card
    cpu_s: float = 0.0
    clock_s: float = 0.0

    @property
    def used_bytes(self) -> int | None:
        return self.card.used_bytes if self.allocated_bytes is None else self.allocated_bytes


def sample(device: torch.device) -> MemorySample:
    if device.type == "cpu":
        stats = usage.memory_stats(device)
        host = psutil.virtual_memory()
        card = nvml.Card(used_bytes=host.total - host.available, total_bytes=host.total)
        return MemorySample(
            "cpu", stats.allocated_bytes, None, stats.peak_bytes, card, time.process_time(), time.monotonic()
        )
    properties = torch.cuda.get_device_properties(device)
    card = nvml.find_card(device.index, str(properties.uuid))
    return MemorySample(
        str(device),
        torch.cuda.memory_allocated(device),
        torch.cuda.memory_reserved(device),
        usage.peak_bytes(device),
        card._replace(total_bytes=card.total_bytes or properties.total_memory),
    )


def sample_rank() -> MemorySample:
    return sample(usage.resolve(get_device()))


def _devices_in_use() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    used = [index for index in range(count) if torch.cuda.max_memory_reserved(index)]
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in used)]


def sample_machine() -> dict[str, MemorySample]:
    """Sample this process on the devices that it already uses, and then the machine's other cards."""
    samples = {f"this process, {device}": sample(device) for device in _devices_in_use()}
    seen = {one.card.uuid for one in samples.values()} - {None}
    for index, card in enumerate(nvml.all_cards()):
        if card.uuid not in seen:
            samples[f"card {index}"] = MemorySample(card.name or "GPU", None, None, None, card)
    return samples


def reset_peaks() -> None:
    for device in _devices_in_use():
        usage.reset_peak(device)


def empty_cache() -> None:
    """Return unused memory: the CUDA allocator's cache to the card, and glibc's free pages to the host."""
    for device in _devices_in_use()[1:]:
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


@dataclass
class Gauge:
    """A row of the dashboard: the latest sample, and the use of memory leading up to it."""

    latest: MemorySample | None = None
    timeline: list[float] = field(default_factory=list)
    utilisation: float | None = None
    problem: str = ""

    def record(self, new: MemorySample | None, problem: str = "") -> None:
        self.problem = "" if new else problem
        if new is None:
            return
        old, self.latest = self.latest, new
        if new.device != "cpu":
            self.utilisation = new.card.utilisation
        elif old and new.clock_s > old.clock_s and new.cpu_s >= old.cpu_s:
            self.utilisation = (new.cpu_s - old.cpu_s) / (new.clock_s - old.clock_s)
        if new.used_bytes is not None:
            self.timeline = [*self.timeline[1 - TIMELINE_POINTS :], new.used_bytes]

    @property
    def fullness(self) -> float:
        if self.latest is None or not self.latest.card.total_bytes:
            return 0.0
        return (self.latest.peak_bytes or self.latest.used_bytes or 0) / self.latest.card.total_bytes


@dataclass(repr=False)
class MemoryView(Layout):
    """The dashboard's table, with a row for each gauge. Of many, it shows the failing and the fullest."""

    title: str
    gauges: dict[str, Gauge]
    status: str = ""

    def blocks(self) -> Sequence[Block]:
        urgent = sorted(self.gauges, key=lambda k: (not self.gauges[k].problem, -self.gauges[k].fullness))
        shown = set(urgent[:_ROWS_SHOWN])
        on_cpu = {gauge.latest.device == "cpu" for gauge in self.gauges.values() if gauge.latest}
        mixed = len(on_cpu) > 1
        used = "resident" if on_cpu == {True} else "allocated"
        everyone = "host in use" if on_cpu == {True} else "in use by all"
        gauges = {label: gauge for label, gauge in self.gauges.items() if label in shown}
        samples = [gauge.latest for gauge in gauges.values() if gauge.latest]
        scale = _cpu_scale([one for one in samples if one.device == "cpu"])
        sizes = _size_format(samples)
        rows = [_row(label, gauge, mixed, scale, sizes) for label, gauge in gauges.items()]
        columns = ["", "", used, "reserved", "peak", everyone, "busy"]
        hidden = f"the fullest {_ROWS_SHOWN} of {len(self.gauges)}" if len(urgent) > _ROWS_SHOWN else ""
        keys = {used: ACCENT, "reserved": _RESERVED, "peak": _PEAK, everyone: _EVERYONE}
        legend = [
            Cell(" ", markup=f'<span style="color:{colour}">■</span>&nbsp;{Cell(name, "muted").html()}')
            for name, colour in keys.items()
            if name in (used, "peak") or False in on_cpu
        ]
        ends = Cell(f"{'CPU ' * mixed}bars end at {format_bytes(scale)}" if scale else "", "muted")
        status = Cell(self.status, "muted")
        heading = Line(Cell(self.title, "strong"), Cell(hidden, "muted"), status, ends, *legend)
        return [heading, Table(columns, rows, "<<>>>>>")]


def _cpu_scale(samples: Sequence[MemorySample]) -> int:
    """Return where CPU bars end: just past the peaks, as a process is only a sliver of a host's memory."""
    largest = max((one.peak_bytes or one.used_bytes or 0 for one in samples), default=0)
    return largest and min(
        1 << (largest * 5 // 4).bit_length(), max(one.card.total_bytes or largest for one in samples)
    )


def _size_format(samples: Sequence[MemorySample]) -> Callable[[int | None], str]:
    """Return a formatter with one unit for all processes, so that rows can be compared at a glance."""
    sizes = [
        size or 0 for one in samples for size in (one.allocated_bytes, one.reserved_bytes, one.peak_bytes)
    ]
    unit, name = (2**30, "GiB") if max(sizes, default=0) >= 2**30 else (2**20, "MiB")
    digits = 1 + (unit == 2**30 and min(filter(None, sizes)) < unit)
    return lambda size: format_bytes(None) if size is None else f"{size / unit:.{digits}f} {name}"


def _folding(*cells: Cell) -> Cell:
    """Join cells so that they stand side by side, or one under another in a narrow window."""
    parts = [cell for cell in cells if cell.text]
    looks = ["white-space:pre" if len(cell.text) <= 12 else "overflow-wrap:anywhere" for cell in parts]
    spans = zip(looks, parts, strict=True)
    html = " ".join(f'<span style="display:inline-block;{look}">{cell.html()}</span>' for look, cell in spans)
    return Cell(" ".join(cell.text for cell in parts), markup=f'<div style="white-space:normal">{html}</div>')


def _row(
    label: str, gauge: Gauge, mixed: bool, cpu_scale: int, size: Callable[[int | None], str]
) -> list[str | Cell]:
    now, problem = gauge.latest, Cell(gauge.problem, "alert")
    name, on, host = label.partition(",")[0].partition(" on ")
    who = _folding(Cell(name), Cell(f"{on}{host}".strip()), Cell(now.device if now else "", "muted"), problem)
    if now is None:
        return [who, *[""] * 6]
    on_cpu, bare_card = now.device == "cpu", now.allocated_bytes is None
    busy = "unavailable" if gauge.utilisation is None else f"{gauge.utilisation:.0%}"
    timeline = sparkline(gauge.timeline, pixels=100, limits=(0, 1.3 * max(gauge.timeline, default=0)))
    used = Cell("" if bare_card else size(now.allocated_bytes), "strong")
    return [
        who,
        _folding(_stacked_bar(now, cpu_scale if on_cpu else now.card.total_bytes), timeline),
        _folding(used, Cell("resident" * (on_cpu and mixed), "muted")),
        "" if on_cpu or bare_card else size(now.reserved_bytes),
        Cell(
            "" if bare_card else size(now.peak_bytes), "alert" if gauge.fullness > _NEARLY_FULL else "plain"
        ),
        _folding(
            Cell(format_bytes(now.card.used_bytes)), Cell(f"of {format_bytes(now.card.total_bytes)}", "muted")
        ),
        "-" if on_cpu and gauge.utilisation is None else busy,
    ]


def _stacked_bar(now: MemorySample, total: int | None) -> Cell:
    """Draw allocated memory in blue, reserved in pale blue, all use in grey, and a tick at the peak."""
    if not total or now.used_bytes is None:
        return Cell("")

    def layer(nbytes: int | None, style: str) -> str:
        width = min((nbytes or 0) / total, 1)
        place = f"position:absolute;left:0;top:0;height:12px;box-sizing:border-box;width:{width:.1%}"
        return f'<span style="{place};{style}"></span>' if nbytes else ""

    layers = (
        layer(None if now.device == "cpu" else now.card.used_bytes, f"background-color:{_EVERYONE}")
        + layer(now.reserved_bytes, f"background-color:{_RESERVED}")
        + layer(now.allocated_bytes, f"background-color:{ACCENT}")
        + layer(now.peak_bytes, f"border-right:2px solid {_PEAK}")
    )
    frame = "display:inline-block;position:relative;vertical-align:middle;width:100px;height:12px"
    looks = f"{frame};border-radius:3px;overflow:hidden;background-color:{FAINT}"
    markup = f'<span class="nbkit-bar" style="{looks}">{layers}</span>'
    return Cell(bar(now.used_bytes / total).text, markup=markup)
