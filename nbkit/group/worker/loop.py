"""A rank's two loops: the main thread runs calls, and the control thread answers while it is blocked."""

import atexit
import contextlib
import functools
import gc
import math
import os
import signal
import socket
import sys
import threading
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from nbkit._torch import c10d, wrappers
from nbkit.group.controller.store import KernelStore
from nbkit.group.protocol import places
from nbkit.group.protocol.inventory import Inventory
from nbkit.group.protocol.requests import Requests
from nbkit.group.protocol.wire import Channel, Parcel
from nbkit.group.serialization.pickler import SCALARS, set_arrival_device
from nbkit.group.serialization.results import NeedsPeers, pack_result, teach_multiprocessing
from nbkit.group.serialization.shipper import Receipt, Shipment
from nbkit.group.worker import debugger, repair
from nbkit.group.worker.boot import flush_c_output
from nbkit.group.worker.displays import Displays
from nbkit.group.worker.failure import Failure
from nbkit.group.worker.fence import RELEASED, StepFence
from nbkit.group.worker.interrupts import Interrupts
from nbkit.group.worker.inventory import take_inventory
from nbkit.group.worker.ledger import Bookkeeper, Ledger
from nbkit.group.worker.namespace import Namespace


class Outcome(NamedTuple):
    """How a call ended on one rank. It travels as bare fields: pickle is slow to look a class up."""

    value: Any
    failure: Failure | None
    ledger: Ledger | None
    """None if it stands as it did."""
    receipt: Receipt | None
    """None if the shipment was taken and no name changed hands."""
    steps: int


@dataclass
class Status:
    """What a rank is doing right now."""

    ledger: Ledger
    recorded: dict[tuple[str, str, int], str]
    place: str
    blocked_in: str | None
    waits_in_store: bool
    stack: str
    working: bool


