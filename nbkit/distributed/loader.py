"""A DataLoader that is split over ranks, reshuffles by itself and resumes where it stopped."""

import contextlib
import copy
import weakref
from collections.abc import Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nbkit._torch.loaders import without_workers
from nbkit.distributed.identity import get_rank, get_world_size
from nbkit.distributed.step_hooks import loop_boundaries

T = TypeVar("T")
Place = tuple[tuple[int, ...], int]
"""What a pass has in common on all ranks, and the samples that it has given out."""

_unfinished: "weakref.WeakSet[RankLoader[Any]]" = weakref.WeakSet()


def data_loader(
    dataset: Dataset[T],
    batch_size: int = 1,
    *,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int = 0,
    **options: Any,
) -> "RankLoader[T]":
    """A ``DataLoader`` over this rank's share of ``dataset``, with ``batch_size`` samples per rank.

    With ``shuffle=True``, for training, each pass takes a new order that depends only on ``seed`` and the
    epoch. All ranks get equal shares: a few samples are repeated, or with ``drop_last`` left out.

    With ``shuffle=False``, for evaluation, every sample appears exactly once across the ranks. All ranks
    still take the same number of steps, which FSDP needs, unless that would take an empty batch.

    The loader has ``set_epoch``, and a ``state_dict`` that lets a checkpoint resume within an epoch. Other
    options go to ``DataLoader``.

    >>> [batch.tolist() for batch in data_loader(range(5), 2, shuffle=False)]
    [[0, 1], [2, 3], [4]]
    """
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise TypeError(
            f"{type(dataset).__name__} cannot be split by index. Use a dataset with __len__ and "
            "__getitem__, or split the stream by nbkit.get_rank() and use a plain DataLoader."
        )
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"batch_size={batch_size!r} must be a whole number, 1 or more.")
    if not isinstance(seed, int) or seed < 0:
        raise ValueError(f"seed={seed!r} must be a whole number, 0 or more.")
    if taken := sorted({"sampler", "batch_sampler", "generator"} & options.keys()):
        raise TypeError(f"data_loader makes its own {taken[0]}. For yours, use a plain DataLoader.")
    batches = _Batches(len(dataset), batch_size, shuffle, drop_last, seed)
    # A generator of its own, or each pass would draw the workers' seed from the stream that dropout uses.
    return RankLoader(dataset, batch_sampler=batches, generator=torch.Generator(), **options)


