"""A rank's step boundaries: counting them, and waiting at one when the owner asks.

A boundary is the gap between two items of ``log_every`` or ``data_loader``. A loop with neither has one after
each ``optimizer.step()``, at the moment when that loop next goes round, so that the scheduler, the EMA and
``zero_grad`` have had their turn.
"""

import contextlib
import os
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch.exact_copies import is_leaf
from nbkit._torch.optimizers import is_in_backward
from nbkit._torch.stacks import TORCH
from nbkit.distributed.boundary import watch_loops
from nbkit.distributed.unbroken import is_unbroken
from nbkit.group.protocol import holds
from nbkit.group.protocol.holds import Position, Positions
from nbkit.group.protocol.ledger import Ledger
from nbkit.parallel import Heap
from nbkit.tensors.dtypes import is_distributed

_WORKER = os.path.dirname(__file__) + os.sep
_STEPS_IN_ONE_ITEM = 32  # with more, the items are epochs, or their loop has been put aside
_ITEMS_IN_ONE_STEP = 256  # with more, the gradients are left over from another call


@dataclass
class Progress:
    """What one call has passed so far."""

    call: int = 0
    positions: Positions = field(default_factory=dict)
    optimizers: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    items: int = 0
    """Of the loop that last went round."""
    passes: Counter[int] = field(default_factory=Counter)
    open_loops: int = 0
    steps: int = 0
    steps_claimed: int = 0
    """As of the last gap that completed a step."""
    ends_an_epoch: bool = False
    """Whether a training run went on with an empty pass, so that what follows is the rest of that epoch."""
    has_gradients: bool | None = None
    """Whether an optimizer had any, when a hold first found the call without a step."""
    since_gap: Counter[int] = field(default_factory=Counter)
    """Optimizer steps by site."""


