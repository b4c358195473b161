"""``wrap_fsdp``, and what makes FSDP2 train ordinary models as one process would.

``wrap`` calls ``fully_shard`` on each unit, which is a block or the root, after ``initial_weights`` has
filled it. It then gives the model an ``FSDPRuntime``, through which every use of the weights goes::

    unit hooks, entry_points, layer_hooks -> FSDPRuntime -> CollectiveOrder -> FSDP's collectives

A unit's *shards* are its real parameters. Its *whole* weights are the unsharded copies that a gather fills.
"""

from nbkit.training.fsdp.wrap import wrap_fsdp

__all__ = ["wrap_fsdp"]
