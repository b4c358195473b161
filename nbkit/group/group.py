"""The handle on a group of ranks."""

import contextlib
import functools
import itertools
import os
import pickle
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from nbkit.display import View
from nbkit.display.live import answer_page
from nbkit.display.panels import Remote
from nbkit.errors import GroupError
from nbkit.group import batch_jobs, batch_size
from nbkit.group.caller import Caller, results
from nbkit.group.codec.blame import Refusal
from nbkit.group.codec.definitions import NOTEBOOK
from nbkit.group.codec.needs import Needs, expression_needs
from nbkit.group.codec.pickler import ValuePickler
from nbkit.group.controller import events, reports
from nbkit.group.controller.machine import STUCK_S
from nbkit.group.controller.state import Phase
from nbkit.group.daemon.attach import show_missed
from nbkit.group.daemon.client import DaemonClient
from nbkit.group.following import GroupControls, mirrors_of
from nbkit.group.options import StartOptions
from nbkit.group.owner import LocalOwner
from nbkit.group.protocol import jobs
from nbkit.group.protocol.board import new_shared_board
from nbkit.group.protocol.deltas import PREDEFINED
from nbkit.group.protocol.messages import Failure, Probe, StepCount, SwitchNotebook
from nbkit.group.selection import Ranks
from nbkit.group.snapshot.index import LAST_ATTEMPT, LONGEST_ATTEMPT, TIMED
from nbkit.group.snapshot.record import Snapshot
from nbkit.group.snapshots import Snapshots, branch_from, needs_resharding, owners
from nbkit.group.status import GroupStatus, Stacks
from nbkit.group.sweep.results import Sweep
from nbkit.group.sweep.runner import Settings, SweepRunner
from nbkit.group.sync.sender import NamespaceSender
from nbkit.monitor.metrics.steering import Branch
from nbkit.runtime.switches import determinism_settings, running_groups

if TYPE_CHECKING:
    from nbkit.monitor import MetricHistory

_REPAIR_PATIENCE_S = 10.0
_ADOPTION_S = 2.0


