"""The layers' statistics in one step, kept as sums so that the ranks' can be added up."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nbkit._torch.modules import own_parameters
from nbkit.monitor.models.watching import probes
from nbkit.monitor.models.watching.layers import WatchedLayer
from nbkit.tensors.dtypes import is_dtensor
from nbkit.tensors.shards import shard_groups

ACTIVATION, GRADIENT, UPDATE = range(3)
MOST_COPIED = 2**16
Units = dict[tuple[int, int, int, int], int]
"""A bit for each unit that was alive. The key is the row, call within a pass, tensor-parallel part and width.
"""


class StepStats(NamedTuple):
    """One rank's sums for one step."""

    step: int
    sums: NDArray[np.float64]
    """By layer and figure: a sum of squares, and what it is divided by before the root is taken."""
    units: Units


class StepStatsCollector:
    """Collects a ``StepStats`` during a step, without waiting for a device until the step is over."""

    def __init__(self, step: int) -> None:
        self.step = step
        self._terms: list[tuple[WatchedLayer, int, int, torch.Tensor, float]] = []
        self._counts: dict[tuple[WatchedLayer, int], float] = defaultdict(float)
        self._alive: dict[tuple[WatchedLayer, int, int, int], torch.Tensor] = {}
        self._calls: Counter[WatchedLayer] = Counter()
        self._copies: dict[str, tuple[int, torch.Tensor]] = {}
        # The units of the last layer with weights: their dimension, their number and this rank's part.
        self._units = (-1, 0, 0)

    def output(self, layer: WatchedLayer, tensor: Any) -> None:
        if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
            return  # partial values say nothing of the output's size until a collective has summed them
        values = probes.values_of(tensor)
        if not values.numel() or not values.ndim:
            return
        self._terms.append((layer, ACTIVATION, 0, probes.norm(values), 1))
        self._counts[layer, ACTIVATION] += values.numel()
        weight = own_parameters(layer.modules[0]).get("weight")
        if hasattr(layer.modules[0], "out_channels"):
            self._units = 1, values.shape[min(1, values.ndim - 1)], 0
        elif weight is not None and weight.ndim == 2:
            self._units = -1, values.shape[-1], _part(weight, values.shape[-1])
        elif layer.is_activation:
            dim, width, part = self._units
            if values.ndim <= dim or values.shape[dim] != width:
                dim, part = 1 if values.ndim > 3 else -1, 0
            alive = probes.live_units(values, dim)
            self._calls[layer] += 1  # one module that serves several places has other units in each
            key = layer, self._calls[layer], part, len(alive)
            self._alive[key] = alive | self._alive.get(key, alive)

    def end_pass(self) -> None:
        self._calls.clear()

    def gradient(self, layer: WatchedLayer, gradient: Any, scale: torch.Tensor | None = None) -> None:
        values, shards = probes.values_of(gradient), _shards(gradient)
        size = probes.norm(values) if scale is None else probes.norm(values) / scale.to(values.device)
        self._terms.append((layer, GRADIENT, 0, size, shards))
        self._counts[layer, GRADIENT] += gradient.numel()

    def forget_gradients(self) -> None:
        self._terms = [term for term in self._terms if term[1] != GRADIENT]
        self._counts = defaultdict(float, {key: n for key, n in self._counts.items() if key[1] != GRADIENT})

    def before_update(self, name: str, weight: torch.Tensor, optimizer: object) -> bool:
        """Copy a weight before its update. Return False if an enclosing optimizer's step has copied it."""
        if is_first := name not in self._copies:
            self._copies[name] = id(optimizer), _subsample(weight)[0].clone()
        return is_first

    def after_update(self, layer: WatchedLayer, name: str, weight: torch.Tensor, optimizer: object) -> bool:
        """Measure a weight's change. Return False if it was another optimizer that copied the weight."""
        if self._copies.get(name, (None,))[0] != id(optimizer):
            return False
        old, (new, stride) = self._copies.pop(name)[1], _subsample(weight)
        self._terms.append((layer, UPDATE, 1, probes.norm(old), stride * _shards(weight)))
        self._terms.append((layer, UPDATE, 0, probes.norm(old.sub_(new)), stride * _shards(weight)))
        return True

    def close(self, rows: Mapping[WatchedLayer, int]) -> StepStats:
        sums = np.zeros((len(rows), 3, 2))
        norms = probes.read([term[3] for term in self._terms])
        for (layer, figure, side, _, factor), size in zip(self._terms, norms, strict=True):
            sums[rows[layer], figure, side] += size * size * factor
        for (layer, figure), count in self._counts.items():
            sums[rows[layer], figure, 1] = count
        units = {
            (rows[layer], call, part, width): int.from_bytes(np.packbits(alive.cpu().numpy()).tobytes())
            for (layer, call, part, width), alive in self._alive.items()
        }
        return StepStats(self.step, sums, units)


def _shards(tensor: Any) -> int:
    """Return a tensor's number of shards. Each counts that often, so the mean over ranks is the whole."""
    return math.prod(group.size() for group in shard_groups(tensor))


def _part(weight: Any, width: int) -> int:
    """Return which part of a layer's units this rank computes under tensor parallelism, or else 0."""
    if is_dtensor(weight) and width < weight.shape[0]:
        for dim, placement in enumerate(weight.placements):
            if placement.is_shard(0) and dim == len(weight.placements) - 1:
                return int(weight.device_mesh.get_local_rank(dim))
    return 0


def _subsample(weight: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Return a weight's elements, or evenly spaced ones of a large weight, and how many each stands for."""
    flat = probes.values_of(weight).reshape(-1)
    stride = -(-len(flat) // MOST_COPIED) or 1
    while math.gcd(stride, len(flat) or 1) > 1:  # a common factor would sample only some of the columns
        stride += 1
    some = flat[::stride]
    return some, len(flat) / max(len(some), 1)


def figures(by_rank: Sequence[StepStats]) -> NDArray[np.float64]:
    """Combine the ranks' sums into each layer's activation, gradient, update and dead share; -1 if absent."""
    squares, counts = np.moveaxis(np.sum([stats.sums for stats in by_rank], 0), -1, 0)
    alive: Units = defaultdict(int)
    for stats in by_rank:
        for key, bits in stats.units.items():
            alive[key] |= bits  # a unit is dead only if it is so for every rank's samples
    dead, units = np.zeros((2, len(squares)))
    for (row, _, _, width), bits in alive.items():
        dead[row] += width - bits.bit_count()
        units[row] += width
    with np.errstate(all="ignore"):
        sizes = np.where(counts == 0, -1, np.sqrt(squares / counts))
        shares = np.where(np.isnan(sizes[:, ACTIVATION]), np.nan, dead / units)
        return np.column_stack([sizes, np.where(units == 0, -1, shares)])
