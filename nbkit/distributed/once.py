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
    """Return whether this is rank 0, or a process that runs alone.

    Examples:
        >>> is_main_process()
        True
    """
    return get_rank() == 0


def rank_zero_only(function: Callable[P, R]) -> Callable[P, R | None]:
    """Decorate a function so that it runs only on rank 0. The rank is read at each call.

    Args:
        function: The function.

    Returns:
        A function that does nothing, and returns None, on the other ranks.

    Raises:
        TypeError: ``function`` cannot be called.

    Examples:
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
    """Print on rank 0 only.

    Args:
        *values: What to print.
        **options: The options of ``print``.

    Examples:
        >>> rank_zero_print("epoch", 3)
        epoch 3
    """
    if is_main_process():
        print(*values, **options)


def save_on_master(value: object, path: storage.PathLike, **options: Any) -> None:
    """Call ``torch.save`` on rank 0 only, and atomically. The other ranks do not wait for it.

    Args:
        value: What to save.
        path: A local path or an fsspec URL.
        **options: The options of ``torch.save``.

    Raises:
        ValueError: The value is sharded, so rank 0 has only a part. Save ``full_state_dict(model)`` instead.

    Examples:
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
