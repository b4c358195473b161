"""The record of a group's snapshots. Their memory is with each rank's parent process."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nbkit.display import format_bytes, rank_label
from nbkit.display.ranks import ranks_by_value
from nbkit.errors import GroupError
from nbkit.group.protocol.jobs import Job, Push, Restore, TakeSnapshot, is_user_run
from nbkit.group.protocol.messages import Done, SnapshotPart

TIMED = "timed"
"""The name of the snapshot that ``snapshot_every`` takes."""
ORPHANED = "timed, before the restart"
LAST_ATTEMPT = "last attempt"
"""The name of the snapshot that is taken before a call's leftovers give way."""
LONGEST_ATTEMPT = "longest attempt"
_MOST_SKIPPED = 6
_RETRY_S = 10.0


@dataclass(frozen=True, repr=False)
class Snapshot:
    """Every rank's variables and random states at one moment. ``Group.snapshot`` makes one."""

    name: str
    nbytes: int
    """The host memory that it takes, over all ranks."""
    skipped: Mapping[str, str] = field(compare=False)
    """What could not be kept, by its name or path, with the reason."""
    step: int
    """The most steps that one of its optimizers had taken, or without any, the items of its loop."""
    _key: tuple[int, int]

    def __repr__(self) -> str:
        skipped = f", without {', '.join(self.skipped)}" if self.skipped else ""
        return f"<Snapshot {self.name!r} at step {self.step}, {format_bytes(self.nbytes)}{skipped}>"

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass
class SnapshotIndex:
    """A group's snapshots. It outlasts the ranks, and lists a snapshot only once every rank has its part."""

    every: float | None = None
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    """The snapshots by name, oldest first."""
    lost: bool = False
    """Whether there were snapshots, which were lost with a host."""
    due_at: float = math.inf
    taken: int = 0
    is_orphaned: bool = False
    """Whether the ranks have restarted, and have not restored a snapshot since."""
    _unnamed: int = 0
    _said: set[tuple[str, ...]] = field(default_factory=set)
    _identity: int = field(default_factory=lambda: secrets.randbits(62))

    @property
    def latest(self) -> Snapshot | None:
        """The newest snapshot. Nobody asked for an attempt's, so that counts only if there is no other."""
        newest_first = reversed(list(self.snapshots.values()))
        return min(newest_first, key=lambda each: each.name in (LAST_ATTEMPT, LONGEST_ATTEMPT), default=None)

    @property
    def numbers(self) -> list[int]:
        """The numbers under which the ranks' parents store the snapshots."""
        return [snapshot._key[1] for snapshot in self.snapshots.values()]

    def lose(self) -> None:
        self.lost |= bool(self.snapshots)
        self.snapshots = {}

    def is_due_after(self, job: Job, now: float) -> bool:
        """Whether a timed snapshot should follow a job that has ended well."""
        if isinstance(job, Restore):  # or recover() would return to the state that was just abandoned
            self.is_orphaned = False
            return self.every is not None and not (self.latest and self.latest._key[1] == job.number)
        return now >= self.due_at and (is_user_run(job) or isinstance(job, Push))

    def postpone(self, now: float, least_s: float = 0.0) -> None:
        self.due_at = math.inf if self.every is None else now + max(self.every, least_s)

    def add(
        self, name: str | None, parts: Mapping[int, SnapshotPart], size: int
    ) -> tuple[Snapshot, list[str]]:
        """List a complete snapshot, and return it with any notes that the user has not yet been given."""
        while name is None:
            self._unnamed += 1
            name = None if (free := f"snapshot-{self._unnamed}") in self.snapshots else free
        skips = ranks_by_value((rank, item) for rank, part in parts.items() for item in part.skipped.items())
        skipped = {
            path: reason if len(ranks) == size else f"{reason}, on {rank_label(ranks)}"
            for (path, reason), ranks in skips.items()
        }
        step = max(part.step for part in parts.values()) or max(part.items for part in parts.values())
        nbytes = sum(part.nbytes for part in parts.values())
        spared = self._spare_orphan() if name == TIMED else []
        if name == LAST_ATTEMPT:
            self._spare_longer_attempt(step)
        self.snapshots.pop(name, None)
        self.snapshots[name] = Snapshot(name, nbytes, skipped, step, (self._identity, self.taken))
        self.lost = False
        self._said = {each for each in self._said if each[0] != "failure"}  # the next failure is news again
        if name == LAST_ATTEMPT:
            return self.snapshots[name], []
        return self.snapshots[name], spared + self._notes(skipped, list(parts.values()), timed=name == TIMED)

    def _spare_orphan(self) -> list[str]:
        """Rename the last ranks' timed snapshot, so that the new ranks do not replace it.

        A restart where ``recover`` was meant must not cost the only copy of a model.
        """
        is_orphaned, self.is_orphaned = self.is_orphaned, False
        if not (is_orphaned and (old := self.snapshots.get(TIMED)) and old.step):
            return []
        self.snapshots.pop(ORPHANED, None)
        self.snapshots[ORPHANED] = replace(old, name=ORPHANED)
        return [f"nbkit: the last ranks' snapshot of step {old.step} is kept, as {ORPHANED!r}."]

    def _spare_longer_attempt(self, step: int) -> None:
        """Keep the attempt that came furthest, so that a quick failure cannot displace hours of training."""
        last, longest = self.snapshots.get(LAST_ATTEMPT), self.snapshots.get(LONGEST_ATTEMPT)
        if last and last.step > max(step, longest.step if longest else 0):
            self.snapshots[LONGEST_ATTEMPT] = replace(last, name=LONGEST_ATTEMPT)

    def is_first_mention(self, *topic: str) -> bool:
        """Whether this topic comes up for the first time, so that each note is given once."""
        news = topic not in self._said
        self._said.add(topic)
        return news

    def _notes(self, skipped: Mapping[str, str], parts: list[SnapshotPart], *, timed: bool) -> list[str]:
        notes = []
        if new := [
            f"`{path}` ({reason})"
            for path, reason in skipped.items()
            if self.is_first_mention("skipped", path)
        ]:
            more = f", and {len(new) - _MOST_SKIPPED} more in .skipped" if new[_MOST_SKIPPED:] else ""
            notes.append(f"nbkit: snapshots cannot keep {', '.join(new[:_MOST_SKIPPED])}{more}.")
        if strangers := sorted(
            {
                name
                for part in parts
                for name in part.classes_without_adapter
                if self.is_first_mention("adapter", name)
            }
        ):
            notes.append(
                f"nbkit has no adapter for {' or '.join(strangers)}, so a restored one may not work."
            )
        if (
            timed
            and any(part.has_unreachable_model for part in parts)
            and self.is_first_mention("unreachable")
        ):
            notes.append(
                "nbkit: timed snapshots cannot see the model that is being trained, as no variable or "
                "local on the ranks leads to it. Keep it and its optimizer in variables, not in a module."
            )
        return notes


