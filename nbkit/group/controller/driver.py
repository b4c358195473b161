"""One generation of a group's ranks: the links to them, and what is known of each."""

import concurrent.futures
import functools
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from nbkit.display import View
from nbkit.group.controller.events import Events
from nbkit.group.controller.store import StoreServer
from nbkit.group.hosts.process import EXIT_GRACE_S, Link
from nbkit.group.protocol.requests import Requests
from nbkit.group.protocol.wire import Message, encode
from nbkit.group.worker.ledger import Ledger
from nbkit.group.worker.loop import Outcome

_MOST_EVENTS = 64
_MOST_IDLE_EVENTS = 1000
# A rank that holds the GIL reads nothing, and more questions would fill its socket and block us.
_MOST_UNANSWERED = 8


@dataclass
class Death:
    status: int | None
    """As in ``subprocess``: negative for a signal. None if the host was lost."""
    crash: str
    """The stacks that faulthandler wrote, if it had the chance."""
    last_output: str


@dataclass
class Roster:
    """Ranks that have been started, and not yet connected to each other."""

    links: Sequence[Link]
    backend: str
    release: Callable[[], None] | None = None
    """Frees what a launcher holds, once the ranks have ended."""


class Crew:
    def __init__(self, roster: Roster, on_frame: Callable[[int, View], None]) -> None:
        self.links = links = roster.links
        self.backend = roster.backend
        self._release = roster.release
        self.size = len(links)
        self.local = roster.release is None
        self.pids: list[int] = []
        self.deaths: dict[int, Death] = {}
        self.ledgers: dict[int, Ledger] = {}
        """Each rank's ledger as it stood when it last finished a call."""
        self.broken: str | None = None
        """Why the connections between living ranks cannot be trusted."""
        self.dismissed = False
        self.killed: set[int] = set()
        """Ranks that the user had ended."""
        self.store = StoreServer()
        self.events = Events()
        self.attended = False
        """Whether a call is taking events. Between calls, a bounded number wait for the next."""
        self.number = 0
        self._working: set[int] = set()
        self._on_frame = on_frame
        self._requests = [Requests() for _ in links]
        self._unanswered: list[dict[int, str]] = [{} for _ in links]
        self._tails: list[deque[str]] = [deque(maxlen=40) for _ in links]
        for rank, link in enumerate(links):
            link.listen(functools.partial(self._receive, rank))

    @property
    def living(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.deaths]

    def send(self, jobs: Mapping[tuple[int, ...], Message]) -> None:
        """Begin a call: each job goes to the main thread of its ranks."""
        self.number += 1
        self._working = set().union(*jobs)
        for ranks, job in jobs.items():
            pieces = encode((self.number, *job))
            for rank in ranks:
                self._tails[rank].clear()
                self.links[rank].call(pieces)

    def stop(self, ranks: Iterable[int], how: str, *args: Any) -> None:
        pieces = encode(("stop", self.number, how, *args))
        for rank in ranks:
            self.links[rank].control(pieces)

    def ask(self, ranks: Iterable[int], question: str, *args: Any, timeout: float) -> dict[int, Any]:
        """The answers of the control threads that give one in time. Any thread may ask, at any moment."""
        with ExitStack() as stack:
            futures = {}
            for rank in ranks:
                number, future = stack.enter_context(self._requests[rank].open(question))
                unanswered = self._unanswered[rank]
                if rank not in self.deaths and list(unanswered.values()).count(question) < _MOST_UNANSWERED:
                    futures[rank], unanswered[number] = future, question
                    self.links[rank].control(encode(("ask", number, question, *args)))
            concurrent.futures.wait(futures.values(), timeout)
            return {r: f.result() for r, f in futures.items() if f.done() and f.result() is not None}

    def answer(self, rank: int, number: int, value: Any) -> None:
        self.links[rank].control(encode(("answer", number, value)))

    def dismiss(self, *, gently: bool = True) -> None:
        """End every rank, and return when they are gone."""
        self.dismissed = True
        # Asking gently can block, on a rank that reads nothing. Its death ends that wait.
        deadline = threading.Timer(EXIT_GRACE_S, self._kill)
        deadline.daemon = True
        with suppress(RuntimeError):  # Python 3.12 starts no thread at exit
            deadline.start()
        try:
            if gently:
                self.stop(self.living, "request")
                self.stop(self.living, "release")
                for link in self.links:
                    link.dismiss()
                self._wait(EXIT_GRACE_S)
        finally:
            deadline.cancel()
            self._kill()
            self._wait(EXIT_GRACE_S)
            if self._release:
                self._release()

    def _kill(self) -> None:
        for link in self.links:
            link.kill()

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for link in self.links:
            link.wait(max(0, deadline - time.monotonic()))

    def _receive(self, rank: int, message: Message) -> None:
        """Runs on the rank's link thread."""
        kind = message[0]
        if kind == "answer":
            self._unanswered[rank].pop(message[1], None)
            self._requests[rank].answer(*message[1:])
        elif kind == "ask":
            reply = functools.partial(self.answer, rank, message[1])
            if message[2] == "store":
                self.store.serve(reply, *message[3:])
            elif message[2] != "input":
                self._receive(rank, message[2:])
                reply(None)
            elif self.attended:
                self.events.put(rank, ("input", message[1], message[3]))
            else:
                reply(EOFError("No cell is running that could answer input()."))
        elif kind == "done":
            outcome = Outcome._make(message[2:])
            self.events.put(rank, (kind, message[1], outcome), urgent=False)
            self._working.discard(rank)
            if outcome.failure or not self._working:
                self.events.ring()
        elif kind == "exit":
            self.deaths[rank] = Death(message[1], message[2], "".join(self._tails[rank]))
            self._requests[rank].answer_all(None)
            self._working.discard(rank)
            self.events.put(rank, message)
        else:
            self._queue_output(rank, message)

    def _queue_output(self, rank: int, message: Message) -> None:
        if message[0] == "text":
            self._tails[rank].append(message[2][-2000:])
        elif message[0] == "frame":
            try:
                view = pickle.loads(message[2])
                self._on_frame(rank, view)
                message = "frame", message[1], view, message[3]
            except Exception as error:
                message = "text", "stderr", f"nbkit: a live view could not be read: {error!r}\n"
        # A flood slows its rank down rather than filling our memory. The wait is bounded, since
        # the cell may itself be waiting for an answer that only this thread can deliver.
        for _ in range(20):
            if not self.attended or len(self.events) < _MOST_EVENTS + 4 * self.size:
                break
            time.sleep(0.005)
        if self.attended or len(self.events) < _MOST_IDLE_EVENTS:
            self.events.put(rank, message)
