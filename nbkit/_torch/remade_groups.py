"""Making process groups without the ranks outside them: a snapshot's groups, and gloo ones beside NCCL."""

from typing import Any, NamedTuple

import torch.distributed as dist

from nbkit._torch import c10d

_torchs: Any = dist.distributed_c10d


class GroupRecipe(NamedTuple):
    """The name, members and backend of a process group, from which another process can make it again."""

    name: str
    members: tuple[int, ...]
    backend: str


def recipes() -> list[GroupRecipe]:
    """Describe this rank's groups, oldest first. Members that make them in that order cannot deadlock."""
    return [
        GroupRecipe(name, c10d.members(group), str(dist.get_backend(group)))
        for name, group in c10d.process_groups().items()
    ]


def groups_for(wanted: list[GroupRecipe], call: int) -> dict[str, Any]:
    """Find or make a process group for each recipe, and return the groups by the recipes' names.

    All members of a group must call this. ``call`` goes into the names of new groups, so it must not repeat.
    """
    present, groups = recipes(), {}
    for old in wanted:
        alike = [
            each.name for each in present if (_stem(each.name), *each[1:]) == (_stem(old.name), *old[1:])
        ]
        name = old.name if old.name in alike else alike[0] if alike else _make(old, f"{old.name}@{call}")
        groups[old.name] = c10d.process_groups()[name]
    return groups


def whole_groups_for(wanted: list[GroupRecipe], size: int) -> dict[str, Any]:
    """At another world size than ``size``, the default group for each recipe that had all ranks."""
    return {each.name: dist.group.WORLD for each in wanted if len(each.members) == size}


def host_group(group: Any) -> Any:
    """Return a group of the same members that takes CPU tensors: ``group`` if it does, or else a gloo one.

    All members must call this, since the first call makes the gloo group.
    """
    if "gloo" in str(dist.get_backend(group)):
        return group
    recipe = GroupRecipe(f"host-{_stem(group.group_name)}", tuple(sorted(c10d.members(group))), "gloo")
    return groups_for([recipe], 0)[recipe.name]


def is_host_group_of(host: str, name: str) -> bool:
    """Whether the group named ``host`` is what ``host_group`` made for the group named ``name``."""
    return _stem(host) == f"host-{_stem(name)}"


def _stem(name: str) -> str:
    """Return a group's name without the suffix that it gets when it is made again."""
    return name.partition("@")[0]


def _make(recipe: GroupRecipe, name: str) -> str:
    """Make a group under an explicit name. torch's own naming uses a counter that all ranks must advance."""
    name += f"-{recipe.members[0]}"  # the groups of one mesh dimension may share their name
    naming, _torchs._process_group_name = _torchs._process_group_name, lambda *_, **__: name
    order: Any = {} if list(recipe.members) == sorted(recipe.members) else {"sort_ranks": False}
    try:
        dist.new_group(list(recipe.members), backend=recipe.backend, use_local_synchronization=True, **order)
    finally:
        _torchs._process_group_name = naming
    return name
