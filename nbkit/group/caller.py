"""Making a call: packing what it needs of the notebook, submitting it, and following it to its end."""

import contextvars
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from nbkit.display import notebook_shell
from nbkit.errors import GroupClosedError, GroupError
from nbkit.group import batch_jobs
from nbkit.group.controller import events, losses, reports
from nbkit.group.controller.calls import Listener, follow, stop_button
from nbkit.group.controller.driver import Driver
from nbkit.group.controller.future import BackgroundCall
from nbkit.group.output.background import BackgroundConsole
from nbkit.group.output.cell import CellOutput
from nbkit.group.output.console import Console
from nbkit.group.protocol import jobs
from nbkit.group.protocol.parcel import Parcel
from nbkit.group.selection import Ranks, select_ranks
from nbkit.group.serialization.needs import Needs, cell_needs
from nbkit.group.serialization.shipper import Shipper
from nbkit.monitor import Profile

_WAITING = (
    "nbkit: this cell is waiting for the background run to end. To run it in the middle of that, interrupt "
    "it, which leaves the run alone, and use %%ranks --now."
)


class Caller:
    """The part of a ``Group`` on which all its methods stand."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.futures: list[Future[Any]] = []
        """Of the calls that ``attach`` found, or the latest background call and those it waited behind."""
        self._cell_numbers = itertools.count(1)
        self._packing = threading.Lock()  # shipments build on each other, so they must queue in this order
        self._closed: str | None = None
        self._shipper = Shipper(0)

    def _take_on(self, driver: Driver) -> None:
        with self._packing:
            self._driver = driver
            self._listener, self._shipper = (
                Listener(driver),
                Shipper(len(driver.seating.devices), self._shipper),
            )

    def _pause(self, *, brief: bool) -> None:
        self._check_open()
        with stop_button() as mailbox:
            waiter = events.Order(jobs.Resume(), {}, mailbox=mailbox)
            self._driver.handle(events.PauseWanted(waiter, brief))
            if error := follow(self._driver, waiter, CellOutput(Console(), [])).error:
                raise error

    def _check_open(self) -> None:
        if self._closed:
            raise GroupClosedError(
                f"The group {self.name!r} {self._closed}. Use the one that nbkit.start returns."
            )

    def _ranks(self, choice: Ranks) -> list[int]:
        """The chosen ranks, if they can work."""
        self._check_open()
        ranks = select_ranks(choice, len(self._shipper.owned))
        if refusal := losses.refusal(self._driver.health, ranks, by_number=choice is not None):
            raise refusal
        return ranks

    def _function(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[jobs.Run, Needs]:
        if not callable(fn):
            raise TypeError(f"{fn!r:.80} is not a function. To run source code, use group.execute.")
        values = {f"<{getattr(fn, '__name__', 'function')}>": fn}
        values |= {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        parcel, needs = self._shipper.pack_arguments(values)
        return jobs.Run(parcel, list(kwargs)), needs

    def _execute(
        self,
        code: str,
        choice: Ranks,
        label: str,
        *,
        background: bool,
        waits: bool = False,
        profiled: bool = False,
    ) -> "Future[Profile | None] | Profile | None":
        def result(values: dict[int, Any]) -> Profile | None:
            return Profile(results(values)) if profiled else None

        job = jobs.Execute(code, f"<ranks-{next(self._cell_numbers)}>", label, profiled)
        try:
            needs = cell_needs(code, job.filename, self._shipper.namespace)
        except SyntaxError:
            needs = Needs()  # the ranks report it like any other error
        if background:
            return self._call_later(choice, job, needs, result)
        return result(self._call(choice, job, needs, waits=waits))

    def _call(
        self, choice: Ranks, job: jobs.Job, needs: Needs | None, *, waits: bool = False
    ) -> dict[int, Any]:
        """Do a job, and return each rank's value. Without ``needs``, nothing of the notebook goes along."""
        with stop_button() as mailbox:
            driver, order, output = self._submit(choice, job, needs, mailbox, background=False, waits=waits)
            return self._values(follow(driver, order, output))

    def _call_later(
        self, choice: Ranks, job: jobs.Job, needs: Needs, convert: Callable[[dict[int, Any]], Any]
    ) -> "Future[Any]":
        with stop_button() as mailbox:
            driver, order, output = self._submit(choice, job, needs, mailbox, background=True, waits=True)
            call = BackgroundCall(driver, order, output, lambda ended: convert(self._values(ended)))
            self.futures = [*(each for each in self.futures if not each.done()), call]
            batch_jobs.watch(call)
            return call

    def _submit(
        self,
        choice: Ranks,
        job: jobs.Job,
        needs: Needs | None,
        mailbox: events.Mailbox,
        *,
        background: bool,
        waits: bool,
    ) -> tuple[Driver, events.Order, CellOutput]:
        with self._packing:
            driver, ranks = self._driver, self._ranks(choice)
            standing, number = driver.controller, next(events.order_numbers)
            busy, visit = standing.busy, standing.paused and not background
            if busy and not waits:
                raise GroupError(
                    f"The group {self.name!r} is busy with an earlier call, so nothing was sent. Wait for "
                    "its result(), hold it with group.pause(), or stop it with group.interrupt(). "
                    "group.stacks() shows where it is."
                )
            output = CellOutput(BackgroundConsole() if background and notebook_shell() else Console(), ranks)
            self._settle()
            self._shipper.note_waiting(standing.waiting, None if visit or standing.is_idle else number)
            pack = self._shipper.pack_visit if visit else self._shipper.pack
            shipments = pack(needs, ranks) if needs else {}
            if busy and not background:
                output.note(_WAITING)
            if background:  # the notebook goes on, and may write to a small tensor before it has been sent
                parcels = [getattr(job, "parcel", None), *(each.variables for each in shipments.values())]
                for parcel in filter(None, parcels):
                    parcel.freeze()
            while self._shipper.notes:
                output.note(self._shipper.notes.pop(0))
            self._listener.context = contextvars.copy_context()
            order = events.Order(
                job, shipments or {tuple(ranks): None}, choice is not None, mailbox, number, visit, background
            )
            driver.handle(events.Submitted(order, pressed=not mailbox.empty()))
        return driver, order, output

    def _settle(self) -> None:
        for receipts in self._driver.take_receipts():
            self._shipper.settle(receipts)

    def _values(self, ended: events.Ended) -> dict[int, Any]:
        with self._packing:
            self._settle()
        if ended.error:
            vars(ended.error)["_group_name"] = self.name  # for %debug
            raise reports.with_cause(ended.error)
        return ended.values


def results(values: dict[int, Any]) -> list[Any]:
    return [each.load() if isinstance(each, Parcel) else each for _, each in sorted(values.items())]
