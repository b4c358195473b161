"""State dicts with whole tensors and the keys you want."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from nbkit.distributed import is_main_process
from nbkit.parallel import ModelState
from nbkit.tensors.dtypes import to_full

T = TypeVar("T")
Rule = tuple[str | re.Pattern[str], str | None]


def rename_keys(
    state: Mapping[str, T],
    rules: Mapping[Any, str | None] | Iterable[Rule] | Callable[[str], str | None],
) -> dict[str, T]:
    r"""Rewrite the keys of a state dict.

    Args:
        state: The state dict, which is left as it is.
        rules: A function from an old key to its new one, or replacements that are applied in turn, as a dict
            or as pairs. Each replaces plain text, or a pattern from ``re.compile``. None drops the key.

    Returns:
        A new dict with the same values.

    Raises:
        ValueError: Two keys would become the same.

    Examples:
        >>> rules = {re.compile(r"^module\."): "", "head": None}
        >>> rename_keys({"module.fc1.weight": 1, "head.bias": 2}, rules)
        {'fc1.weight': 1}
    """
    steps = [] if callable(rules) else list(rules.items() if isinstance(rules, Mapping) else rules)

    def by_rules(key: str) -> str | None:
        for old, new in steps:
            if new is not None:
                key = key.replace(old, new) if isinstance(old, str) else old.sub(new, key)
            elif old in key if isinstance(old, str) else old.search(key):
                return None
        return key

    sources: dict[str, str] = {}
    for key in state:
        renamed = (rules if callable(rules) else by_rules)(key)
        if renamed is not None and sources.setdefault(renamed, key) != key:
            raise ValueError(
                f"{sources[renamed]!r} and {key!r} would both become {renamed!r}. Narrow the rule."
            )
    return {renamed: state[key] for renamed, key in sources.items()}


def full_state_dict(model: nn.Module, *, rank_zero_only: bool = False) -> dict[str, Any]:
    """Copy a model's whole weights to the CPU. All ranks of a sharded model must call it.

    Args:
        model: The model, which may be wrapped or sharded.
        rank_zero_only: Give the other ranks an empty dict, which spares the host's memory.

    Returns:
        A state dict that the plain model loads. Tied weights stay tied.

    Examples:
        >>> list(full_state_dict(nn.DataParallel(nn.Linear(2, 2))))
        ['weight', 'bias']
    """
    state = ModelState(model).read()
    keep = is_main_process() or not rank_zero_only
    copies: dict[int, Any] = {}
    for value in state.values():
        if isinstance(value, torch.Tensor) and id(value) not in copies:
            whole = to_full(value.detach())
            copies[id(value)] = whole.to("cpu", copy=True) if keep else None
    return {key: copies.get(id(value), value) for key, value in state.items()} if keep else {}
