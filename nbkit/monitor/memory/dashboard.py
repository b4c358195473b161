"""The memory widget, and the thread that keeps it up to date."""

import copy
import threading
from collections.abc import Callable
from typing import Any, Self

from nbkit.display import is_live, notebook_shell, show
from nbkit.display.controls import button, control_row
from nbkit.display.outputs import LiveOutput
from nbkit.display.panels import Part, WithStill, widget_bundle
from nbkit.display.widget import ViewWidget
from nbkit.errors import GroupClosedError, GroupError
from nbkit.monitor.memory import gauges
from nbkit.monitor.memory.gauges import Gauge, MemoryView, Watchable

# The running dashboards, by their group's id. Running the cell again stops the old one through this.
_running: dict[int, "MemoryDashboard"] = {}


class MemoryDashboard(ViewWidget):
    """The widget that ``watch_memory`` returns. A thread takes a reading every ``interval`` seconds."""

    def __init__(self, group: Watchable | None, interval: float) -> None:
        self._group = group
        self._gauges: dict[str, Gauge] = {}
        self._status = ""
        self._outputs: list[LiveOutput] = []
        self._shell = notebook_shell()
        self._stopped = threading.Event()
        self._reading = threading.RLock()
        super().__init__(self._pressed, {})
        self._draw(self._sample())
        if earlier := _running.get(id(group)):
            with earlier._reading:
                earlier._finish("replaced by a newer dashboard")
        _running[id(group)] = self
        threading.Thread(target=self._watch, args=(interval,), name="nbkit-memory", daemon=True).start()

    @property
    def running(self) -> bool:
        """Whether the dashboard is still taking readings."""
        return not self._stopped.is_set()

    @property
    def samples(self) -> list[gauges.MemorySample | None]:
        """The latest reading of each row. For a group, they are in rank order."""
        return [gauge.latest for gauge in self._gauges.values()]

    def snapshot(self) -> MemoryView:
        """Return the dashboard as it is now, as a static view."""
        title = "Memory" if self._group is None else f"Memory of group {self._group.name!r}"
        return MemoryView(title, {k: copy.copy(gauge) for k, gauge in self._gauges.items()}, self._status)

    def refresh(self) -> None:
        """Take a reading now."""
        with self._reading:
            if self.running:
                try:
                    self._draw(self._sample())
                except GroupClosedError:
                    self._finish("the group was closed")

    def reset_peaks(self) -> None:
        """Start every peak again from the present use."""
        self._everywhere(gauges.reset_peaks)

    def empty_cache(self) -> None:
        """Give back the memory that is reserved but not in use."""
        self._everywhere(gauges.empty_cache)

    def stop(self) -> None:
        """Take a last reading and leave it as a static view. Outside a notebook, this displays it."""
        if self._stop_reading() and self._shell is None:
            show(self.snapshot())

    def _stop_reading(self) -> bool:
        """What the Stop button does, since its widget is on show already. Says whether it was running."""
        with self._reading:
            self.refresh()
            if was_running := self.running:
                self._finish("stopped")
            return was_running

    def close(self) -> None:
        if hasattr(self, "_stopped"):
            with self._reading:
                if self.running:
                    self._finish("closed")
        super().close()

    def __enter__(self) -> Self:
        if self._shell is not None:
            self._ipython_display_()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return self.snapshot().text()

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return widget_bundle(self, self.snapshot()) if self.running else self.snapshot().bundle()

    def _ipython_display_(self) -> None:
        if self._shell is None:
            show(self.snapshot())
            return
        with self._reading:
            self._outputs.append(LiveOutput(self._shell, widgets=is_live() and self.running))
            self._redraw()

    def _pressed(self, part: str, action: str, value: object) -> None:
        actions: dict[str, Callable[[], object]] = {
            "reset peaks": self.reset_peaks,
            "empty cache": self.empty_cache,
            "stop": self._stop_reading,
        }
        actions[action]()

    def _everywhere(self, action: Callable[[], None]) -> None:
        if self._group is None:
            action()
        else:
            self._group.probe(action)
        self.refresh()

    def _sample(self) -> dict[str, gauges.MemorySample | None]:
        if self._group is None:
            return dict(gauges.sample_machine())
        samples, hosts = self._group.probe(gauges.sample_rank), self._group.hosts
        several = len(set(hosts)) > 1
        return {f"rank {r}" + (f" on {hosts[r]}" if several else ""): one for r, one in enumerate(samples)}

    def _draw(self, samples: dict[str, gauges.MemorySample | None]) -> None:
        self._gauges = {label: self._gauges.get(label, Gauge()) for label in samples}
        for label, sample in samples.items():
            self._gauges[label].record(sample, "not answering")
        self._status = ""
        self._redraw()

    def _watch(self, interval: float) -> None:
        while not self._stopped.wait(interval):
            with self._reading:
                try:
                    self.refresh()
                except GroupError as error:  # such as a restart under way: the next reading may work
                    self._status = str(error).partition("\n")[0]
                    self._redraw()
                except Exception as error:
                    self._finish(f"stopped by {error!r}")

    def _halt(self) -> None:
        self._stopped.set()
        if _running.get(id(self._group)) is self:
            _running.pop(id(self._group), None)

    def _finish(self, status: str) -> None:
        self._halt()
        self._status = status
        self._redraw()

    def _redraw(self) -> None:
        still = self.snapshot()
        buttons = [button(label, enabled=self.running) for label in ("Reset peaks", "Empty cache", "Stop")]
        self.show({"table": Part(still.html()), "buttons": control_row(*buttons)})
        for output in self._outputs:
            output.put(None, WithStill(self, still) if self.running else still)
            if not self.running:
                output.settle()
