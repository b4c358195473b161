"""``watch_memory``, kept apart from its widget so that importing the monitor does not load ipywidgets."""

from typing import TYPE_CHECKING

from nbkit.monitor.memory.gauges import Watchable

if TYPE_CHECKING:
    from nbkit.monitor.memory.dashboard import MemoryDashboard


def watch_memory(group: Watchable | None = None, *, interval: float = 1.0) -> "MemoryDashboard":
    """Make a widget of each rank's memory, which keeps updating while a cell is running.

    Args:
        group: The group to watch. Without one, this process and the machine's cards are watched.
        interval: The seconds between readings.

    Returns:
        The widget. It ends with ``stop()``, with a ``with`` block, or when the group closes, and leaves a
        static view in its place.

    Raises:
        TypeError: ``group`` is not a group.
        ValueError: ``interval`` is not above 0.
    """
    if group is not None and not hasattr(group, "probe"):
        raise TypeError(f"{group!r} is not a group. Pass what nbkit.start() returned, or nothing.")
    if not interval > 0:
        raise ValueError(f"interval={interval!r} is not a time in seconds. Pass more than 0.")
    from nbkit.monitor.memory.dashboard import MemoryDashboard

    return MemoryDashboard(group, interval)
