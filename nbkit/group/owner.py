"""The owner of a group: what starts its ranks, runs its controller and keeps its snapshots.

``Group`` talks to every owner through one interface. A ``LocalOwner`` lives in the kernel. For a lingering
group the same class lives in a daemon, and the kernel's ``DaemonClient`` forwards each method to it.
"""

import abc
from collections import defaultdict
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any

from nbkit.display import View, rank_label
from nbkit.errors import GroupError
from nbkit.group.controller import events
from nbkit.group.controller.driver import Driver
from nbkit.group.controller.events import Finished, Mailbox, Notification, Request
from nbkit.group.controller.state import GroupState
from nbkit.group.options import StartOptions
from nbkit.group.protocol.deltas import Receipt
from nbkit.group.protocol.image import Image
from nbkit.group.protocol.link import GroupLayout, RankLinks
from nbkit.group.protocol.messages import ExportImage, KeepOnly, Question
from nbkit.group.snapshot.index import SnapshotIndex
from nbkit.group.snapshot.record import SnapshotKey
from nbkit.group.snapshot.store import SnapshotStore

_EXPORT_S = 3600.0


class Owner(abc.ABC):
    """Any thread may call these methods. ``on_frame`` is given each live view that a rank sends."""

    layout: GroupLayout
    """Where the current ranks are."""

    def __init__(self, name: str, on_frame: Callable[[int, View], None]) -> None:
        self.name, self._on_frame = name, on_frame
        self.between_calls: Mailbox = SimpleQueue()
        """What the current ranks say between calls. It gets a ``Finished`` when they have ended."""

    @abc.abstractmethod
    def start_ranks(self, options: StartOptions) -> GroupLayout:
        """End any ranks that there are, and start new ones, which have yet to be connected."""

    @abc.abstractmethod
    def end_ranks(self, gently: bool) -> None:
        """Stop the ranks, and keep their snapshots."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stop the ranks, and free their snapshots."""

    def leave(self) -> None:
        """Let go of the group, because this process is about to end."""
        self.close()

    @abc.abstractmethod
    def state(self) -> GroupState:
        """What the group is doing, and whether it is whole."""

    @abc.abstractmethod
    def handle(self, event: events.UserEvent) -> bool:
        """Give the controller an event. Returns whether that has withdrawn a request from the queue."""

    @abc.abstractmethod
    def ask(self, ranks: Iterable[int], about: Question, timeout: float) -> dict[int, Any]:
        """Ask the ranks' control threads, even during a call. Returns the answers that come in time."""

    @abc.abstractmethod
    def take_receipts(self) -> list[dict[int, Receipt]]:
        """What calls have done to the ranks' variables since this was last asked."""

    @abc.abstractmethod
    def export(self, key: SnapshotKey) -> list[Image]:
        """Every rank's part of a snapshot. Those of this host are not copied."""

    @abc.abstractmethod
    def inherit(self, index: SnapshotIndex, images: dict[SnapshotKey, list[Image]]) -> None:
        """Take over the snapshots of the group that this one replaces."""


class LocalOwner(Owner):
    """The ranks, or their launcher, are children of this process."""

    def __init__(self, name: str, on_frame: Callable[[int, View], None]) -> None:
        super().__init__(name, on_frame)
        self.driver: Driver | None = None
        self._index = SnapshotIndex()
        self._stores: defaultdict[int, SnapshotStore] = defaultdict(SnapshotStore)
        self._inherited: dict[SnapshotKey, list[Image]] = {}
        self._rank_links: RankLinks | None = None

    def start_ranks(self, options: StartOptions) -> GroupLayout:
        self.end_ranks(gently=True)
        if not (self._rank_links and self._rank_links.start_again()):
            self._release_launcher()
            self._rank_links = options.start(self._stores)
        links, self._index.every, self.between_calls = self._rank_links, options.snapshot_every, SimpleQueue()
        self.layout = links.layout()
        self.driver = Driver(self.name, links, self._index, self._on_frame, self._notify, self._backlog)
        self.driver.after_dropping = self._drop_unlisted
        return self.layout

    def end_ranks(self, gently: bool) -> None:
        if self.driver and not self.driver.controller.health.closed:
            try:
                self.driver.close(gently=gently)
            finally:
                self.between_calls.put(Finished({}))
        if not self._index.numbers:  # else a launcher's relays hold them, and must stay
            self._release_launcher()

    def close(self) -> None:
        self._index.snapshots, self._inherited = {}, {}
        self.end_ranks(gently=True)
        for store in self._stores.values():
            store.keep_only(KeepOnly([]))

    def state(self) -> GroupState:
        return self._started().controller.state()

    def handle(self, event: events.UserEvent) -> bool:
        driver = self._started()
        if isinstance(event, events.Interrupt):
            event = events.Interrupt(event.request, driver.rank_links.transferring())
        instructions = driver.handle(event)
        return isinstance(event, events.Cancelled) and any(
            isinstance(each, events.Notify)
            and each.request == event.request
            and events.is_cancellation(each.news)
            for each in instructions
        )

    def ask(self, ranks: Iterable[int], about: Question, timeout: float) -> dict[int, Any]:
        return self._started().ask(ranks, about, timeout)

    def take_receipts(self) -> list[dict[int, Receipt]]:
        return self._started().take_receipts()

    def export(self, key: SnapshotKey) -> list[Image]:
        if key in self._inherited:
            return self._inherited[key]
        ranks = range(len(self.layout.devices))
        if self.layout.launched:
            images = self.ask(ranks, ExportImage(key[1]), _EXPORT_S)
        else:
            images = {rank: image for rank in ranks if (image := self._stores[rank].export(key[1]))}
        if len(images) < len(ranks):
            raise GroupError(
                f"The part of the snapshot of {rank_label(set(ranks) - images.keys())} could not be fetched. "
                "If that is dead, run group.restart(), which keeps the snapshots, and try again."
            )
        return [images[rank] for rank in ranks]

    def inherit(self, index: SnapshotIndex, images: dict[SnapshotKey, list[Image]]) -> None:
        with self._started().lock:
            self._index.inherit(index)
            self._inherited = images

    def _drop_unlisted(self) -> None:
        if self._inherited:
            self._inherited = {key: each for key, each in self._inherited.items() if self._index.find(key)}

    def _started(self) -> Driver:
        if self.driver is None:
            raise GroupError(f"The ranks of the group {self.name!r} have not started yet. Try again.")
        return self.driver

    def _notify(self, request: Request | None, news: Notification) -> None:
        (request.mailbox if request else self.between_calls).put(news)

    def _backlog(self, request: Request | None) -> int:
        """How many notifications have yet to be shown."""
        return (request.mailbox if request else self.between_calls).qsize()

    def _release_launcher(self) -> None:
        links, self._rank_links = self._rank_links, None
        if links and links.release:
            if self._index.numbers:
                self._index.lose()
            links.release()
