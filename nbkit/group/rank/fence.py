"""Knowing whether an optimizer step was still queued on the GPU when its collectives were aborted.

The host runs ahead of NCCL. If a collective is aborted, a step queued behind it applies half-reduced
gradients, and nothing on the host would notice.
"""

import time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

_PATIENCE_S = 0.7


class StepFence:
    def __init__(self) -> None:
        self._event: Any = None
        self.breached = False

    def watch(self) -> None:
        register_optimizer_step_pre_hook(self._mark)

    def _mark(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not torch.cuda.is_current_stream_capturing():
            self._event = torch.cuda.current_stream().record_event()

    def before_abort(self) -> None:
        """Give the gradients of the last step time to arrive, and note it if they do not."""
        event, self._event = self._event, None
        deadline = time.monotonic() + _PATIENCE_S
        while event is not None and not event.query() and time.monotonic() < deadline:
            time.sleep(0.005)
        self.breached = event is not None and not event.query()
