"""Running the state machine: threads, a clock and the links. Nothing here needs a kernel."""

import abc
import concurrent.futures
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any, Protocol, assert_never

from nbkit.display import View
from nbkit.group.controller import events
from nbkit.group.controller.events import Instruction, Mailbox, Order, Send, Settle, Tell
from nbkit.group.controller.machine import Controller
from nbkit.group.controller.shelf import Shelf
from nbkit.group.controller.state import Health, Phase
from nbkit.group.protocol import messages
from nbkit.group.protocol.link import EXIT_GRACE_S, Roster, Seating
from nbkit.group.protocol.requests import Requests
from nbkit.group.protocol.shipment import Receipt

TICK_S = 0.05
_MOST_NEWS = 64
_MOST_UNANSWERED = 16  # queries to a rank that holds the GIL, which would all run at once when it lets go
_log = logging.getLogger("nbkit")


class Standing(Protocol):
    """What may be read of a controller from outside."""

    @property
    def phase(self) -> Phase: ...
    @property
    def busy(self) -> bool: ...
    @property
    def paused(self) -> bool: ...
    @property
    def waiting(self) -> list[int]: ...
    @property
    def followed(self) -> list[int]: ...
    @property
    def is_idle(self) -> bool: ...


class Driver(abc.ABC):
    """The way to one generation of a group's ranks."""

    def __init__(self, seating: Seating) -> None:
        self.seating = seating
        self.between_calls: Mailbox = SimpleQueue()

    @property
    @abc.abstractmethod
    def controller(self) -> Standing: ...

    @property
    @abc.abstractmethod
    def health(self) -> Health: ...

    @abc.abstractmethod
    def handle(self, event: events.Event) -> list[Instruction]:
        """Give the controller an event. Returns the instructions, which have been carried out."""

    @abc.abstractmethod
    def press(self, order: Order | None = None) -> None:
        """Interrupt an order, or whichever is running."""

    @abc.abstractmethod
    def ask(self, ranks: Iterable[int], about: messages.Question, timeout: float) -> dict[int, Any]:
        """The answers of the control threads that give one in time. Any thread may ask, at any moment."""

    @abc.abstractmethod
    def take_receipts(self) -> list[dict[int, Receipt]]:
        """What calls have done to the ranks' names since the last time."""

    def _hold_back(self, backlog: Callable[[], int]) -> None:
        """A flood slows its rank down rather than filling our memory, but its other news must get through."""
        for _ in range(20):
            if backlog() < _MOST_NEWS + 4 * len(self.seating.devices):
                break
            time.sleep(0.005)


