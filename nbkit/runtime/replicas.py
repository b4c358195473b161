"""Checking that ranks still agree on the weights that they should share."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from nbkit.display import Block, Cell, Layout, Line, Table, rank_label
from nbkit.display.ranks import ranks_by_value
from nbkit.distributed import all_gather
from nbkit.parallel import clean_name, readable, reshard
from nbkit.tensors.checksum import fingerprint
from nbkit.tensors.shards import shard_groups

_MAX_ROWS = 20


class ReplicaReport(Layout):
    """What ``check_replicas`` returns. ``drifted`` gives, by name, the ranks that hold each version."""

    def __init__(self, compared: int, drifted: dict[str, list[list[int]]]) -> None:
        self.compared, self.drifted, self.ok = compared, drifted, not drifted

    def __bool__(self) -> bool:
        return self.ok

    def blocks(self) -> Sequence[Block]:
        if not self.compared:
            return [
                Line(Cell("Nothing to compare", "strong"), "no two ranks hold the same part of a tensor.")
            ]
        if self.ok:
            return [
                Line(Cell("In step", "strong"), f"ranks agree bit for bit on all {self.compared} tensors.")
            ]
        rows = [[name, "  |  ".join(map(rank_label, camps))] for name, camps in self.drifted.items()]
        return [
            Line(Cell("Drifted", "alert"), f"ranks differ on {len(rows)} of {self.compared} tensors."),
            Table(["tensor", "versions"], rows[:_MAX_ROWS], "<<"),
            *([Line(Cell(f"and {len(rows) - _MAX_ROWS} more", "muted"))] if len(rows) > _MAX_ROWS else []),
        ]


def check_replicas(model: nn.Module, *, buffers: bool = False) -> ReplicaReport:
    """Name the parameters on which the ranks have drifted apart. All ranks must call it.

    Args:
        model: The model. A shard is compared with the other copies of that shard.
        buffers: Compare buffers too. They are left out by default, since BatchNorm's statistics differ by
            design.

    Returns:
        A report that displays itself. It has ``ok``, and in ``drifted`` the ranks that hold each version.

    Examples:
        >>> check_replicas(nn.Linear(2, 2)).ok
        True
    """
    reshard(model)
    model = readable(model)
    tensors: dict[str, Any] = dict(model.named_parameters()) | dict(model.named_buffers() if buffers else ())
    own = {
        clean_name(model, name): (
            tuple(group.rank() for group in shard_groups(tensor)),
            fingerprint(tensor),
        )
        for name, tensor in tensors.items()
    }
    by_rank = all_gather(own)
    compared, drifted = 0, {}
    for name in dict.fromkeys(name for theirs in by_rank for name in theirs):
        held = [theirs.get(name, ((), None)) for theirs in by_rank]
        shards = ranks_by_value(enumerate(shard for shard, _ in held))
        compared += len(shards) < len(by_rank)
        splits = [ranks_by_value((rank, held[rank][1]) for rank in ranks) for ranks in shards.values()]
        if camps := [ranks for versions in splits if len(versions) > 1 for ranks in versions.values()]:
            drifted[name] = camps
    return ReplicaReport(compared, drifted)
