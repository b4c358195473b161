"""``Group.snapshots``."""

from collections.abc import Iterator, Mapping, Sequence

from nbkit.display import Block, Cell, Layout, Line, Table, format_bytes
from nbkit.errors import GroupError
from nbkit.group.controller import events
from nbkit.group.owner import Owner
from nbkit.group.snapshot.index import Snapshot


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
        if not (snapshots := self._all()):
            return [Line(Cell("No snapshots yet: take one with group.snapshot().", "muted"))]
        rows: list[list[str | Cell]] = [
            [each.name, f"{each.step:,}", format_bytes(each.nbytes), ", ".join(each.skipped)]
            for each in snapshots.values()
        ]
        return [Table(["snapshot", "step", "host memory", "not kept"], rows, "<>><")]

    def _all(self) -> dict[str, Snapshot]:
        return dict(self._owner.state().health.snapshot_index.snapshots)

    def _chosen(self, snapshot: Snapshot | str | None) -> Snapshot:
        """The snapshot that an argument of ``restore`` means, which by default is the latest."""
        snapshot_index = self._owner.state().health.snapshot_index
        if snapshot is None:
            if latest := snapshot_index.latest:
                return latest
            why = (
                "The snapshots ended with a host that was lost."
                if snapshot_index.lost
                else "There is no snapshot."
            )
            raise GroupError(
                f"{why} Nothing was changed. Take them with group.snapshot() or start(snapshot_every=). "
                "For fresh ranks without one, run group.restart()."
            )
        if isinstance(snapshot, str):
            return self[snapshot]
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                f"{snapshot!r:.80} is not a snapshot. Pass one, its name, or nothing for the latest."
            )
        if snapshot not in snapshot_index.snapshots.values():
            raise GroupError(
                f"{snapshot!r} was deleted or replaced, or is another group's. There are {list(self)}."
            )
        return snapshot