class Worker:
    def __init__(self, calls: socket.socket, control: socket.socket) -> None:
        self._calls, self._control = Channel(calls), Channel(control)
        self._pid = os.getpid()
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._device = torch.device(os.environ["NBKIT_DEVICE"])
        self._backend = ""
        self._requests = Requests()
        self._store = KernelStore(self._ask)
        self._namespace = Namespace(rank=self._rank, world_size=self._size, device=self._device)
        self._displays = Displays(self._namespace.module, self._ask, self._control.send)
        self._fence = StepFence()  # first, so that a step which it refuses is not counted
        self._interrupts = Interrupts()
        self._books = Bookkeeper()
        self._groups = threading.Lock()  # held while backends are swapped, or used from the control thread
        self._finished = 0  # the number of the last call that ended; a late request to stop it is ignored
        self._stopping = threading.Lock()
        self._released = False
        self._connected_by = 0  # likewise for the call that last connected, and a late request to release
        self._last_counts: list[int] = []
        self._error: BaseException | None = None
        self._accumulated = False  # whether this call has used DDP's no_sync
        debugger.connect_prompts(self._ask, self._rank)
        teach_multiprocessing()
        set_arrival_device(self._device)
        wrappers.on_no_sync(functools.partial(setattr, self, "_accumulated", True))
        c10d.lengthen_default_timeouts()
        c10d.after_new_group(functools.partial(repair.connect_now, self._device))
        # It is the right one: a rank's device is set before its first collective.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")

    def serve(self) -> NoReturn:
        threading.Thread(target=self._serve_control, name="nbkit-control", daemon=True).start()
        while True:
            try:
                number, job, shipment, *args = self._calls.receive()
            except (EOFError, OSError):
                self._exit()
            outcome = self._attempt(job, shipment, args)
            with self._stopping:
                self._finished = number
                self._interrupts.reset()
            self._control.send("done", number, *outcome)
            del outcome, shipment, args

    def _attempt(self, job: str, shipment: Shipment | None, args: list[Any]) -> Outcome:
        """Run one job. Those that come with a shipment are the user's, and the others are upkeep."""
        value = failure = None
        self._books.begin_call()
        self._fence.begin_call()
        self._accumulated = False
        if shipment and self._error:
            self._error = None
            gc.collect()  # its frames may hold what ran the device out of memory
        try:
            try:
                if shipment:
                    self._namespace.prepare(shipment)
                self._interrupts.arm()
                payload = self._namespace.load(shipment) if shipment else []
                value = getattr(self, f"_job_{job}")(*args, *payload)
            finally:
                self._interrupts.armed = False
        except BaseException as error:
            self._interrupts.armed = False
            failure = Failure.of(error)
            failure.in_model |= self._accumulated
            failure.device_lost = repair.device_is_lost(self._device)
            if shipment:
                self._error = error
                failure.scaler_was_reset = wrappers.drop_scaler_steps()
        if os.getpid() != self._pid:
            os._exit(0)  # user code forked, and this is the child
        payload = []
        self._interrupts.guard_signals()
        debugger.stop_tracing()
        try:
            self._displays.end_call()
        except Exception as error:
            failure = failure or Failure.of(error)
        flush_c_output()
        receipt = self._namespace.receipt() if shipment else None
        return Outcome(value, failure, self._books.closing_ledger(), receipt, self._interrupts.steps)

    def _job_connect(self, backend: str, determinism: dict[str, Any] | None) -> int:
        self._backend = backend
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
        if determinism is not None:
            from nbkit.runtime import set_determinism

            set_determinism(**determinism)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._fence.active = "nccl" in backend and self._size > 1
        self._fence.runs_ahead = os.environ.get("NBKIT_RUN_AHEAD") == "1"
        torch.seed()  # children of a fork server would all draw the same numbers
        np.random.seed()
        repair.connect(self._store, backend, self._rank, self._size, self._device)
        return self._pid

    def _job_idle(self, *_: Any) -> None:
        """The call is for other ranks. This one only takes the shipment."""

    def _job_run(self, names: list[str], function: Any, *values: Any) -> Any:
        split = len(values) - len(names)
        result = function(*values[:split], **dict(zip(names, values[split:], strict=True)))
        return result if type(result) in SCALARS else pack_result(result, "result")

    def _job_execute(self, source: str, filename: str, label: str) -> None:
        self._displays.display_result(self._namespace.execute(source, filename, label))

    def _job_push(self, names: list[str], *values: Any) -> None:
        self._namespace.assign(dict(zip(names, values, strict=True)))

    def _job_pull(self, name: str, senders: list[int], alone: bool) -> Parcel | None:
        """None if the value is sharded and this rank was asked alone, or if it only helps to gather."""
        if name not in self._namespace.names:
            raise NameError(f"name {name!r} is not defined on this rank. Assign it in a %%ranks cell first.")
        try:
            parcel = pack_result(self._namespace.names[name], name, alone=alone)
        except NeedsPeers:
            return None
        return parcel if self._rank in senders else None

    def _job_debug(self) -> None:
        if self._error:
            debugger.post_mortem(self._error, self._rank)

    def _job_release(self) -> None:
        self._release()

    def _job_reconnect(self, keep: list[str], groups_made: int) -> None:
        with self._groups:
            self._released, self._connected_by = False, self._finished + 1
            self._books.reset()
            c10d.forget_recorded_collectives()
            if keep:
                repair.reconnect(keep, groups_made, f"repair-{self._connected_by}")
            elif dist.is_initialized():
                dist.destroy_process_group()
        if keep:
            repair.check(self._device)
            for group in list(c10d.process_groups().values())[1:]:
                repair.connect_now(self._device, group)
        else:
            repair.connect(self._store, self._backend, self._rank, self._size, self._device)

    def _job_inventory(self, reset: bool) -> Inventory:
        spoiled, self._fence.breached = self._fence.breached, False
        return take_inventory(self._namespace.names, reset=reset, spoiled=spoiled)

    def _ask(self, topic: str, *args: Any, timeout: float | None = None) -> Any:
        """Put a question to the kernel, from any thread, and wait for the answer."""
        if os.getpid() != self._pid:
            if topic in ("store", "input"):
                raise RuntimeError(f"A process forked from a rank cannot use the notebook's {topic}.")
            return None
        with self._requests.open(topic) as (number, future):
            if topic == "store" and self._released:
                raise RuntimeError(RELEASED)
            self._control.send("ask", number, topic, *args)
            answer = future.result(timeout)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _serve_control(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, number, *args = self._control.receive()
                if kind == "answer":
                    self._requests.answer(number, *args)
                elif kind == "stop":
                    self._stop(number, *args)
                else:  # a probe may be slow, and must not hold up an interrupt
                    threading.Thread(target=self._answer, args=(number, *args), daemon=True).start()
        os.killpg(self._pid, signal.SIGKILL)

    def _stop(self, call: int, how: str, *args: Any) -> None:
        with self._stopping:
            if how == "release":
                threading.Thread(target=self._release, args=(call,), daemon=True).start()
            elif call > self._finished:
                getattr(self._interrupts, how)(*args)

    def _release(self, call: float = math.inf) -> None:
        with self._groups:
            if self._released or call < self._connected_by:
                return
            self._released = True
            for number in self._requests.waiting("store"):
                self._requests.answer(number, RuntimeError(RELEASED))
            with contextlib.suppress(RuntimeError):  # the GPU may be lost
                self._fence.before_abort()
            c10d.release()

    def _answer(self, number: int, question: str, *args: Any) -> None:
        try:
            answer = getattr(self, f"_tell_{question}")(*args)
        except Exception as error:
            answer = Failure.of(error)
        self._control.send("answer", number, answer)

    def _tell_steps(self, call: int) -> int:
        with self._stopping:
            return self._interrupts.hold() if call > self._finished else 0

    def _tell_status(self) -> Status | None:
        frames = places.stack_of(sys._current_frames().get(threading.main_thread().ident or 0))
        with self._groups:
            ledger = self._books.ledger()
            if self._books.transferring:
                return None
            # The flight recorder takes milliseconds to read, so a rank that is making progress is spared.
            recorded = c10d.recorded_collectives() if ledger.counts == self._last_counts else {}
            self._last_counts = ledger.counts
        return Status(
            ledger,
            recorded,
            places.place(frames),
            places.blocking_call(frames),
            bool(self._requests.waiting("store")),
            places.render(frames),
            self._interrupts.armed,
        )

    def _tell_probe(self, parcel: Parcel) -> Parcel:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # the current device is a setting of each thread
        function, args = parcel.load()
        return pack_result(function(*args), "result", alone=True)

    def _tell_attributes(self, path: list[str]) -> list[str]:
        value = self._namespace.names[path[0]]
        for name in path[1:]:
            value = getattr(value, name)
        return dir(value)

    def _exit(self) -> NoReturn:
        """Let files and writers finish, but skip torch's teardown, which can wait for peers forever."""
        self._error = None
        self._release()
        self._namespace.names.clear()
        gc.collect()
        atexit._run_exitfuncs()
        sys.modules["multiprocessing.util"]._exit_function()
        flush_c_output()
        os._exit(0)
