"""Assembling the state that one object should load, from the entries that each rank saved.

Each rank saved one entry for each name. Where the ranks held different parts of a model, ``parts`` merges
their keys, and each weight is taken from a rank that saved it. An optimizer's state then follows its
parameters. All of this works on encoded state, so no tensor is read.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from nbkit.display import rank_label
from nbkit.training.agreement import listed
from nbkit.training.checkpoint.folder import Folder
from nbkit.training.checkpoint.objects import Mismatch
from nbkit.training.checkpoint.parts import MergedKeys, Outline, SavedKey
from nbkit.training.checkpoint.values import as_node, fields_of

Entry = dict[str, Any]
"""What was saved under one name: its encoded ``state``, and the header from ``objects.describe``."""


class Assembly:
    """A checkpoint's entries as ``rank`` needs them. ``rank`` is None at another world size, or to export."""

    def __init__(self, folder: Folder, rank: int | None) -> None:
        self._folder, self._rank = folder, rank
        self._files: dict[int, dict[str, Entry]] = {}
        self.entries = self._file(rank or 0)
        self.differing = set(folder.manifest.by_rank if rank is None else ())
        """The names whose state differed by rank, so that one rank's has to serve for all."""
        self.left_over: dict[str, set[str]] = {}
        """The saved keys that this rank did not take, for each model that was assembled."""
        self._sources: dict[str, dict[str, SavedKey]] = {}

    def _file(self, rank: int) -> dict[str, Entry]:
        if rank not in self._files:
            self._files[rank] = self._folder.read_json(f"rank-{rank}.json")
        return self._files[rank]

    def by_rank(self, name: str) -> list[Entry]:
        """Return the entry that each rank saved under a name."""
        size = self._folder.manifest.world_size
        if name not in self._folder.manifest.by_rank:
            return [self.entries[name]] * size
        return [self._file(rank)[name] for rank in range(size)]

    def weights(self, name: str, target: Outline | None) -> Entry:
        """Return a model's or an EMA's entry with the keys of ``target``, or with all keys for None."""
        own = self.entries[name]
        is_staged = target is not None and target.stages
        has_weights = own["kind"] == "model" or "weights" in own
        if not has_weights or not (own.get("parts") or is_staged or name in self.differing):
            return own
        entries = self.by_rank(name)
        tables = [_tables(entry) for entry in entries]
        values = {
            SavedKey(rank, key): json.dumps([table[key] for table in theirs.values()])
            for rank, theirs in enumerate(tables)
            for key in next(iter(theirs.values()))
        }
        whole = MergedKeys([outline_of(entry) for entry in entries], values)
        keys = whole.match(target, self._rank) if target else {key: key for key in whole.sources}
        self.left_over[name] = whole.sources.keys() - keys.values()
        self.differing.discard(name)
        exacting = [set(entry.get("weights", ())) for entry in entries]
        chosen = self._sources[name] = {}
        for key, saved_key in keys.items():
            sources = whole.sources[saved_key]
            chosen[key] = next((source for source in sources if source.rank == self._rank), sources[0])
            if chosen[key].rank != self._rank and len({values[source] for source in sources}) > 1:
                if any(source.key in exacting[source.rank] for source in sources):
                    raise Mismatch(
                        f"{rank_label(source.rank for source in sources)} saved different weights as "
                        f"{saved_key}. Load it on {len(entries)} ranks, from which you can pull "
                        "one's. To have them put together, give each rank's part "
                        "keys of its own, or make it a PipelineStage before saving"
                    )
                self.differing.add(name)
        merged = {
            label: as_node({key: tables[source.rank][label][source.key] for key, source in chosen.items()})
            for label in tables[0]
        }
        frozen = [set(entry.get("frozen", ())) for entry in entries]
        state = merged[""] if own["kind"] == "model" else _with(own["state"], averages=as_node(merged))
        if "frozen" in own:
            own = own | {
                "frozen": [key for key, source in chosen.items() if source.key in frozen[source.rank]]
            }
        return own | {"state": state}

    def optimizer(self, name: str, groups: list[list[str | None]] | None) -> Entry:
        """Return an optimizer's entry for these groups of parameter names, or for all if None.

        Call ``weights`` for the optimizer's models first, since that decides where each parameter comes from.
        """
        own = self.entries[name]
        if groups is None and name not in self.differing:
            return own
        moved = {
            f"{model}.{key}": SavedKey(source.rank, f"{model}.{source.key}")
            for model, sources in self._sources.items()
            for key, source in sources.items()
        }
        if not moved and name not in self.differing:
            return own
        entries = self.by_rank(name)
        held = {
            SavedKey(rank, label): (index, position)
            for rank, entry in enumerate(entries)
            for index, group in enumerate(entry["parameters"])
            for position, (label, _) in enumerate(group)
        }
        labels = {source.key for source in held}
        if None in labels or any(None in group for group in groups or ()) or not moved:
            if name in self.differing and any(each["parameters"] != own["parameters"] for each in entries):
                raise Mismatch(
                    "each rank saved other parameters. Pass their model too, when saving and loading"
                )
            return own
        rank, assembled = self._rank or 0, tuple(f"{model}." for model in self._sources)
        others = {s.key: s for s in held if s.rank == rank and not s.key.startswith(assembled)}
        if not others and not self.differing & self._sources.keys():
            self.differing.discard(name)
        where = {label: source for label, source in (moved | others).items() if source in held}
        wanted = groups or [
            [label for label, source in where.items() if held[source][0] == index]
            for index in range(max(len(entry["parameters"]) for entry in entries))
        ]
        for index, group in enumerate(wanted):
            if unknown := [str(n) for n in group if n not in where or held[where[n]][0] != index]:
                raise Mismatch(f"the saved group did not hold {listed(unknown)}")
        picks = [{str(n): (where[n].rank, held[where[n]][1]) for n in group if n} for group in wanted]
        return own | _regrouped(entries, picks)


