"""A call that runs while the kernel is free."""

import contextlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from time import monotonic
from typing import Any

from nbkit.display import notebook_shell
from nbkit.display.live import answer_page
from nbkit.group.controller import events
from nbkit.group.controller.calls import follow
from nbkit.group.controller.driver import TICK_S, Driver
from nbkit.group.controller.events import Ended, Order
from nbkit.group.output.cell import CellOutput


class BackgroundCall(Future[Any]):
    """The future of an order. ``cancel`` withdraws one that waits its turn, and interrupts one that runs."""

    def __init__(
        self, driver: Driver, order: Order, output: CellOutput, result: Callable[[Ended], Any]
    ) -> None:
        super().__init__()
        self.was_asked = False
        """Whether anybody has asked for its result or its error."""
        self._driver, self._cell = driver, _running_cell()
        self._order: Order | None = order
        self._interrupted = False
        if order.number not in driver.controller.waiting:
            self._began()
        threading.Thread(
            target=self._follow, args=(order, output, result), name="nbkit-call", daemon=True
        ).start()

    def cancel(self) -> bool:
        if (order := self._order) and not self._interrupted:
            self._interrupted = True  # only once, since a second interrupt ends ranks
            withdrawn = self._driver.handle(events.Cancelled(order))
            if any(isinstance(each, events.Tell) and _is_cancellation(each.news) for each in withdrawn):
                return super().cancel()
            self._driver.press(order)
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        deadline = math.inf if timeout is None else monotonic() + timeout
        while (left := deadline - monotonic()) > 0 and not self.done():
            with contextlib.suppress(TimeoutError):
                super().exception(min(left, TICK_S))
            if not self.done():
                answer_page()  # the table's buttons, while a cell waits for the result
        error = super().exception(0)
        self.was_asked = True
        return error

    @property
    def state(self) -> str:
        if self.cancelled():
            return "cancelled"
        if self.running():
            return "paused" if self._driver.controller.paused else "running"
        if not self.done():
            return "waiting"
        error = super().exception()
        return "done" if error is None else "stopped" if isinstance(error, KeyboardInterrupt) else "failed"

    def __repr__(self) -> str:
        return f"<Future of a background call, {self.state}>"

    def _ipython_display_(self) -> None:
        """The cell that made the call shows how it stands, which a repr would outdate."""
        if (shell := notebook_shell()) is None:
            print(repr(self))
        elif _running_cell() is not self._cell:
            shell.display_pub.publish({"text/plain": repr(self)})

    def _began(self) -> None:
        if not self.running():
            self.set_running_or_notify_cancel()

    def _follow(self, order: Order, output: CellOutput, result: Callable[[Ended], Any]) -> None:
        try:
            ended = follow(self._driver, order, output, self._began)
            self._order = None  # lets go of the arguments
            if _is_cancellation(ended):
                super().cancel()
                self.set_running_or_notify_cancel()
            else:
                self.set_result(result(ended))
        except BaseException as error:
            self.set_exception(error)


def _is_cancellation(news: events.News) -> bool:
    return isinstance(news, Ended) and isinstance(news.error, CancelledError)


def _running_cell() -> object:
    return shell.displayhook.exec_result if (shell := notebook_shell()) else None
