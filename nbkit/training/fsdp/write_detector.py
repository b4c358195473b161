"""Detecting a forward pass that writes to its weights. It writes to copies, so the change would be lost."""

from collections import deque

import torch

from nbkit._torch.autograd import unseen
from nbkit._torch.fsdp_units import UnitWeights
from nbkit.tensors.readback import Readback

_LONGEST_GAP = 256


class WriteDetector:
    """Compares the whole weights with the shards, since a write through ``.data`` leaves no other trace.

    Comparing takes time, so it is done in a model's first passes and then ever more rarely. The host does not
    wait for a GPU's answer, so on a GPU a write is reported at the end of a later pass.
    """

    def __init__(self) -> None:
        self._forward_count = self._due = 0
        self._overwritten: list[tuple[str, torch.Tensor]] = []
        self._awaited: deque[tuple[tuple[str, ...], Readback]] = deque()

    def begin(self) -> None:
        self._overwritten = []

    def inspect(self, weights: UnitWeights | None) -> None:
        """Start comparing the weights of a unit that has just run, if this pass is due for a check."""
        if self._forward_count >= self._due and weights is not None and weights.is_whole:
            with unseen(), torch.no_grad():
                self._overwritten += weights.overwritten()

    def end(self) -> None:
        """End a pass, and raise if a write was found. The pass after such an error is checked too."""
        if self._overwritten:
            names, flags = zip(*self._overwritten, strict=True)
            with unseen():
                self._awaited.append((names, Readback(flags)))
            self._overwritten = []
        while self._awaited and self._awaited[0][1].ready():
            names, answer = self._awaited.popleft()
            if 1 in (written := answer.result()):
                self._awaited.clear()
                self._due = self._forward_count
                raise RuntimeError(
                    f"{names[written.index(1)]} was written to during a forward pass, or just after one. A "
                    "sharded model shows temporary copies then, so the change would be lost. Make it after "
                    "optimizer.step() or before wrap_fsdp, or keep that tensor in a buffer."
                )
        if self._forward_count >= self._due:
            self._due = self._forward_count + min(self._forward_count // 2 + 1, _LONGEST_GAP)
        self._forward_count += 1
