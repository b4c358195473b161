"""After a fault: resetting a rank's training objects, and reporting whether the ranks still agree.

Each rank runs ``summarize_state``. The owner gives all summaries to ``recovery_report``, which compares them.
"""

import contextlib
import gc
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from nbkit._torch import c10d
from nbkit._torch.instances import living
from nbkit._torch.optimizers import unfinished_steps
from nbkit.display import rank_label
from nbkit.display.ranks import joined
from nbkit.parallel.baseline import Baseline, Change, Field
from nbkit.parallel.open_steps import accelerators
from nbkit.parallel.state import names_by_id, shared_modes, spread_objects, training_objects
from nbkit.parallel.unknown import outermost_without_adapter
from nbkit.tensors.checksum import fingerprint
from nbkit.tensors.dtypes import is_dtensor

_MOST_NAMED = 6


@dataclass
class StateSummary:
    """What one rank holds that must agree with the other ranks."""

    spoiled: bool = False
    """An optimizer step ran on the output of an aborted collective."""
    kinds: set[str] = field(default_factory=set)
    """The labels of the adapters that found a model."""
    split: bool = False
    """Whether ranks hold different parts of any model."""
    replicas: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)
    """For each replicated object: its name, the ranks that hold it, and a checksum of its weights."""
    doubts: set[str] = field(default_factory=set)
    """Each object that may still be in the middle of a step, and why."""
    positions: dict[str, list[str]] = field(default_factory=dict)
    """By name, how far each object of that name has come."""
    changes: dict[Field, Change] = field(default_factory=dict)
    """The counters, flags and modes, if the ranks train together."""
    cleared: set[str] = field(default_factory=set)
    """The optimizers whose gradients were dropped, apart from those of the models that were reset."""


def summarize_state(
    variables: Mapping[str, Any], baseline: Baseline, *, reset: bool, spoiled: bool
) -> StateSummary:
    """Describe every training object on this rank. With ``reset``, models first forget an unfinished step."""
    gc.collect()  # objects that are already garbage differ from rank to rank
    summary, names, models = StateSummary(spoiled), names_by_id(variables), spread_objects()
    for adapter, value in models:
        name = names.get(id(value), f"a {adapter.label} model")
        try:
            if reset:
                adapter.reset(value)
        except Exception as error:  # the other models can still be saved
            summary.doubts.add(f"{name}, which could not be reset ({str(error).rstrip('.')})")
            continue
        summary.kinds.add(adapter.label)
        summary.split |= adapter.splits
        if replicated := adapter.replicated(value):
            checksum = replica_checksum(replicated[1])
            summary.replicas.append((name, c10d.members(replicated[0]), checksum))
    summary.cleared = {
        names.get(id(each), f"one {type(each).__name__}") for each in baseline.drop_new_gradients()
    }
    if models or baseline.has_voted:
        summary.changes = baseline.changes()
    if (reset and models) or summary.cleared:
        for accelerator in accelerators():
            accelerator.step = 0  # it counts the gradients accumulated, which are now none
    for stranger in outermost_without_adapter() if reset else ():
        name = f"{names[id(stranger)]}, " if id(stranger) in names else ""
        summary.doubts.add(f"{name}a {type(stranger).__name__}, for which it has no adapter")
    for state in (*training_objects(), *shared_modes()):
        # An object may be half made, switched off, or of an unusual subclass.
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            # Without a shared model, each rank may well have a learning rate of its own.
            if (models or state.kind != "optimizer") and (position := state.position()):
                label = names.get(id(state.value), f"One {type(state.value).__name__}")
                summary.positions[label] = sorted([*summary.positions.get(label, ()), position])
    return summary


def replica_checksum(weights: Iterable[torch.Tensor], *, threads: bool = False) -> int:
    """A number that is equal on ranks whose replicas are. Shards differ by rank, and so are left out."""
    return hash(tuple(fingerprint(each, threads=threads) for each in weights if not is_dtensor(each)))


def drop_scaler_steps() -> bool:
    """Have each GradScaler forget a step that was cut short, and say whether any had one.

    Otherwise it takes the next gradients for unscaled, and applies them 65,536 times too large.
    """
    pending = list(filter(None, map(unfinished_steps, living(torch.amp.GradScaler))))
    for optimizer in living(torch.optim.Optimizer):
        if any(id(optimizer) in steps for steps in pending):
            optimizer.zero_grad()  # nothing would tell later which gradients are still scaled
            vars(optimizer).pop("grad_scale", None)
            vars(optimizer).pop("found_inf", None)
    for steps in pending:
        steps.clear()
    return bool(pending)


