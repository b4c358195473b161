"""A rank's main thread, which does one job at a time."""

import atexit
import contextlib
import functools
import gc
import marshal
import os
import socket
import sys
import threading
import types
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, assert_never

import numpy as np
import torch

from nbkit._torch import c10d, connections
from nbkit._torch.default_group import keep_default_group
from nbkit.distributed import loader
from nbkit.distributed.identity import declare_supervised
from nbkit.distributed.rendezvous import Rendezvous
from nbkit.distributed.uninterruptible import uninterruptible
from nbkit.group.codec import definitions
from nbkit.group.codec.pickler import SCALARS, set_arrival_device
from nbkit.group.codec.results import pack_result, teach_multiprocessing
from nbkit.group.protocol import jobs
from nbkit.group.protocol.messages import Done, Work
from nbkit.group.protocol.payload import Payload
from nbkit.group.protocol.wire import Channel
from nbkit.group.snapshot.restoring import SnapshotRestorer
from nbkit.group.snapshot.taking import SnapshotTaker
from nbkit.group.sync.namespace import Namespace
from nbkit.group.worker import debugger
from nbkit.group.worker.attempts import Attempts
from nbkit.group.worker.control import Control
from nbkit.group.worker.displays import Displays
from nbkit.group.worker.failure import behind_exit, failure_of
from nbkit.group.worker.kv_store import OwnerStoreClient
from nbkit.group.worker.marks import RunMarker
from nbkit.group.worker.rate_watch import RateWatch
from nbkit.group.worker.reserve import LEAST_FOR_REPAIR
from nbkit.group.worker.scripts import Scripts
from nbkit.group.worker.steps import CallProgress
from nbkit.group.worker.streams import flush_c_output
from nbkit.group.worker.visits import Visits, default_modes
from nbkit.monitor.memory.holders import largest_holders
from nbkit.monitor.metrics import steering
from nbkit.monitor.metrics.adapters import chart_trackers
from nbkit.monitor.metrics.run_ids import RunIds
from nbkit.monitor.timing.profiling.profile import record_timeline
from nbkit.parallel import recovery
from nbkit.parallel.adapter import all_adapters
from nbkit.parallel.align import align
from nbkit.parallel.baseline import Baseline
from nbkit.parallel.gathering import NeedsPeers, Role
from nbkit.parallel.state import track_training_objects


