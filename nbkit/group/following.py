"""Following a request from the kernel: showing its output, and passing on prompts, buttons and stop."""

import _signal  # type: ignore[import-not-found, unused-ignore]
import contextlib
import contextvars
import functools
import queue
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from time import monotonic
from typing import Any, assert_never

from nbkit.display import notebook_shell
from nbkit.display.live import answer_page
from nbkit.display.page_messages import is_overdue
from nbkit.errors import briefly
from nbkit.group.codec.pickler import ValuePickler
from nbkit.group.controller import events
from nbkit.group.controller.driver import TICK_S
from nbkit.group.controller.events import Finished, Mailbox, Request
from nbkit.group.controller.state import GroupState
from nbkit.group.output.background import DONE, FAILED, STOPPED
from nbkit.group.output.cell import CellOutput
from nbkit.group.output.console import Console
from nbkit.group.output.mirrors import Mirrors
from nbkit.group.owner import Owner
from nbkit.group.protocol.messages import Probe, Prompt
from nbkit.group.protocol.widgets import WidgetEvent, deliver_to_rank

_QUIET_S = 1.0
_PATIENCE_S = 0.4
_CATCH_UP_S = 10
_mirrors: "weakref.WeakKeyDictionary[Owner, Mirrors]" = weakref.WeakKeyDictionary()
_Mail = events.Notification | events.Interrupt | None


def _set_sigint(handler: Any) -> Any:
    """Install a handler and return the one before, or do nothing outside the main thread."""
    # Not signal.signal, whose search for an enum member is a tenth of a small call.
    is_main = threading.current_thread() is threading.main_thread()
    return _signal.signal(signal.SIGINT, handler) if is_main and handler is not None else None


@contextlib.contextmanager
def _sigint(handler: Any) -> Iterator[None]:
    previous = _set_sigint(handler)
    try:
        yield
    finally:
        _set_sigint(previous)


class StopButton:
    """Gives a mailbox into which SIGINT puts an event. A KeyboardInterrupt could cut a message in two."""

    def __enter__(self) -> Mailbox:
        self._mailbox: Mailbox = queue.SimpleQueue()
        self._was_pressed = False
        self._previous = _set_sigint(self._press)
        return self._mailbox

    def __exit__(self, failure: object, *_: object) -> None:
        _set_sigint(self._previous)
        if self._was_pressed and not failure:  # too late for the call, but it must still stop a loop of calls
            raise KeyboardInterrupt

    def _press(self, *_: object) -> None:
        self._was_pressed = True
        self._mailbox.put(events.Interrupt())


class MovedToBackground(BaseException):
    """Ends a cell that waits for a run, when Pause is pressed. The code after that expects a result.

    Like ``KeyboardInterrupt``, it passes through ``except Exception``, so that a sweep does not go on.
    """

    def __init__(self) -> None:
        super().__init__(
            "Pause has moved the run to the background, so this cell ends here and those queued behind it "
            "do not run. group.resume() goes on, and group.futures has the result."
        )
        briefly(self)


def end_cell_quietly(reason: BaseException) -> bool:
    """Have the running cell fail without showing an error, so that Run All stops. Say if there is one."""
    result = (shell := notebook_shell()) and shell.displayhook.exec_result
    if result:
        result.error_in_exec = reason
    return bool(result)


class PausePressed(Exception):
    """The user has pressed Pause on a call that a cell waits for. The call has yet to be followed further."""


def follow(
    owner: Owner,
    request: Request,
    output: CellOutput,
    began: Callable[[], object] = bool,
    *,
    after: Sequence[Future[Any]] = (),
    leaves_at_pause: bool = False,
) -> Finished:
    """Show a request's notifications until it ends, and return the last one.

    The calls in ``after`` show all their output first. Each is followed by a thread of its own, and this
    request may update a display that one of them has yet to draw.
    """

    def begin() -> None:
        began()
        if after and not request.visit:  # the run that is visited has not ended
            wait(after, _CATCH_UP_S)

    output.remote = remote = CallControls(owner, request)
    try:
        ended = _relay(
            owner,
            request,
            request.mailbox,
            output,
            begin,
            until=lambda: leaves_at_pause and remote.was_paused,
        )
        if ended:
            output.state(_last_state(ended.error))
        if ended and ended.error:
            output.failed(ended.error)
    except BaseException:  # such as a test's time limit: the ranks must not run on unwatched
        owner.handle(events.Interrupt(request))
        remote.end()
        output.close()
        raise
    remote.end()
    if ended is None:
        raise PausePressed
    output.close()
    if is_overdue():  # a loop of short calls never waits long enough in one
        answer_page(functools.partial(_sigint, signal.default_int_handler))
    return ended


def _last_state(error: BaseException | None) -> str:
    if isinstance(error, KeyboardInterrupt | CancelledError):
        return STOPPED
    return DONE if error is None else FAILED


