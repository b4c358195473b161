"""A DataLoader that is split over ranks, reshuffles by itself and resumes where it stopped."""

import contextlib
import copy
import functools
import random
import sys
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from nbkit._torch.backward_calls import BackwardPatch
from nbkit._torch.instances import living
from nbkit._torch.loaders import without_workers
from nbkit.distributed.identity import get_rank, get_world_size
from nbkit.distributed.rendezvous import PATIENCE_S, Rendezvous
from nbkit.distributed.step_hooks import Stage, loop_boundaries, on_step

T = TypeVar("T")
Place = tuple[tuple[int, ...], int]
"""What a pass has in common on all ranks, and the samples that it has given out."""

_iterated: "weakref.WeakSet[RankLoader[Any]]" = weakref.WeakSet()
"""The training loaders that the running call has begun a pass of."""
_paused_at: "weakref.WeakKeyDictionary[RankLoader[Any], tuple[int, _Bookmark]]" = weakref.WeakKeyDictionary()
"""During a pause, how many passes each loader had begun before it, and its bookmark."""
_awaiting_step: "weakref.WeakSet[RankLoader[Any]]" = weakref.WeakSet()
"""The loaders whose latest pass no training has followed yet."""
_is_call_for_some_ranks = False


def data_loader(
    dataset: Dataset[T],
    batch_size: int = 1,
    *,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int = 0,
    **options: Any,
) -> "RankLoader[T]":
    """Make a ``DataLoader`` over this rank's share of a dataset.

    A look at the data, such as ``next(iter(loader))``, does not change the batches that training gets. After
    an error or a stop, a new loop is a whole pass, unless you call ``loader.resume()`` first. Workers are
    seeded for each batch.

    Args:
        dataset: A dataset with ``__len__`` and ``__getitem__``.
        batch_size: The samples in one rank's batch.
        shuffle: If True, for training, each pass takes a new order, and a few samples are repeated so that
            all ranks get equal shares. If False, for evaluation, each sample appears exactly once, and all
            ranks still take the same number of steps unless that would take an empty batch.
        drop_last: When shuffling, leave the last few samples out in place of repeating some.
        seed: Together with the epoch, it decides the order.
        **options: Further options of ``DataLoader``, such as ``num_workers``.

    Returns:
        The loader. It has ``set_epoch``, and a ``state_dict`` that lets a checkpoint resume within an epoch.

    Raises:
        TypeError: The dataset cannot be indexed, or a sampler was passed.
        ValueError: ``batch_size`` is less than 1, or ``seed`` is negative.

    Examples:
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
        return self._steps_after(0)

    @property
    def steps_left(self) -> int:
        start, dropped = self._start()
        return self._steps_after(start) - dropped

    def _steps_after(self, skip: int) -> int:
        left = self.length - skip
        if self.drop_last:
            return left // self.per_step
        steps = -(-left // self.per_step)
        return steps if self.shuffle else min(steps, len(range(get_rank(), left, get_world_size())))

    def _start(self) -> tuple[int, int]:
        """The sample from which batches are laid out, and how many of those batches to leave out.

        The whole epoch's layout is kept where it fits, since a rank may have split one of its last batches.
        """
        steps, rest = divmod(self.skip, self.per_step)
        return (self.skip, 0) if rest or self.skip == self.length else (0, min(steps, len(self)))

    def __iter__(self) -> Iterator[list[int]]:
        rank, size, (skip, dropped) = get_rank(), get_world_size(), self._start()
        order, steps = np.arange(self.length), self._steps_after(skip)
        if self.shuffle:
            # RandomState's streams are frozen, so a checkpoint resumes alike under any numpy.
            np.random.RandomState([self.seed % 2**32, self.seed >> 32, self.epoch]).shuffle(order)
        left = order[skip:]
        if self.shuffle:
            left = np.concatenate([left, np.resize(order, -len(left) % size)])
        own, key = left[rank::size], (self.seed, self.epoch, rank)
        # A rank that is one sample short of its last step splits the batch before it.
        starts = [min(step * self.batch_size, len(own) - (steps - step)) for step in range(steps)]
        ends = [*starts[1:], steps * self.batch_size]
        return (
            _SeededBatch(own[starts[step] : ends[step]].tolist(), (*key, skip + step * self.per_step))
            for step in range(dropped, steps)
        )


class _SeededBatch(list[int]):
    """A batch's indices, which seed the worker that unpickles them, just before it fetches the samples.

    So a batch draws the same random numbers whichever worker gets it, and whatever that one did before.
    """

    def __init__(self, indices: Iterable[int] = (), key: tuple[int, ...] = ()) -> None:
        super().__init__(indices)
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self._key)


def _seed_worker(indices: list[int], key: tuple[int, ...]) -> list[int]:
    if get_worker_info() is not None:
        words = np.random.SeedSequence(key).generate_state(5)
        random.seed(words[:2].tobytes())
        np.random.seed(words[2:4])
        torch.default_generator.manual_seed(int(words[4]))
    return indices


class _Bookmark(NamedTuple):
    """A loader's exact place. Unlike ``state_dict``, it tells a pass that was abandoned from one to go on."""

    reached: tuple[int, int]
    next_pass: tuple[int, int]
    cut: tuple[int, int] | None
    is_unfinished: bool
    before_look: "_Bookmark | None"


