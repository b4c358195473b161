"""The groups of this process, by name."""

from nbkit.errors import GroupError
from nbkit.group.group import Group

groups: dict[str, Group] = {}


def find_group(name: str | None) -> Group:
    """The group that a magic means: the one named, else the default, else the only one."""
    running = {key: group for key, group in groups.items() if not group.closed}
    if name is None:
        name = next(iter(running)) if len(running) == 1 else "default"
    if name in running:
        return running[name]
    if running:
        raise GroupError(f"No group called {name!r} is running. Pass --group with one of {sorted(running)}.")
    if name in groups:
        groups[name]._check_open()
    raise GroupError("No group is running. Run `group = nbkit.start(2)` first.")
