"""The checks of ``doctor --full``, which train, plant faults and measure on this machine's devices."""

import contextlib
import functools
import os
import signal
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import nbkit
from nbkit.display import format_bytes, format_duration
from nbkit.display.muting import muted
from nbkit.doctor import collectives, compiled, monitors, step_cost, training
from nbkit.doctor.runner import Check, Problem, Skipped
from nbkit.errors import DeadlockError, RankDiedError, RankError
from nbkit.group.hosts.placement import REPAIR_SETTINGS

_KINDS = "DDP", "FSDP"
_TOLERANCE = 1e-5
_LARGE_BYTES = 1 << 26
_MORE_DETAIL = "On GPUs, run again with NCCL_DEBUG=WARN."


class FullChecks:
    """The checks that need a group. They share one, which is replaced after a failed check."""

    def __init__(self) -> None:
        self._group: nbkit.Group | None = None
        self._before_loss: dict[str, torch.Tensor] = {}
        self._gpus = torch.cuda.device_count()

    def checks(self) -> list[Check]:
        runs: dict[str, Callable[[], str]] = {"group": self._start, "collectives": self._collectives}
        runs |= {kind: functools.partial(self._trains, kind) for kind in _KINDS}
        runs |= {
            "error": self._error,
            "out of memory": self._out_of_memory,
            "deadlock": self._deadlock,
            "compiled model": self._compiled_model,
            "interrupt": self._interrupt,
            "checkpoint": self._checkpoint,
            "rewind": self._rewind,
            "pause": self._pause,
            "determinism": self._determinism,
            "memory readings": self._memory_readings,
            "profile": self._profile,
            "memory holders": self._memory_holders,
            "batch size": self._batch_size,
            "layers": self._layers,
            "step cost": self._step_cost,
            "device assert": self._device_assert,
            "restart": self._restart,
        }
        return [Check(name, run, _MORE_DETAIL, after_failure=self.close) for name, run in runs.items()]

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    @property
    def group(self) -> nbkit.Group:
        """The shared group, with a rank on each GPU. A single GPU gets two, so that repair is tested."""
        if self._group is None:
            options: dict[str, Any] = {"devices": "cpu"}
            if self._gpus:
                cards = [*range(self._gpus)] if self._gpus > 1 else [0, 0]
                # cuBLAS reads this variable only once, long before the determinism check could set it.
                options = {"devices": cards, "backend": "nccl", "env": {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}}
            self._group = nbkit.start(name="doctor", **options)
        return self._group

    def _start(self) -> str:
        devices = ", ".join(map(str, self.group.run(nbkit.get_device)))
        return f"{self.group.size} ranks over {self.group.run(dist.get_backend)[0]}, on {devices}"

    def _collectives(self) -> str:
        if wrong := sorted({name for names in self.group.run(collectives.wrong_answers) for name in names}):
            raise Problem(f"wrong results from {', '.join(wrong)}")
        small, large = (max(self.group.run(collectives.time_all_reduce, n)) for n in (4, _LARGE_BYTES))
        # The bytes that each link of a ring carries.
        carried = _LARGE_BYTES * 2 * (self.group.size - 1) / self.group.size
        return (
            f"six kinds are right; all_reduce takes {format_duration(small)} for one value, and has a bus "
            f"bandwidth of {carried / large / 1e9:.2f} GB/s at {format_bytes(_LARGE_BYTES)}"
        )

    def _distance(self, steps: int, what: str) -> float:
        """Return how far the ranks' weights are from one process's, or raise if that exceeds rounding."""
        wanted = training.reference_weights(steps, self.group.size)
        held = self.group.run(training.weights)
        worst = float(torch.stack([(each[k] - wanted[k]).abs().max() for each in held for k in wanted]).max())
        if not worst <= _TOLERANCE:
            raise Problem(f"{what}, the weights are {worst:.1e} away from one process's")
        return worst

    def _trains(self, kind: str) -> str:
        self.group.run(training.begin, kind, 5)
        return f"within {self._distance(5, 'after 5 steps'):.0e} of one process after 5 steps"

    def _survives(self, plant: Callable[[], Future[Any]], expected: type[BaseException], words: str) -> str:
        """Under DDP and then FSDP: train, plant a fault in mid-step, and check that training goes on."""
        worst, slowest = 0.0, 0.0
        for kind in _KINDS:
            self.group.run(training.begin, kind, 2)
            began = time.monotonic()
            _expect(plant().exception(), expected, words, "The group was repaired")
            slowest = max(slowest, time.monotonic() - began)
            self.group.run(training.lift_quota)
            self.group.run(training.train, 2)
            worst = max(worst, self._distance(4, f"under {kind}"))
        return (
            f"repaired within {slowest:.1f} s; DDP and FSDP trained on to within {worst:.0e} of one process"
        )

    def _error(self) -> str:
        return self._survives(
            lambda: self.group.submit(training.step_with, training.raise_error), RankError, "planted"
        )

    def _out_of_memory(self) -> str:
        return self._survives(
            lambda: self.group.submit(training.step_with, training.run_out_of_memory), RankError, "memory"
        )

    def _compiled_model(self) -> str:
        backend = self.group.run(compiled.begin)[0]
        began = time.monotonic()
        _expect(self.group.submit(compiled.fail_behind_a_collective).exception(), RankError, "was repaired")
        seconds = time.monotonic() - began
        if not all(self.group.run(compiled.gives_the_same_again)):
            raise Problem("after the repair, the compiled model gives another result")
        return (
            f"repaired within {seconds:.1f} s, with {compiled.LAYERS:,} layers compiled by {backend} to run "
            "behind the unanswered collective"
        )

    def _deadlock(self) -> str:
        return self._survives(
            lambda: self.group.submit(training.step_without_the_last_rank), DeadlockError, "rank"
        )

    def _interrupt(self) -> str:
        def plant() -> Future[Any]:
            with tempfile.TemporaryDirectory() as folder:
                flag = Path(folder, "waiting")
                call = self.group.submit(training.step_with, training.wait_for_interrupt, flag)
                while not (flag.exists() or call.done()):
                    time.sleep(0.01)
            self.group.interrupt()
            return call

        return self._survives(plant, KeyboardInterrupt, "The ranks stopped")

    def _checkpoint(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            self.group.run(training.begin, "FSDP", 2)
            self.group.run(training.save, path := f"{folder}/checkpoint")
            self.group.run(training.train, 2)
            straight = self.group.run(training.weights)[0]
            self.group.run(training.begin, "FSDP", 0)
            self.group.run(training.load, path)
        self.group.run(training.train, 2)
        self._same_bits(straight, "after resuming")
        self._distance(4, "after resuming")
        return "a resumed FSDP run equals one that went straight on, bit for bit"

    def _same_bits(self, expected: dict[str, torch.Tensor], what: str) -> None:
        held = self.group.run(training.weights)[0]
        if differing := [key for key in expected if not torch.equal(expected[key], held[key])]:
            raise Problem(f"{what}, {differing[0]} differs from the run that went straight on")

    def _train_and_rewind(self, kind: str) -> dict[str, torch.Tensor]:
        """Train two steps past a snapshot, go back to it, and return the weights that were reached.

        ``recover`` then takes that snapshot too, and not a later, automatic one.
        """
        self.group.run(training.begin, kind, 2)
        self.group.snapshot("doctor")
        self.group.run(training.train, 2)
        weights: dict[str, torch.Tensor] = self.group.run(training.weights)[0]
        self.group.restore("doctor")
        return weights

    def _rewind(self) -> str:
        for kind in _KINDS:
            straight = self._train_and_rewind(kind)
            self.group.run(training.train, 2)
            self._same_bits(straight, f"after {kind} was restored")
        return "DDP and FSDP go on from a snapshot bit for bit"

    def _pause(self) -> str:
        for kind in _KINDS:
            self.group.run(training.begin, kind, 0)
            call = self.group.submit(training.train_until_told)
            with self.group.paused():
                steps = self.group.run(training.inspect_and_set_end)[0]
            call.result()
            looked_at = self.group.run(training.weights)[0]
            self.group.run(training.begin, kind, steps)
            self._same_bits(looked_at, f"after {kind} was paused")
        return "DDP and FSDP runs that were paused and looked at end as they would have, bit for bit"

    def _determinism(self) -> str:
        reports = self.group.run(training.check_repeatable)
        if failures := [text for ok, text in reports if not ok]:
            raise Problem(failures[0])
        return str(reports[0][1])

    def _memory_readings(self) -> str:
        for rank, found in enumerate(self.group.run(monitors.wrong_memory_readings)):
            if found:
                raise Problem(f"on rank {rank}, {'; '.join(found)}")
        source = "the allocator's and the driver's" if self._gpus else "its size"
        return f"those of a block of {format_bytes(monitors.BLOCK_BYTES)} agree with {source}"

    def _profile(self) -> str:
        self.group.run(training.begin, "DDP", 2)
        finding, on_own_device = self.group.run(monitors.profile_a_slow_rank)[0]
        if not on_own_device:
            raise Problem(
                "the profiler saw no work on the GPU", "torch.profiler needs CUPTI, and leave to use it."
            )
        if f"for rank {self.group.size - 1}, which spends it in mm" not in finding:
            raise Problem(f"the last rank was slowed by products, but the finding is: {finding}")
        return str(finding)

    def _memory_holders(self) -> str:
        found = self.group.run(monitors.bytes_of_a_leak)
        if any(abs(nbytes - monitors.LEAKED_BYTES) > 1024 for nbytes in found):
            raise Problem(f"graphs of {monitors.LEAKED_BYTES} bytes were counted as {found}")
        return f"a leak of {format_bytes(monitors.LEAKED_BYTES)} in graphs is put down to its variable"

    def _batch_size(self) -> str:
        for kind in _KINDS:
            self.group.run(training.begin, kind, 2)
            with muted():
                size = self.group.find_batch_size(monitors.step_of, start=2)
            if size != monitors.LARGEST_BATCH:
                raise Problem(f"under {kind} it found {size}, where {monitors.LARGEST_BATCH} is the largest")
            self.group.run(training.train, 2)
            self._distance(4, f"after a search under {kind}")
        return "the largest is found though one rank runs out in mid-step, and DDP and FSDP train on rightly"

    def _layers(self) -> str:
        expected = f"on rank {self.group.size - 1} at step 2, in the forward pass of layer 3 (Tanh)"
        for kind in _KINDS:
            self.group.run(training.begin, kind, 0)
            if expected not in (finding := self.group.run(monitors.watch_a_bad_layer)[0]):
                raise Problem(f"under {kind}, a NaN was planted {expected}, but the finding is: {finding}")
        return f"under DDP and FSDP, a NaN is found {expected}"

    def _step_cost(self) -> str:
        users = {name: os.environ.get(name) for name in REPAIR_SETTINGS}
        with tempfile.TemporaryDirectory() as folder:
            times = self.group.run(step_cost.compare, f"{folder}/store", users)[0]
        return "; ".join(
            f"{kind} takes {format_duration(here)}, and {format_duration(plain)} in plain processes: "
            f"{here / plain - 1:+.1%}"
            for kind, (here, plain) in times.items()
        )

    def _device_assert(self) -> str:
        if not self._gpus:
            raise Skipped("there is no GPU")
        self._before_loss = self._train_and_rewind("DDP")
        error = self.group.submit(training.step_with, training.assert_on_device).exception()
        _expect(error, RankError, "device-side assert", "held on the GPU is lost")
        return "reported as an error that loses the GPU's state, and the rank's process lived"

    def _restart(self) -> str:
        cause = "a rank was killed" if self.group.alive else "the assert"
        if self.group.alive:
            self._before_loss = self._train_and_rewind("FSDP")
            _expect(self.group.submit(_kill_last_rank).exception(), RankDiedError, "SIGKILL")
        with contextlib.redirect_stdout(None):
            self.group.recover()
        self.group.run(training.train, 2)
        self._same_bits(self._before_loss, "after recover()")
        self.group.run(training.begin, "FSDP", 3)
        distance = self._distance(3, "on fresh ranks")
        return (
            f"after {cause}, fresh ranks go on from a snapshot bit for bit, and train to within "
            f"{distance:.0e} of one process"
        )


def _kill_last_rank() -> None:
    if dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def _expect(error: BaseException | None, kind: type[BaseException], *words: str) -> None:
    if not (isinstance(error, kind) and all(each in str(error) for each in words)):
        got = f"{type(error).__name__}: {error}" if error else "no error"
        raise Problem(f"expected a {kind.__name__} that says {' and '.join(map(repr, words))}, but got {got}")