class RankLoader(DataLoader[T]):
    """What ``data_loader`` returns. Its ``len`` is always that of a whole epoch."""

    batch_sampler: _Batches
    _reached: tuple[int, int] = (0, 0)
    _cut: tuple[int, int] | None = None
    """Where the last fault ended a pass, as all ranks agreed."""
    _begun = _open = 0  # passes
    _is_unfinished = _has_trained = _is_order_settled = False
    _before_look: _Bookmark | None = None
    """Where the loader was before passes that no training has followed. Such a pass is a look."""
    _looking_sites: frozenset[int] = frozenset()
    """The places in the code whose last pass had no step between its batches."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A position just restored within that epoch is kept."""
        self._undo_look()
        self._is_order_settled = True
        if epoch != self.batch_sampler.epoch:
            self._move(epoch, 0)

    def resume(self) -> None:
        """Make the next pass finish the one that an error or a stop cut short. Call it on every rank."""
        epoch, samples = self._cut or self._reached
        self.load_state_dict({"epoch": epoch, "samples": samples})

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its samples all ranks together have been given."""
        place = _paused_at[self][1] if self._was_looked_at() else self._bookmark()
        if place.before_look and self._has_trained:
            place = place.before_look
        return dict(zip(("epoch", "samples"), place.reached, strict=True))

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass start where ``state`` was taken, at any world size."""
        self._move(state["epoch"], min(state["samples"], self.batch_sampler.length))
        self._cut = None

    def _move(self, epoch: int, samples: int) -> None:
        self._reached = self.batch_sampler.epoch, self.batch_sampler.skip = epoch, samples
        self._is_unfinished, self._before_look, self._looking_sites = False, None, frozenset()

    def _undo_look(self) -> None:
        if self._before_look:
            self._go_to(self._before_look)

    def __iter__(self) -> Iterator[T]:  # type: ignore[override]
        # Code that looks again and again, as a loop around next(iter(loader)) does, wants new batches.
        if (site := _site()) not in self._looking_sites:
            self._undo_look()
        while True:
            self._begun, self._open, plan = self._begun + 1, self._open + 1, self.batch_sampler
            try:
                for batch in self._one_pass(site):
                    yield batch
                    if self.batch_sampler is not plan:  # a snapshot was restored, and this pass goes back too
                        break
                else:
                    return
            finally:
                self._open -= self.batch_sampler is plan
            if self._is_unfinished:
                self._move(*self._reached)

    def _batches_taken(self) -> int | None:
        """How many batches the open pass, or the one to be resumed, has given."""
        samples = self.state_dict()["samples"] if self._open else self.batch_sampler.skip
        return -(-samples // self.batch_sampler.per_step) or None

    def _resumable_attributes(self) -> dict[str, Any]:
        """The attributes for a snapshot.

        It holds no iterator, so the next pass goes on where an open one is.
        """
        plan = copy.copy(self.batch_sampler)
        if self._open and plan.shuffle:
            plan.epoch, plan.skip = self._reached
        look = self._before_look if self._has_trained or not self._open else None
        return without_workers(self) | {"batch_sampler": plan, "_open": 0, "_before_look": look}

    def _next_epoch(self) -> int:
        return (self._before_look or self._bookmark()).next_pass[0]

    def _bookmark(self) -> _Bookmark:
        next_pass = self.batch_sampler.epoch, self.batch_sampler.skip
        return _Bookmark(self._reached, next_pass, self._cut, self._is_unfinished, self._before_look)

    def _go_to(self, bookmark: _Bookmark) -> None:
        plan = self.batch_sampler
        self._reached, (plan.epoch, plan.skip), self._cut, self._is_unfinished, self._before_look = bookmark

    def _begin_pause(self) -> None:
        _paused_at[self] = self._begun, self._bookmark()

    def _was_looked_at(self) -> bool:
        return self in _paused_at and self._begun != _paused_at[self][0]

    def _end_pause(self, *, keep: bool) -> None:
        """Undo the passes that have begun in the pause. A position that was only set stays."""
        if self in _paused_at and not keep:
            self._undo_passes(*_paused_at[self])
        _paused_at.pop(self, None)

    def _undo_passes(self, begun: int, bookmark: _Bookmark) -> None:
        """Go back to a bookmark, if a pass has begun since it was made."""
        if self._begun != begun:
            self._begun = begun
            self._go_to(bookmark)

    def _one_pass(self, site: int) -> Iterator[T]:
        plan, start = self.batch_sampler, self._before_look or self._bookmark()
        epoch, skip, steps = plan.epoch, plan.skip, plan.steps_left
        assert self.generator is not None
        self.generator.manual_seed(
            int(np.random.SeedSequence([plan.seed, epoch, get_rank()]).generate_state(1)[0])
        )
        self._reached, self._is_unfinished, self._before_look = (epoch, skip), True, None
        if plan.shuffle:  # in an evaluation, no rank may skip a batch because another has taken more
            _iterated.add(self)
        with loop_boundaries() as gap:
            for step, batch in enumerate(super().__iter__(), 1):
                if step == 1:
                    self._begin_look(site, start)
                # The plan has been read by now. A pass that is abandoned still counts as an epoch.
                plan.epoch, plan.skip = epoch + 1, 0
                # The last batch is still in its epoch: resuming there gives an empty pass, then what follows.
                self._reached = epoch, plan.length if step == steps else skip + step * plan.per_step
                begun, opened, reached = self._begun, self._open, self._reached
                yield batch
                if self._begun != begun and self._open <= opened:  # the loop's body has made its own pass
                    self._go_to(_Bookmark(reached, (epoch + 1, 0), self._cut, True, None))
                if site in self._looking_sites and not self._before_look:
                    self._looking_sites -= {site}
                if self._has_trained and plan.shuffle and not self._is_order_settled:
                    self._compare_orders(epoch)
                gap()
        # Until training is seen to follow a loader, a whole pass counts, as it may need no gradients.
        look = self._before_look if self._has_trained else None
        if self._reached[0] == epoch:  # else the loop's body has chosen the next pass
            self._move(epoch + 1, 0)
            if look:
                self._begin_look(site, look)

    def _begin_look(self, site: int, start: _Bookmark) -> None:
        """Take this pass for a look, until training follows it."""
        self._before_look, self._looking_sites = start, self._looking_sites | {site}
        _watch_training().apply()
        _awaiting_step.add(self)

    def _compare_orders(self, epoch: int) -> None:
        """Refuse to go on if earlier passes have left the ranks at different epochs."""
        self._is_order_settled = True
        if _is_call_for_some_ranks:
            return
        kind = _place(self)[0][:-1]
        places = Rendezvous("loader").meet((kind, epoch), timeout=PATIENCE_S) or []
        epochs = {rank: own for rank, (other, own) in enumerate(places) if other == kind}
        if len(set(epochs.values())) > 1:
            self._move(first := min(epochs.values()), 0)
            raise RuntimeError(
                f"The ranks began to train on different epochs of a data_loader (by rank: {epochs}), so "
                "their shares overlap. A pass that only some ranks make, as under `if rank == 0`, "
                f"does that. Call loader.set_epoch({first}) on all ranks before the loop, and run it again."
            )


@functools.cache
def _watch_training() -> BackwardPatch:
    """Count passes at each optimizer step. Once applied, the result counts open ones at the next backward."""

    def count(loaders: Iterable[RankLoader[Any]]) -> None:
        patch.remove()
        for loader in list(loaders):
            loader._before_look, loader._has_trained = None, loader._has_trained or loader._open > 0
            _awaiting_step.discard(loader)

    @contextlib.contextmanager
    def at_backward(_: object) -> Iterator[None]:
        count(each for each in _awaiting_step if each._open)
        yield

    patch = BackwardPatch(at_backward)
    on_step(Stage.AFTER_UPDATE, lambda _: count(_awaiting_step) if _awaiting_step else None)
    return patch


def _site() -> int:
    """A number for the lines of code that have led here."""
    stack = traceback.walk_stack(sys._getframe(1))
    return zlib.crc32(str([(frame.f_code.co_filename, line) for frame, line in stack]).encode())


@contextlib.contextmanager
def passes_undone(has_trained: Callable[[], object]) -> Iterator[None]:
    """Span a call for some ranks. Unless it trains, its passes do not count, so all ranks shuffle alike."""
    global _is_call_for_some_ranks
    loaders = [each for each in living(RankLoader) if "batch_sampler" in vars(each)]
    places = [(each, each._begun, each._bookmark()) for each in loaders]
    try:
        _is_call_for_some_ranks = True
        yield
    finally:
        _is_call_for_some_ranks = False
        for loader, begun, bookmark in [] if has_trained() else places:
            loader._undo_passes(begun, bookmark)


def forget_unfinished_passes() -> None:
    if _iterated:
        _iterated.clear()


@contextlib.contextmanager
def passes_set_aside() -> Iterator[None]:
    """Keep a paused run's passes from the calls that visit it, and from their repairs."""
    aside = list(_iterated)
    _iterated.clear()
    try:
        yield
    finally:
        _iterated.clear()
        _iterated.update(aside)


def unfinished_passes() -> list[Place]:
    """The places of the training loaders that the running call has left in mid-epoch."""
    return [_place(loader) for loader in _iterated if loader._is_unfinished] if _iterated else []


def abandon_passes(places: list[Place]) -> None:
    """After a fault, given all ranks' places: have each loader's next pass be a whole one, alike on all.

    Its state, and its ``resume``, go on after the last batch that any rank took.
    """
    for loader in list(_iterated):
        (*kind, epoch), own = _place(loader)
        if not loader._is_unfinished:  # This rank may have ended the pass in which another one failed.
            epoch -= 1
        if not (taken := [samples for other, samples in places if other == (*kind, epoch)]):
            continue
        if loader._is_unfinished or not own:
            loader._move(epoch + bool(max(taken) or not loader._is_unfinished), 0)
            loader._reached = loader._cut = epoch, max(taken)


def _place(loader: RankLoader[Any]) -> Place:
    plan, (epoch, samples) = loader.batch_sampler, loader._reached
    return (plan.length, plan.batch_size, plan.seed, epoch), samples