class PendingSnapshot:
    """One snapshot that is being taken."""

    def __init__(self, snapshot_index: SnapshotIndex, name: str | None) -> None:
        snapshot_index.taken += 1
        self.job = TakeSnapshot(name, snapshot_index.taken)
        self.called_off = False
        self._snapshot_index = snapshot_index

    def conclude(
        self, dones: Mapping[int, Done], size: int, now: float
    ) -> tuple[Snapshot | GroupError, list[str]]:
        """Return the snapshot, or the error that says why there is none, and notes for the user."""
        snapshot_index, timed = self._snapshot_index, self.job.name == TIMED
        parts = {rank: done.value for rank, done in dones.items() if not done.failure}
        if len(parts) == size and not self.called_off:
            if timed:
                snapshot_index.postpone(now)
            return snapshot_index.add(self.job.name, parts, size)
        causes = [done.failure for done in dones.values() if done.failure and not done.failure.interrupted]
        reason = causes[0].summary.removeprefix("MemoryError: ") if causes else "It was cut short."
        kept = (
            f" The latest is still {snapshot_index.latest.name!r}, of step {snapshot_index.latest.step}."
            if snapshot_index.latest
            else ""
        )
        error = GroupError(f"No snapshot was taken. {reason}{kept}")
        if not (timed and causes):
            return error, []
        snapshot_index.postpone(now, _RETRY_S)
        return error, [f"nbkit: {error}"] if snapshot_index.is_first_mention("failure", reason[:8]) else []
