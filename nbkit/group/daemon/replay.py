"""The notifications that no kernel has shown yet, kept for the next one that attaches."""

import itertools
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from nbkit.group.controller.events import Finished, Note, Notification, RankOutput, Request, Started
from nbkit.group.daemon.requests import MissedCall
from nbkit.group.protocol import jobs, messages

MOST_BYTES = 4 << 20
"""The limit for prints and displays, and separately for live views' frames. The oldest go first."""
_LEAST_BYTES = 200  # what an entry costs to keep


class _ReplayEntry(NamedTuple):
    """A notification under its serial number. One that replaces another takes that one's ``place``."""

    place: int
    serial: int
    request: int | None
    news: Notification
    size: int


class ReplayBuffer:
    """Keeps notifications by request. It does no I/O, and its caller must hold a lock."""

    def __init__(self) -> None:
        self.dropped = self.cells = 0
        self._serials = itertools.count(1)
        self._calls: dict[int, MissedCall] = {}
        self._log: deque[_ReplayEntry] = deque()
        self._latest: dict[object, _ReplayEntry] = {}  # of news that replaces the last of its kind
        self._ends: dict[int, _ReplayEntry] = {}
        self._log_bytes = self._latest_bytes = 0
        self._background: int | None = None  # the latest such call, whose end is kept even once it is seen
        self._seen = 0

    def open(self, request: Request) -> None:
        call = self._calls[request.number] = MissedCall(request.number, request.ranks, "other", [])
        if isinstance(request.job, jobs.CallFunction | jobs.Execute) and not request.visit:
            call.kind = "function" if isinstance(request.job, jobs.CallFunction) else "cell"
        if isinstance(request.job, jobs.Execute):
            self.cells = max(self.cells, int(request.job.filename.rpartition("-")[2][:-1]))
        if request.background:
            self._background = request.number

    def add(self, request: int | None, news: Notification) -> int:
        """Keep a notification, and return its serial number."""
        serial = next(self._serials)
        entry = _ReplayEntry(serial, serial, request, news, _size(news))
        if isinstance(news, messages.Prompt) or (request is not None and request not in self._calls):
            pass
        elif isinstance(news, Finished) and request is not None:
            self._ends[request] = entry
        elif kind := _replaces(news):
            if old := self._latest.pop((request, kind), None):
                entry, self._latest_bytes = entry._replace(place=old.place), self._latest_bytes - old.size
            self._latest[request, kind], self._latest_bytes = entry, self._latest_bytes + entry.size
            while self._latest_bytes > MOST_BYTES and len(self._latest) > 1:
                self._latest_bytes -= self._drop(self._latest.pop(next(iter(self._latest))))
        else:
            self._log.append(entry)
            self._log_bytes += entry.size
            while self._log_bytes > MOST_BYTES:
                self._log_bytes -= self._drop(self._log.popleft())
        return serial

    def mark_seen(self, serial: int, *, ended_only: bool = False) -> None:
        """Drop what has been shown.

        A call that goes on keeps its live views, so that the next kernel has them at once.
        """
        over = {None, *(request for request, end in self._ends.items() if end.serial <= serial)}
        if not ended_only:
            self._seen, self.dropped = serial, 0
        self._log = deque(e for e in self._log if e.serial > serial or (ended_only and e.request not in over))
        self._latest = {k: e for k, e in self._latest.items() if e.serial > serial or e.request not in over}
        self._log_bytes = sum(entry.size for entry in self._log)
        self._latest_bytes = sum(entry.size for entry in self._latest.values())
        for request in [number for number in self._calls if number in over]:
            self._calls[request].seen = True
            if request != self._background:
                del self._ends[request], self._calls[request]

    def missed(self) -> tuple[list[MissedCall], int]:
        """What was said between calls and in each call, and a serial number that covers all of it."""
        news: dict[int | None, list[Notification]] = {request: [] for request in (None, *self._calls)}
        for entry in sorted([*self._log, *self._latest.values(), *self._ends.values()]):
            news[entry.request].append(entry.news)
        calls = [replace(call, news=news[number]) for number, call in self._calls.items()]
        return [MissedCall(None, [], "other", news[None]), *calls], next(self._serials)

    def _drop(self, entry: _ReplayEntry) -> int:
        self.dropped += entry.size * (entry.serial > self._seen)
        return entry.size


def _replaces(news: Notification) -> object:
    match news:
        case RankOutput(rank, messages.Frame(key)):
            return rank, key
        case Started() | Note(passing=True):
            return type(news)
    return None


def _size(news: Notification) -> int:
    match news:
        case RankOutput(_, messages.Text(_, text)) | Note(text):
            return max(len(text), _LEAST_BYTES)
        case RankOutput(_, messages.Frame(_, pickled)):
            return len(pickled)
        case RankOutput(_, messages.Display(data)):
            return max(sum(len(str(each)) for each in data.values()), _LEAST_BYTES)
    return _LEAST_BYTES
