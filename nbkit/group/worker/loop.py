"""A rank's main thread, which does one job at a time."""

import atexit
import functools
import gc
import os
import socket
import sys
import threading
import warnings
from typing import Any, NoReturn, assert_never

import numpy as np
import torch

from nbkit import parallel
from nbkit._torch import c10d, connections
from nbkit._torch.default_group import keep_default_group
from nbkit.distributed import loader
from nbkit.distributed.identity import declare_supervised
from nbkit.group.protocol import jobs
from nbkit.group.protocol.messages import Done, Work
from nbkit.group.protocol.parcel import Parcel
from nbkit.group.protocol.wire import Channel
from nbkit.group.serialization.pickler import SCALARS, set_arrival_device
from nbkit.group.serialization.results import pack_result, teach_multiprocessing
from nbkit.group.worker import debugger
from nbkit.group.worker.boundaries import Progress
from nbkit.group.worker.control import Control
from nbkit.group.worker.displays import Displays
from nbkit.group.worker.failure import failure_of
from nbkit.group.worker.look import Look, default_modes
from nbkit.group.worker.namespace import Namespace
from nbkit.group.worker.reserve import LEAST_FOR_REPAIR
from nbkit.group.worker.snapshots import Snapshots
from nbkit.group.worker.store import OwnersStore
from nbkit.group.worker.streams import flush_c_output
from nbkit.monitor.memory.holders import largest_holders
from nbkit.monitor.timing.profiling.profile import own_lane
from nbkit.parallel.aligning import align
from nbkit.parallel.gathering import NeedsPeers, Role