def recovery_report(
    summaries: Mapping[int, StateSummary],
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
    found = inconsistencies(summaries, steps)
    words = [f"The group was repaired{'.' if found else ' and your variables are intact.'}"]
    if doubts := sorted({doubt for summary in summaries.values() for doubt in summary.doubts}):
        words = [
            f"The ranks are in step again, but nbkit cannot vouch for {'; nor for '.join(doubts[:4])}"
            f"{f'; nor for {len(doubts) - 4} more' if len(doubts) > 4 else ''}. What was cut short there may "
            f"spoil the next step, so build it anew.{'' if found else ' Your other variables are intact.'}"
        ]
    if scaled:
        words.append("A GradScaler's unfinished step was dropped, with its gradients.")
    kinds = sorted({kind for summary in summaries.values() for kind in summary.kinds}, key=str.lower)
    if reset and kinds:
        named = " and ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))
        words.append(f"The gradients of {named} models were cleared.")
    if cleared := sorted({name for summary in summaries.values() for name in summary.cleared}):
        words.append(f"The gradients that this call left in {' and '.join(cleared[:4])} were cleared.")
    if found:
        found.append(_mend(summaries, steps, at_fault, rewind))
    return " ".join(words + found)


def _mend(
    summaries: Mapping[int, StateSummary], steps: Mapping[int, int], at_fault: Collection[int], rewind: str
) -> str:
    """The command that makes the ranks agree again. Shards have no second copy, so they must be reloaded."""
    sound = [rank for rank, each in summaries.items() if not each.spoiled]
    is_split = any(each.split for each in summaries.values())
    shards_differ = is_split and (len(sound) < len(summaries) or len(set(steps.values())) > 1)
    has_replicas = any(each.replicas for each in summaries.values())
    if not sound or (shards_differ and (rewind or not has_replicas)):
        return f"To be exact, run {rewind}." if rewind else "To be exact, load a checkpoint."
    best = max(sound, key=lambda rank: (steps.get(rank, 0), rank not in at_fault, -rank))
    shards = " For a sharded model, load a checkpoint." if shards_differ else ""
    return f"To make all ranks like rank {best}, run group.align({best}).{shards}"


def inconsistencies(summaries: Mapping[int, StateSummary], steps: Mapping[int, int]) -> list[str]:
    """Ways in which a fault left the ranks' models out of step."""
    found = []
    if spoiled := [rank for rank, summary in summaries.items() if summary.spoiled]:
        found.append(
            f"On {rank_label(spoiled)}, an optimizer step was queued on the GPU behind a collective that "
            "never ended, so do not trust the weights and optimizer state there."
        )
    checksums: dict[tuple[int, ...], dict[int, Counter[int]]] = {}
    for rank, summary in summaries.items():
        for _, members, checksum in summary.replicas:
            checksums.setdefault(members, {}).setdefault(rank, Counter())[checksum] += 1
    differing = {
        name
        for rank, summary in summaries.items()
        for name, members, checksum in summary.replicas
        # A model that only one rank still holds has no replica to differ from.
        if any(
            checksum not in held and held - checksums[members][rank] for held in checksums[members].values()
        )
    }
    if differing:
        found.append(f"The replicas of {' and '.join(sorted(differing))} now differ between ranks.")
    elif len(set(steps.values())) > 1 and any(summary.split for summary in summaries.values()):
        found.append(
            f"The ranks took between {min(steps.values())} and {max(steps.values())} optimizer steps in this "
            "call, so a sharded model's shards now differ in age."
        )
    for label in sorted({label for summary in summaries.values() for label in summary.positions}):
        held = {rank: each.positions[label] for rank, each in summaries.items() if label in each.positions}
        # Objects without a name can be matched only if every rank has as many.
        if len(set(map(len, held.values()))) == 1 and len(set(map(tuple, held.values()))) > 1:
            said = joined({rank: f"at {' and '.join(at[:3])}" for rank, at in held.items()})
            found.append(f"{label} differs between ranks: {said}.")
    apart = left_apart(summaries)
    for each in apart[:_MOST_NAMED]:
        changes = {rank: summary.changes[each] for rank, summary in summaries.items()}
        said = joined({rank: f"at {change.now:.40}" for rank, change in changes.items()})
        found.append(f"`{changes[min(changes)].label}` differs between ranks: {said}.")
    if apart[_MOST_NAMED:]:
        found.append(f"So do {len(apart) - _MOST_NAMED} more values.")
    return found


def left_apart(summaries: Mapping[int, StateSummary]) -> list[Field]:
    """The counters, flags and modes that were equal on all ranks before the fault, and no longer are."""
    tables = [summary.changes for summary in summaries.values()]
    return [
        each
        for each in (tables[0] if tables else ())
        if all(each in table for table in tables)
        and len({table[each].before for table in tables}) == 1
        and len({table[each].now for table in tables}) > 1
    ]
