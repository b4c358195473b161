"""``Group.snapshots``, and what the kernel does to restore one, to save one, or to hand them on."""

import contextlib
import os
import secrets
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence

from nbkit.display import Block, Cell, Layout, Line, Table, format_bytes
from nbkit.errors import GroupError
from nbkit.group.controller import events
from nbkit.group.owner import Owner
from nbkit.group.protocol import jobs
from nbkit.group.protocol.image import Image
from nbkit.group.snapshot import history
from nbkit.group.snapshot.index import SnapshotIndex
from nbkit.group.snapshot.record import Snapshot
from nbkit.monitor.metrics.steering import Branch

owners: "weakref.WeakSet[Owner]" = weakref.WeakSet()
"""Those of this process's open groups. Any of them may have the snapshot that the user holds."""


class Snapshots(Layout, Mapping[str, Snapshot]):
    """A group's snapshots by name, oldest first. ``del`` frees one."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Snapshot:
        if name not in (snapshots := self._all()):
            raise KeyError(f"There is no snapshot called {name!r}. The snapshots are {list(snapshots)}.")
        return snapshots[name]

    def __delitem__(self, name: str) -> None:
        self._owner.handle(events.DeleteSnapshot(self[name].name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def blocks(self) -> Sequence[Block]:
        if not (snapshots := list(self._all().values())):
            return [Line(Cell("No snapshots yet: take one with group.snapshot().", "muted"))]
        rows: list[list[str | Cell]] = [
            [
                each.name,
                f"{each.step:,}",
                format_bytes(each.nbytes),
                "finite" if each._facts.is_finite else "NaN or inf",
                ", ".join(each.skipped),
            ]
            for each in snapshots
        ]
        total = format_bytes(sum(history.host_bytes(snapshots).values()))
        table = Table(["snapshot", "step", "host memory", "weights", "not kept"], rows, "<>><<")
        return [table, Line(Cell(f"Together they hold {total}.", "muted"))]

    @property
    def _index(self) -> SnapshotIndex:
        return self._owner.state().health.snapshot_index

    def _all(self) -> dict[str, Snapshot]:
        return dict(self._index.snapshots)

    def _latest(self) -> Snapshot:
        if latest := self._index.latest:
            return latest
        why = (
            "The snapshots ended with a host that was lost." if self._index.lost else "There is no snapshot."
        )
        raise GroupError(
            f"{why} Nothing was changed. They are taken during training, and by group.snapshot(). "
            "For fresh ranks without one, run group.restart()."
        )

    def _chosen(self, snapshot: Snapshot | str | None, step: int | None) -> Snapshot:
        """The snapshot that the arguments of ``restore`` mean."""
        if step is not None:
            return self._at_step(snapshot, step)
        if snapshot is None:
            return self._index.default or self._latest()
        if isinstance(snapshot, str):
            return self[snapshot]
        if not isinstance(snapshot, Snapshot):
            advice = (
                f"For a step, write step={snapshot}." if type(snapshot) is int else "Pass one, or its name."
            )
            raise TypeError(f"{snapshot!r:.80} is not a snapshot. {advice}")
        if not any(_index_of(each).find(snapshot._key) for each in list(owners)):
            raise GroupError(
                f"{snapshot!r} was deleted or replaced, or its group closed. There are {list(self)}."
            )
        return snapshot

    def _at_step(self, snapshot: object, step: int) -> Snapshot:
        if snapshot is not None or isinstance(step, bool) or not hasattr(step, "__index__"):
            raise TypeError(
                f"Pass a snapshot or a whole number as step=, and not {snapshot!r} with {step!r:.80}."
            )
        branch = self._index.branch or [self._latest()]
        if found := next((each for each in branch if each.step <= step), None):
            return found
        raise GroupError(
            f"This run has no snapshot at or before step {step}, so nothing was changed. It has some of "
            f"the steps {sorted({each.step for each in branch})}. group.snapshots lists other runs' too."
        )

    @contextlib.contextmanager
    def _sources(self, snapshot: Snapshot, job: jobs.Restore) -> Iterator[None]:
        """Give a job what the ranks need of a snapshot that they, or their forerunners, did not take."""
        if snapshot._key[0] == self._index.identity:
            yield
            return
        layout, job.images = self._owner.layout, images_of(snapshot)
        if not needs_resharding(snapshot, layout.devices):
            yield
            return
        from nbkit.group.snapshot.export import write_checkpoint

        # Under a launcher, the working directory is the one that other hosts are known to see.
        with tempfile.TemporaryDirectory(prefix=".nbkit-", dir="." if layout.launched else None) as folder:
            job.checkpoint = os.path.abspath(os.path.join(folder, "snapshot"))
            write_checkpoint(job.checkpoint, list(job.images))
            job.images = job.images[:1]
            yield


def branch_from(snapshot: Snapshot, call: str, name: str | None = None) -> Branch:
    """A new branch that begins at a snapshot. ``call`` is the code that its mark on the curves shows."""
    return Branch(secrets.token_hex(8), name, f"{call}  # back to step {snapshot.step:,}")


def needs_resharding(snapshot: Snapshot, devices: list[str]) -> bool:
    """Whether ranks on these devices can take only a snapshot's state, and cannot build its objects."""
    saved = snapshot._facts.devices
    is_placed_alike = all(each == saved[rank % len(saved)] for rank, each in enumerate(devices))
    return not is_placed_alike or (len(saved) != len(devices) and snapshot._facts.is_split)


def _index_of(owner: Owner) -> SnapshotIndex:
    return owner.state().health.snapshot_index


def images_of(snapshot: Snapshot) -> list[Image]:
    """All ranks' parts of a snapshot, from whichever group has it."""
    for owner in list(owners):
        if _index_of(owner).find(snapshot._key):
            return owner.export(snapshot._key)
    raise GroupError(f"{snapshot!r} was deleted or replaced, or its group was closed.")


def _save(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    from nbkit.group.snapshot.export import write_checkpoint

    if left := write_checkpoint(path, images_of(snapshot)):
        why = "since not all ranks had it, or its state is of no kind that a checkpoint holds"
        print(f"nbkit: left out of {path}, {why}: `{'`, `'.join(left)}`.", file=sys.stderr)


Snapshot._saver = _save
