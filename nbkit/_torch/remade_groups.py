"""Finding the process groups that a snapshot mentions, and making again those that are gone."""

from typing import Any, NamedTuple

import torch.distributed as dist

from nbkit._torch import c10d

_torchs: Any = dist.distributed_c10d


class GroupRecipe(NamedTuple):
    """What tells a process group from others, in any process."""

    name: str
    members: tuple[int, ...]
    backend: str


def recipes() -> list[GroupRecipe]:
    """Of this rank's groups, oldest first. Members that make them in that order cannot deadlock."""
    return [
        GroupRecipe(name, c10d.members(group), str(dist.get_backend(group)))
        for name, group in c10d.process_groups().items()
    ]


def groups_for(wanted: list[GroupRecipe], call: int) -> dict[str, Any]:
    """By their old names. All members of a group must ask, and ``call`` must be new each time."""
    present, groups = recipes(), {}
    for old in wanted:
        stem = old.name.partition("@")[0]
        alike = [
            each.name for each in present if (each.name.partition("@")[0], *each[1:]) == (stem, *old[1:])
        ]
        name = old.name if old.name in alike else alike[0] if alike else _make(old, f"{old.name}@{call}")
        groups[old.name] = c10d.process_groups()[name]
    return groups


def _make(recipe: GroupRecipe, name: str) -> str:
    """Ranks outside it take no part, so it cannot be named by the counter that all advance together."""
    name += f"-{recipe.members[0]}"  # the groups of one mesh dimension may share their name
    naming, _torchs._process_group_name = _torchs._process_group_name, lambda *_, **__: name
    order: Any = {} if list(recipe.members) == sorted(recipe.members) else {"sort_ranks": False}
    try:
        dist.new_group(list(recipe.members), backend=recipe.backend, use_local_synchronization=True, **order)
    finally:
        _torchs._process_group_name = naming
    return name
