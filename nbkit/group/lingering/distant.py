"""A home and a driver that are in a caretaker, as a kernel sees them."""

import contextlib
import contextvars
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from nbkit.display import View
from nbkit.errors import GroupClosedError
from nbkit.group.controller import events, losses
from nbkit.group.controller.driver import Driver, Standing
from nbkit.group.controller.events import Ended, Instruction, Order
from nbkit.group.controller.state import Health, Phase
from nbkit.group.lingering import errands
from nbkit.group.lingering.connection import Connection, ConnectionLost
from nbkit.group.lingering.records import record_of
from nbkit.group.protocol import jobs, messages
from nbkit.group.protocol.link import Seating
from nbkit.group.protocol.shipment import Receipt
from nbkit.group.recipe import Recipe

_AT_REST = errands.StandingNow(Phase.IDLE, False, False, [], [], True)
_GONE = f"The lingering group was closed from outside, or its caretaker process was killed. {losses.RESTART}"


class DistantDriver(Driver):
    """Once it is retired, it acts as the driver of ranks that have ended."""

    def __init__(self, line: Connection, seating: Seating, on_frame: Callable[[int, View], None]) -> None:
        super().__init__(seating)
        self.orders: dict[int, Order] = {}
        """Those whose end is yet to come."""
        self._line: Connection | None = line
        self._on_frame = on_frame
        self._health = pickle.dumps(Health([""] * len(seating.devices)))

    @property
    def controller(self) -> Standing:
        standing: Standing = self._run(errands.GetStanding(), _AT_REST)
        return standing

    @property
    def health(self) -> Health:
        fresh = self._run(errands.GetHealth(), None)
        self._health = fresh or self._health
        health: Health = pickle.loads(self._health)
        if not fresh:
            health.broken = _GONE
            health.shelf.lose()
        return health

    def handle(self, event: events.Event) -> list[Instruction]:
        assert isinstance(event, events.Wish)
        match event:
            case events.Submitted(order) | events.PauseWanted(Order() as order):
                self.orders[order.number] = order
            case events.Cancelled(order) | events.Pressed(Order() as order):  # its values have gone before
                event = replace(event, order=Order(jobs.Resume(), {}, number=order.number))
        instructions: list[Instruction] | None = self._run(errands.Handle(event), None)
        if instructions is None:
            self._end_orders(_GONE)
        return instructions or []

    def press(self, order: Order | None = None) -> None:
        self.handle(events.Pressed(order))

    def ask(self, ranks: Iterable[int], about: messages.Question, timeout: float) -> dict[int, Any]:
        return dict(self._run(errands.Ask(list(ranks), about, timeout), {}))

    def take_receipts(self) -> list[dict[int, Receipt]]:
        return list(self._run(errands.TakeReceipts(), []))

    def hear(self, told: errands.Told) -> None:
        news = told.news
        if isinstance(news, events.Said) and isinstance(news.output, messages.Frame):
            with contextlib.suppress(Exception):  # the caretaker has said so
                self._on_frame(news.rank, news.output.view)
        if told.order is None:
            mailbox = self.between_calls
        elif order := (self.orders.pop if isinstance(news, Ended) else self.orders.get)(told.order, None):
            mailbox = order.mailbox
        else:
            return
        mailbox.put(news)
        self._hold_back(mailbox.qsize)

    def retire(self, why: str) -> None:
        self._line = None
        self._end_orders(why)
        self.between_calls.put(Ended({}))

    def _end_orders(self, why: str) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self.orders.popitem()[1].mailbox.put(Ended({}, GroupClosedError(why)))

    def _run(self, errand: errands.Errand, otherwise: Any) -> Any:
        with contextlib.suppress(ConnectionLost):
            if line := self._line:
                return line.run(errand)
        return otherwise


class DistantHome:
    """The ranks are children of a caretaker, which outlives this process."""

    def __init__(self, name: str, recipe: Recipe | None, on_frame: Callable[[int, View], None]) -> None:
        self._name, self._recipe, self._on_frame = name, recipe, on_frame
        self._line: Connection | None = None
        self._driver: DistantDriver | None = None

    @property
    def is_connected(self) -> bool:
        return self._line is not None and not self._line.is_down

    def attach(self) -> tuple[DistantDriver, errands.Welcome]:
        """News waits until ``listen``."""
        line = self._line = Connection.to(record_of(self._name))
        welcome: errands.Welcome = line.run(errands.Greet())
        self._recipe, self._driver = welcome.recipe, DistantDriver(line, welcome.seating, self._on_frame)
        return self._driver, welcome

    def listen(self, serial: int = 0) -> None:
        assert self._line
        self._line.listen(self._hear, functools.partial(self._lose, self._line), serial)

    def start(self) -> DistantDriver:
        assert self._recipe
        if self._line is None or self._line.is_down:
            self._retire()
            self._line = Connection.to_new(self._name)
            self.listen()
        self._line.context = contextvars.copy_context()
        seating = self._line.run(
            errands.StartRanks(self._recipe, os.getcwd(), dict(os.environ), sys.path, sys.argv)
        )
        self._retire()
        self._driver = DistantDriver(self._line, seating, self._on_frame)
        return self._driver

    def end_ranks(self, *, gently: bool) -> None:
        with contextlib.suppress(ConnectionLost):
            if self._line:
                self._line.run(errands.EndRanks(gently))

    def close(self) -> None:
        line, self._line = self._line, None
        if line:
            self._retire()
            line.record.end()
            line.close()

    def leave(self) -> None:
        line, self._line = self._line, None
        if line:
            line.leave()

    def _hear(self, told: errands.Told) -> None:
        if driver := self._driver:
            driver.hear(told)

    def _lose(self, line: Connection) -> None:
        if line is self._line and self._driver:
            self._driver.retire(_GONE)

    def _retire(self) -> None:
        if self._driver:
            self._driver.retire("The group was closed or restarted while this call ran.")
