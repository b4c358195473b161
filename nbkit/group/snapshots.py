"""``Group.snapshots``."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from nbkit.display import Block, Cell, Layout, Line, Table, format_bytes
from nbkit.errors import GroupError
from nbkit.group.controller import events
from nbkit.group.controller.driver import Driver
from nbkit.group.controller.shelf import Snapshot


class Snapshots(Layout, Mapping[str, Snapshot]):
    """A group's snapshots by name, oldest first. ``del`` frees one."""

    def __init__(self, driver: Callable[[], Driver]) -> None:
        self._driver = driver

    def __getitem__(self, name: str) -> Snapshot:
        if name not in (snapshots := self._all()):
            raise KeyError(f"There is no snapshot called {name!r}. The snapshots are {list(snapshots)}.")
        return snapshots[name]

    def __delitem__(self, name: str) -> None:
        self._driver().handle(events.Forget(self[name].name))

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
        return dict(self._driver().health.shelf.snapshots)

    def _chosen(self, snapshot: Snapshot | str | None) -> Snapshot:
        """By default the latest."""
        shelf = self._driver().health.shelf
        if snapshot is None:
            if latest := shelf.latest:
                return latest
            why = "The snapshots ended with a host that was lost." if shelf.lost else "There is no snapshot."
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
        if snapshot not in shelf.snapshots.values():
            raise GroupError(
                f"{snapshot!r} was deleted or replaced, or is another group's. There are {list(self)}."
            )
        return snapshot
