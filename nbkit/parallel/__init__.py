"""The ways of spreading a model over ranks. Each has an adapter in ``kinds``, and other code asks here."""

from nbkit.parallel.adapter import Adapter, view_of
from nbkit.parallel.aftermath import aftermath
from nbkit.parallel.heap import Heap
from nbkit.parallel.inventory import Inventory, take_inventory
from nbkit.parallel.models import (
    abandon_pass,
    all_stages,
    as_module,
    clean_name,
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
from nbkit.parallel.unfinished import drop_scaler_steps, on_accumulating
from nbkit.parallel.unknown import without_adapter

__all__ = [
    "Adapter",
    "Heap",
    "Inventory",
    "OptimizerView",
    "abandon_pass",
    "aftermath",
    "all_stages",
    "as_module",
    "clean_name",
    "drop_scaler_steps",
    "identity",
    "is_sharded",
    "is_spread",
    "named_parameters",
    "on_accumulating",
    "own_class",
    "readable",
    "reshard",
    "stages_in",
    "stepped_parameters",
    "take_inventory",
    "unwrap",
    "view_of",
    "without_adapter",
]
