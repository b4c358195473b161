"""Running the state machine: threads, a clock and the links. Nothing here needs a kernel."""

import concurrent.futures
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, assert_never

from nbkit.display import View
from nbkit.group.controller import events
from nbkit.group.controller.events import ApplyReceipts, Instruction, Notify, Request, Send
from nbkit.group.controller.machine import Controller
from nbkit.group.controller.state import Phase
from nbkit.group.protocol import messages
from nbkit.group.protocol.deltas import Receipt
from nbkit.group.protocol.link import EXIT_GRACE_S, RankLinks
from nbkit.group.protocol.wire import PendingReplies
from nbkit.group.snapshot.index import SnapshotIndex

TICK_S = 0.05
_MOST_UNSHOWN = 64
_MOST_UNANSWERED = 16  # queries to a rank that holds the GIL, which would all run at once when it lets go
_log = logging.getLogger("nbkit")


def slow_down_flood(backlog: Callable[[], int], size: int) -> None:
    """Hold a rank's link up while its output piles up unread, but only briefly, since other news follows."""
    for _ in range(20):
        if backlog() < _MOST_UNSHOWN + 4 * size:
            break
        time.sleep(0.005)


class Driver:
    """Feeds the controller of one generation of ranks from any thread, and carries out its instructions."""

    def __init__(
        self,
        name: str,
        rank_links: RankLinks,
        snapshot_index: SnapshotIndex,
        on_frame: Callable[[int, View], None],
        notify: Callable[[Request | None, events.Notification], None],
        backlog: Callable[[Request | None], int],
    ) -> None:
        self.rank_links = rank_links
        self.controller = Controller([link.host for link in rank_links.links], snapshot_index)
        self._name, self._on_frame, self._notify, self._backlog = name, on_frame, notify, backlog
        self.after_dropping: Callable[[], object] = bool
        """Called whenever snapshots may have left the index."""
        self.lock = threading.Lock()
        """Held while the controller changes."""
        self._receipts: deque[dict[int, Receipt]] = deque()
        self._results: deque[events.Received] = deque()
        self._awake = threading.Event()
        self._queries = [PendingReplies() for _ in rank_links.links]
        self._unanswered: list[set[int]] = [set() for _ in rank_links.links]
        threading.Thread(target=self._keep_time, name="nbkit-clock", daemon=True).start()
        for rank, link in enumerate(rank_links.links):
            link.listen(functools.partial(self._receive, rank))

    def handle(self, event: events.Event) -> list[Instruction]:
        with self.lock:
            while self._results:
                self._step(self._results.popleft())
            instructions = self._step(event)
        self._catch_up()
        return instructions

    def _catch_up(self) -> None:
        """Handle the queued ``Done`` messages, unless another thread has the lock and so will.

        With hundreds of ranks, having each link's thread wait for the lock is slow.
        """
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
            instructions = self.controller.handle(events.ControllerFailed(error), time.monotonic())
        after = self.controller.phase
        if _log.isEnabledFor(logging.DEBUG) and (instructions or not isinstance(event, events.Tick)):
            change = before.name if before is after else f"{before.name} -> {after.name}"
            _log.debug("%s [%s] %s => %s", self._name, change, event, instructions)
        for instruction in instructions:
            self._carry_out(instruction)
        if (after is not Phase.IDLE or self.controller.awaits_snapshot) and not self._awake.is_set():
            self._awake.set()
        return instructions

    def ask(self, ranks: Iterable[int], about: messages.Question, timeout: float) -> dict[int, Any]:
        with ExitStack() as stack:
            futures = {}
            for rank in ranks:
                number, future = stack.enter_context(self._queries[rank].open(about))
                if (
                    rank not in self.controller.health.deaths
                    and len(self._unanswered[rank]) < _MOST_UNANSWERED
                ):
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
            self._carry_out(Send(range(len(self.rank_links.links)), messages.Kill()))
            self._wait(EXIT_GRACE_S)
            self._awake.set()

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for link in self.rank_links.links:
            link.wait(max(0, deadline - time.monotonic()))

    def _carry_out(self, instruction: Instruction) -> None:
        match instruction:
            case Send(ranks, message):
                self.rank_links.send(ranks, message)
                if isinstance(message, messages.KeepOnly):
                    self.after_dropping()
            case Notify(request, news):
                self._notify(request, news)
            case ApplyReceipts(receipts):
                self._receipts.append(receipts)
            case _:
                assert_never(instruction)

    def _keep_time(self) -> None:
        """Send the controller a tick every 50 ms while anything goes on.

        It stays awake for one more tick, so that short calls in a row do not each pay for a wake-up.
        """
        while self._awake.wait():
            time.sleep(TICK_S)
            self.handle(events.Tick())
            with self.lock:
                if self.controller.phase is Phase.IDLE and not self.controller.awaits_snapshot:
                    if self.controller.health.closed:
                        return
                    self._awake.clear()
            self._catch_up()

    def _receive(self, rank: int, message: messages.FromRank) -> None:
        """Handle one message from a rank. This runs on the thread that reads that rank's link."""
        if isinstance(message, messages.Done):
            self._results.append(events.Received(rank, message))
            self._catch_up()
            return
        if isinstance(message, messages.Answer):
            self._unanswered[rank].discard(message.number)
            self._queries[rank].answer(message.number, message.value)
            return
        frame = message.about if isinstance(message, messages.RankRequest) else message
        if isinstance(frame, messages.Frame):
            try:
                self._on_frame(rank, frame.view)
            except Exception as error:
                self._receive(rank, messages.Text("stderr", f"nbkit: a view could not be read: {error!r}\n"))
        for instruction in self.handle(events.Received(rank, message)):
            if isinstance(instruction, Notify):
                slow_down_flood(functools.partial(self._backlog, instruction.request), len(self._queries))
        if isinstance(message, messages.Exit):
            self._queries[rank].answer_all(None)
