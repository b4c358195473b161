"""Keeping an optimizer step from running on the output of an aborted collective.

The host runs ahead of NCCL. If a peer fails, a step that is already queued behind the unanswered collective
applies half-reduced gradients as soon as that is aborted. So a step is not queued until they have arrived.
That drains the GPU's queue, so only a step that follows a collective waits.
"""

import functools
import time
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch import graphs
from nbkit._torch.backends import NATIVE, collectives_so_far
from nbkit._torch.internals import needs
from nbkit._torch.waits import RELEASED

_PATIENCE_S = 0.7
_REGISTRY = needs(
    NATIVE, "_get_work_registry_size", lost="under NCCL, every optimizer step waits for the GPU"
)


class StepFence:
    """The wait before an optimizer's step. It does nothing until it is activated, for several NCCL ranks."""

    def __init__(self) -> None:
        self.breached = False
        """Whether a step was queued behind a collective that had to be aborted."""
        self._active = self._runs_ahead = self._aborted = self._has_futures = False
        self._waits_on_work = 0
        self._traffic_at_last_wait: tuple[int, int] | None = None
        self._event: Any = None  # when running ahead, what the last step that was taken is queued behind
        self._next_event: Any = None

    def activate(self, *, runs_ahead: bool) -> None:
        """Begin to wait before steps.

        With ``runs_ahead`` a step never waits, and a spoiled one is reported.
        """
        self._active, self._runs_ahead = True, runs_ahead
        self._traffic_at_last_wait = self._traffic()
        wait, get_future = dist.Work.wait, dist.Work.get_future

        @functools.wraps(wait)
        def counted(work: Any, *args: Any, **options: Any) -> Any:
            self._waits_on_work += 1
            return wait(work, *args, **options)

        @functools.wraps(get_future)
        def noted(work: Any) -> Any:
            self._has_futures = True
            return get_future(work)

        dist.Work.wait, dist.Work.get_future = counted, noted  # type: ignore[method-assign, assignment]

    def _traffic(self) -> tuple[int, int]:
        """A value that changes whenever later kernels come to depend on another rank.

        NCCL counts no send or recv, and an asynchronous collective may be waited for long after it began.
        Both show as a call of ``wait``.
        """
        return collectives_so_far(), self._waits_on_work

    def _may_wait_unseen(self) -> bool:
        """Whether kernels may yet come to depend on a collective with no trace in ``_traffic``.

        They do through a future, or a functional collective that is still open.
        """
        if self._has_futures or not _REGISTRY.check():
            return True
        return bool(torch._C._distributed_c10d._get_work_registry_size())

    def begin_call(self) -> None:
        self._aborted = self._has_futures = False

    def wait(self) -> None:
        """Return once the collectives so far have ended on the GPU, or raise if they were aborted."""
        if not self._active or torch.cuda.is_current_stream_capturing():
            return
        # The replay of a graph is not counted, so it may have happened at any time.
        if (traffic := self._traffic()) != self._traffic_at_last_wait or graphs.hold_collectives():
            event = torch.cuda.current_stream().record_event()
            if self._runs_ahead:
                self._next_event = event
            # Not event.synchronize(): an abort needs the driver, in which this thread would then be waiting.
            while not (self._runs_ahead or self._aborted or event.query()):
                time.sleep(0)
            self._traffic_at_last_wait = None if self._may_wait_unseen() else traffic
        if self._aborted:  # an abort ends the wait just as an answer does
            raise RuntimeError(RELEASED)

    def note_step(self) -> None:
        """The step that was last waited for has passed the vote, and will be queued."""
        self._event = self._next_event

    def before_abort(self) -> None:
        """Refuse further steps in this call. Give a queued one time to get its gradients, or note it."""
        self._aborted, self._traffic_at_last_wait = True, None  # new connections count from zero
        event, self._event, self._next_event = self._event, None, None
        deadline = time.monotonic() + _PATIENCE_S
        while event is not None and not event.query() and time.monotonic() < deadline:
            time.sleep(0.005)
        self.breached = event is not None and not event.query()
