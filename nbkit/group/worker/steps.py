"""The step coordinator: where a rank counts its steps, commits to each, and waits when the owner asks.

Before each optimizer step, ``_commit`` does four things in this order: it waits for the GPU, stops if the
owner has asked for a stop, votes with the other ranks, and counts the step as begun.

A run can be paused at a boundary, which is the gap between two items of ``log_every`` or ``data_loader``. A
loop with neither has a boundary after each ``optimizer.step()``, at the moment when that loop next goes
round, so that the scheduler, the EMA and ``zero_grad`` have had their turn. On a rank without an optimizer,
the user's ``backward()`` stands for the step. ``protocol/holds.py`` has the messages.
"""

import contextlib
import itertools
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch.autograd import unseen
from nbkit._torch.backward_calls import BackwardPatch
from nbkit._torch.exact_copies import is_leaf
from nbkit._torch.instances import living, on_new
from nbkit._torch.kineto import is_profiling
from nbkit._torch.optimizers import is_in_backward
from nbkit._torch.stacks import TORCH
from nbkit._torch.step_fence import StepFence
from nbkit.distributed.step_hooks import Stage, Step, coordinate, on_step
from nbkit.distributed.uninterruptible import is_uninterruptible, uninterruptible
from nbkit.distributed.user_code import is_ours, is_users
from nbkit.group.protocol import holds
from nbkit.group.protocol.holds import STEPS_BEGUN, Action, Position, Positions, steps_begun
from nbkit.group.worker.call_locals import hold_generators
from nbkit.group.worker.comm_logger import CommLogger
from nbkit.group.worker.interrupts import Interrupts
from nbkit.group.worker.votes import Votes
from nbkit.parallel.baseline import Baseline
from nbkit.parallel.optimizers import parameters_in
from nbkit.parallel.state import OptimizerState
from nbkit.tensors.dtypes import is_distributed

_GROUP_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STEPS_IN_ONE_ITEM = 32
"""After this many steps in one item, the loop is taken to be over epochs, and each step is a boundary."""
_ITEMS_IN_ONE_STEP = 256
"""After this many items without a step, the call is no longer taken to be accumulating gradients."""


class CallProgress:
    """What one of the user's calls has passed so far."""

    steps = 0
    """The optimizer steps that it has completed."""
    steps_at_last_boundary = 0
    """The same, as of the last boundary that completed a step."""
    items = 0
    """The items of the loop that last went round."""
    open_loops = 0
    ends_an_epoch = False
    """Whether a resumed training loop had no items left, so that later loops are that epoch's validation."""
    has_gradients: bool | None = None
    """Whether an optimizer had gradients, when a hold first found the call without a step."""

    def __init__(self, call: int, variables: Mapping[str, Any]) -> None:
        self.call, self.baseline = call, Baseline(variables)
        self.positions: Positions = {}
        self.optimizers: dict[int, weakref.ref[Any]] = {}
        """Those that it has stepped, by their ids."""
        self.weights: list[weakref.ref[Any]] = []
        """One weight of each of those."""
        self.passes: dict[int, int] = {}
        """By site, how often a loop has begun."""
        self.steps_since_boundary: dict[int, int] = {}
        """By site, the optimizer steps since a loop last went round."""
        self.left_out: dict[int, set[int]] = {}
        """By the board's column, the peers that its votes no longer wait for."""