class Worker:
    """One rank. Making it takes over the process: its ``__main__``, signals, prompts and displays."""

    def __init__(self, calls: socket.socket, control: socket.socket) -> None:
        self._calls = Channel[Work](calls)
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._device = torch.device(os.environ["NBKIT_DEVICE"])
        self._namespace = Namespace(rank=self._rank, world_size=self._size, device=self._device)
        self._control = Control(control, self._namespace, self._device, self._park)
        self._steps = self._control.steps
        self._attempts = Attempts(self._namespace.names, self._namespace.set_aside)
        self._scripts = Scripts(self._namespace, self._attempts)
        self._snapshots = SnapshotTaker(
            self._namespace, self._attempts, self._steps.steps_taken, self._control.ask, self._device
        )
        track_training_objects()
        chart_trackers()
        for adapter in all_adapters():
            adapter.watch(functools.partial(setattr, self, "_accumulated", True))
        self._displays = Displays(
            self._namespace,
            self._scripts,
            self._control.ask,
            self._control.channel.send,
        )
        self._store = OwnerStoreClient(self._control.ask)  # torch's C++ does not keep its Python half alive
        self._rate_watch = RateWatch()
        self._error: BaseException | None = None
        self._accumulated = False  # whether this call has let gradients pile up without a collective
        self._call, self._parked, self._generation = 0, False, ""
        self._marker: RunMarker | None = None  # of the paused run
        self._last_progress = CallProgress(0, self._namespace.names)
        self._stepped = self._last_progress.optimizers
        self._baseline = self._last_progress.baseline  # of the user's call that ended last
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
            self._control.finish(self._run_job(self._next_work()))

    def _next_work(self) -> Work:
        try:
            return self._calls.receive()
        except (EOFError, OSError):
            self._exit()

    def _begin_call(self, work: Work) -> None:
        self._call = work.call
        self._control.comm_logger.begin_call()
        self._steps.fence.begin_call()
        self._steps.votes.begin_call(work.call, work.absent)

    def _closing(self, done: Done, *, is_users: bool) -> Done:
        """Add what the owner must know before it sends another job."""
        flush_c_output()
        done.call = self._call  # a call that was parked has gone on under another number
        self._attempts.withdraw()
        if is_users:
            done.receipt = self._namespace.receipt()
            done.scope = self._attempts.summary(names_changed=bool(done.receipt))
        self._attempts.lend()
        done.steps = self._steps.total
        done.passes = loader.unfinished_passes()
        done.comm_log = self._control.comm_logger.closing_comm_log()
        return done

    def _park(self) -> None:
        """Pause at a step boundary, deep in the user's loop, and do other jobs until one says to go on."""
        control, progress, accumulated = self._control, self._steps.progress, self._accumulated
        assert progress
        control.interrupts.armed, self._parked, self._last_progress = False, True, progress
        control.reserve.release()
        self._stepped = progress.optimizers or self._stepped
        self._scripts.make_classes_portable()
        done, visits = (
            Done(self._call, positions=self._steps.end_call(), parked=True),
            Visits(self._namespace, self._rate_watch, sys._getframe(1)),
        )
        self._marker = RunMarker(self._namespace, self._attempts, visits.own_names)
        with (
            self._displays.set_aside(),
            loader.passes_set_aside(),
            default_modes(self._device),
            self._attempts.paused(sys._getframe()),
        ):
            control.finish(self._closing(done, is_users=True))
            while not isinstance((work := self._next_work()).job, jobs.Resume):
                with visits.visit(work):
                    done = self._run_job(work)
                done.drift = visits.drift_after(work.job)
                control.finish(done)
                del work, done
        self._marker = None
        self._parked, self._accumulated, progress.call = False, accumulated, work.call
        self._begin_call(work)
        visits.end(keep=work.job.keep)
        self._steps.begin_call(progress, work.hold)
        control.reserve.hold()
        control.interrupts.arm()
        if work.job.stop:
            control.interrupts.raise_now()
        control.interrupts.check()

    def _run_job(self, work: Work) -> Done:
        """Do one job. Those that come with a delta are the user's, and the others are nbkit's own."""
        done, interrupts, is_users = Done(work.call), self._control.interrupts, bool(work.deltas)
        self._begin_call(work)
        RunIds.begin_call(f"{self._generation}-{work.call}")
        self._accumulated = False
        if is_users:
            self._steps.begin_call(progress := CallProgress(work.call, self._namespace.names), work.hold)
            self._last_progress = self._last_progress if self._parked else progress
            loader.forget_unfinished_passes()
        if is_users and self._error:
            self._error = None
            gc.collect()  # its frames may hold what ran the device out of memory
        try:
            try:
                self._attempts.withdraw()
                code = jobs.code_of(work.job)
                if is_users:
                    self._attempts.begin_call(work.call, code, work.giving_way)
                self._namespace.prepare(work.deltas)
                interrupts.arm()
                if is_users:
                    self._namespace.load()
                    self._control.reserve.hold()
                if not isinstance(work.job, jobs.TakeSnapshot | jobs.Restore):
                    self._attempts.lend(code)
                interrupts.check()
                with self._around(work):
                    try:
                        done.value = self._do(work.job, work.call, everyone=not work.absent)
                    except BaseException:
                        self._control.reserve.release()  # leaving the `with` needs memory
                        raise
                self._namespace.note_edited_classes()
            finally:
                interrupts.armed = False
                self._control.reserve.release_unless_unlimited()
            self._steps.votes.end_call(None)
        except BaseException as error:
            interrupts.armed = False
            self._control.reserve.release()
            self._steps.votes.end_call(behind_exit(error))
            failure = done.failure = failure_of(error)
            failure.in_model |= self._accumulated
            failure.device_lost = connections.device_is_lost(self._device)
            if is_users:
                self._error = behind_exit(error)
                failure.holders = largest_holders(
                    error, self._namespace.names, self._device, LEAST_FOR_REPAIR
                )
                failure.scaler_was_reset = recovery.drop_scaler_steps()
                with contextlib.suppress(Exception):  # as for want of memory, which must not end the rank
                    self._attempts.keep_failed(error)
        if os.getpid() != self._control.pid:
            os._exit(0)  # user code forked, and this is the child
        done.positions = self._steps.end_call()
        if is_users:
            self._baseline = progress.baseline
            is_trial = isinstance(work.job, jobs.CallFunction) and work.job.is_trial
            self._snapshots.trial_weights = progress.weights if is_trial else []
            self._stepped = self._stepped if self._parked else progress.optimizers or self._stepped
        if not self._parked:
            self._rate_watch.end_run()
        interrupts.guard_signals()
        c10d.drop_open_batches(self._device)
        debugger.stop_tracing()
        try:
            self._displays.end_call()
        except Exception as error:
            done.failure = done.failure or failure_of(error)
        return self._closing(done, is_users=is_users)

    def _around(self, work: Work) -> AbstractContextManager[None]:
        """What spans a visit to a paused run, or a call for only some of the ranks."""
        if self._marker:
            return self._marker.visit(work.job)
        if work.absent and (progress := self._steps.progress):
            return loader.passes_undone(lambda: progress.steps)
        return contextlib.nullcontext()

    def _do(self, job: jobs.Job, call: int, *, everyone: bool) -> Any:
        if isinstance(job, jobs.Execute | jobs.Pull):
            self._displays.offer_last_result(jobs.code_of(job))
        match job:
            case jobs.CallFunction(payload, keywords):
                function, *values = self._unpack_call(payload)
                split = len(values) - len(keywords)
                args, kwargs = values[:split], dict(zip(keywords, values[split:], strict=True))
                if self._marker:
                    self._marker.note_function(function, args, kwargs)
                result = function(*args, **kwargs)
                return result if type(result) in SCALARS else pack_result(result, "result")
            case jobs.Execute(source, filename, label, profiled=True):
                with record_timeline(together=everyone) as timelines:
                    value = self._namespace.execute(source, filename, label)
                self._displays.display_result(value)
                return pack_result(timelines[0], "the profile")
            case jobs.Execute(source, filename, label):
                self._displays.display_result(self._namespace.execute(source, filename, label))
            case jobs.Push(payload, names, parameters):
                self._namespace.merger.take_pushed(values := payload.load(), parameters)
                self._namespace.assign(dict(zip(names, values, strict=True)))
            case jobs.Pull():
                return self._pull(job)
            case jobs.Align(source, fields):
                return align(self._namespace.names, source, fields)
            case jobs.Debug():
                if self._error:
                    debugger.post_mortem(self._error, self._rank)
            case jobs.TakeSnapshot():
                counts = self._last_progress.items, self._steps.steps_by_hand
                return self._snapshots.take(job, self._stepped_optimizers(), *counts)
            case jobs.Restore():
                parts = self._namespace, self._attempts, self._steps.steps_taken, self._device
                restorer = SnapshotRestorer(job, *parts, self._commit_restore)
                notes = restorer.run(call, self._stepped_optimizers, is_paused=self._parked)
                self._steps.steps_by_hand = restorer.steps_by_hand
                self._rate_watch.end_run()
                if not self._parked:
                    self._stepped, self._snapshots.trial_weights = {}, []
                    steering.enter_branch(job.branch)
                return notes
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
                self._steps.votes.after_reconnecting()
            case jobs.InspectState(reset, passes, ranks):
                spoiled, self._steps.fence.breached = self._steps.fence.breached, False
                loader.abandon_passes(passes)
                baseline = self._baseline if self._rank in ranks else Baseline(self._namespace.names)
                return recovery.summarize_state(self._namespace.names, baseline, reset=reset, spoiled=spoiled)
            case _:
                assert_never(job)

    def _stepped_optimizers(self) -> list[Any]:
        """Those of the paused run, or of the last call that has stepped any."""
        return [each for reference in self._stepped.values() if (each := reference()) is not None]

    def _unpack_call(self, payload: Payload | tuple[Any, ...]) -> Sequence[Any]:
        """A call's function, followed by its arguments."""
        if isinstance(payload, Payload):
            return list(payload.load())
        if isinstance(payload[0], int):
            return definitions.known(payload[0]), *payload[1:]
        return types.FunctionType(marshal.loads(payload[0]), self._namespace.names), *payload[1:]

    def _commit_restore(self) -> None:
        """Wait until every rank has loaded the snapshot, or raise on all. No interrupt lands after that."""
        interrupts = self._control.interrupts
        with uninterruptible():
            if Rendezvous("restore").meet(give_up=interrupts.is_requested) is None:
                interrupts.raise_now()
            interrupts.armed = False

    def _connect(self, job: jobs.Connect) -> int:
        self._generation = job.generation
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
        if job.determinism is not None:
            from nbkit.runtime import set_determinism

            set_determinism(**job.determinism)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._steps.votes.connect(job.board, self._rank)
        torch.seed()  # children of a fork server would all draw the same numbers
        np.random.seed()
        connections.connect(self._store, job.backend, self._rank, self._size, self._device)
        if "nccl" in job.backend and self._size > 1:
            self._steps.fence.activate(runs_ahead=os.environ.get("NBKIT_RUN_AHEAD") == "1")
        keep_default_group(job.backend)
        self._steps.votes.after_reconnecting()
        declare_supervised()
        return self._control.pid

    def _pull(self, job: jobs.Pull) -> Payload | None:
        """Pack an expression's value.

        Returns None if this rank only helps, or is alone with a sharded value.
        """
        if job.expression.isidentifier() and job.expression not in self._namespace.names:
            raise NameError(
                f"name {job.expression!r} is not defined on this rank. Assign it in a %%ranks cell first."
            )
        value = self._namespace.execute(job.expression, "<pull>", "the pulled expression")
        role: Role = "alone" if job.alone else "sender" if self._rank in job.senders else "helper"
        try:
            payload = pack_result(value, job.expression, role)
        except NeedsPeers:
            return None
        return None if role == "helper" else payload

    def _exit(self) -> NoReturn:
        """Exit after letting files and writers finish.

        torch's teardown is skipped, as it can wait for ever.
        """
        self._error = None
        self._control.release()
        self._attempts.clear()
        for name in [name for name in self._namespace.names if not name.startswith("__")]:
            del self._namespace.names[name]  # the others are torch.compile's, which removes them itself
        gc.collect()
        atexit._run_exitfuncs()
        sys.modules["multiprocessing.util"]._exit_function()
        flush_c_output()
        os._exit(0)