class _Batches:
    """This rank's batches of indices for one epoch, less the first ``skip`` samples of all ranks."""

    def __init__(self, length: int, batch_size: int, shuffle: bool, drop_last: bool, seed: int) -> None:
        self.length, self.batch_size, self.shuffle, self.drop_last = length, batch_size, shuffle, drop_last
        self.seed, self.epoch, self.skip = seed, 0, 0

    @property
    def per_step(self) -> int:
        return self.batch_size * get_world_size()

    def __len__(self) -> int:
        left = self.length - self.skip
        if self.drop_last:
            return left // self.per_step
        steps = -(-left // self.per_step)
        return steps if self.shuffle else min(steps, len(range(get_rank(), left, get_world_size())))

    def __iter__(self) -> Iterator[list[int]]:
        rank, size, steps = get_rank(), get_world_size(), len(self)
        order = np.arange(self.length)
        if self.shuffle:
            # RandomState's streams are frozen, so a checkpoint resumes alike under any numpy.
            np.random.RandomState([self.seed % 2**32, self.seed >> 32, self.epoch]).shuffle(order)
        left = order[self.skip :]
        if self.shuffle:
            left = np.concatenate([left, np.resize(order, -len(left) % size)])
        own = left[rank::size]
        # A rank that is one sample short of its last step splits the batch before it.
        starts = [min(step * self.batch_size, len(own) - (steps - step)) for step in range(steps)]
        ends = [*starts[1:], steps * self.batch_size]
        return (own[start:end].tolist() for start, end in zip(starts, ends, strict=False))


class RankLoader(DataLoader[T]):
    """What ``data_loader`` returns."""

    batch_sampler: _Batches
    _reached: tuple[int, int] = (0, 0)
    _begun = _open = 0  # passes

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A position just restored within that epoch is kept."""
        if epoch != self.batch_sampler.epoch:
            self.load_state_dict({"epoch": epoch, "samples": 0})

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its samples all ranks together have been given."""
        return dict(zip(("epoch", "samples"), self._reached, strict=True))

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass start where ``state`` was taken, at any world size."""
        self._reached = state["epoch"], min(state["samples"], self.batch_sampler.length)
        self.batch_sampler.epoch, self.batch_sampler.skip = self._reached
        _unfinished.discard(self)

    def __iter__(self) -> Iterator[T]:  # type: ignore[override]
        self._begun, self._open = self._begun + 1, self._open + 1
        try:
            yield from self._one_pass()
        finally:
            self._open -= 1

    def _resumable_attributes(self) -> dict[str, Any]:
        """The attributes for a snapshot.

        It holds no iterator, so the next pass goes on where an open one is.
        """
        plan = copy.copy(self.batch_sampler)
        if self._open and plan.shuffle:
            plan.epoch, plan.skip = self._reached
        return without_workers(self) | {"batch_sampler": plan, "_open": 0}

    def _bookmark(self) -> tuple[Any, ...]:
        return self._begun, self._reached, self.batch_sampler.epoch, self.batch_sampler.skip

    def _undo_passes(self, bookmark: tuple[Any, ...]) -> None:
        """Go back to a bookmark if a pass has begun since. A position that was only set stays."""
        if self._begun != bookmark[0]:
            self._begun, self._reached, self.batch_sampler.epoch, self.batch_sampler.skip = bookmark

    def _one_pass(self) -> Iterator[T]:
        plan = self.batch_sampler
        epoch, skip, steps = plan.epoch, plan.skip, len(plan)
        assert self.generator is not None
        self.generator.manual_seed(
            int(np.random.SeedSequence([plan.seed, epoch, get_rank()]).generate_state(1)[0])
        )
        self._reached = epoch, skip
        if plan.shuffle:  # one for evaluation starts again, since half of a score would be a wrong one
            _unfinished.add(self)
        with loop_boundaries() as gap:
            for step, batch in enumerate(super().__iter__(), 1):
                # The plan has been read by now. A pass that is abandoned still counts as an epoch.
                plan.epoch, plan.skip = epoch + 1, 0
                # The last batch is still in its epoch: resuming there gives an empty pass, then what follows.
                self._reached = epoch, plan.length if step == steps else skip + step * plan.per_step
                yield batch
                gap()
        if self._reached[0] == epoch:  # else the loop's body has chosen the next pass
            self.load_state_dict({"epoch": epoch + 1, "samples": 0})


def forget_unfinished_passes() -> None:
    if _unfinished:
        _unfinished.clear()


@contextlib.contextmanager
def passes_set_aside() -> Iterator[None]:
    """Keep a paused run's passes from the calls that visit it, and from their repairs."""
    aside = list(_unfinished)
    _unfinished.clear()
    try:
        yield
    finally:
        _unfinished.clear()
        _unfinished.update(aside)


def unfinished_passes() -> list[Place]:
    """The places of the training loaders that the running call has left in mid-epoch."""
    return list(map(_place, _unfinished)) if _unfinished else []


def resume_passes(places: list[Place]) -> None:
    """After a fault, given all ranks' places: have each go on after the last batch that any rank took."""
    for loader in list(_unfinished):
        shared, own = _place(loader)
        furthest = max([own, *(samples for other, samples in places if other == shared)])
        loader.load_state_dict(loader.state_dict() | {"samples": furthest})


def _place(loader: RankLoader[Any]) -> Place:
    plan, state = loader.batch_sampler, loader.state_dict()
    return (plan.length, plan.batch_size, plan.seed, state["epoch"]), state["samples"]