class StepCoordinator:
    """``park`` is called at the boundary on which all ranks have agreed, and returns when they go on."""

    def __init__(
        self,
        send: Callable[[Any], None],
        comm_logger: CommLogger,
        interrupts: Interrupts,
        park: Callable[[], None],
    ) -> None:
        self.fence, self.votes = StepFence(), Votes(comm_logger)
        self.progress: CallProgress | None = None
        """None outside a user's call."""
        self.steps_taken = WeakIdKeyDictionary()
        """By optimizer, over all calls."""
        self.total = 0
        """The rank's steps. For updates by hand, backward passes count until a call uses an optimizer."""
        self.steps_by_hand = 0
        """The user's backward passes while the rank had no optimizer. They number the steps of such a run."""
        self.is_waiting = False
        self._send, self._comm_logger, self._interrupts, self._park = send, comm_logger, interrupts, park
        self._hold: holds.HoldMessage | None = None
        self._hold_changed = threading.Event()
        self._main_thread = os.getpid(), threading.get_ident()
        self._stop_tracing: Callable[[], None] | None = None
        on_step(Stage.COMMIT, self._commit)
        on_step(Stage.COMMIT, lambda _: self.fence.note_step())  # runs only if _commit lets the step pass
        on_step(Stage.COUNT, self._count)
        coordinate(self._loop, self._note_compiled_step)
        self._by_hand = BackwardPatch(self._counting_backward)
        on_new(torch.optim.Optimizer, lambda _: self._by_hand.remove())
        on_new(torch.nn.Module, lambda _: hold_generators([]))  # it may need the last model's memory

    # Calls, and the owner's messages

    def begin_call(self, progress: CallProgress, hold: holds.RunUntil | None) -> None:
        """Start counting, or go on counting after a pause."""
        self.progress = progress
        if not progress.steps:
            self._by_hand.apply()
        if hold and not self._current_hold():  # one that came by the control socket is newer
            self._hold = hold

    def end_call(self) -> Positions:
        progress, self.progress = self.progress, None
        hold_generators([])
        if self._stop_tracing:
            self._stop_tracing()
        return progress.positions if progress else {}

    def receive(self, message: holds.HoldMessage) -> None:
        """From the control thread. A message may come before its call has begun, or after it has ended."""
        if self._hold is None or message.call >= self._hold.call:
            self._hold, changed, self._hold_changed = message, self._hold_changed, threading.Event()
            changed.set()

    def stop_waiting(self, call: int) -> None:
        """From the control thread, with an interrupt. The owner may never answer a rank that waits for it."""
        hold = self._hold
        is_for_a_boundary = isinstance(hold, holds.RunUntil) and hold.action is not Action.STOP
        if is_for_a_boundary or isinstance(hold, holds.AskPosition):
            self.receive(holds.GoOn(call))

    def positions(self, call: int) -> Positions:
        progress = self.progress
        return dict(progress.positions) if progress and progress.call == call else {}

    def step_count(self) -> int:
        """The steps of this call's optimizers, or else those by hand, or else its loop's items."""
        if (progress := self.progress) is None:
            return 0
        optimizers = filter(None, (each() for each in list(progress.optimizers.values())))
        counts = (
            OptimizerState(each).own_step_count() or self.steps_taken.get(each, 0) for each in optimizers
        )
        return max(counts, default=(not self.steps_taken and self.steps_by_hand) or progress.items)

    def _current_hold(self) -> holds.HoldMessage | None:
        hold, progress = self._hold, self.progress
        is_current = hold and progress and hold.call == progress.call and type(hold) is not holds.GoOn
        return hold if is_current else None

    def _target(self, *actions: Action) -> holds.RunUntil | None:
        """Where to carry out one of these actions, if anywhere. It waits until the owner has decided."""
        while isinstance(hold := self._current_hold(), holds.AskPosition) and hold.action in actions:
            self._wait_for_other_than(hold)
        return hold if isinstance(hold, holds.RunUntil) and hold.action in actions else None

    def _wait_for_other_than(self, hold: object) -> None:
        self.is_waiting = True
        try:
            while (changed := self._hold_changed) and self._hold is hold:
                changed.wait()
        finally:
            self.is_waiting = False

    def _progress_of_this_thread(self) -> CallProgress | None:
        return self.progress if (os.getpid(), threading.get_ident()) == self._main_thread else None

    # Optimizer steps

    def _commit(self, step: Step) -> None:
        """Return if all ranks take this step, and otherwise raise."""
        self._by_hand.remove()
        self.fence.wait()
        progress = self.progress
        if progress is None or not self._interrupts.armed:
            return
        # Within a step that has been voted on, only new traffic calls for another vote.
        if (is_within := step.after_closure or _is_nested(step)) and not self.votes.has_new_traffic():
            return
        begun = steps_begun(progress.positions)
        target = self._target(Action.STOP) if self._hold and not is_within else None
        if target and begun >= steps_begun(target.furthest):
            self._hold = None
            self._interrupts.raise_now()
        if self._progress_of_this_thread() and not is_in_backward():
            if step.after_closure or not is_within:
                self._interrupts.check()  # for an interrupt that had to wait for the last step to end
            with uninterruptible():
                if self.votes.cast(step.optimizer, progress.left_out):
                    progress.baseline.note_vote()
        elif len(self.votes.peers_of(step.optimizer)) > 1:
            self.votes.warn_cannot_vote("an optimizer steps within the backward pass, or on another thread")
        if not is_within:
            progress.positions[STEPS_BEGUN] = 0, begun + 1

    @contextlib.contextmanager
    def _counting_backward(self, _: object) -> Iterator[None]:
        yield
        self.total += 1
        if (progress := self._progress_of_this_thread()) is None:
            return
        callers = _callers(sys._getframe(2))  # above contextlib's frame
        hold_generators(frames := [each for each in callers if not is_ours(each.f_code.co_filename)])
        is_users_own = any(is_users(frame.f_code.co_filename) for frame in frames[:2])
        if is_users_own and not living(torch.optim.Optimizer):
            self.steps_by_hand += 1
            self._offer_boundary(progress, frames)

    def _note_compiled_step(self) -> None:
        if int(os.environ["WORLD_SIZE"]) > 1:
            self.votes.warn_cannot_vote(
                "torch.compile has compiled the step of an optimizer that is not torch's own"
            )

    def _count(self, step: Step) -> None:
        """Count a completed step."""
        self.total += 1
        self.steps_taken[step.optimizer] = self.steps_taken.get(step.optimizer, 0) + 1
        if (progress := self._progress_of_this_thread()) is None or is_in_backward() or _is_nested(step):
            return
        progress.steps += 1
        hold_generators(frames := _callers(step.frame.f_back))
        if (known := progress.optimizers.get(id(step.optimizer))) is None or known() is None:
            progress.optimizers[id(step.optimizer)] = weakref.ref(step.optimizer)
            progress.weights += map(weakref.ref, itertools.islice(parameters_in(step.optimizer), 1))
        self._offer_boundary(progress, frames)

    def _offer_boundary(self, progress: CallProgress, frames: list[FrameType]) -> None:
        """Note the place of a step. If no loop will offer a boundary soon, that step offers one."""
        site = _site(frames)
        in_a_row = progress.steps_since_boundary[site] = progress.steps_since_boundary.get(site, 0) + 1
        position = progress.positions[site] = 0, progress.positions.get(site, (0, 0))[1] + 1
        if self._hold and not self._stop_tracing and (in_a_row > 1 or not progress.open_loops):
            completes_step = in_a_row > _STEPS_IN_ONE_ITEM or not progress.open_loops
            if self._hold_for_boundary(site, position, completes_step):
                self._at_next_iteration(frames, lambda: self._arrive(site, position, completes_step))

    def _at_next_iteration(self, frames: list[FrameType], arrive: Callable[[], None]) -> None:
        """Trace the callers until one jumps back. Tracing is slow, so it lasts for the rest of one step."""
        loops = [frame for frame in frames if not frame.f_code.co_filename.startswith(TORCH)]
        before = {frame: (frame.f_lasti, frame.f_trace) for frame in loops}
        tracer = sys.gettrace()

        def stop() -> None:
            self._stop_tracing = None
            sys.settrace(tracer)
            while before:
                frame, (_, own) = before.popitem()
                frame.f_trace = own

        def trace(frame: FrameType, event: str, _: Any) -> None:
            if event == "line" and frame in before and frame.f_lasti < before[frame][0]:
                stop()
                sys.call_tracing(arrive, ())

        self._stop_tracing = stop
        for frame in loops:
            frame.f_trace = trace
        sys.settrace(lambda *_: None)

    # Loop boundaries

    @contextlib.contextmanager
    def _loop(self) -> Iterator[Callable[[], None]]:
        """Span one loop. It may outlast the call that began it, as an iterator that is kept in a variable."""
        site = _site(_callers(sys._getframe(2)))
        joined: CallProgress | None = None
        number = item = steps_before = 0

        def join(progress: CallProgress) -> None:
            nonlocal joined, number, item, steps_before
            joined, item, steps_before = progress, 0, progress.steps
            number = progress.passes[site] = progress.passes.get(site, 0) + 1
            progress.open_loops += 1

        def boundary() -> None:
            nonlocal item, steps_before
            if (progress := self._progress_of_this_thread()) is None:
                return
            if progress is not joined:
                join(progress)
            progress.items = item = item + 1
            # A validation pass within a step, or one of several batches that make up a step, completes none.
            trains = progress.steps or progress.ends_an_epoch
            completes_step = progress.steps > max(steps_before, progress.steps_at_last_boundary) or not trains
            if completes_step:
                progress.steps_at_last_boundary = progress.steps
            steps_before = progress.steps
            progress.steps_since_boundary.clear()
            progress.positions[site] = number, item
            if self._hold and not self._stop_tracing:
                self._arrive(site, (number, item), completes_step and not self._is_in_first_step(progress))

        if progress := self._progress_of_this_thread():
            join(progress)
        try:
            yield boundary
            if joined and not item and self.steps_taken:
                joined.ends_an_epoch = True
        finally:
            if joined:
                joined.open_loops -= 1

    def _is_in_first_step(self, progress: CallProgress) -> bool:
        """Whether a call that has taken no step yet may be adding up the gradients for one."""
        if progress.steps or progress.items > _ITEMS_IN_ONE_STEP or not torch.is_grad_enabled():
            return False
        if progress.has_gradients is None and self._current_hold():
            weights = (p for each in living(torch.optim.Optimizer) for p in parameters_in(each))
            # FSDP may hold gradients where they cannot be seen.
            progress.has_gradients = any(
                is_distributed(p) or (is_leaf(p) and p.grad is not None) for p in weights
            )
        return bool(progress.has_gradients)

    def _hold_for_boundary(
        self, site: int, position: Position, completes_step: bool
    ) -> holds.RunUntil | None:
        """The hold that applies to this boundary, if any."""
        target = self._target(Action.PAUSE, Action.SNAPSHOT)
        if not target or is_uninterruptible() or site in target.skipped_sites:
            return None
        if target.action is Action.SNAPSHOT and is_profiling():  # it would show as the run's own time
            return None
        is_beyond = position > target.furthest.get(site, (0, 0))
        return target if is_beyond and (completes_step or target.action is Action.PAUSE) else None

    def _arrive(self, site: int, position: Position, completes_step: bool) -> None:
        while target := self._hold_for_boundary(site, position, completes_step):
            self._send(holds.Reached(target.round, site, position, self._comm_logger.comm_log()))
            self._wait_for_other_than(target)
            if isinstance(self._hold, holds.Park):
                self._hold = None
                with unseen():  # what a parked rank does is no part of the run that a mode records
                    return self._park()


def _is_nested(step: Step) -> bool:
    """Whether another optimizer's step has called this one, as ZeRO's does. Only the outer one counts."""
    frame = step.frame.f_back
    while frame and frame.f_code is not step.frame.f_code:
        frame = frame.f_back
    return frame is not None


def _callers(frame: FrameType | None) -> list[FrameType]:
    """The frames of the running call, from the inside out."""
    frames = []
    while frame and not frame.f_code.co_filename.startswith(_GROUP_PACKAGE):
        frames.append(frame)
        frame = frame.f_back
    return frames


def _site(frames: list[FrameType]) -> int:
    """A number for a place in the code, the same on all ranks. File names may differ between hosts."""
    return zlib.crc32(str([(frame.f_code.co_name, frame.f_lineno) for frame in frames]).encode())