class Group(Caller):
    """Ranks that stay alive between cells, each with its own variables. Made by ``nbkit.start``.

    As a context manager it closes on exit, and as a cell's last expression it shows its status.
    """

    def __init__(
        self, name: str, options: StartOptions | None, sender: NamespaceSender | None = None
    ) -> None:
        """Without ``options``, it attaches to a lingering group. ``sender`` is a replaced group's."""
        is_local = options is not None and options.linger is None
        super().__init__((LocalOwner if is_local else DaemonClient)(name, self._observe))
        self._sender = sender or self._sender
        self._pid = os.getpid()
        self._metrics: MetricHistory | None = None
        self._metrics_lock = threading.Lock()
        self._is_inherited = options is None
        if options is None:
            self._attach()
            return
        self._options = options
        try:
            self._start()
        except BaseException:
            self._owner.close()
            raise

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._owner.layout.devices)

    @property
    def pids(self) -> list[int]:
        """Each rank's process id, on its own host."""
        return list(self._owner.state().health.pids)

    @property
    def hosts(self) -> list[str]:
        """Each rank's host name."""
        return list(self._owner.state().health.hosts)

    @property
    def alive(self) -> bool:
        """Whether every rank is there and connected."""
        return self._owner.state().health.whole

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
            self._metrics._controls = functools.partial(GroupControls, self._owner)
            return self._metrics

    @property
    def snapshots(self) -> Snapshots:
        """The snapshots by name. It displays itself, and ``del group.snapshots[name]`` frees one."""
        return Snapshots(self._owner)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call ``fn(*args, **kwargs)`` on every rank, and wait for the results.

        Args:
            fn: Any function, also one from the notebook. It sees the ranks' variables.
            *args: Its positional arguments. Each rank gets a copy.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            Each rank's result, in the order of the ranks. Tensors arrive on the CPU.

        Raises:
            RankError: The function raised on a rank. The group has been repaired.
            DeadlockError: The ranks' collectives did not pair up. The group has been repaired.
            RankDiedError: A rank's process ended. Call ``recover``.
            GroupError: The group is busy with a background call.
        """
        return results(self._call(None, *self._function(fn, args, kwargs), convert=results))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[list[Any]]":
        """Call ``fn(*args, **kwargs)`` on every rank in the background, and leave the kernel free.

        The call waits its turn behind earlier ones. Its output goes to the cell that submitted it.

        Args:
            fn: Any function, also one from the notebook. It sees the ranks' variables.
            *args: Its positional arguments, which are copied now.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            A future of what ``run`` would return or raise. Its ``cancel()`` withdraws a call that is waiting,
            and interrupts one that is running.
        """
        return self._call_later(None, *self._function(fn, args, kwargs), results)

    def execute(self, code: str, *, ranks: Ranks = None) -> None:
        """Run source code on the ranks, and display its last expression, as ``%%ranks`` does.

        Args:
            code: Python source.
            ranks: A rank, a list of ranks, or text such as "0,2" or "1-3". By default, all.

        Raises:
            GroupError: The call failed, in any of the ways that ``run`` lists.
        """
        self._execute(code, ranks, "the executed code", background=False)

    def push(self, **values: Any) -> None:
        """Assign copies of values on every rank, also to names that the ranks have assigned themselves.

        Args:
            **values: The values, by the names that they get on the ranks.

        Raises:
            ValueError: A name is ``rank``, ``world_size`` or ``device``, which are predefined.
            TypeError: A value cannot be pickled. The message gives the path to the part that is to blame.
        """
        if reserved := PREDEFINED & values.keys():
            raise ValueError(f"`{min(reserved)}` is predefined on each rank. Push it under another name.")
        payload, needs = self._sender.pack_arguments(values)
        parameters = self._sender.parameter_tokens(values)
        self._call(None, jobs.Push(payload, list(values), parameters), needs)

    def pull(self, name: str, *, rank: int | None = None) -> Any:
        """Copy a variable, or the value of any expression, from the ranks into this process.

        Args:
            name: The variable's name, or an expression such as "model.head.weight".
            rank: The one rank to copy from. By default, all.

        Returns:
            That rank's value, or without ``rank`` a list of every rank's. Tensors arrive on the CPU, sharded
            ones whole, and a DDP, FSDP or compiled model as the plain model.

        Raises:
            RankError: The name is not defined there, or the expression raised.
            GroupError: The value is sharded, and a rank that had a part of it has died.
        """
        needs, senders = expression_needs(name, self._sender.namespace), self._ranks(rank)
        if rank is not None and len(senders) > 1:
            raise ValueError(f"rank={rank!r} names several ranks. Give one, or leave it out to get all.")
        payloads = self._call(rank, jobs.Pull(name.strip(), senders, len(senders) < self.size), needs)
        if payloads[senders[0]] is None:
            if not self.alive:
                raise GroupError(
                    f"`{name}` is sharded over ranks that can no longer reach each other, so it is lost. "
                    "Run group.restart() and load a checkpoint."
                )
            payloads = self._call(None, jobs.Pull(name.strip(), senders, False), needs)
        values = [payloads[sender].load() for sender in senders]
        self._sender.note_pulled(name.strip(), values)
        return values if rank is None else values[0]

    def probe(self, fn: Callable[..., Any], /, *args: Any, timeout: float = 2.0) -> list[Any]:
        """Call a function on a side thread of each rank, even while a cell is running there.

        Args:
            fn: A function that the ranks can import. It must be quick, and make no collective.
            *args: Its arguments.
            timeout: The seconds to wait for the answers.

        Returns:
            Each rank's result, with None for a rank that is dead or too slow.

        Raises:
            RankError: The function raised. Nothing else is affected.
        """
        self._check_open()
        owner = self._owner
        answers = owner.ask(owner.state().health.living, Probe(ValuePickler().pack((fn, args))), timeout)
        if failures := {rank: answer for rank, answer in answers.items() if isinstance(answer, Failure)}:
            raise reports.with_cause(reports.rank_error(failures, "Nothing else was affected."))
        return [answers[rank].load() if rank in answers else None for rank in range(self.size)]

    def interrupt(self) -> None:
        """Stop the call that is running, keeping all state. If a rank is stuck, a second call ends it."""
        owner, began = self._owner, time.monotonic()
        followed = owner.state().followed[:1]
        owner.handle(events.Interrupt())
        while followed and followed[0] in owner.state().followed:
            patience = _REPAIR_PATIENCE_S if owner.state().phase is Phase.REPAIRING else STUCK_S + 0.3
            if time.monotonic() > began + patience:
                break
            time.sleep(0.005)

    def pause(self, *, step: int | None = None) -> None:
        """Hold every rank of the background run at the same step boundary, so that other calls can be made.

        It returns once they are there, or when nothing runs.

        Args:
            step: First let the run go on until its optimizer has taken at least this many steps in all. The
                pause lands a moment after that, and so may be some steps later.

        Raises:
            KeyboardInterrupt: You interrupted the wait. The run goes on.
        """
        if step is not None:
            if isinstance(step, bool) or not hasattr(step, "__index__"):
                raise TypeError(f"step={step!r:.80} is not a step. Pass a whole number, or nothing.")
            self._check_open()
            self._run_until(step)
        self._pause(brief=False)

    def _run_until(self, step: int) -> None:
        owner = self._owner
        if owner.state().paused:
            self.resume()
        while not all(each.done() for each in self.futures):
            counts = owner.ask(owner.state().health.living[:8], StepCount(), timeout=1.0)
            if any(isinstance(count, int) and count >= step for count in counts.values()):
                return
            time.sleep(0.02)
            answer_page()
        print(f"nbkit: no run is under way, so nothing is paused at step {step:,}.", file=sys.stderr)

    def resume(self, *, keep: bool = False) -> None:
        """Let a paused run go on.

        Args:
            keep: Leave the modes, gradients, buffers, random states and loop variables as the visits have
                left them. By default they are put back.

        Raises:
            GroupError: A visit changed the weights or the rate on only some ranks. Repeat it on the others,
                or call ``align``.
        """
        self._check_open()
        if (state := self._owner.state()).paused and state.obstacle:
            raise GroupError(state.obstacle)
        self._owner.handle(events.ResumeRequested(keep))

    @contextlib.contextmanager
    def paused(self, *, keep: bool = False) -> Iterator[Self]:
        """Pause the background run for a ``with`` block, and resume it afterwards, even after an error.

        A run that was paused already stays paused.

        Args:
            keep: As for ``resume``.

        Returns:
            A context manager that gives this group.
        """
        state = self._owner.state()
        was_paused = state.wants_pause
        try:
            if not state.paused:
                self._pause(brief=not was_paused)
            yield self
        finally:
            if not was_paused and not self.closed:
                self.resume(keep=keep)

    def snapshot(self, name: str | None = None) -> Snapshot:
        """Keep every rank's variables and random states in host memory, outside the ranks' processes.

        It stays until it is deleted from ``snapshots``, or another is given its name.

        Args:
            name: Its name in ``snapshots``. By default it is numbered.

        Returns:
            The snapshot, for ``restore``. Its ``skipped`` names whatever could not be kept.

        Raises:
            ValueError: The name is one that nbkit gives to its own snapshots.
            GroupError: The snapshot does not fit the free host memory, or the group is busy.
        """
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name={name!r:.80} is not a name. Pass a string, or nothing.")
        if name in (TIMED, LAST_ATTEMPT, LONGEST_ATTEMPT):
            raise ValueError(f"The name {name!r} is that of a snapshot that nbkit takes. Choose another.")
        snapshot: Snapshot = self._call(None, jobs.TakeSnapshot(name), None)[0]
        return snapshot

    def restore(
        self, snapshot: Snapshot | str | None = None, *, step: int | None = None, name: str | None = None
    ) -> None:
        """Go back to a snapshot, on all ranks or on none. It is written into the objects that are there.

        A paused or running call goes on with the saved training state, and with its own counters and data.

        Args:
            snapshot: A snapshot of this or another group, or the name of one. By default, the latest that you
                took, or if there is none, the latest automatic one whose weights are finite.
            step: Go to the present run's latest snapshot at or before this step.
            name: The name in ``metrics`` of the branch that begins here.

        Raises:
            GroupError: There is no such snapshot.
            RankError: It does not fit the running call, or the ranks. Nothing was changed.
        """
        self._check_open()
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"name={name!r:.80} is not a name. Pass a string, or nothing.")
        self.snapshots._chosen(snapshot, step)  # so that a mistake does not pause the run
        state = self._owner.state()
        is_going = state.busy and any(not each.done() for each in self.futures)
        with self.paused() if is_going else contextlib.nullcontext():
            chosen = self.snapshots._chosen(snapshot, step)  # until now, a newer one could displace it
            call = f"group.restore({chosen.name!r}{f', name={name!r}' * bool(name)})"
            self._restore(chosen, branch_from(chosen, call, name), says_where=snapshot is None)
        nearer = [each for each in self.snapshots._all().values() if step and chosen.step < each.step <= step]
        if nearest := max(nearer, key=lambda each: each.step, default=None):
            print(f"nbkit: an earlier run or branch has one of step {nearest.step}, as {nearest.name!r}.")

    def recover(self) -> None:
        """Start fresh ranks from the latest snapshot, after a rank has died or lost its GPU's context.

        It brings back variables, and does not start your code again.

        Raises:
            GroupError: There is no snapshot, or it was taken on other devices and needs ``restore``.
        """
        self._check_open()
        if needs_resharding(self.snapshots._latest(), self._owner.layout.devices) and self.alive:
            raise GroupError(
                "The latest snapshot is of other ranks or devices, so nothing was changed. Build its model "
                f"here, and run group.restore({self.snapshots._latest().name!r})."
            )
        self._start()
        batch_jobs.forgive(self.futures)
        snapshot = self.snapshots._latest()
        self._restore(snapshot, branch_from(snapshot, "group.recover()"), says_where=True)
        if snapshot.skipped:
            print(f"nbkit: the snapshot could not keep `{'`, `'.join(list(snapshot.skipped)[:8])}`.")

    def _restore(
        self, snapshot: Snapshot, branch: Branch | None, *, says_where: bool = False, quietly: bool = False
    ) -> list[str]:
        """Restore, and return what the ranks have to say of it."""
        job = jobs.Restore(snapshot._key, NOTEBOOK, self._sender.origins(), branch=branch)
        with self.snapshots._sources(snapshot, job):
            is_running = self._owner.state().paused
            notes: list[str] = max(self._call(None, job, Needs()).values(), key=len)
        if is_running:
            notes.insert(
                0, "The program's own counters, and its place in the data, go on from where they were."
            )
        else:
            batch_jobs.forgive(self.futures)
            notes += snapshot._facts.loaders if says_where else []
        if snapshot._facts.left_apart is not None:
            notes.append(
                "It was taken while a fault had left the ranks apart. Mend that with group.align(RANK)."
            )
        if says_where and not snapshot._facts.is_finite:
            notes.append("Its weights are not all finite. group.snapshots lists the earlier ones.")
        if says_where or (notes and not quietly):
            who = "the run's training state is" if is_running else "the ranks are"
            print(f"nbkit: {who} back at step {snapshot.step}, from the snapshot {snapshot.name!r}.", *notes)
        return notes

    def align(self, rank: int = 0) -> None:
        """Make all ranks like one of them, after a fault has left them with different training state.

        That covers replicated models, their optimizers, schedulers, scalers, averages and loaders, and the
        counters, flags and modes that the fault's message has named.

        Args:
            rank: The rank to copy from.

        Raises:
            ValueError: ``rank`` is not one of the group's ranks.
        """
        if len(chosen := self._ranks(rank)) > 1:
            raise ValueError(f"rank={rank!r} names several ranks. Give the one to copy from.")
        left = self._call(
            None, jobs.Align(chosen[0], sorted(self.snapshots._index.left_apart or ())), Needs()
        )
        if names := sorted({name for own in left.values() for name in own}):
            why = "it is sharded, or has no single match on each rank"
            print(f"nbkit: left as it was, since {why}: {', '.join(names)}.", file=sys.stderr)

    def find_batch_size(
        self, step: Callable[[int], object], *, start: int = 1, limit: int | None = None
    ) -> int:
        """Find the largest batch size at which a training step fits the memory of every rank.

        It doubles the size, then bisects, and displays each size's speed and peak memory. Afterwards the
        ranks' variables and random states are what they were.

        Args:
            step: A function that takes one rank's batch size, and trains for one step.
            start: The first size to try.
            limit: The largest size to try.

        Returns:
            The largest size that fits, for one rank.

        Raises:
            RankError: ``step`` raised another error than running out of memory, or even a size of 1 does not
                fit.
            GroupError: A run is paused.
        """
        if self._owner.state().paused:
            raise GroupError(
                "A paused run cannot be rewound, so no size was tried. Stop it with group.interrupt()."
            )
        return batch_size.find(self, self._run_trial, step, start, limit)

    def sweep(
        self,
        fn: Callable[..., Any],
        settings: Settings,
        *,
        start: Snapshot | str | None = None,
        mode: Literal["min", "max"] = "min",
        rounds: int = 1,
    ) -> Sweep:
        """Try several settings from one state, one after another, under a live view that ranks them.

        A trial that fails costs only itself, and stop keeps the trials that have finished. Afterwards the
        ranks hold the best trial.

        Args:
            fn: Called as ``fn(**setting)`` on all ranks. Its result, averaged over the ranks that return
                one, is the trial's score.
            settings: A dict of lists, whose every combination is tried, or a list of dicts.
            start: The snapshot, or its name, that each trial begins from. By default, the present state.
            mode: "min" if a lower score is better, and "max" if a higher one is.
            rounds: After each round the better half goes on from where it got to, by another call of ``fn``.

        Returns:
            The trials, each with its settings, score, snapshot and error, and the best of them.

        Raises:
            GroupError: A background run is under way, or there is no room for a snapshot of the start.
        """
        self._check_open()
        if not (state := self._owner.state()).is_idle and (state.paused or state.busy):
            raise GroupError(
                "A background run is under way, so no trial was run. Wait for its result(), or stop it "
                "with group.interrupt()."
            )
        return SweepRunner(self, fn, settings, mode, rounds).run(start)

    def _run_trial(
        self,
        fn: Callable[..., Any],
        *args: Any,
        kwargs: dict[str, Any] | None = None,
        redraw: Callable[[Remote | None], None] | None = None,
    ) -> list[Any]:
        """Run a function during which no automatic snapshot is taken, since a restore will follow."""
        job, needs = self._function(fn, args, kwargs or {})
        job.is_trial = True
        return results(self._call(None, job, needs, in_place_of_tables=redraw))

    def stacks(self) -> Stacks:
        """Find out where each rank is right now, also during a background call.

        Returns:
            A mapping from each rank to its stack as text. It displays itself.
        """
        self._check_open()
        return Stacks(self._owner)

    def debug(self, rank: int | None = None) -> None:
        """Open pdb in the frame where the last call failed.

        Args:
            rank: The rank to debug. By default, the one that caused the failure.

        Raises:
            GroupError: That rank did not fail in the last call.
        """
        self._check_open()
        failed = self._owner.state().health.failed
        if rank is None and failed:
            rank = failed[0]
        if rank not in failed:
            advice = f"Choose from {sorted(failed)}." if failed else "Use breakpoint()."
            who = "No rank" if rank is None else f"Rank {rank!r} has not"
            raise GroupError(f"{who} failed in the last call, so there is nothing to debug. {advice}")
        self._call(rank, jobs.Debug(), None)

    def restart(self) -> None:
        """Replace the ranks with fresh ones, started the same way. Their variables are lost.

        Snapshots stay, and by default one is taken first if idle ranks have steps that none holds.
        """
        self._check_open()
        state, index = self._owner.state(), self.snapshots._index
        if state.is_idle and state.health.whole and index.every == "auto" and index.has_unsaved_steps:
            with contextlib.suppress(
                GroupError
            ):  # a restart is also the way out of ranks that cannot be saved
                self._call(None, jobs.TakeSnapshot(TIMED), None)
        self._start()
        batch_jobs.forgive(self.futures)

    def close(self) -> None:
        """End the ranks and all that they started. Closing twice is harmless."""
        self._close("was closed")

    def __enter__(self) -> Self:
        self._ends_with_its_block = True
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

    @property
    def _lingers(self) -> bool:
        return isinstance(self._owner, DaemonClient) and self._owner.is_connected

    def _status(self) -> View:
        return GroupStatus(self.name, self._owner, closed=self.closed)

    def _close(self, reason: str) -> None:
        if self._closed is None and os.getpid() == self._pid:
            self._closed = reason
            running_groups.discard(self.name)
            owners.discard(self._owner)
            self._owner.close()
            self.futures = []
            self._sender = NamespaceSender(self.size)  # lets go of the notebook's values

    def _observe(self, rank: int, view: View) -> None:
        self.metrics.observe(rank, view)

    def _leave(self) -> None:
        """This process is ending. A group that lingers goes on without it."""
        if self._closed is None and os.getpid() == self._pid:
            self._closed = "was left"
            if not (self._lingers or all(each.done() for each in self.futures)):
                words = (
                    f"nbkit: a background call of the group {self.name!r} was cut off by this process's end."
                )
                print(words, "Wait for its result(), or start with linger=.", file=sys.__stderr__, flush=True)
            self._owner.leave()

    def _attach(self) -> None:
        owner = self._owner
        assert isinstance(owner, DaemonClient)
        try:
            reply = owner.attach()
            self._options, self._metrics = reply.options, pickle.loads(reply.metrics)
            self._take_on_ranks()
            self._sender.inherit(
                owner.ask(owner.state().health.living, SwitchNotebook(NOTEBOOK), _ADOPTION_S)
            )
            self._cell_numbers = itertools.count(1 + reply.cells)
            self.futures += show_missed(owner, reply, lambda ended: results(self._values(ended)))
            owner.listen(reply.serial)
            if (state := owner.state()).is_idle and state.health.whole and not state.health.pids:
                self._connect()  # the last kernel ended between starting the ranks and connecting them
        except BaseException:
            owner.leave()
            raise
        running_groups.add(self.name)
        owners.add(self._owner)

    def _start(self) -> None:
        self._owner.start_ranks(self._options)
        mirrors_of(self._owner).note_fresh_ranks()
        self._take_on_ranks()
        self._connect()

    def _connect(self) -> None:
        layout, settings = self._owner.layout, determinism_settings()
        try:
            board = layout.board if layout.launched else new_shared_board(self.size)
            self._call(None, jobs.Connect(layout.backend, settings, board, secrets.token_hex(6)), None)
        except BaseException:
            self._owner.end_ranks(gently=False)
            raise
        running_groups.add(self.name)
        owners.add(self._owner)
        if settings is not None:
            shown = ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
            print(f"nbkit: the ranks follow the notebook's set_determinism({shown}).")
