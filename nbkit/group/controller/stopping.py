"""Stopping a call's ranks, from the gentlest means to the roughest."""

import math
from collections.abc import Set

from nbkit.group.controller.events import Send
from nbkit.group.controller.lookout import ANSWER_S
from nbkit.group.controller.state import Attempt
from nbkit.group.protocol.messages import HoldSteps, Interrupt, Release, StopAfter

ALIGN_S = 0.5  # for training loops to reach the same optimizer step
RELEASE_S = 0.15  # after the interrupt, before connections are broken


class Stop:
    """Bring all to one optimizer step if ``align``, then interrupt them, then break their connections."""

    def __init__(self, call: int, attempt: Attempt, now: float, *, align: bool) -> None:
        self.steps: dict[int, int] = {}
        """What each rank has replied to ``HoldSteps``."""
        self.interrupted = self.released = False
        self._call, self._attempt, self._began = call, attempt, now
        self._must_hold, self._holding = align, False
        self._interrupt_at, self._release_at = math.inf if align else now, math.inf

    def advance(self, pending: Set[int], now: float) -> list[Send]:
        sends, ranks = [], sorted(pending)
        if self._must_hold:
            self._must_hold, self._holding = False, True
            sends.append(Send(ranks, HoldSteps(self._call)))
        if self._holding and (pending <= self.steps.keys() or now >= self._began + ANSWER_S):
            most = max([0, *self.steps.values(), *(done.steps for done in self._attempt.outcomes.values())])
            self._holding, self._interrupt_at = False, self._began + (ALIGN_S if most else 0)
            sends.append(Send(ranks, StopAfter(self._call, most)))
        if not self.interrupted and now >= self._interrupt_at:
            self.interrupted, self._release_at = True, now + (0 if self._attempt.verdict else RELEASE_S)
            sends.append(Send(ranks, Interrupt(self._call)))
        if not self.released and now >= self._release_at:
            self.released = True
            sends.append(Send(self._attempt.health.living, Release(self._call)))
        return sends