class Boundaries:
    """``park`` is called at the boundary on which all ranks have agreed, and returns when they go on."""

    def __init__(
        self, tell: Callable[[Any], None], ledger: Callable[[], Ledger], park: Callable[[], None]
    ) -> None:
        self.progress: Progress | None = None
        """None outside a user's call, and in one that visits a paused run."""
        self.steps_taken = WeakIdKeyDictionary()
        """By optimizer, over all calls."""
        self.waiting = False
        self._tell, self._ledger, self._park = tell, ledger, park
        self._hold: holds.Holding | None = None
        self._news: SimpleQueue[None] = SimpleQueue()
        self._main = os.getpid(), threading.get_ident()
        self._stop_tracing: Callable[[], None] | None = None
        watch_loops(self._loop)
        register_optimizer_step_post_hook(self._after_step)

    def hear(self, message: holds.Holding) -> None:
        """From the control thread. A message may come before its call has begun, or after it has ended."""
        if self._hold is None or message.call >= self._hold.call:
            self._hold = message
            if self.waiting:
                self._news.put(None)

    def resume(self, progress: Progress, hold: holds.HoldAt | None) -> None:
        self.progress = progress
        if hold and not self._is_held():  # else the control thread has newer word
            self._hold = hold

    def end_call(self) -> Positions:
        progress, self.progress = self.progress, None
        if self._stop_tracing:
            self._stop_tracing()
        return progress.positions if progress else {}

    def positions(self, call: int) -> Positions:
        progress = self.progress
        return dict(progress.positions) if progress and progress.call == call else {}

    def _is_held(self) -> bool:
        hold, progress = self._hold, self.progress
        return bool(hold and progress and hold.call == progress.call and type(hold) is not holds.GoOn)

    def _counting(self) -> Progress | None:
        return self.progress if (os.getpid(), threading.get_ident()) == self._main else None

    @contextlib.contextmanager
    def _loop(self) -> Iterator[Callable[[], None]]:
        """A loop may outlast the call that began it, as an iterator that is kept in a variable."""
        site = _site(_callers(sys._getframe(2)))
        joined: Progress | None = None
        number = item = steps_before = 0

        def join(progress: Progress) -> None:
            nonlocal joined, number, item, steps_before
            joined, item, steps_before = progress, 0, progress.steps
            number = progress.passes[site] = progress.passes[site] + 1
            progress.open_loops += 1

        def gap() -> None:
            nonlocal item, steps_before
            if (progress := self._counting()) is None:
                return
            if progress is not joined:
                join(progress)
            progress.items = item = item + 1
            # A validation pass within a step, or one of several batches that make up a step, completes none.
            trains = progress.steps or progress.ends_an_epoch
            whole = progress.steps > max(steps_before, progress.steps_claimed) or not trains
            if whole:
                progress.steps_claimed = progress.steps
            steps_before = progress.steps
            progress.since_gap.clear()
            progress.positions[site] = number, item
            if self._hold and not self._stop_tracing:
                self._arrive(site, (number, item), whole and not self._is_in_first_step(progress))

        if progress := self._counting():
            join(progress)
        try:
            yield gap
            if joined and not item and self.steps_taken:
                joined.ends_an_epoch = True
        finally:
            if joined:
                joined.open_loops -= 1

    def _is_in_first_step(self, progress: Progress) -> bool:
        """A call that has taken no step yet may be adding up the gradients for one."""
        if progress.steps or progress.items > _ITEMS_IN_ONE_STEP or not torch.is_grad_enabled():
            return False
        if progress.has_gradients is None and self._is_held():
            progress.has_gradients = any(map(_may_have_gradients, Heap().instances(torch.optim.Optimizer)))
        return bool(progress.has_gradients)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self.steps_taken[optimizer] = self.steps_taken.get(optimizer, 0) + 1
        if (progress := self._counting()) is None or is_in_backward():
            return
        wrapper, *frames = _callers(sys._getframe(1))
        if any(frame.f_code is wrapper.f_code for frame in frames):  # within another optimizer's step
            return
        site = _site(frames)
        progress.steps += 1
        progress.optimizers[optimizer] = True
        progress.since_gap[site] = in_a_row = progress.since_gap[site] + 1
        position = progress.positions[site] = 0, progress.positions.get(site, (0, 0))[1] + 1
        if self._hold and not self._stop_tracing and (in_a_row > 1 or not progress.open_loops):
            whole = in_a_row > _STEPS_IN_ONE_ITEM or not progress.open_loops
            if self._is_wanted(site, position, whole):
                self._at_next_round(frames, lambda: self._arrive(site, position, whole))

    def _at_next_round(self, frames: list[FrameType], arrive: Callable[[], None]) -> None:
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

    def _is_wanted(self, site: int, position: Position, whole: bool) -> bool:
        """Whether to stay at this boundary. It waits until the owner has decided."""
        while self._is_held() and type(hold := self._hold) is holds.HoldLoops:
            self._wait_for_other_than(hold)
        if not (self._is_held() and isinstance(hold := self._hold, holds.HoldAt)) or is_unbroken():
            return False
        return position > hold.furthest.get(site, (0, 0)) and whole >= hold.whole and site not in hold.shunned

    def _arrive(self, site: int, position: Position, whole: bool) -> None:
        while self._is_wanted(site, position, whole) and isinstance(hold := self._hold, holds.HoldAt):
            self._tell(holds.Reached(hold.round, site, position, self._ledger()))
            self._wait_for_other_than(hold)
            if isinstance(self._hold, holds.Park):
                self._hold = None
                return self._park()

    def _wait_for_other_than(self, hold: object) -> None:
        self.waiting = True
        try:
            while self._hold is hold:
                self._news.get()
        finally:
            self.waiting = False


def _may_have_gradients(optimizer: Any) -> bool:
    """FSDP may hold them where they cannot be seen. An optimizer whose making failed has no groups."""
    weights = (p for group in vars(optimizer).get("param_groups", ()) for p in group["params"])
    return any(is_distributed(p) or (is_leaf(p) and p.grad is not None) for p in weights)


def _callers(frame: FrameType | None) -> list[FrameType]:
    """From the inside out, up to the worker's own."""
    frames = []
    while frame and not frame.f_code.co_filename.startswith(_WORKER):
        frames.append(frame)
        frame = frame.f_back
    return frames


def _site(frames: list[FrameType]) -> int:
    """The same on all ranks. File names are left out, since they may differ between hosts."""
    return zlib.crc32(str([(frame.f_code.co_name, frame.f_lineno) for frame in frames]).encode())
