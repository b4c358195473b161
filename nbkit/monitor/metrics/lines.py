"""A loop's lines for a log file, with the fields of the DETR logger's."""

from nbkit.display import format_bytes, format_duration
from nbkit.monitor.memory.usage import device_in_use, peak_bytes
from nbkit.monitor.metrics.record import Progress


def progress_line(progress: Progress, meters: str, delimiter: str) -> str:
    device = device_in_use()
    fields = [
        progress.header,
        f"[{progress.position}]",
        f"eta: {format_duration(progress.eta_s)}" if progress.total is not None else "",
        f"eta of all epochs: {format_duration(left_s + progress.later_s)}"
        if progress.later_s and (left_s := progress.eta_s) is not None
        else "",
        meters,
        f"time: {format_duration(progress.step_s)}",
        f"data: {format_duration(progress.data_s)}",
        f"max {'resident' if device.type == 'cpu' else 'mem'}: {format_bytes(peak_bytes(device))}",
    ]
    return delimiter.join(filter(None, fields))


def total_line(progress: Progress) -> str:
    each = f"{format_duration(progress.step_s)} / it" if progress.done else "no steps"
    return f"{progress.header} Total time: {format_duration(progress.elapsed_s)} ({each})".lstrip()
