"""Acting on rank 0 only."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from nbkit import storage
from nbkit.distributed.identity import get_rank
from nbkit.tensors.nested import leaves
from nbkit.tensors.shards import shard_groups

P = ParamSpec("P")
R = TypeVar("R")


def is_main_process() -> bool:
    """Whether this is rank 0, or a process that runs alone.

    >>> is_main_process()
    True
    """
    return get_rank() == 0


def rank_zero_only(function: Callable[P, R]) -> Callable[P, R | None]:
    """Make a function do nothing, and return None, on all ranks but 0. The rank is read at each call.

    >>> @rank_zero_only
    ... def announce(text):
    ...     print(text)
    >>> announce("once")
    once
    """
    if not callable(function):
        raise TypeError(f"rank_zero_only decorates a function, not {function!r}.")

    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> R | None:
        return function(*args, **kwargs) if is_main_process() else None

    return on_rank_zero


def rank_zero_print(*values: object, **options: Any) -> None:
    """``print``, on rank 0 only.

    >>> rank_zero_print("epoch", 3)
    epoch 3
    """
    if is_main_process():
        print(*values, **options)


def save_on_master(value: object, path: storage.PathLike, **options: Any) -> None:
    """``torch.save`` on rank 0 only, atomically, to a path or URL. Other ranks do not wait for it.

    A sharded model is refused, since rank 0 holds only a part: save ``full_state_dict(model)`` instead.

    >>> save_on_master({"step": 3}, "memory://docs/state.pt")
    >>> torch.load(storage.open_file("memory://docs/state.pt"))
    {'step': 3}
    """
    for name, tensor in leaves(value):
        if shard_groups(tensor):
            raise ValueError(
                f"{name or 'The value'} is sharded, so rank 0 would save only its own part. "
                "Use nbkit.save_checkpoint, or pass nbkit.training.full_state_dict(model)."
            )
    if is_main_process():
        with storage.atomic_write(path) as file:
            torch.save(value, file, **options)
