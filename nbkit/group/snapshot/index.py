"""The record of a group's snapshots, and of when the next is due. Their memory is with each rank's parent."""

import math
import secrets
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Literal

from nbkit.display import rank_label
from nbkit.display.ranks import ranks_by_value
from nbkit.errors import GroupError, NoRoomForSnapshot
from nbkit.group.protocol.jobs import Job, Push, TakeSnapshot, is_user_run
from nbkit.group.protocol.messages import Done, Failure, SnapshotPart
from nbkit.group.snapshot import history
from nbkit.group.snapshot.record import Snapshot, SnapshotFacts, SnapshotKey

Interval = float | Literal["auto"] | None

TIMED = "timed"
"""The name of the latest snapshot that ``snapshot_every`` has taken. Those before it add their step."""
LAST_ATTEMPT = "last attempt"
"""The name of the snapshot that is taken before a call's leftovers give way."""
LONGEST_ATTEMPT = "longest attempt"
_TIME_SHARE = 0.015  # a little under the 2% that is promised, to leave room for the checks at each step
_UNSEEN_S = 0.04
"""What parking the ranks and their later garbage collection add to each snapshot, as measured."""
_WARM_UP_S = 0.5
_MOST_SKIPPED = 6
_RETRY_S = 10.0


@dataclass
class SnapshotIndex:
    """A group's snapshots. It outlasts the ranks, and lists a snapshot only once every rank has its part."""

    every: Interval = None
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    """The snapshots by name, oldest first."""
    lost: bool = False
    """Whether there were snapshots, which were lost with a host."""
    due_at: float = math.inf
    taken: int = 0
    headroom: float = math.inf
    """The memory that the fullest host had free at the last snapshot."""
    has_unsaved_steps: bool = False
    left_apart: frozenset[tuple[str, str]] | None = None
    """Set while a fault has left the ranks apart, to the counters and flags that differ."""
    is_lean: bool = False
    """Whether automatic snapshots leave out large data, since they would not fit otherwise."""
    identity: int = field(default_factory=lambda: secrets.randbits(62))
    _parents: dict[SnapshotKey, SnapshotKey | None] = field(default_factory=dict)
    """For each snapshot, the one from which training led to it."""
    _head: SnapshotKey | None = None
    """The one that was last taken or restored."""
    _tip: SnapshotKey | None = None
    """The end of the branch that the head is on."""
    _was_restored: bool = False
    _has_trained: bool = False
    _is_warm: bool = False
    _unnamed: int = 0
    _said: set[tuple[str, ...]] = field(default_factory=set)

    # Which one is meant

    @property
    def latest(self) -> Snapshot | None:
        """The one to recover from: the last taken. Under ``snapshot_every``, a restore counts too."""
        head = None if self.every is None else self.find(self._head)
        return head or next(reversed(list(self.snapshots.values())), None)

    @property
    def default(self) -> Snapshot | None:
        """What a bare ``restore`` means: the user's latest, or else the latest with finite weights."""
        users = (each for each in reversed(list(self.snapshots.values())) if each._facts.is_users)
        candidates = (*self._lineage(self._head), *reversed(list(self.snapshots.values())))
        finite = (each for each in candidates if each._facts.is_finite)
        return next(users, None) or next(finite, None) or self.latest

    @property
    def branch(self) -> list[Snapshot]:
        """The snapshots of the present run, newest first, without those that a rewind has left behind."""
        return list(self._lineage(self._tip or (latest._key if (latest := self.latest) else None)))

    def find(self, key: SnapshotKey | None) -> Snapshot | None:
        return next((each for each in list(self.snapshots.values()) if each._key == key), None)

    def _lineage(self, key: SnapshotKey | None) -> Iterator[Snapshot]:
        while snapshot := self.find(key):
            yield snapshot
            key = self._parents.get(snapshot._key)

    @property
    def numbers(self) -> list[int]:
        """The numbers under which the ranks' parents store the snapshots."""
        return [each._key[1] for each in self.snapshots.values() if each._key[0] == self.identity]

    # When the next one is due

    def begin_ranks(self, now: float) -> None:
        self.has_unsaved_steps = self._has_trained = self._was_restored = self._is_warm = self.is_lean = False
        self.left_apart = None
        self.postpone(now)
        self.due_at = now if self.every == "auto" else self.due_at

    def note_steps(self) -> None:
        self.has_unsaved_steps = self._has_trained = True

    def is_due(self, now: float) -> bool:
        return now >= self.due_at and (self.every != "auto" or self.has_unsaved_steps)

    def is_due_after(self, job: Job, now: float) -> bool:
        """Whether an automatic snapshot should follow a job that has ended well."""
        return self.is_due(now) and self.left_apart is None and (is_user_run(job) or isinstance(job, Push))

    def is_due_before(self, replaced: Set[str]) -> bool:
        """Whether a call that assigns these variables would cost steps that no snapshot has."""
        if not (replaced and self.every == "auto" and self.has_unsaved_steps):
            return False
        return not (self._is_warm and self.latest and replaced.isdisjoint(self.latest._facts.names))

    def postpone(self, now: float, least_s: float = 0.0, *, cost_s: float = 0.0) -> None:
        """Set the next one's time. By default, that is when the run has paid the last one's cost."""
        if self.every == "auto":
            self.due_at = now + max((cost_s + _UNSEEN_S) / _TIME_SHARE, least_s)
        else:
            self.due_at = math.inf if self.every is None else now + max(self.every, least_s)

    def note_cost(self, now: float, cost_s: float) -> None:
        """The ranks' first snapshot also pays for imports, which says nothing of the next."""
        self.postpone(now, cost_s=cost_s if self._is_warm else max(cost_s - _WARM_UP_S, cost_s / 10))
        self._is_warm = True

    # Changes

    def add(self, job: TakeSnapshot, parts: list[SnapshotPart]) -> tuple[Snapshot, list[str]]:
        """List a complete snapshot, and return it with any notes that the user has not yet been given."""
        name = job.name
        while name is None:
            self._unnamed += 1
            name = None if (free := f"snapshot-{self._unnamed}") in self.snapshots else free
        snapshot = _described(name, (self.identity, job.number), parts, self.left_apart)
        head = self.find(self._head)
        follows = (
            head and head.step <= snapshot.step and (self._was_restored or head._facts.run == parts[0].run)
        )
        self._parents[snapshot._key] = self._head if follows else None
        self._make_way(snapshot)
        self.snapshots[name], self._head, self._tip = snapshot, snapshot._key, snapshot._key
        self.lost = self.has_unsaved_steps = self._was_restored = False
        self._said = {each for each in self._said if each[0] != "failure"}  # the next failure is news again
        return snapshot, self._notes(snapshot, parts)

    def _make_way(self, new: Snapshot) -> None:
        """Rename or drop the snapshot whose name a new one takes."""
        if (old := self.snapshots.get(new.name)) is None:
            return
        longest = self.snapshots.get(LONGEST_ATTEMPT)
        if new.name == TIMED and (old.step, old._facts.run) != (new.step, new._facts.run):
            name = f"{TIMED} at step {old.step}"
            while name in self.snapshots:
                name += "'"
        elif new.name == LAST_ATTEMPT and old.step > max(new.step, longest.step if longest else 0):
            name = LONGEST_ATTEMPT  # so that a quick failure cannot displace hours of training
            self._drop(name)
        else:
            return self._drop(new.name)
        renamed = (replace(each, name=name) if each is old else each for each in self.snapshots.values())
        self.snapshots = {each.name: each for each in renamed}

    def note_restored(self, key: SnapshotKey) -> None:
        if (snapshot := self.find(key)) is None:  # it is another group's
            self.left_apart = None
            return self.note_steps()
        self._tip = self._tip if any(each._key == key for each in self.branch) else key
        self._head, self._was_restored, self.has_unsaved_steps = key, True, False
        self.left_apart = snapshot._facts.left_apart

    def delete(self, name: str) -> None:
        if (
            (snapshot := self.snapshots.get(name))
            and snapshot._key == self._head
            and snapshot._facts.is_users
        ):
            self.has_unsaved_steps |= self._has_trained
        self._drop(name)

    def _drop(self, name: str) -> None:
        if snapshot := self.snapshots.pop(name, None):
            key, parent = snapshot._key, self._parents.pop(snapshot._key, None)
            self._parents = {child: parent if own == key else own for child, own in self._parents.items()}
            self._head, self._tip = (parent if each == key else each for each in (self._head, self._tip))

    def thin(self, headroom: float) -> tuple[bool, bool]:
        """Drop automatic snapshots until they fit their number, and their share of a host's free memory.

        Returns whether any was dropped, and whether memory is short.
        """
        others = [each for each in self.snapshots.values() if not _is_timed(each)]

        def held(timed: list[Snapshot]) -> int:
            return max(history.host_bytes(timed, others).values(), default=0)

        timed = [each for each in self.snapshots.values() if _is_timed(each)]
        count, room = len(timed), history.MEMORY_SHARE * (headroom + held(timed))
        while len(timed) > history.MOST_KEPT or held(timed) > room:
            if (snapshot := history.least_needed(timed, {self.latest})) is None:
                break
            timed.remove(snapshot)
            self._drop(snapshot.name)
        return len(timed) < count, held(timed) > room

    def lose(self) -> None:
        self.lost |= bool(self.snapshots)
        self.snapshots, self._parents, self._head, self._tip = {}, {}, None, None

    def inherit(self, earlier: "SnapshotIndex") -> None:
        """List the snapshots of the group that this one replaces."""
        self.snapshots, self._parents = dict(earlier.snapshots), dict(earlier._parents)
        self._head, self._tip, self._unnamed, self.taken = (
            earlier._head,
            earlier._tip,
            earlier._unnamed,
            earlier.taken,
        )

    # Telling the user

    def is_first_mention(self, *topic: str) -> bool:
        """Whether this topic comes up for the first time, so that each note is given once."""
        news = topic not in self._said
        self._said.add(topic)
        return news

    def _notes(self, snapshot: Snapshot, parts: list[SnapshotPart]) -> list[str]:
        """One that nobody has asked for speaks only of what it cannot do for the model in training."""
        notes, is_users = [], snapshot._facts.is_users
        missed = sorted({label for part in parts for label in part.missed})
        if missed and (is_users or self.is_first_mention("missed", *missed)):
            notes.append(
                f"nbkit: snapshots keep only the state of `{'`, `'.join(missed)}`, and cannot build that. "
                "After a death, run group.restart(), build it under the same name, and then restore."
            )
        if not is_users:
            return notes
        if new := [
            f"`{p}` ({why})" for p, why in snapshot.skipped.items() if self.is_first_mention("skipped", p)
        ]:
            more = f", and {len(new) - _MOST_SKIPPED} more in .skipped" if new[_MOST_SKIPPED:] else ""
            notes.append(f"nbkit: snapshots cannot keep {', '.join(new[:_MOST_SKIPPED])}{more}.")
        classes = sorted({name for part in parts for name in part.classes_without_adapter})
        if strangers := [name for name in classes if self.is_first_mention("adapter", name)]:
            notes.append(
                f"nbkit has no adapter for {' or '.join(strangers)}, so a restored one may not work."
            )
        return notes


