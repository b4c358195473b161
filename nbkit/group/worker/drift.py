"""What the visits of one pause have changed on this rank, of all that must change alike on every rank."""

from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from nbkit._torch import c10d
from nbkit._torch.instances import living
from nbkit.group.protocol.messages import Drift
from nbkit.group.worker.rate_watch import rates_of
from nbkit.parallel.optimizers import parameters_in
from nbkit.parallel.recovery import replica_checksum
from nbkit.parallel.state import spread_objects
from nbkit.tensors.dtypes import is_distributed


class DriftMeter:
    """Compares shared models, and the rates of their optimizers, with how they were when it was made."""

    def __init__(self) -> None:
        self._checksums, shared = WeakIdKeyDictionary(), set[int]()
        for adapter, value in spread_objects():
            if replicated := adapter.replicated(value):
                shared.update(map(id, weights := list(replicated[1])))
                self._checksums[value] = adapter, replica_checksum(weights, threads=True)
        self._rates = WeakIdKeyDictionary()
        for optimizer in living(Optimizer):
            weights = parameters_in(optimizer) if rates_of(optimizer) else []
            if any(id(each) in shared or is_distributed(each) for each in weights):
                self._rates[optimizer] = rates_of(optimizer)

    def read(self) -> Drift:
        drift = Drift({}, {})

        def add(what: str, group: Any, before: list[float], now: list[float]) -> None:
            key = what, c10d.members(group)
            drift.before[key] = drift.before.get(key, frozenset()).union(before)
            drift.now[key] = drift.now.get(key, frozenset()).union(now)

        for optimizer, rates in list(self._rates.items()):
            add("learning rate", dist.group.WORLD, rates, rates_of(optimizer))
        for value, (adapter, checksum) in list(self._checksums.items()):
            group, weights = adapter.replicated(value)
            add("weights", group, [checksum], [replica_checksum(weights, threads=True)])
        return drift