class LocalDriver(Driver):
    """Feeds a controller from any thread, one event at a time, and carries out its instructions."""

    def __init__(
        self, name: str, on_frame: Callable[[int, View], None], roster: Roster, shelf: Shelf
    ) -> None:
        super().__init__(
            Seating([link.device for link in roster.links], roster.backend, bool(roster.release))
        )
        self.roster = roster
        self._controller = Controller([link.host for link in roster.links], shelf)
        self._name, self._on_frame = name, on_frame
        self.lock = threading.Lock()
        """Held while the controller changes."""
        self._receipts: deque[dict[int, Receipt]] = deque()
        self._results: deque[events.Heard] = deque()
        self._awake = threading.Event()
        self._queries = [Requests() for _ in roster.links]
        self._unanswered: list[set[int]] = [set() for _ in roster.links]
        threading.Thread(target=self._keep_time, name="nbkit-clock", daemon=True).start()
        for rank, link in enumerate(roster.links):
            link.listen(functools.partial(self._receive, rank))

    @property
    def controller(self) -> Controller:
        return self._controller

    @property
    def health(self) -> Health:
        return self._controller.health

    def handle(self, event: events.Event) -> list[Instruction]:
        with self.lock:
            while self._results:
                self._step(self._results.popleft())
            instructions = self._step(event)
        self._catch_up()
        return instructions

    def _catch_up(self) -> None:
        """Whoever has the lock takes in the results, as hundreds of threads in a queue for it are slow."""
        while self._results and self.lock.acquire(blocking=False):
            try:
                while self._results:
                    self._step(self._results.popleft())
            finally:
                self.lock.release()

    def _step(self, event: events.Event) -> list[Instruction]:
        before = self.controller.phase
        try:
            instructions = self.controller.handle(event, time.monotonic())
        except Exception as error:
            _log.debug("%s: the controller failed on %s", self._name, event, exc_info=True)
            instructions = self.controller.handle(events.Derailed(error), time.monotonic())
        after = self.controller.phase
        if _log.isEnabledFor(logging.DEBUG) and (instructions or not isinstance(event, events.Tick)):
            change = before.name if before is after else f"{before.name} -> {after.name}"
            _log.debug("%s [%s] %s => %s", self._name, change, event, instructions)
        for instruction in instructions:
            self._carry_out(instruction)
        if after is not Phase.IDLE and not self._awake.is_set():
            self._awake.set()
        return instructions

    def press(self, order: Order | None = None) -> None:
        self.handle(
            events.Pressed(order, [r for r, link in enumerate(self.roster.links) if link.transferring])
        )

    def ask(self, ranks: Iterable[int], about: messages.Question, timeout: float) -> dict[int, Any]:
        with ExitStack() as stack:
            futures = {}
            for rank in ranks:
                number, future = stack.enter_context(self._queries[rank].open(about))
                if rank not in self.health.deaths and len(self._unanswered[rank]) < _MOST_UNANSWERED:
                    futures[rank] = future
                    self._unanswered[rank].add(number)
                    self._carry_out(Send([rank], messages.Query(number, about)))
            concurrent.futures.wait(futures.values(), timeout)
            return {r: f.result() for r, f in futures.items() if f.done() and f.result() is not None}

    def take_receipts(self) -> list[dict[int, Receipt]]:
        return [self._receipts.popleft() for _ in range(len(self._receipts))] if self._receipts else []

    def close(self, *, gently: bool = True) -> None:
        """End every rank, and return when they are gone."""
        try:
            self.handle(events.Closing())
            self._wait(EXIT_GRACE_S if gently else 0)
        finally:
            self._carry_out(Send(range(len(self.roster.links)), messages.Kill()))
            self._wait(EXIT_GRACE_S)
            self._awake.set()
            self._carry_out(Tell(None, events.Ended({})))

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for link in self.roster.links:
            link.wait(max(0, deadline - time.monotonic()))

    def _carry_out(self, instruction: Instruction) -> None:
        match instruction:
            case Send(ranks, message):
                self.roster.send(ranks, message)
            case Tell(order, news):
                self._tell(order, news)
            case Settle(receipts):
                self._receipts.append(receipts)
            case _:
                assert_never(instruction)

    def _tell(self, order: Order | None, news: events.News) -> None:
        (order.mailbox if order else self.between_calls).put(news)

    def _backlog(self, order: Order | None) -> int:
        return (order.mailbox if order else self.between_calls).qsize()

    def _keep_time(self) -> None:
        """Tick while anything goes on. Falling asleep a tick late spares a run of short calls the waking."""
        while self._awake.wait():
            time.sleep(TICK_S)
            self.handle(events.Tick())
            with self.lock:
                if self.controller.phase is Phase.IDLE:
                    if self.health.closed:
                        return
                    self._awake.clear()
            self._catch_up()

    def _receive(self, rank: int, message: messages.FromRank) -> None:
        """Runs on the rank's link thread."""
        if isinstance(message, messages.Done):
            self._results.append(events.Heard(rank, message))
            self._catch_up()
            return
        if isinstance(message, messages.Answer):
            self._unanswered[rank].discard(message.number)
            self._queries[rank].answer(message.number, message.value)
            return
        frame = message.about if isinstance(message, messages.Request) else message
        if isinstance(frame, messages.Frame):
            try:
                self._on_frame(rank, frame.view)
            except Exception as error:
                self._receive(rank, messages.Text("stderr", f"nbkit: a view could not be read: {error!r}\n"))
        for instruction in self.handle(events.Heard(rank, message)):
            if isinstance(instruction, Tell):
                self._hold_back(functools.partial(self._backlog, instruction.order))
        if isinstance(message, messages.Exit):
            self._queries[rank].answer_all(None)
