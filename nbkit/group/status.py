"""Views of a group itself: who its ranks are, and where they are now."""

from collections.abc import Iterator, Mapping, Sequence

from nbkit.display import Block, Cell, Layout, Line, Table, View, rank_label
from nbkit.group.controller.driver import Crew
from nbkit.group.hosts.placement import plural
from nbkit.group.worker.loop import Status

_MOST_ROWS = 16


class GroupStatus(Layout):
    def __init__(self, name: str, crew: Crew, *, busy: bool, closed: bool) -> None:
        self._name, self._crew, self._closed = name, crew, closed
        self._state = "closed" if closed else "busy" if busy else "ready"

    def blocks(self) -> Sequence[Block]:
        crew = self._crew
        harmed = not self._closed and bool(crew.deaths or crew.broken)
        head = Line(
            Cell(f"Group {self._name!r}", "strong"),
            f"{plural(crew.size, 'rank')} over {crew.backend}",
            Cell("needs restart()", "alert") if harmed else Cell(self._state, "muted"),
        )
        if self._closed:
            return [head]
        rows: dict[tuple[str, ...], list[int]] = {}
        for rank, link in enumerate(crew.links):
            state = "dead" if rank in crew.deaths else self._state
            host = "" if crew.local else link.host
            if crew.size <= _MOST_ROWS:
                rows[host, link.device, str(crew.pids[rank]) if crew.pids else "", state] = [rank]
            else:
                rows.setdefault((host, link.device.partition(":")[0], "", state), []).append(rank)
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

    def __init__(self, stacks: dict[int, str]) -> None:
        self._stacks = stacks

    @classmethod
    def of(cls, crew: Crew) -> "Stacks":
        answers = crew.ask(crew.living, "status", timeout=1.0)
        stacks = {}
        for rank in range(crew.size):
            if isinstance(status := answers.get(rank), Status):
                stacks[rank] = status.stack if status.working and status.stack else "  idle"
            else:
                stacks[rank] = (
                    "  dead" if rank in crew.deaths else "  no answer: C code may be holding the GIL"
                )
        return cls(stacks)

    def text(self) -> str:
        alike: dict[str, list[int]] = {}
        for rank, stack in self._stacks.items():
            alike.setdefault(stack, []).append(rank)
        return "\n".join(f"{rank_label(ranks)}:\n{stack}" for stack, ranks in alike.items())

    def __getitem__(self, rank: int) -> str:
        return self._stacks[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._stacks)

    def __len__(self) -> int:
        return len(self._stacks)