class Worker:
    """One rank. Making it takes over the process: its ``__main__``, signals, prompts and displays."""

    def __init__(self, calls: socket.socket, control: socket.socket) -> None:
        self._calls = Channel[Work](calls)
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._device = torch.device(os.environ["NBKIT_DEVICE"])
        self._namespace = Namespace(rank=self._rank, world_size=self._size, device=self._device)
        # First, so that the fence waits for a vote, and a step that is refused is not counted.
        parallel.watch_steps(functools.partial(setattr, self, "_accumulated", True))
        self._control = Control(control, self._namespace, self._device, self._park)
        self._snapshots = Snapshots(
            self._namespace, self._control.boundaries, self._control.ask, self._device
        )
        self._displays = Displays(self._namespace, self._control.ask, self._control.channel.send)
        self._store = OwnersStore(self._control.ask)  # torch's C++ does not keep its Python half alive
        self._error: BaseException | None = None
        self._accumulated = False  # whether this call has let gradients pile up without a collective
        self._call, self._parked = 0, False
        self._last_progress: Progress | None = None
        self._look: Look | None = None
        debugger.connect_prompts(self._control.ask, self._rank)
        teach_multiprocessing()
        set_arrival_device(self._device)
        c10d.make_waits_releasable()
        c10d.lengthen_default_timeouts()
        c10d.after_new_group(functools.partial(connections.connect_now, self._device))
        # It is the right one: a rank's device is set before its first collective.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")

    def serve(self) -> NoReturn:
        threading.Thread(target=self._control.serve, name="nbkit-control", daemon=True).start()
        while True:
            self._control.finish(self._attempt(self._next_work()))

    def _next_work(self) -> Work:
        try:
            return self._calls.receive()
        except (EOFError, OSError):
            self._exit()

    def _begin_call(self, work: Work) -> None:
        self._call = work.call
        self._control.books.begin_call()
        self._control.fence.begin_call()
        self._control.votes.begin_call(work.call, work.absent)

    def _closing(self, done: Done, *, is_users: bool) -> Done:
        """Add what the owner must know before it sends another job."""
        flush_c_output()
        done.call = self._call  # a call that was parked has gone on under another number
        done.receipt = self._namespace.receipt() if is_users else None
        done.passes = loader.unfinished_passes()
        done.ledger, done.steps = self._control.books.closing_ledger(), self._control.interrupts.steps
        return done

    def _park(self) -> None:
        """At a step boundary, deep in the user's loop: do other jobs, until one says to go on."""
        control, progress, accumulated = self._control, self._control.boundaries.progress, self._accumulated
        assert progress
        control.interrupts.armed, self._parked, self._last_progress = False, True, progress
        control.reserve.release()
        done = Done(self._call, positions=control.boundaries.end_call(), parked=True)
        with self._displays.set_aside(), loader.passes_set_aside(), default_modes(self._device):
            control.finish(self._closing(done, is_users=True))
            while not isinstance((work := self._next_work()).job, jobs.Resume):
                control.finish(self._visit(work))
                del work
        self._parked, self._accumulated, progress.call = False, accumulated, work.call
        self._begin_call(work)
        self._end_look()
        control.boundaries.resume(progress, work.hold)
        control.reserve.hold()
        control.interrupts.arm()
        if work.job.stop:
            raise KeyboardInterrupt
        control.interrupts.check()

    def _visit(self, work: Work) -> Done:
        if isinstance(work.job, jobs.TakeSnapshot):
            self._end_look()  # the snapshot is of the run
        elif not self._look:  # also for the repair after another rank's visit
            self._look = Look()
        if self._look and isinstance(work.job, jobs.TakeInventory):
            self._look.failed |= work.job.reset
        return self._attempt(work)

    def _end_look(self) -> None:
        look, self._look = self._look, None
        if look:
            look.end()

    def _attempt(self, work: Work) -> Done:
        """Do one job. Those that come with a shipment are the user's, and the others are nbkit's own."""
        done, interrupts, is_users = Done(work.call), self._control.interrupts, bool(work.shipments)
        self._begin_call(work)
        self._displays.begin_call(work.call)
        self._accumulated = False
        if is_users and not self._parked:
            self._last_progress = Progress(work.call)
            self._control.boundaries.resume(self._last_progress, work.hold)
        if is_users:
            loader.forget_unfinished_passes()
        if is_users and self._error:
            self._error = None
            gc.collect()  # its frames may hold what ran the device out of memory
        try:
            try:
                self._namespace.prepare(work.shipments)
                interrupts.arm()
                if is_users:
                    self._namespace.load()
                    self._control.reserve.hold()
                interrupts.check()
                done.value = self._do(work.job, work.call, everyone=not work.absent)
                self._namespace.note_edited_classes()
            finally:
                interrupts.armed = False
                self._control.reserve.release()
            self._control.votes.end_call(None)
        except BaseException as error:
            interrupts.armed = False
            self._control.votes.end_call(error)
            failure = done.failure = failure_of(error)
            failure.in_model |= self._accumulated
            failure.device_lost = connections.device_is_lost(self._device)
            if is_users:
                self._error = error
                failure.holders = largest_holders(
                    error, self._namespace.names, self._device, LEAST_FOR_REPAIR
                )
                failure.scaler_was_reset = parallel.drop_scaler_steps()
        if os.getpid() != self._control.pid:
            os._exit(0)  # user code forked, and this is the child
        done.positions = self._control.boundaries.end_call()
        interrupts.guard_signals()
        c10d.drop_open_batches(self._device)
        debugger.stop_tracing()
        try:
            self._displays.end_call()
        except Exception as error:
            done.failure = done.failure or failure_of(error)
        return self._closing(done, is_users=is_users)

    def _do(self, job: jobs.Job, call: int, *, everyone: bool) -> Any:
        match job:
            case jobs.Run(parcel, keywords):
                function, *values = parcel.load()
                split = len(values) - len(keywords)
                result = function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
                return result if type(result) in SCALARS else pack_result(result, "result")
            case jobs.Execute(source, filename, label, profiled=True):
                with own_lane(together=everyone) as lanes:
                    value = self._namespace.execute(source, filename, label)
                self._displays.display_result(value)
                return pack_result(lanes[0], "the profile")
            case jobs.Execute(source, filename, label):
                self._displays.display_result(self._namespace.execute(source, filename, label))
            case jobs.Push(parcel, names, parameters):
                self._namespace.keeper.take_pushed(values := parcel.load(), parameters)
                self._namespace.assign(dict(zip(names, values, strict=True)))
            case jobs.Pull():
                return self._pull(job)
            case jobs.Align(source):
                return align(self._namespace.names, source)
            case jobs.Debug():
                if self._error:
                    debugger.post_mortem(self._error, self._rank)
            case jobs.TakeSnapshot():
                return self._snapshots.take(job, self._last_progress)
            case jobs.Restore():
                self._snapshots.restore(job, call, lambda: setattr(self._control.interrupts, "armed", False))
            case jobs.Resume():
                raise RuntimeError("No call is parked on this rank.")
            case jobs.Connect():
                return self._connect(job)
            case jobs.Disconnect():
                self._control.release()
            case jobs.Reconnect(keep, groups_made):
                self._control.reconnect(
                    call, lambda: connections.reconnect(keep, groups_made, f"repair-{call}")
                )
                connections.check_all(self._device)
            case jobs.TakeInventory(reset, passes):
                spoiled, self._control.fence.breached = self._control.fence.breached, False
                loader.resume_passes(passes)
                return parallel.take_inventory(self._namespace.names, reset=reset, spoiled=spoiled)
            case _:
                assert_never(job)

    def _connect(self, job: jobs.Connect) -> int:
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
        if job.determinism is not None:
            from nbkit.runtime import set_determinism

            set_determinism(**job.determinism)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._control.votes.open(job.board, self._rank)
        torch.seed()  # children of a fork server would all draw the same numbers
        np.random.seed()
        connections.connect(self._store, job.backend, self._rank, self._size, self._device)
        if "nccl" in job.backend and self._size > 1:
            self._control.fence.activate(runs_ahead=os.environ.get("NBKIT_RUN_AHEAD") == "1")
        keep_default_group(job.backend)
        declare_supervised()
        return self._control.pid

    def _pull(self, job: jobs.Pull) -> Parcel | None:
        """None if the value is sharded and this rank was asked alone, or if it only helps to gather."""
        if job.expression.isidentifier() and job.expression not in self._namespace.names:
            raise NameError(
                f"name {job.expression!r} is not defined on this rank. Assign it in a %%ranks cell first."
            )
        value = self._namespace.execute(job.expression, "<pull>", "the pulled expression")
        role: Role = "alone" if job.alone else "sender" if self._rank in job.senders else "helper"
        try:
            parcel = pack_result(value, job.expression, role)
        except NeedsPeers:
            return None
        return None if role == "helper" else parcel

    def _exit(self) -> NoReturn:
        """Let files and writers finish, but skip torch's teardown, which can wait for peers forever."""
        self._error = None
        self._control.release()
        for name in [name for name in self._namespace.names if not name.startswith("__")]:
            del self._namespace.names[name]  # the others are torch.compile's, which removes them itself
        gc.collect()
        atexit._run_exitfuncs()
        sys.modules["multiprocessing.util"]._exit_function()
        flush_c_output()
        os._exit(0)
