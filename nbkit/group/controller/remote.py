"""What a page's controls do to the ranks: a live table's buttons, and input to the ranks' own widgets."""

import functools
import weakref
from collections.abc import Mapping

from nbkit.group.controller import events
from nbkit.group.controller.driver import Driver
from nbkit.group.output.mirrors import Mirrors
from nbkit.group.protocol.messages import Probe
from nbkit.group.protocol.widgets import WidgetEvent, deliver_to_rank
from nbkit.group.serialization.pickler import ValuePickler

_PATIENCE_S = 0.4
_mirrors: "weakref.WeakKeyDictionary[Driver, Mirrors]" = weakref.WeakKeyDictionary()


class CallRemote:
    """The buttons of one order. Views outlive it, so it lets go of the order's values when that ends."""

    def __init__(self, driver: Driver, order: events.Order) -> None:
        self._call: tuple[Driver, events.Order] | None = driver, order

    @property
    def running(self) -> bool:
        return self._call is not None

    @property
    def paused(self) -> bool:
        return bool((call := self._call) and call[0].controller.paused)

    def stop(self) -> None:
        if call := self._call:
            call[0].press(call[1])

    def pause(self) -> None:
        if call := self._call:
            call[0].handle(events.PauseWanted())

    def resume(self) -> None:
        if call := self._call:
            call[0].handle(events.ResumeWanted())

    def end(self) -> None:
        self._call = None


def mirrors_of(driver: Driver) -> Mirrors:
    return _mirrors.get(driver) or _mirrors.setdefault(
        driver, Mirrors(functools.partial(_deliver, weakref.ref(driver)))
    )


def _deliver(reference: "weakref.ref[Driver]", by_rank: Mapping[int, WidgetEvent]) -> bool:
    driver = reference()
    if driver is None or driver.health.closed:
        return False
    ranks = [rank for rank in by_rank if rank not in driver.health.deaths]
    driver.ask(ranks, Probe(ValuePickler().pack((deliver_to_rank, (dict(by_rank),)))), _PATIENCE_S)
    return bool(ranks)
