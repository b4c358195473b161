"""The news that no kernel has shown yet, kept for the next one that attaches."""

import itertools
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from nbkit.group.controller.events import Began, Ended, News, Note, Order, Said
from nbkit.group.lingering.errands import Missed
from nbkit.group.protocol import jobs, messages

MOST_BYTES = 4 << 20
"""Of prints and displays, and again of the latest frames of live views. The oldest go first."""
_LEAST_BYTES = 200  # what an entry costs to keep


class _Entry(NamedTuple):
    """News under its serial number. One that replaces another takes that one's ``place``."""

    place: int
    serial: int
    order: int | None
    news: News
    size: int


class Journal:
    """It does no I/O, and takes no lock."""

    def __init__(self) -> None:
        self.dropped = self.cells = 0
        self._serials = itertools.count(1)
        self._calls: dict[int, Missed] = {}
        self._log: deque[_Entry] = deque()
        self._latest: dict[object, _Entry] = {}  # of news that replaces the last of its kind
        self._ends: dict[int, _Entry] = {}
        self._log_bytes = self._latest_bytes = 0
        self._background: int | None = None  # the latest such call, whose end is kept even once it is seen
        self._seen = 0

    def open(self, order: Order) -> None:
        call = self._calls[order.number] = Missed(order.number, order.ranks, "other", [])
        if isinstance(order.job, jobs.Run | jobs.Execute) and not order.visit:
            call.kind = "function" if isinstance(order.job, jobs.Run) else "cell"
        if isinstance(order.job, jobs.Execute):
            self.cells = max(self.cells, int(order.job.filename.rpartition("-")[2][:-1]))
        if order.background:
            self._background = order.number

    def add(self, order: int | None, news: News) -> int:
        """Returns its serial number."""
        serial = next(self._serials)
        entry = _Entry(serial, serial, order, news, _size(news))
        if isinstance(news, messages.Prompt) or (order is not None and order not in self._calls):
            pass
        elif isinstance(news, Ended) and order is not None:
            self._ends[order] = entry
        elif kind := _replaces(news):
            if old := self._latest.pop((order, kind), None):
                entry, self._latest_bytes = entry._replace(place=old.place), self._latest_bytes - old.size
            self._latest[order, kind], self._latest_bytes = entry, self._latest_bytes + entry.size
            while self._latest_bytes > MOST_BYTES and len(self._latest) > 1:
                self._latest_bytes -= self._drop(self._latest.pop(next(iter(self._latest))))
        else:
            self._log.append(entry)
            self._log_bytes += entry.size
            while self._log_bytes > MOST_BYTES:
                self._log_bytes -= self._drop(self._log.popleft())
        return serial

    def mark_seen(self, serial: int, *, ended_only: bool = False) -> None:
        """A call that goes on keeps its live views, so that the next kernel has them at once."""
        over = {None, *(order for order, end in self._ends.items() if end.serial <= serial)}
        if not ended_only:
            self._seen, self.dropped = serial, 0
        self._log = deque(e for e in self._log if e.serial > serial or (ended_only and e.order not in over))
        self._latest = {k: e for k, e in self._latest.items() if e.serial > serial or e.order not in over}
        self._log_bytes = sum(entry.size for entry in self._log)
        self._latest_bytes = sum(entry.size for entry in self._latest.values())
        for order in [number for number in self._calls if number in over]:
            self._calls[order].seen = True
            if order != self._background:
                del self._ends[order], self._calls[order]

    def missed(self) -> tuple[list[Missed], int]:
        """What was said between calls, and then each call. Also a serial number that covers it all."""
        news: dict[int | None, list[News]] = {order: [] for order in (None, *self._calls)}
        for entry in sorted([*self._log, *self._latest.values(), *self._ends.values()]):
            news[entry.order].append(entry.news)
        calls = [replace(call, news=news[number]) for number, call in self._calls.items()]
        return [Missed(None, [], "other", news[None]), *calls], next(self._serials)

    def _drop(self, entry: _Entry) -> int:
        self.dropped += entry.size * (entry.serial > self._seen)
        return entry.size


def _replaces(news: News) -> object:
    match news:
        case Said(rank, messages.Frame(key)):
            return rank, key
        case Began() | Note(passing=True):
            return type(news)
    return None


def _size(news: News) -> int:
    match news:
        case Said(_, messages.Text(_, text)) | Note(text):
            return max(len(text), _LEAST_BYTES)
        case Said(_, messages.Frame(_, pickled)):
            return len(pickled)
        case Said(_, messages.Display(data)):
            return max(sum(len(str(each)) for each in data.values()), _LEAST_BYTES)
    return _LEAST_BYTES