def _is_timed(snapshot: Snapshot) -> bool:
    return not snapshot._facts.is_users and snapshot.name.startswith(TIMED)


def _described(
    name: str, key: SnapshotKey, parts: list[SnapshotPart], left_apart: frozenset[tuple[str, str]] | None
) -> Snapshot:
    skips = ranks_by_value((rank, item) for rank, part in enumerate(parts) for item in part.skipped.items())
    skipped = {
        path: reason if len(ranks) == len(parts) else f"{reason}, on {rank_label(ranks)}"
        for (path, reason), ranks in skips.items()
    }
    facts = SnapshotFacts(
        name not in (TIMED, LAST_ATTEMPT),
        {file: size for part in parts for file, size in part.files.items()},
        parts[0].run,
        all(part.is_finite for part in parts),
        any(part.is_split for part in parts),
        [part.device for part in parts],
        frozenset(name for part in parts for name in part.names),
        max((part.loaders for part in parts), key=len),
        left_apart,
    )
    step = max(part.step for part in parts) or max(part.items for part in parts)
    return Snapshot(name, sum(facts.files.values()), skipped, step, key, facts)


class PendingSnapshot:
    """One snapshot that is being taken. The ranks have stood still for it ``since`` then."""

    def __init__(self, index: SnapshotIndex, name: str | None, since: float, *, is_automatic: bool) -> None:
        index.taken += 1
        self.job = TakeSnapshot(name, index.taken, is_automatic, is_automatic and index.is_lean)
        self.since, self.called_off, self.keeps_spare = since, False, False
        self._index = index

    def makes_room(self, dones: Mapping[int, Done]) -> bool:
        """If it did not fit, drop the history, or else leave out more. Returns whether to try again."""
        if not _lacks_room(dones):
            return False
        if self._index.thin(headroom=0)[0]:
            return True
        if not self.job.is_automatic or self._index.is_lean:
            return False
        self._index.is_lean = True
        return True

    def conclude(
        self, dones: Mapping[int, Done], size: int, now: float
    ) -> tuple[Snapshot | GroupError, list[str]]:
        """Return the snapshot, or the error that says why there is none, and notes for the user."""
        index, reason = self._index, _reason(dones)
        parts = [done.value for _, done in sorted(dones.items()) if not done.failure]
        if lost := [label for part in parts for label, has_state in part.missed.items() if not has_state]:
            reason = f"Neither `{lost[0]}` nor its state can be saved. Try its state_dict() on the ranks."
        elif len(parts) == size and not self.called_off:
            if self.job.is_automatic:
                index.note_cost(now, now - self.since)
            added, index.headroom = index.add(self.job, parts), min(part.headroom for part in parts)
            self.keeps_spare = not index.thin(index.headroom)[1]
            return added
        latest = index.latest
        kept = f" The latest is still {latest.name!r}, of step {latest.step}." if latest else ""
        if lacks_room := _lacks_room(dones):
            reason += (
                " Free some with `del group.snapshots[name]`, delete large variables, or use save_checkpoint."
            )
        kind = NoRoomForSnapshot if lacks_room else GroupError
        error = kind(f"No snapshot was taken. {reason or 'It was cut short.'}{kept}")
        if not (self.job.is_automatic and reason):
            return error, []
        index.postpone(now, _RETRY_S, cost_s=now - self.since)
        state = f"is unprotected after step {latest.step}" if latest else "is unprotected"
        note = f"nbkit: the run {state}, as no snapshot could be taken. {reason}"
        return error, [note] if index.is_first_mention("failure", reason[:8]) else []


def _cause(dones: Mapping[int, Done]) -> Failure | None:
    return next(
        (done.failure for done in dones.values() if done.failure and not done.failure.interrupted), None
    )


def _lacks_room(dones: Mapping[int, Done]) -> bool:
    return bool((cause := _cause(dones)) and isinstance(cause.exception(), NoRoomForSnapshot))


def _reason(dones: Mapping[int, Done]) -> str:
    if (cause := _cause(dones)) is None:
        return ""
    return str(cause.exception()) if _lacks_room(dones) else cause.summary
