"""Making a call: packing what it needs of the notebook, submitting it, and following it to its end."""

import contextvars
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from nbkit.display import notebook_shell
from nbkit.display.panels import Remote
from nbkit.errors import GroupClosedError, GroupError
from nbkit.group import batch_jobs
from nbkit.group.codec.needs import Needs, cell_needs
from nbkit.group.controller import events, reports
from nbkit.group.controller.state import GroupState
from nbkit.group.following import Listener, MovedToBackground, PausePressed, StopButton, follow
from nbkit.group.future import BackgroundCall
from nbkit.group.output.background import BackgroundConsole
from nbkit.group.output.cell import CellOutput
from nbkit.group.output.console import Console
from nbkit.group.owner import Owner
from nbkit.group.protocol import jobs
from nbkit.group.protocol.payload import Payload
from nbkit.group.selection import Ranks, select_ranks
from nbkit.group.sync.mentions import mentions_of
from nbkit.group.sync.sender import Deltas, NamespaceSender
from nbkit.monitor import Profile

_WAITING = (
    "nbkit: this cell is waiting for the background run to end. To run it in the middle of that, interrupt "
    "it, which leaves the run alone, and use %%ranks --now."
)


class Caller:
    """The base of ``Group``, which turns a job into a request and waits for its result."""

    def __init__(self, owner: Owner) -> None:
        self.name, self._owner = owner.name, owner
        self.futures: list[Future[Any]] = []
        """The calls that ``attach`` found, or the latest background call and those it waited behind."""
        self._cell_numbers = itertools.count(1)
        self._packing = threading.Lock()  # deltas build on each other, so they must queue in this order
        self._closed: str | None = None
        self._ends_with_its_block = False  # then no call may leave its cell, which would close the group
        self._sender = NamespaceSender(0)

    def _take_on_ranks(self) -> None:
        """Begin to serve the ranks that the owner has just started, or that were attached to."""
        with self._packing:
            self._listener = Listener(self._owner)
            self._sender = NamespaceSender(len(self._owner.layout.devices), self._sender)

    def _pause(self, *, brief: bool) -> None:
        self._check_open()
        with StopButton() as mailbox:
            waiter = events.Request(
                jobs.Resume(), {}, mailbox=mailbox
            )  # never sent; it only hears the answer
            self._owner.handle(events.PauseRequested(waiter, brief))
            if error := follow(self._owner, waiter, CellOutput(Console(), [])).error:
                raise error

    def _check_open(self) -> None:
        if self._closed:
            raise GroupClosedError(
                f"The group {self.name!r} {self._closed}. Use the one that nbkit.start returns."
            )

    def _ranks(self, choice: Ranks, state: GroupState | None = None) -> list[int]:
        """The ranks that ``choice`` names. It raises if they are dead or cut off."""
        self._check_open()
        ranks = select_ranks(choice, len(self._sender.owned))
        if refusal := reports.refusal(
            (state or self._owner.state()).health, ranks, by_number=choice is not None
        ):
            raise refusal
        return ranks

    def _function(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[jobs.CallFunction, Needs]:
        if not callable(fn):
            raise TypeError(f"{fn!r:.80} is not a function. To run source code, use group.execute.")
        name = str(getattr(getattr(fn, "func", fn), "__qualname__", ""))  # a partial has its function's
        if simple := self._sender.pack_simple_call(fn, (*args, *kwargs.values())):
            return jobs.CallFunction(simple[0], list(kwargs), name), simple[1]
        values = {f"<{getattr(fn, '__name__', 'function')}>": fn}
        values |= {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        payload, needs = self._sender.pack_arguments(values)
        return jobs.CallFunction(payload, list(kwargs), name), needs

    def _execute(
        self,
        code: str,
        choice: Ranks,
        label: str,
        *,
        background: bool,
        waits: bool = False,
        profiled: bool = False,
        keep: bool = False,
    ) -> "Future[Profile | None] | Profile | None":
        def result(values: dict[int, Any]) -> Profile | None:
            return Profile(results(values)) if profiled else None

        job = jobs.Execute(code, f"<ranks-{next(self._cell_numbers)}>", label, profiled, keep)
        try:
            needs = cell_needs(code, job.filename, self._sender.namespace)
        except SyntaxError:
            needs = Needs()  # the ranks report it like any other error
        if background:
            return self._call_later(choice, job, needs, result)
        return result(self._call(choice, job, needs, waits=waits, convert=result))

    def _call(
        self,
        choice: Ranks,
        job: jobs.Job,
        needs: Needs | None,
        *,
        waits: bool = False,
        convert: Callable[[dict[int, Any]], Any] | None = None,
        in_place_of_tables: Callable[[Remote | None], None] | None = None,
    ) -> dict[int, Any]:
        """Do a job, and return each rank's value. Without ``needs``, nothing of the notebook goes along.

        With ``convert``, which makes a future's result from those values, Pause moves it to the background.
        """
        with StopButton() as mailbox:
            earlier = self._unfinished()
            request, output = self._submit(choice, job, needs, mailbox, background=False, waits=waits)
            output.in_place_of_tables = in_place_of_tables
            can_leave = bool(convert) and not (request.visit or self._ends_with_its_block)
            try:
                ended = follow(self._owner, request, output, after=earlier, leaves_at_pause=can_leave)
                return self._values(ended)
            except PausePressed:
                output.move_to(BackgroundConsole)
                self._follow_in_background(request, output, convert or results)
        raise MovedToBackground

    def _call_later(
        self, choice: Ranks, job: jobs.Job, needs: Needs, convert: Callable[[dict[int, Any]], Any]
    ) -> "Future[Any]":
        with StopButton() as mailbox:
            earlier = self._unfinished()
            request, output = self._submit(choice, job, needs, mailbox, background=True, waits=True)
            return self._follow_in_background(request, output, convert, earlier)

    def _unfinished(self) -> "list[Future[Any]]":
        return [each for each in self.futures if not each.done()]

    def _follow_in_background(
        self,
        request: events.Request,
        output: CellOutput,
        convert: Callable[[dict[int, Any]], Any],
        after: "Sequence[Future[Any]]" = (),
    ) -> "Future[Any]":
        call = BackgroundCall(self._owner, request, output, lambda ended: convert(self._values(ended)), after)
        call.can_end_cell = not self._ends_with_its_block
        self.futures = [*self._unfinished(), call]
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
    ) -> tuple[events.Request, CellOutput]:
        with self._packing:
            ranks = self._ranks(choice, state := self._owner.state())
            number = next(events.request_numbers)
            busy, visit = state.busy, state.paused and not background
            if busy and not waits:
                raise GroupError(
                    f"The group {self.name!r} is busy with an earlier call, so nothing was sent. Wait for "
                    "its result(), hold it with group.pause(), or stop it with group.interrupt(). "
                    "group.stacks() shows where it is."
                )
            output = CellOutput(BackgroundConsole() if background and notebook_shell() else Console(), ranks)
            self._apply_receipts()
            self._sender.note_waiting(state.waiting, None if visit or state.is_idle else number)
            pack = self._sender.pack_visit if visit else self._sender.pack
            deltas = pack(needs, ranks) if needs else {}
            if busy and not background:
                output.note(_WAITING)
            if background:  # the notebook goes on, and may write to a small tensor before it has been sent
                arguments = job.payload if isinstance(job, jobs.CallFunction) else None
                for payload in (arguments, *(each.variables for each in deltas.values())):
                    if isinstance(payload, Payload):
                        payload.freeze()
            while self._sender.notes:
                output.note(self._sender.notes.pop(0))
            self._listener.context = contextvars.copy_context()
            request = events.Request(
                job, deltas or {tuple(ranks): None}, choice is not None, mailbox, number, visit, background
            )
            if needs and state.health.snapshot_index.every == "auto":
                request.replaces = _replaced_names(job, needs, deltas)
            has_leftovers = any(each.leftovers for each in state.health.scopes.values())
            if needs and jobs.is_user_run(job) and (has_leftovers or not state.is_idle):
                request.mentions = mentions_of(job, needs, self._sender.namespace)
            self._owner.handle(events.Submitted(request, interrupted=not mailbox.empty()))
        return request, output

    def _apply_receipts(self) -> None:
        for receipts in self._owner.take_receipts():
            self._sender.settle(receipts)

    def _values(self, ended: events.Finished) -> dict[int, Any]:
        with self._packing:
            self._apply_receipts()
        if ended.error:
            vars(ended.error)["_group_name"] = self.name  # for %debug
            raise reports.with_cause(ended.error)
        return ended.values


def _replaced_names(job: jobs.Job, needs: Needs, deltas: Deltas) -> frozenset[str]:
    arriving = (each.stamps.keys() - each.edited for each in deltas.values())
    pushed = job.names if isinstance(job, jobs.Push) else ()
    return frozenset(needs.assigned).union(pushed, *arriving, *(each.forget for each in deltas.values()))


def results(values: dict[int, Any]) -> list[Any]:
    return [each.load() if isinstance(each, Payload) else each for _, each in sorted(values.items())]
