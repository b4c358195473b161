"""The ways of spreading a model over ranks. Each has an adapter in ``kinds``, and other code asks here."""

from nbkit.parallel.adapter import Adapter, view_of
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
from nbkit.parallel.state import ModelState, State, has_state, state_of
from nbkit.parallel.unknown import without_adapter

__all__ = [
    "Adapter",
    "ModelState",
    "OptimizerView",
    "OwnStages",
    "State",
    "abandon_pass",
    "all_stages",
    "as_module",
    "clean_name",
    "has_state",
    "identity",
    "is_piece",
    "is_sharded",
    "is_spread",
    "named_parameters",
    "own_class",
    "readable",
    "reshard",
    "stages_in",
    "state_of",
    "stepped_parameters",
    "unwrap",
    "view_of",
    "without_adapter",
]