def outline_of(entry: Mapping[str, Any], keys: Iterable[str] | None = None) -> Outline:
    """Build an ``Outline`` from a saved entry, or from a live object's header and its ``keys``."""
    keys = next(iter(_tables(entry).values())) if keys is None else keys
    return Outline(list(keys), entry.get("stages", {}), entry.get("numbered", False))


def _tables(entry: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return an entry's encoded tensors by key, in one table for a model and one for each decay of an EMA."""
    state = fields_of(entry["state"])
    if entry["kind"] == "model":
        return {"": state}
    return {decay: fields_of(table) for decay, table in fields_of(state["averages"]).items()}


def _with(node: Any, **fields: Any) -> Any:
    return as_node(fields_of(node) | fields)


def _regrouped(entries: list[Entry], groups: list[dict[str, tuple[int, int]]]) -> Entry:
    """Build an optimizer's entry. ``groups`` gives each parameter's saved rank and position."""
    saved = [fields_of(entry["state"]) for entry in entries]
    saved_states = [fields_of(theirs["state"]) for theirs in saved]
    states, nodes, parameters, count = {}, [], [], 0
    for index, picks in enumerate(groups):
        ranks = {rank for rank, _ in picks.values()}
        having = (
            ranks or [rank for rank, theirs in enumerate(saved) if index < len(theirs["param_groups"])][:1]
        )
        if not having:
            raise Mismatch(f"it was saved with {index} groups, but has {len(groups)}")
        sources = {rank: fields_of(saved[rank]["param_groups"][index]) for rank in having}
        settings: list[Any] = [source | {"params": [], "param_names": []} for source in sources.values()]
        if any(each != settings[0] for each in settings):
            raise Mismatch(f"{rank_label(ranks)} had different settings for what is now one group")
        group = sources[min(having)] | {"params": list(range(count, count + len(picks)))}
        if "param_names" in group:
            group["param_names"] = [sources[rank]["param_names"][at] for rank, at in picks.values()]
        for number, (rank, at) in enumerate(picks.values(), count):
            if (state := saved_states[rank].get(sources[rank]["params"][at])) is not None:
                states[number] = state
        count += len(picks)
        nodes.append(as_node(group))
        parameters.append([[n, entries[r]["parameters"][index][at][1]] for n, (r, at) in picks.items()])
    return {"parameters": parameters, "state": as_node({"state": as_node(states), "param_groups": nodes})}


def joined_shares(shares: list[Any]) -> Any:
    """Merge the encoded states of an optimizer whose ranks each hold some parameters' state, as in ZeRO."""
    states: dict[int, Any] = {}
    for share in reversed(shares):
        states |= fields_of(fields_of(share)["state"])
    return _with(shares[0], state=as_node(dict(sorted(states.items()))))
