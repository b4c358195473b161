"""Views of a group itself: who its ranks are, and where they are now."""

from collections.abc import Iterator, Mapping, Sequence

from nbkit.display import Block, Cell, Layout, Line, Table, View, rank_label
from nbkit.display.ranks import ranks_by_value
from nbkit.group.controller.state import GroupState, Health
from nbkit.group.hosts.placement import plural
from nbkit.group.owner import Owner
from nbkit.group.protocol.messages import Stack

_MOST_ROWS = 16


def activity(state: GroupState) -> str:
    return "paused" if state.paused else "ready" if state.is_idle else "busy"


def need(health: Health) -> str:
    return "needs recover()" if health.snapshot_index.latest else "needs restart()"


class GroupStatus(Layout):
    """A group's state, and a row for each rank, or in a large group for each host."""

    def __init__(self, name: str, owner: Owner, *, closed: bool) -> None:
        self._name, self._owner, self._closed = name, owner, closed

    def blocks(self) -> Sequence[Block]:
        layout, health = self._owner.layout, (current := self._owner.state()).health
        size, state = len(layout.devices), "closed" if self._closed else activity(current)
        head = Line(
            Cell(f"Group {self._name!r}", "strong"),
            f"{plural(size, 'rank')} over {layout.backend}",
            Cell(state, "muted") if self._closed or health.whole else Cell(need(health), "alert"),
        )
        if self._closed:
            return [head]

        def row(rank: int) -> tuple[str, ...]:
            device, own = layout.devices[rank], "dead" if rank in health.deaths else state
            host = health.hosts[rank] if layout.launched else ""
            if size > _MOST_ROWS:
                return host, device.partition(":")[0], "", own
            return host, device, str(health.pids[rank]) if health.pids else "", own

        rows = ranks_by_value((rank, row(rank)) for rank in range(size))
        listed = sorted(rows.items(), key=lambda row: row[0][3] != "dead" and len(rows) > _MOST_ROWS)
        body: list[list[str | Cell]] = [
            [
                rank_label(ranks).partition(" ")[2],
                *row[:3],
                Cell(row[3], "alert" if row[3] == "dead" else "plain"),
            ]
            for row, ranks in listed[:_MOST_ROWS]
        ]
        more = (
            [Line(Cell(f"and {len(rows) - _MOST_ROWS} more hosts", "muted"))]
            if len(rows) > _MOST_ROWS
            else []
        )
        return [head, Table(["rank", "host", "device", "pid", "state"], body, "><<><"), *more]


class Stacks(View, Mapping[int, str]):
    """Each rank's stack as text. Ranks that are in the same place are shown together."""

    def __init__(self, owner: Owner) -> None:
        answers = owner.ask((health := owner.state().health).living, Stack(), timeout=1.0)
        silent = dict.fromkeys(range(len(owner.layout.devices)), "  no answer: C code may be holding the GIL")
        self._stacks: dict[int, str] = silent | answers | dict.fromkeys(health.deaths, "  dead")

    def text(self) -> str:
        alike = ranks_by_value(self._stacks.items())
        return "\n".join(f"{rank_label(ranks)}:\n{stack}" for stack, ranks in alike.items())

    def __getitem__(self, rank: int) -> str:
        return self._stacks[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._stacks)

    def __len__(self) -> int:
        return len(self._stacks)
