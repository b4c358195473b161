"""An estimate of the memory that training takes on each rank."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from nbkit.display import Block, Cell, Layout, Line, Table, format_bytes

# How many tensors of a weight's size each optimizer keeps for that weight.
OPTIMIZER_STATES = {"sgd": 0, "momentum": 1, "rmsprop": 1, "adagrad": 1, "adam": 2, "adamw": 2}


@dataclass(frozen=True)
class Footprint:
    """One rank's bytes under one strategy. ``working`` is DDP's buckets, or what FSDP has gathered."""

    weights: int
    gradients: int
    optimizer: int
    working: int
    activations: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True, repr=False)
class MemoryEstimate(Layout):
    """Bytes per rank under ``ddp`` and ``fsdp``. It leaves out the CUDA context and the allocator's cache."""

    world_size: int
    optimizer: str
    ddp: Footprint
    fsdp: Footprint

    def blocks(self) -> Sequence[Block]:
        rows: list[list[str | Cell]] = [
            [
                name,
                *map(format_bytes, astuple(one)[:-1]),
                format_bytes(one.activations) if one.activations else "",
                Cell(format_bytes(one.total), "strong"),
            ]
            for name, one in (("DDP", self.ddp), ("FSDP", self.fsdp))
        ]
        title = f"Training memory per rank, with {self.optimizer} on {self.world_size} rank(s)"
        note = "" if self.ddp.activations else "without activations: pass example inputs for those"
        columns = ["", "weights", "gradients", "optimizer", "working", "activations", "total"]
        return [Line(Cell(title, "strong"), Cell(note, "muted")), Table(columns, rows, "<>>>>>>")]


def estimate(
    *,
    weights: int,
    trainable: int,
    buffers: int,
    largest_block: int,
    outside_blocks: int,
    activations: int,
    world_size: int,
    optimizer: str,
) -> MemoryEstimate:
    if not isinstance(optimizer, str) or optimizer.lower() not in OPTIMIZER_STATES:
        raise ValueError(f"optimizer={optimizer!r} is not known. Choose from {list(OPTIMIZER_STATES)}.")
    if world_size < 1:
        raise ValueError(f"world_size={world_size!r} is not a number of ranks. Pass 1 or more.")
    state = OPTIMIZER_STATES[optimizer.lower()] * trainable
    ddp = Footprint(weights + buffers, trainable, state, trainable if world_size > 1 else 0, activations)
    # In backward FSDP holds, whole: the root's weights, a block and the next one, and the gradients of
    # the root and of a block, the last also in the buffer that they are reduced from.
    share = trainable / weights if weights else 0.0
    gathered = outside_blocks + 2 * largest_block + round(share * (outside_blocks + 2 * largest_block))
    shards = [-(-nbytes // world_size) for nbytes in (weights, trainable, state)]
    fsdp = Footprint(shards[0] + buffers, shards[1], shards[2], gathered, activations)
    return MemoryEstimate(world_size, optimizer, ddp, fsdp)
