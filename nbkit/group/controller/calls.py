"""Following an order from the kernel: showing its output, and passing on prompts and the stop button."""

import _signal  # type: ignore[import-not-found, unused-ignore]
import contextlib
import contextvars
import functools
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from time import monotonic
from typing import Any, assert_never

from nbkit.display.live import answer_page
from nbkit.display.page_messages import is_overdue
from nbkit.group.controller import events
from nbkit.group.controller.driver import TICK_S, Driver
from nbkit.group.controller.events import Ended, Mailbox, Order
from nbkit.group.controller.remote import CallRemote, mirrors_of
from nbkit.group.output.cell import CellOutput
from nbkit.group.output.console import Console
from nbkit.group.protocol.messages import Prompt

_QUIET_S = 1.0
_Mail = events.News | events.Pressed | None


@contextlib.contextmanager
def _sigint(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # Not signal.signal, whose search for an enum member is a tenth of a small call.
    previous = _signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        _signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def stop_button() -> Iterator[Mailbox]:
    """A mailbox into which SIGINT puts a press: a KeyboardInterrupt could land in the middle of a message."""
    mailbox: Mailbox = queue.SimpleQueue()
    presses = []

    def press(*_: object) -> None:
        presses.append(True)
        mailbox.put(events.Pressed())

    with _sigint(press):
        yield mailbox
    if presses:  # it came too late for the call, but must still stop a loop of calls
        raise KeyboardInterrupt


def follow(driver: Driver, order: Order, output: CellOutput, began: Callable[[], object] = bool) -> Ended:
    """Show an order's news until it ends."""
    output.remote = remote = CallRemote(driver, order)
    try:
        ended = _relay(driver, order, output, began)
        assert ended
        output.state(_last_state(ended.error))
        if ended.error:
            output.failed(ended.error)
    except BaseException:  # such as a test's time limit: the ranks must not run on unwatched
        driver.press(order)
        raise
    finally:
        remote.end()
        output.close()
    if is_overdue():  # a loop of short calls never waits long enough in one
        answer_page(functools.partial(_sigint, signal.default_int_handler))
    return ended


def _last_state(error: BaseException | None) -> str:
    if isinstance(error, KeyboardInterrupt | CancelledError):
        return "Stopped."
    return "Done." if error is None else "Failed."


def _relay(
    driver: Driver, order: Order | None, output: CellOutput, began: Callable[[], object], news: _Mail = None
) -> Ended | None:
    """Without an order, this shows what comes between calls, and gives None once that has gone quiet."""
    mailbox = order.mailbox if order else driver.between_calls
    flushed = heard = monotonic()
    output.mirrors = mirrors_of(driver)
    while order or news or monotonic() < heard + _QUIET_S:
        match news:
            case Ended():
                return news
            case events.Began(paused):
                output.state("Paused. group.resume() goes on." if paused else "Running in the background.")
                began()
            case events.Said(rank, said):
                output.show(rank, said)
            case events.Note(text, passing):
                output.transient("waiting", text) if passing else output.note(text)
            case Prompt(text):
                driver.handle(_typed(order, output, text))
            case events.Pressed():
                driver.press(order)
            case None:
                pass
            case _:
                assert_never(news)
        if monotonic() >= flushed + TICK_S:
            output.flush()
            answer_page(functools.partial(_interruptible, driver, order))
            flushed = monotonic()
        try:
            news, heard = mailbox.get(timeout=TICK_S), monotonic()
        except queue.Empty:
            news = None
    return None


@contextlib.contextmanager
def _interruptible(driver: Driver, order: Order | None) -> Iterator[None]:
    """For a widget's callback, which may never return by itself."""
    try:
        with _sigint(signal.default_int_handler):
            yield
    except KeyboardInterrupt:
        driver.press(order)


def _typed(order: Order | None, output: CellOutput, prompt: str) -> events.Event:
    try:
        with _sigint(signal.default_int_handler):
            return events.Typed(output.read_line(prompt))
    except KeyboardInterrupt:
        return events.Pressed(order)
    except Exception as error:
        return events.Typed(EOFError(f"Nobody can answer a prompt here: {error}"))


class Listener:
    """Shows at once what ranks say between calls, in the cell that last used the group."""

    def __init__(self, driver: Driver) -> None:
        self.context = contextvars.copy_context()
        """ipykernel keeps the cell that output belongs to in a context variable."""
        threading.Thread(target=self._listen, args=(driver,), name="nbkit-listener", daemon=True).start()

    def _listen(self, driver: Driver) -> None:
        closed = None
        while not closed:
            first = driver.between_calls.get()
            output = CellOutput(Console(), driver.health.living)
            closed = self.context.run(_relay, driver, None, output, bool, first)
            self.context.run(output.close)
