"""Process groups that their members make by themselves: those of a snapshot, and gloo beside NCCL."""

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
        alike = [
            each.name for each in present if (_stem(each.name), *each[1:]) == (_stem(old.name), *old[1:])
        ]
        name = old.name if old.name in alike else alike[0] if alike else _make(old, f"{old.name}@{call}")
        groups[old.name] = c10d.process_groups()[name]
    return groups


def host_group(group: Any) -> Any:
    """A group of the same members that takes tensors on the CPU: this one if it does, and else one of gloo.

    All members must ask. They make it the first time.
    """
    if "gloo" in str(dist.get_backend(group)):
        return group
    recipe = GroupRecipe(f"host-{_stem(group.group_name)}", tuple(sorted(c10d.members(group))), "gloo")
    return groups_for([recipe], 0)[recipe.name]


def is_host_group_of(host: str, name: str) -> bool:
    """By the names of two groups that have the same members."""
    return _stem(host) == f"host-{_stem(name)}"


def _stem(name: str) -> str:
    """What stays of a name when its group is made again."""
    return name.partition("@")[0]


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
