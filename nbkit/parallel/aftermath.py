"""Saying what state a repair has left the ranks' models in."""

from collections import Counter
from collections.abc import Collection, Mapping

from nbkit.display import rank_label
from nbkit.display.ranks import joined
from nbkit.parallel.inventory import Inventory


def aftermath(
    inventories: Mapping[int, Inventory],
    steps: Mapping[int, int],
    *,
    reset: bool,
    scaled: bool,
    at_fault: Collection[int] = (),
    rewind: str = "",
) -> str:
    """The closing words of an error. ``steps`` are the optimizer steps that each rank began in the call.

    ``reset`` says that the models were told to forget a step cut short, and ``scaled`` that a GradScaler did.
    ``rewind`` is the command that goes back to a snapshot, if there is one.
    """
    words = ["The group was repaired and your variables are intact."]
    if doubts := sorted({doubt for inventory in inventories.values() for doubt in inventory.doubts}):
        words = [
            f"The ranks are in step again, but nbkit cannot vouch for {'; nor for '.join(doubts[:4])}"
            f"{f'; nor for {len(doubts) - 4} more' if len(doubts) > 4 else ''}. What was cut short there may "
            "spoil the next step, so build it anew. Your other variables are intact."
        ]
    if scaled:
        words.append("A GradScaler's unfinished step was dropped, with its gradients.")
    kinds = sorted({kind for inventory in inventories.values() for kind in inventory.kinds}, key=str.lower)
    if reset and kinds:
        named = " and ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))
        words.append(f"The gradients of {named} models were cleared.")
    if found := _inconsistencies(inventories, steps):
        found.append(_mend(inventories, steps, at_fault, rewind))
    return " ".join(words + found)


def _mend(
    inventories: Mapping[int, Inventory], steps: Mapping[int, int], at_fault: Collection[int], rewind: str
) -> str:
    """One command. Shards have no second copy, so only the past can mend them."""
    sound = [rank for rank, each in inventories.items() if not each.spoiled]
    is_split = any(each.split for each in inventories.values())
    shards_differ = is_split and (len(sound) < len(inventories) or len(set(steps.values())) > 1)
    has_replicas = any(each.replicas for each in inventories.values())
    if not sound or (shards_differ and (rewind or not has_replicas)):
        return f"To be exact, run {rewind}." if rewind else "To be exact, load a checkpoint."
    best = max(sound, key=lambda rank: (steps.get(rank, 0), rank not in at_fault, -rank))
    shards = " For a sharded model, load a checkpoint." if shards_differ else ""
    return f"To make all ranks like rank {best}, run group.align({best}).{shards}"


def _inconsistencies(inventories: Mapping[int, Inventory], steps: Mapping[int, int]) -> list[str]:
    """Ways in which a fault left the ranks' models out of step."""
    found = []
    if spoiled := [rank for rank, inventory in inventories.items() if inventory.spoiled]:
        found.append(
            f"On {rank_label(spoiled)}, an optimizer step was queued on the GPU behind a collective that "
            "never ended, so do not trust the weights and optimizer state there."
        )
    checksums: dict[tuple[int, ...], dict[int, Counter[int]]] = {}
    for rank, inventory in inventories.items():
        for _, members, checksum in inventory.replicas:
            checksums.setdefault(members, {}).setdefault(rank, Counter())[checksum] += 1
    differing = {
        name
        for inventory in inventories.values()
        for name, members, checksum in inventory.replicas
        if any(checksum not in held for held in checksums[members].values())
    }
    if differing:
        found.append(f"The replicas of {' and '.join(sorted(differing))} now differ between ranks.")
    elif len(set(steps.values())) > 1 and any(inventory.split for inventory in inventories.values()):
        found.append(
            f"The ranks took between {min(steps.values())} and {max(steps.values())} optimizer steps in this "
            "call, so a sharded model's shards now differ in age."
        )
    for label in sorted({label for inventory in inventories.values() for label in inventory.positions}):
        held = {rank: each.positions[label] for rank, each in inventories.items() if label in each.positions}
        # Objects without a name can be matched only if every rank has as many.
        if len(set(map(len, held.values()))) == 1 and len(set(map(tuple, held.values()))) > 1:
            said = joined({rank: f"at {' and '.join(at[:3])}" for rank, at in held.items()})
            found.append(f"{label} differs between ranks: {said}.")
    return found
