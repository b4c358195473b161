"""``python -m nbkit list``: what each daemon says of its group, and the table of them."""

from collections.abc import Sequence
from typing import Any

import psutil
import torch

from nbkit.display import Block, Cell, Layout, Line, Table, format_bytes, format_duration
from nbkit.errors import GroupError
from nbkit.group.codec.pickler import ValuePickler
from nbkit.group.daemon.records import GroupRecord, records
from nbkit.group.owner import Owner
from nbkit.group.protocol.messages import Probe
from nbkit.group.protocol.payload import Payload
from nbkit.group.snapshot.history import host_bytes
from nbkit.group.status import activity, need


def row(owner: Owner | None, kernel: int | None, seconds_left: float) -> dict[str, Any]:
    """A group's row of the table. It holds only JSON types, so another version of nbkit can read it."""
    if owner is None:
        return {"state": "starting", "kernel": kernel}
    health = (state := owner.state()).health
    answers = owner.ask(health.living, Probe(ValuePickler().pack((_memory, ()))), timeout=1.0)
    used = [each.load() for each in answers.values() if isinstance(each, Payload)]
    known = len(used) == len(health.living)
    snapshots = sum(host_bytes(list(health.snapshot_index.snapshots.values())).values())
    return {
        "state": activity(state) if health.whole else need(health),
        "kernel": kernel,
        "ranks": len(health.hosts),
        "host": sum(host for host, _ in used) + snapshots if known else None,
        "gpu": sum(gpu for _, gpu in used) if known else None,
        "ends": seconds_left if not kernel and (state.is_idle or state.paused) else None,
    }


def _memory() -> tuple[int, int]:
    gpu = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
    return psutil.Process().memory_info().rss, gpu


class GroupListing(Layout):
    """This user's lingering groups on this host."""

    def __init__(self) -> None:
        self._rows = [(record.name, _row_of(record)) for record in records()]

    def blocks(self) -> Sequence[Block]:
        if not self._rows:
            return [Line(Cell("No group lingers. Those that are started with linger= are listed.", "muted"))]
        body: list[list[str | Cell]] = [
            [
                name,
                said["state"],
                str(said.get("ranks", "")),
                *("?" if said.get(key) is None else format_bytes(said[key]) for key in ("host", "gpu")),
                f"process {said['kernel']}" if said.get("kernel") else "no",
                "" if said.get("ends") is None else format_duration(said["ends"]),
            ]
            for name, said in self._rows
        ]
        return [
            Table(
                ["group", "state", "ranks", "host memory", "GPU memory", "attached", "ends in"],
                body,
                "<<>>><>",
            )
        ]


def _row_of(record: GroupRecord) -> dict[str, Any]:
    try:
        connection, said = record.call("row")
    except GroupError:
        return {"state": "no answer"}
    connection.close()
    return said
