"""A call that runs while the kernel is free."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from time import monotonic
from typing import Any

from nbkit.display import notebook_shell
from nbkit.display.live import answer_page
from nbkit.group.controller import events
from nbkit.group.controller.driver import TICK_S
from nbkit.group.controller.events import Finished, Request
from nbkit.group.following import MovedToBackground, follow
from nbkit.group.output.cell import CellOutput
from nbkit.group.owner import Owner


class BackgroundCall(Future[Any]):
    """The future of a request. ``cancel`` withdraws one that waits its turn, and interrupts one that runs."""

    def __init__(
        self,
        owner: Owner,
        request: Request,
        output: CellOutput,
        result: Callable[[Finished], Any],
        after: Sequence[Future[Any]] = (),
    ) -> None:
        super().__init__()
        self.was_asked = False
        """Whether anybody has asked for its result or its error."""
        self.can_end_cell = False
        """Whether the Pause button ends a cell that waits for it."""
        self._owner, self._output, self._cell = owner, weakref.ref(output), _running_cell()
        self._request: Request | None = request
        self._interrupted = False
        if request.number not in owner.state().waiting:
            self._began()
        threading.Thread(
            target=self._follow, args=(request, output, result, after), name="nbkit-call", daemon=True
        ).start()

    def cancel(self) -> bool:
        if (request := self._request) and not self._interrupted:
            self._interrupted = True  # only once, since a second interrupt ends ranks
            if self._owner.handle(events.Cancelled(request)):
                return super().cancel()
            self._owner.handle(events.Interrupt(request))
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        deadline = math.inf if timeout is None else monotonic() + timeout
        was_paused = self.done() or self._owner.state().wants_pause
        while (left := deadline - monotonic()) > 0 and not self.done():
            with contextlib.suppress(TimeoutError):
                super().exception(min(left, TICK_S))
            if not self.done():
                answer_page()  # the table's buttons, while a cell waits for the result
                if self.can_end_cell and not was_paused and self._was_paused_by_button():
                    raise MovedToBackground
        error = super().exception(0)
        self.was_asked = True
        return error

    def _was_paused_by_button(self) -> bool:
        is_a_cell = threading.current_thread() is threading.main_thread() and notebook_shell()
        remote = output.remote if (output := self._output()) else None
        return bool(is_a_cell and getattr(remote, "was_paused", False) and self._owner.state().wants_pause)

    @property
    def state(self) -> str:
        if self.cancelled():
            return "cancelled"
        if self.running():
            return "paused" if self._owner.state().paused else "running"
        if not self.done():
            return "waiting"
        error = super().exception()
        return "done" if error is None else "stopped" if isinstance(error, KeyboardInterrupt) else "failed"

    def __repr__(self) -> str:
        return f"<Future of a background call, {self.state}>"

    def _ipython_display_(self) -> None:
        """Show the state, except in the cell that made the call, whose live output already shows it."""
        if (shell := notebook_shell()) is None:
            print(repr(self))
        elif _running_cell() is not self._cell:
            shell.display_pub.publish({"text/plain": repr(self)})

    def _began(self) -> None:
        if not self.running():
            self.set_running_or_notify_cancel()

    def _follow(
        self,
        request: Request,
        output: CellOutput,
        result: Callable[[Finished], Any],
        after: Sequence[Future[Any]],
    ) -> None:
        try:
            ended = follow(self._owner, request, output, self._began, after=after)
            self._request = None  # lets go of the arguments
            if events.is_cancellation(ended):
                super().cancel()
                self.set_running_or_notify_cancel()
            else:
                self.set_result(result(ended))
        except BaseException as error:
            self.set_exception(error)


def _running_cell() -> object:
    return shell.displayhook.exec_result if (shell := notebook_shell()) else None
