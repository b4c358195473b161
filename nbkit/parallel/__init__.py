"""The ways of spreading a model over ranks. Each has an adapter in ``kinds``, and other code asks here."""

from nbkit.parallel.adapter import Adapter, view_of
from nbkit.parallel.aftermath import aftermath
from nbkit.parallel.heap import Heap
from nbkit.parallel.inventory import Inventory, take_inventory
from nbkit.parallel.models import (
    OwnStages,
    abandon_pass,
    all_stages,
    as_module,
    clean_name,
    is_piece,
    is_sharded,
    is_spread,
    named_parameters,
    own_class,
    readable,
    reshard,
    stages_in,
    unwrap,
)
from nbkit.parallel.optimizers import OptimizerView, identity, stepped_parameters
from nbkit.parallel.steps import drop_scaler_steps, step_peers, watch_steps
from nbkit.parallel.unknown import without_adapter

__all__ = [
    "Adapter",
    "Heap",
    "Inventory",
    "OptimizerView",
    "OwnStages",
    "abandon_pass",
    "aftermath",
    "all_stages",
    "as_module",
    "clean_name",
    "drop_scaler_steps",
    "identity",
    "is_piece",
    "is_sharded",
    "is_spread",
    "named_parameters",
    "own_class",
    "readable",
    "reshard",
    "stages_in",
    "step_peers",
    "stepped_parameters",
    "take_inventory",
    "unwrap",
    "view_of",
    "watch_steps",
    "without_adapter",
]
