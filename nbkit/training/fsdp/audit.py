"""Noticing a forward pass that writes to its weights. It sees copies, so what it writes would be lost."""

import torch

from nbkit._torch.fsdp_units import Weights, unobserved

_LONGEST_GAP = 256


class Audit:
    """Compares the copies with the shards, since a write through ``.data`` leaves no other trace.

    That takes time, so it is done in a model's first passes and then ever more rarely.
    """

    def __init__(self) -> None:
        self._passes = self._due = 0
        self._overwritten: str | None = None

    def begin(self) -> None:
        self._overwritten = None

    def inspect(self, weights: Weights | None) -> None:
        """Look at a unit that has just run."""
        if self._passes >= self._due and weights is not None and weights.is_whole and not self._overwritten:
            with unobserved(), torch.no_grad():
                self._overwritten = weights.first_overwritten()

    def conclude(self) -> None:
        """End a pass. One that raises is not counted, so the next is looked at too."""
        if self._overwritten:
            raise RuntimeError(
                f"{self._overwritten} was written to during a forward pass, or just after one. A sharded "
                "model shows temporary copies then, so the change would be lost. Make it after "
                "optimizer.step() or before wrap_fsdp, or keep that tensor in a buffer."
            )
        if self._passes >= self._due:
            self._due = self._passes + min(self._passes // 2 + 1, _LONGEST_GAP)
        self._passes += 1
