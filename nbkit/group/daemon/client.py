"""The kernel's side of a lingering group: an ``Owner`` that forwards each method to the daemon."""

import contextlib
import contextvars
import functools
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from nbkit.display import View
from nbkit.errors import GroupClosedError
from nbkit.group.controller import events, reports
from nbkit.group.controller.driver import slow_down_flood
from nbkit.group.controller.events import Finished, Request
from nbkit.group.controller.state import GroupState, Health
from nbkit.group.daemon.connection import Connection, ConnectionLost
from nbkit.group.daemon.records import record_of
from nbkit.group.daemon.requests import AttachReply, KernelEnvironment, Notified
from nbkit.group.options import StartOptions
from nbkit.group.owner import Owner
from nbkit.group.protocol import jobs, messages
from nbkit.group.protocol.deltas import Receipt
from nbkit.group.protocol.image import Image
from nbkit.group.protocol.link import GroupLayout
from nbkit.group.snapshot.index import SnapshotIndex
from nbkit.group.snapshot.record import SnapshotKey

_GONE = f"The lingering group was closed from outside, or its daemon process was killed. {reports.RESTART}"
_CLOSED = "The group was closed or restarted while this call ran."


class DaemonClient(Owner):
    """If the daemon has gone, this acts as the owner of ranks that have ended."""

    def __init__(self, name: str, on_frame: Callable[[int, View], None]) -> None:
        super().__init__(name, on_frame)
        self.open_requests: dict[int, Request] = {}
        """By number, those whose end is yet to come."""
        self._connection: Connection | None = None
        self._last_health = Health([])

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.is_down

    def attach(self) -> AttachReply:
        """Connect to the daemon of this name. Its notifications wait until ``listen``."""
        self._connection = Connection.to(record_of(self.name))
        reply: AttachReply = self._connection.call("attach")
        self.layout = reply.layout
        return reply

    def listen(self, serial: int = 0) -> None:
        assert self._connection
        self._connection.listen(self._deliver, functools.partial(self._lose, self._connection), serial)

    def start_ranks(self, options: StartOptions) -> GroupLayout:
        if self._connection is None or self._connection.is_down:
            self._end_requests(_CLOSED)
            self._connection = Connection.to_new(self.name)
            self.listen()
        self._connection.context = contextvars.copy_context()
        environment = KernelEnvironment(os.getcwd(), dict(os.environ), sys.path, sys.argv)
        layout: GroupLayout = self._connection.call("start_ranks_in", environment, options)
        self._end_requests(_CLOSED)
        self.layout, self.between_calls = layout, SimpleQueue()
        return layout

    def end_ranks(self, gently: bool) -> None:
        self._call("end_ranks", gently)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._end_requests(_CLOSED)
            connection.record.end()
            connection.close()

    def leave(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.leave()

    def state(self) -> GroupState:
        state: GroupState | None = self._call("state")
        if state is None:
            state = GroupState(replace(self._last_health, broken=_GONE))
            state.health.snapshot_index.lose()
        self._last_health = state.health
        return state

    def handle(self, event: events.UserEvent) -> bool:
        match event:
            case events.Submitted(request) | events.PauseRequested(Request() as request):
                self.open_requests[request.number] = request
            case events.Cancelled(request) | events.Interrupt(Request() as request):  # its values went before
                event = replace(event, request=Request(jobs.Resume(), {}, number=request.number))
        if (was_withdrawn := self._call("handle", event)) is None:
            self._end_requests(_GONE)
        return bool(was_withdrawn)

    def ask(self, ranks: Iterable[int], about: messages.Question, timeout: float) -> dict[int, Any]:
        return self._call("ask", list(ranks), about, timeout) or {}

    def take_receipts(self) -> list[dict[int, Receipt]]:
        return self._call("take_receipts") or []

    def export(self, key: SnapshotKey) -> list[Image]:
        if (images := self._call("export", key)) is None:
            raise GroupClosedError(_GONE)
        return list(images)

    def inherit(self, index: SnapshotIndex, images: dict[SnapshotKey, list[Image]]) -> None:
        self._call("inherit", index, images)

    def _call(self, method: str, *args: Any) -> Any:
        """The daemon's result, or None if it has gone."""
        with contextlib.suppress(ConnectionLost):
            if connection := self._connection:
                return connection.call(method, *args)
        return None

    def _deliver(self, notified: Notified) -> None:
        number, news = notified.request, notified.news
        if isinstance(news, events.RankOutput) and isinstance(news.output, messages.Frame):
            with contextlib.suppress(Exception):  # the daemon has reported a view that cannot be read
                self._on_frame(news.rank, news.output.view)
        if number is None:
            mailbox = self.between_calls
        elif request := self.open_requests.get(number):
            mailbox = request.mailbox
            if isinstance(news, Finished):
                self.open_requests.pop(number, None)
        else:
            return
        mailbox.put(news)
        slow_down_flood(mailbox.qsize, len(self._last_health.hosts))

    def _lose(self, connection: Connection) -> None:
        if connection is self._connection:
            self._end_requests(_GONE)

    def _end_requests(self, why: str) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self.open_requests.popitem()[1].mailbox.put(Finished({}, GroupClosedError(why)))
        self.between_calls.put(Finished({}))
