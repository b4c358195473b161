"""The process that owns a lingering group's ranks, and serves one kernel at a time."""

import contextlib
import functools
import io
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, assert_never

from nbkit.display import View
from nbkit.errors import GroupError
from nbkit.group.controller import events
from nbkit.group.controller.driver import LocalDriver
from nbkit.group.controller.events import Ended, Order, Tell
from nbkit.group.controller.shelf import Shelf
from nbkit.group.home import LocalHome
from nbkit.group.hosts import handshake
from nbkit.group.lingering import errands, listing, records
from nbkit.group.lingering.journal import Journal
from nbkit.group.protocol.link import Roster
from nbkit.group.protocol.messages import Adopt, Envelope
from nbkit.group.protocol.wire import Channel, encode
from nbkit.group.recipe import Recipe
from nbkit.monitor import MetricHistory

_ROUND_S = 0.1
_FAREWELL_S = 2.0  # for a kernel that is just ending, before its successor is refused


class _Kernel:
    """The connection to the process that is attached."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(connection, [str(os.getpid()).encode()], [theirs.fileno()])
        self.errands, self.news = Channel[Envelope](connection), Channel[Envelope](ours)
        self.pid, self.listens = pid, False
        self.gone = threading.Event()


class _Driver(LocalDriver):
    """Its news goes to a caretaker, and not to mailboxes."""

    def __init__(self, caretaker: "Caretaker", roster: Roster, shelf: Shelf) -> None:
        self._caretaker = caretaker
        super().__init__(caretaker.name, caretaker.observe, roster, shelf)

    def _tell(self, order: Order | None, news: events.News) -> None:
        if order or not isinstance(news, Ended):
            self._caretaker.tell(order, news)

    def _backlog(self, order: Order | None) -> int:
        return kernel.news.backlog if (kernel := self._caretaker.kernel) else 0


class _Prints(io.TextIOBase):
    """Standard output, while ranks are started."""

    def __init__(self, kernel: _Kernel) -> None:
        self._kernel = kernel

    def write(self, text: str) -> int:
        self._kernel.news.post(encode(Envelope(0, errands.Printed(text))))
        return len(text)


class Caretaker:
    """Its main thread starts and ends ranks, and watches the time. SIGTERM ends the group."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.kernel: _Kernel | None = None
        self._lock = threading.Lock()  # for the journal, the metrics, the orders, and who is attached
        self._journal, self._metrics = Journal(), MetricHistory()
        self._orders: dict[int, Order] = {}
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._recipe: Recipe | None = None
        self._home: LocalHome | None = None
        self._brief_pause = self._starting = False
        self._wanted_at = time.monotonic()

    def serve(self, connection: socket.socket, pid: int) -> NoReturn:
        os.set_inheritable(connection.fileno(), False)
        signal.signal(signal.SIGTERM, _end)
        try:
            with records.published(self.name) as (record, listener):
                try:
                    kernel = self.kernel = _Kernel(connection, pid)
                    kernel.listens = True
                    _aside(self._attend, kernel)
                    _aside(self._admit_all, listener, record.secret)
                    while self._seconds_left() > 0:
                        with contextlib.suppress(queue.Empty):
                            self._chores.get(timeout=_ROUND_S)()
                        if self.kernel is None:
                            self._go_on_alone()
                finally:
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                    if self._home:
                        self._home.close()
        finally:
            os._exit(0)

    def tell(self, order: Order | None, news: events.News) -> None:
        number = order.number if order else None
        with self._lock:
            serial = self._journal.add(number, news)
            if order and isinstance(news, Ended):
                self._orders.pop(order.number, None)
            if self.kernel and self.kernel.listens:
                self.kernel.news.post(encode(Envelope(serial, errands.Told(number, news))))

    def observe(self, rank: int, view: View) -> None:
        with self._lock:
            self._metrics.observe(rank, view)

    @property
    def _driver(self) -> LocalDriver | None:
        return self._home.driver if self._home else None

    def _seconds_left(self) -> float:
        """A paused run counts as idle, or it could hold its GPUs for ever."""
        driver, now = self._driver, time.monotonic()
        if self.kernel or (driver and (driver.controller.attempt or driver.controller.busy)):
            self._wanted_at = now
        linger = self._recipe.linger if self._recipe and driver else None
        return max(linger or 0, _ROUND_S) - (now - self._wanted_at)

    def _go_on_alone(self) -> None:
        """Nothing may wait for a kernel that has gone."""
        if driver := self._driver:
            if self._brief_pause:
                self._brief_pause = False
                driver.handle(events.ResumeWanted())
            if (attempt := driver.controller.attempt) and attempt.prompting:
                driver.handle(events.Typed(EOFError("The kernel has gone, so nobody will answer.")))

    # Who may come in

    def _admit_all(self, listener: socket.socket, secret: str) -> None:
        while True:
            try:
                _aside(self._admit, listener.accept()[0], secret)
            except OSError:  # such as too many open files
                time.sleep(_ROUND_S)

    def _admit(self, connection: socket.socket, secret: str) -> None:
        with connection, contextlib.suppress(handshake.Refused, OSError):
            handshake.prove(connection, secret, as_kernel=True)
            note = handshake.read_note(connection)
            if note["want"] != "attach":
                left = self._seconds_left() if self._recipe else 0
                return handshake.send_note(connection, listing.row(self._driver, self._kernel_pid(), left))
            if any(note.get(name) != version for name, version in handshake.versions().items()):
                return handshake.send_note(connection, {"versions": handshake.versions()})
            if earlier := self.kernel:
                earlier.gone.wait(_FAREWELL_S)
            with self._lock:
                handshake.send_note(connection, {"kernel": self._kernel_pid()})
                if self.kernel:
                    return None
                kernel = self.kernel = _Kernel(connection, note["pid"])
            self._attend(kernel)

    def _kernel_pid(self) -> int | None:
        return kernel.pid if (kernel := self.kernel) else None

    # Errands

    def _attend(self, kernel: _Kernel) -> None:
        """Quick errands are done in order, and the others elsewhere."""
        try:
            while True:
                self._assign(kernel, kernel.errands.receive())
        except (EOFError, OSError):
            pass
        finally:
            kernel.errands.close()
            kernel.news.close()
            if self._starting and not (self._driver and self._driver.health.shelf.snapshots):
                os.kill(
                    os.getpid(), signal.SIGTERM
                )  # there is nothing to keep, and a launcher may never come
            if driver := self._driver:
                driver.ask(driver.health.living, Adopt(0), timeout=0)
            self._go_on_alone()
            self.kernel = None
            kernel.gone.set()

    def _assign(self, kernel: _Kernel, envelope: Envelope) -> None:
        reply = functools.partial(self._reply, kernel, envelope)
        if isinstance(envelope.content, errands.StartRanks | errands.EndRanks | errands.Greet):
            self._chores.put(reply)
        elif isinstance(envelope.content, errands.Ask):
            _aside(reply)
        else:
            reply()

    def _reply(self, kernel: _Kernel, envelope: Envelope) -> None:
        try:
            pieces = encode(Envelope(envelope.number, self._do(kernel, envelope.content)))
        except Exception as error:
            pieces = encode(Envelope(envelope.number, error))
        kernel.errands.post(pieces)

    def _do(self, kernel: _Kernel, errand: errands.Errand) -> Any:
        if isinstance(errand, errands.StartRanks):
            with contextlib.redirect_stdout(_Prints(kernel)):
                return self._start(errand).seating
        if isinstance(errand, errands.Seen):
            with self._lock:
                return self._journal.mark_seen(errand.serial, ended_only=errand.ended_only)
        if not (self._home and self._recipe and (driver := self._driver)):
            raise GroupError(f"The ranks of the group {self.name!r} have not started yet. Try again.")
        match errand:
            case errands.EndRanks(gently):
                self._home.end_ranks(gently=gently)
            case errands.Handle(event):
                return self._handle(driver, event)
            case errands.Ask(ranks, about, timeout):
                return driver.ask(ranks, about, timeout)
            case errands.GetStanding():
                with driver.lock:
                    return errands.StandingNow(*(getattr(driver.controller, name) for name in _STANDING))
            case errands.GetHealth():
                with driver.lock:
                    return pickle.dumps(driver.health)
            case errands.TakeReceipts():
                return driver.take_receipts()
            case errands.Greet():
                driver.take_receipts()  # they speak of another notebook's values
                with self._lock:
                    (missed, serial), kernel.listens = self._journal.missed(), True
                    metrics, counts = (
                        pickle.dumps(self._metrics),
                        (self._journal.cells, self._journal.dropped),
                    )
                    return errands.Welcome(self._recipe, driver.seating, metrics, missed, serial, *counts)
            case _:
                assert_never(errand)

    def _start(self, errand: errands.StartRanks) -> LocalDriver:
        os.chdir(errand.directory)
        os.environ.clear()
        os.environ.update(errand.variables)
        sys.path[:], sys.argv[:] = errand.path, errand.argv
        if self._home is None:
            self._recipe, self._home = (
                errand.recipe,
                LocalHome(errand.recipe, functools.partial(_Driver, self)),
            )
        self._starting = True
        try:
            return self._home.start()
        finally:
            self._starting = False

    def _handle(self, driver: LocalDriver, event: events.Wish) -> list[Tell]:
        """An order arrives as a copy each time, and the controller knows orders by identity."""
        with self._lock:
            match event:
                case events.Submitted(order):
                    self._orders[order.number] = order
                    self._journal.open(order)
                case events.PauseWanted(waiter, brief):
                    self._orders |= {waiter.number: waiter} if waiter else {}
                    self._brief_pause = brief
                case events.Cancelled(order) | events.Pressed(Order() as order):
                    event = replace(event, order=self._orders.get(order.number, order))
        if isinstance(event, events.Pressed):
            driver.press(event.order)
            return []
        told = (each for each in driver.handle(event) if isinstance(each, Tell))
        return [Tell(None, each.news) for each in told if isinstance(each.news, Ended) and each.news.error]


_STANDING = errands.StandingNow.__match_args__


def _end(*_: object) -> NoReturn:
    raise SystemExit


def _aside(function: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()