def _relay(
    owner: Owner,
    request: Request | None,
    mailbox: Mailbox,
    output: CellOutput,
    began: Callable[[], object],
    news: _Mail = None,
    until: Callable[[], bool] = bool,
) -> Finished | None:
    """Pass notifications to ``output`` until the last, or ``until()``, or between calls a lull."""
    flushed = heard = monotonic()
    output.mirrors = mirrors_of(owner)
    while request or news or monotonic() < heard + _QUIET_S:
        match news:
            case Finished():
                return news
            case events.Started(paused):
                output.state("Paused. group.resume() goes on." if paused else "Running in the background.")
                began()
            case events.RankOutput(rank, said):
                output.show(rank, said)
            case events.Note(text, passing):
                output.transient("waiting", text) if passing else output.note(text)
            case Prompt(text):
                owner.handle(_typed(request, output, text))
            case events.Interrupt():
                owner.handle(events.Interrupt(request))
            case None:
                pass
            case _:
                assert_never(news)
        if monotonic() >= flushed + TICK_S:
            output.flush()
            answer_page(functools.partial(_interruptible, owner, request))
            flushed = monotonic()
            if until():
                break
        try:
            news, heard = mailbox.get(timeout=TICK_S), monotonic()
        except queue.Empty:
            news = None
    return None


@contextlib.contextmanager
def _interruptible(owner: Owner, request: Request | None) -> Iterator[None]:
    """Let stop interrupt a widget's callback, which may never return by itself, and then the call too."""
    try:
        with _sigint(signal.default_int_handler):
            yield
    except KeyboardInterrupt:
        owner.handle(events.Interrupt(request))


def _typed(request: Request | None, output: CellOutput, prompt: str) -> events.UserEvent:
    try:
        with _sigint(signal.default_int_handler):
            return events.PromptAnswered(output.read_line(prompt))
    except KeyboardInterrupt:
        return events.Interrupt(request)
    except Exception as error:
        return events.PromptAnswered(EOFError(f"Nobody can answer a prompt here: {error}"))


class Listener:
    """Shows at once what ranks say between calls, in the cell that last used the group."""

    def __init__(self, owner: Owner) -> None:
        self.context = contextvars.copy_context()
        """The context of that cell. ipykernel keeps the cell that output belongs to in a context variable."""
        threading.Thread(
            target=self._listen, args=(owner, owner.between_calls), name="nbkit-listener", daemon=True
        ).start()

    def _listen(self, owner: Owner, mailbox: Mailbox) -> None:
        closed = None
        while not closed:
            first = mailbox.get()
            output = CellOutput(Console(), owner.state().health.living)
            closed = self.context.run(_relay, owner, None, mailbox, output, bool, first)
            self.context.run(output.close)


class CallControls:
    """What a live table's buttons do to a request. Views outlive the request, so ``end`` lets go of it."""

    def __init__(self, owner: Owner, request: events.Request) -> None:
        self._call: tuple[Owner, events.Request] | None = owner, request
        self.was_paused = False

    @property
    def running(self) -> bool:
        return self._call is not None

    @property
    def pausing(self) -> bool:
        state = call[0].state() if (call := self._call) else None
        return bool(state and state.wants_pause and not state.paused)

    @property
    def paused(self) -> bool:
        return bool((call := self._call) and call[0].state().paused)

    def stop(self) -> None:
        if call := self._call:
            call[0].handle(events.Interrupt(call[1]))

    def pause(self) -> None:
        if call := self._call:
            self.was_paused = True
            call[0].handle(events.PauseRequested(run=call[1].number))

    def resume(self) -> None:
        if call := self._call:
            call[0].handle(events.ResumeRequested())

    def end(self) -> None:
        self._call = None


class GroupControls:
    """The buttons of a view of all runs. They act on whichever call is running, until none is left."""

    def __init__(self, owner: Owner) -> None:
        self._owner: Owner | None = owner

    @property
    def running(self) -> bool:
        if (state := self._state()) and not (state.followed or state.waiting):
            self._owner = None
        return self._owner is not None

    @property
    def pausing(self) -> bool:
        return bool((state := self._state()) and state.wants_pause and not state.paused)

    @property
    def paused(self) -> bool:
        return bool((state := self._state()) and state.paused)

    def stop(self) -> None:
        if owner := self._owner:
            owner.handle(events.Interrupt())

    def pause(self) -> None:
        if (owner := self._owner) and (followed := owner.state().followed):
            owner.handle(events.PauseRequested(run=followed[-1]))

    def resume(self) -> None:
        if owner := self._owner:
            owner.handle(events.ResumeRequested())

    def _state(self) -> GroupState | None:
        return owner.state() if (owner := self._owner) else None


def mirrors_of(owner: Owner) -> Mirrors:
    """The kernel's copies of the ranks' widgets."""
    return _mirrors.get(owner) or _mirrors.setdefault(
        owner, Mirrors(functools.partial(_deliver, weakref.ref(owner)))
    )


def _deliver(of: "weakref.ref[Owner]", by_rank: Mapping[int, WidgetEvent]) -> bool:
    owner = of()
    if owner is None or (health := owner.state().health).closed:
        return False
    ranks = [rank for rank in by_rank if rank not in health.deaths]
    owner.ask(ranks, Probe(ValuePickler().pack((deliver_to_rank, (dict(by_rank),)))), _PATIENCE_S)
    return bool(ranks)
