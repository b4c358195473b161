"""Asking running ranks where they are, now and then, to tell a slow call from a stuck one."""

import math
from collections.abc import Set

from nbkit.display import rank_label
from nbkit.display.ranks import joined
from nbkit.group.controller.diagnosis import Scene
from nbkit.group.protocol.ledger import Status

ANSWER_S = 0.25
SLOW_NOTE_S = 5.0


class Lookout:
    """The looks of one call. A look is open from its questions until all have answered, or time is up."""

    def __init__(self, now: float) -> None:
        self.due = now + 0.3
        self.heard: set[int] = set()
        """Ranks that wrote since the last look. A flood of output can hold up their answers."""
        self._answers: dict[int, Status | None] = {}
        self._closes = math.inf
        self._earlier: Scene | None = None
        self._stalled_since = now

    @property
    def is_open(self) -> bool:
        return self._closes < math.inf

    def open(self, now: float) -> None:
        self._answers, self._closes, self.due = {}, now + ANSWER_S, math.inf

    def hear(self, rank: int, status: Status | None) -> None:
        self._answers[rank] = status

    def close(self, pending: Set[int], now: float) -> dict[int, Status] | None:
        """What the ranks still running have said, if a look is ready to close."""
        if not self.is_open or (now < self._closes and not pending <= self._answers.keys()):
            return None
        self._closes = math.inf
        return {rank: status for rank, status in self._answers.items() if status and rank in pending}

    def judge(self, scene: Scene, pending: Set[int], now: float, *, hurry: bool) -> tuple[str | None, str]:
        """Why the call can never end, if that is certain, and a note on who waits if it is only slow."""
        earlier, self._earlier = self._earlier, scene
        verdict = scene.verdict(earlier)
        if verdict and earlier and earlier.verdict(scene):  # answers are not simultaneous: it must hold twice
            return verdict, ""
        self.due = now + (0.05 if verdict or hurry else 0.6)
        before = {rank: status.ledger for rank, status in earlier.running.items()} if earlier else {}
        silent, self.heard = pending - scene.running.keys() - self.heard, set()
        moved = any(before.get(rank) != scene.running[rank].ledger for rank in scene.waiting)
        if moved or not (scene.waiting or silent):
            self._stalled_since = now
        if now - self._stalled_since < SLOW_NOTE_S:
            return None, ""
        said = {
            rank: scene.describe(rank)
            + (f" for {rank_label(scene.waiting[rank])}" if rank in scene.waiting else "")
            for rank in scene.running
        } | dict.fromkeys(silent, "give{s} no answer, as when C code holds the GIL")
        return None, f"For {now - self._stalled_since:.0f} s: {joined(said)}."
