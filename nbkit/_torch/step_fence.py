"""Keeping an optimizer step from running on the output of an aborted collective.

The host runs ahead of NCCL. If a peer fails, a step that is already queued behind the unanswered collective
applies half-reduced gradients as soon as that is aborted. So a step is not queued until they have arrived.
"""

import time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

RELEASED = "nbkit released this rank from waiting for the others"
_PATIENCE_S = 0.7


class StepFence:
    """A hook before every optimizer's step, ``active`` only with several NCCL ranks."""

    def __init__(self) -> None:
        self.active = False
        self.runs_ahead = False
        """The user's choice of speed: steps are queued at once, and a spoiled one is only reported."""
        self.breached = False
        self._aborted = False
        self._event: Any = None
        register_optimizer_step_pre_hook(self._before_step)

    def begin_call(self) -> None:
        self._aborted = False

    def _before_step(self, *_: Any) -> None:
        if not self.active or torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            return
        event = torch.cuda.current_stream().record_event()
        if self.runs_ahead:
            self._event = event
        # Not event.synchronize(): an abort needs the driver, in which this thread would then be waiting.
        while not (self.runs_ahead or self._aborted or event.query()):
            time.sleep(0)
        if self._aborted:  # an abort ends the wait just as an answer does
            raise RuntimeError(RELEASED)

    def before_abort(self) -> None:
        """Refuse further steps in this call. Give a queued one time to get its gradients, or note it."""
        self._aborted = True
        event, self._event = self._event, None
        deadline = time.monotonic() + _PATIENCE_S
        while event is not None and not event.query() and time.monotonic() < deadline:
            time.sleep(0.005)
        self.breached = event is not None and not event.query()
