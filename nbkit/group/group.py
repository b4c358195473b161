"""The handle on a group of ranks."""

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn, Self

from nbkit.display import View, notebook_shell
from nbkit.errors import GroupClosedError, GroupError
from nbkit.group.controller import reports
from nbkit.group.controller.calls import Call
from nbkit.group.controller.driver import Crew
from nbkit.group.controller.machine import STUCK_S, StopButton
from nbkit.group.output.background import Board
from nbkit.group.output.cell import CellOutput
from nbkit.group.output.console import Console
from nbkit.group.protocol.wire import Message, Parcel
from nbkit.group.recipe import Recipe
from nbkit.group.selection import Ranks, select_ranks
from nbkit.group.serialization.blame import Refusal
from nbkit.group.serialization.needs import Needs, cell_needs
from nbkit.group.serialization.pickler import ValuePickler
from nbkit.group.serialization.shipper import PREDEFINED, Shipper
from nbkit.group.status import GroupStatus, Stacks
from nbkit.group.worker.failure import Failure
from nbkit.runtime.switches import determinism_settings, running_groups

if TYPE_CHECKING:
    from nbkit.monitor import MetricHistory

_cell_numbers = itertools.count(1)


class Group:
    """Ranks that stay alive between cells, each with its own variables. Made by ``nbkit.start``.

    As a context manager it closes on exit, and as a cell's last expression it shows its status.
    """

    def __init__(self, name: str, recipe: Recipe) -> None:
        self.name = name
        self._recipe = recipe
        self._owner = os.getpid()
        self._busy = threading.Lock()
        self._call: Call | None = None
        self._metrics: MetricHistory | None = None
        self._metrics_lock = threading.Lock()
        self._failed_ranks: list[int] = []
        self._closed: str | None = None
        self._start()

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._crew.size

    @property
    def pids(self) -> list[int]:
        """Each rank's process id, on its own host."""
        return list(self._crew.pids)

    @property
    def hosts(self) -> list[str]:
        """Each rank's host name."""
        return [link.host for link in self._crew.links]

    @property
    def alive(self) -> bool:
        """Whether every rank is there and connected."""
        return not (self._closed or self._crew.deaths or self._crew.broken)

    @property
    def closed(self) -> bool:
        """Whether the group was closed or replaced."""
        return self._closed is not None

    @property
    def metrics(self) -> "MetricHistory":
        """What the ranks' ``MetricLogger`` objects have reported. It lives here, and outlasts a restart."""
        from nbkit.monitor import MetricHistory

        with self._metrics_lock:
            if self._metrics is None:
                self._metrics = MetricHistory()
            return self._metrics

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call ``fn(*args, **kwargs)`` on every rank, and return the results by rank."""
        return _results(self._perform(*self._function_job(fn, args, kwargs)))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[list[Any]]":
        """As ``run``, but leave the kernel free. Output goes to the cell that submitted."""
        return self._perform_later(_results, *self._function_job(fn, args, kwargs))

    def execute(self, code: str, *, ranks: Ranks = None) -> None:
        """Run source code on all ranks or some, and display its last expression. ``%%ranks`` calls this."""
        self._perform(*self._cell_job(code, ranks))

    def push(self, **values: Any) -> None:
        """Assign copies of values on every rank, replacing any that the ranks assigned."""
        if reserved := PREDEFINED & values.keys():
            raise ValueError(f"`{min(reserved)}` is predefined on each rank. Push it under another name.")
        self._perform(self._all_ranks(), ("push", list(values)), Needs(), values)

    def pull(self, name: str, *, rank: int | None = None) -> Any:
        """A copy of a variable from one rank, or a list of them by rank.

        Tensors arrive on the CPU, sharded ones whole, and DDP and FSDP models as the plain model.
        """
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f'pull takes a variable\'s name, such as "model", not {name!r:.80}.')
        senders = self._ranks(rank)
        if rank is not None and len(senders) > 1:
            raise ValueError(f"rank={rank!r} names several ranks. Give one, or leave it out to get all.")
        needs = Needs(required={name}, for_ranks_value=True)
        parcels = self._perform(senders, ("pull", name, senders, len(senders) < self.size), needs)
        if parcels[senders[0]] is None:
            if not self.alive:
                raise GroupError(
                    f"`{name}` is sharded over ranks that can no longer reach each other, so it is lost. "
                    "Run group.restart() and load a checkpoint."
                )
            parcels = self._perform(self._all_ranks(), ("pull", name, senders, False), needs)
        values = [parcels[sender].load() for sender in senders]
        return values if rank is None else values[0]

    def probe(self, fn: Callable[..., Any], /, *args: Any, timeout: float = 2.0) -> list[Any]:
        """Call an importable function on a side thread of each rank, even while a cell runs there.

        It must be quick and make no collective. A rank that is dead, or too slow, gives None.
        """
        self._check_open()
        crew = self._crew
        answers = crew.ask(crew.living, "probe", ValuePickler().pack((fn, args)), timeout=timeout)
        if failures := {rank: answer for rank, answer in answers.items() if isinstance(answer, Failure)}:
            raise reports.rank_error(failures, "Nothing else was affected.")
        return [answers[rank].load() if rank in answers else None for rank in range(crew.size)]

    def interrupt(self) -> None:
        """Stop the call that is running, keeping all state. If a rank is stuck, a second call ends it."""
        if call := self._call:
            call.button.press()
            if not call.ended.wait(STUCK_S + 0.3) and not call.supervisor.pending:
                call.ended.wait()  # all have stopped, and are being reconnected

    def stacks(self) -> Stacks:
        """Where each rank is right now: a mapping from rank to text, which displays itself."""
        self._check_open()
        return Stacks.of(self._crew)

    def debug(self, rank: int | None = None) -> None:
        """Open pdb where the last call failed, by default on the rank that caused it."""
        self._check_open()
        if rank is None and self._failed_ranks:
            rank = self._failed_ranks[0]
        if rank not in self._failed_ranks:
            failed = (
                f"Choose from {sorted(self._failed_ranks)}." if self._failed_ranks else "Use breakpoint()."
            )
            who = "No rank" if rank is None else f"Rank {rank!r} has not"
            raise GroupError(f"{who} failed in the last call, so there is nothing to debug. {failed}")
        self._perform(self._ranks(rank), ("debug",), None)

    def restart(self) -> None:
        """Replace the ranks with fresh ones, started the same way. Their variables are lost."""
        self._check_open()
        self._dismiss()
        self._crew.broken = f"The last restart has not finished. {reports.RESTART}"
        with self._busy:
            self._start()

    def close(self) -> None:
        """End the ranks and all that they started. Closing twice is harmless."""
        self._close("was closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self._status().text()

    def _repr_html_(self) -> str:
        return self._status().html()

    def __reduce__(self) -> NoReturn:
        raise Refusal(
            "a group belongs to the notebook", "On a rank, use torch.distributed, `rank` and `world_size`."
        )

    def _status(self) -> View:
        return GroupStatus(self.name, self._crew, busy=self._call is not None, closed=self.closed)

    def _close(self, reason: str) -> None:
        if self._closed is None and os.getpid() == self._owner:
            self._closed = reason
            running_groups.discard(self.name)
            self._dismiss()
            self._shipper = Shipper(self.size)  # lets go of the notebook's values

    def _dismiss(self) -> None:
        call = self._call
        self._crew.dismiss()
        if call:
            call.ended.wait(STUCK_S)

    def _start(self) -> None:
        self._crew = Crew(self._recipe.start(), lambda rank, view: self.metrics.observe(rank, view))
        self._shipper = Shipper(self.size)
        self._failed_ranks = []
        button = StopButton()
        try:
            with button.handling():
                call = Call(self._crew, self._shipper, CellOutput(Console(), self._crew.living), button)
                call.connect(settings := determinism_settings())
        except BaseException:
            self._crew.broken = f"The ranks failed to start. {reports.RESTART}"
            self._crew.dismiss(gently=False)
            raise
        running_groups.add(self.name)
        if settings is not None:
            shown = ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
            print(f"nbkit: the ranks follow the notebook's set_determinism({shown}).")

    def _check_open(self) -> None:
        if self._closed:
            raise GroupClosedError(
                f"The group {self.name!r} {self._closed}. Use the one that nbkit.start returns."
            )

    def _all_ranks(self) -> list[int]:
        return self._ranks(None)

    def _ranks(self, choice: Ranks) -> list[int]:
        """The chosen ranks, if they can work. Survivors of a fault can still be asked for by number."""
        self._check_open()
        crew, ranks = self._crew, select_ranks(choice, self.size)
        if crew.dismissed or (crew.broken and choice is None):
            raise GroupError(crew.broken or "The group is restarting. Wait for that to end.")
        if crew.deaths:
            crew.stop(crew.living, "release")
            if crew.deaths.keys() & ranks:
                raise reports.death_error(crew, self._shipper.labels)
        return ranks

    def _function_job(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[int], Message, Needs, dict[str, Any]]:
        if not callable(fn):
            raise TypeError(f"{fn!r:.80} is not a function. To run source code, use group.execute.")
        payload = {f"<{getattr(fn, '__name__', 'function')}>": fn}
        payload |= {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        return self._all_ranks(), ("run", list(kwargs)), Needs(), payload

    def _cell_job(
        self, code: str, choice: Ranks, label: str | None = None
    ) -> tuple[list[int], Message, Needs]:
        ranks = self._ranks(choice)
        filename = f"<ranks-{next(_cell_numbers)}>"
        label = label or "the executed code"
        try:
            needs = cell_needs(code, filename, self._shipper.namespace)
        except SyntaxError:
            needs = Needs()  # the ranks report it like any other error
        self._shipper.labels[filename] = label
        return ranks, ("execute", code, filename, label), needs

    def _begin(
        self,
        button: StopButton,
        background: bool,
        ranks: list[int],
        job: Message,
        needs: Needs | None,
        payload: dict[str, Any] | None = None,
    ) -> Call:
        if not self._busy.acquire(blocking=False):
            raise GroupError(
                f"The group {self.name!r} is busy with an earlier call, so nothing was sent. Wait for that "
                "call's result(), or stop it with group.interrupt(). group.stacks() shows where it is."
            )
        try:
            try:
                shipment = self._shipper.pack(needs, payload, ranks) if needs else None
            except TypeError as error:
                raise reports.briefly(error) from None
            output = CellOutput(Board() if background and notebook_shell() else Console(), ranks)
            while self._shipper.notes:
                output.note(self._shipper.notes.pop(0))
            call = self._call = Call(self._crew, self._shipper, output, button)
            call.begin([] if button.pressed_at else ranks, (job[0], shipment, *job[1:]))
        except BaseException:
            self._call = None
            self._busy.release()
            raise
        return call

    def _finish(self, call: Call) -> dict[int, Any]:
        try:
            return call.finish()
        finally:
            outcomes, causes = call.supervisor.outcomes, call.supervisor.causes
            if call.shipped and outcomes:
                failed = [rank for rank, outcome in outcomes.items() if outcome.failure]
                self._failed_ranks = sorted(failed, key=lambda rank: (rank not in causes, rank))
            self._call = None
            self._busy.release()
            call.ended.set()

    def _perform(self, *job: Any) -> dict[int, Any]:
        button = StopButton()
        with button.handling():
            return self._finish(self._begin(button, False, *job))

    def _perform_later(self, convert: Callable[[dict[int, Any]], Any], *job: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def wait() -> None:
            try:
                future.set_result(convert(self._finish(call)))
            except BaseException as error:
                future.set_exception(error)

        button = StopButton()
        with button.handling():
            call = self._begin(button, True, *job)
            threading.Thread(target=wait, name="nbkit-call", daemon=True).start()
        return future


def _results(values: dict[int, Any]) -> list[Any]:
    return [each.load() if isinstance(each, Parcel) else each for _, each in sorted(values.items())]
