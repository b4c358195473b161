"""Merging the keys of a model of which each rank saved a part, such as a pipeline stage.

A stage's *place* is its index in the pipeline.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Outline(NamedTuple):
    """The keys of one rank's part of a model, and the pipeline stages that they belong to."""

    keys: list[str]
    stages: Mapping[str, int]
    """The place of each of this rank's stages, by the prefix of its keys."""
    numbered: bool
    """Whether nbkit made up those prefixes, to hold several stages in one module."""

    def locate(self, key: str) -> tuple[int | None, str]:
        """Return the place of a key's stage, or None if it has none, and the key within that stage."""
        prefix = max(filter(key.startswith, self.stages), key=len, default=None)
        return (None, key) if prefix is None else (self.stages[prefix], key.removeprefix(prefix))

    def by_place(self, key: str) -> str:
        """Return a key with its stage's place as the prefix."""
        place, inner = self.locate(key)
        return inner if place is None else f"{place}.{inner}"


class SavedKey(NamedTuple):
    """The rank that saved a weight, and the key under which it did."""

    rank: int
    key: str


class MergedKeys:
    """The keys that one whole model would have. ``sources`` lists where each of them was saved.

    Keys stay as they are where that tells the stages apart. Otherwise each begins with its stage's place.
    ``values`` gives each saved key a token, which is equal for equal weights.
    """

    def __init__(self, outlines: list[Outline], values: Mapping[SavedKey, object]) -> None:
        self._outlines = outlines
        places = {source: outlines[source.rank].locate(source.key)[0] for source in values}
        ordered = sorted(values, key=lambda source: (places[source] or 0, source.rank))
        prefixes = {item for outline in outlines for item in outline.stages.items()}
        if len(dict(prefixes)) == len(prefixes) and not any(outline.numbered for outline in outlines):
            self._keys = {source: source.key for source in ordered}
        else:
            self._keys = {source: outlines[source.rank].locate(source.key)[1] for source in ordered}
        if self._stages_clash(places, values):
            self._keys = {source: outlines[source.rank].by_place(source.key) for source in ordered}
        # A rank may hold the whole model and run one stage of it. Its copies of the others are stale.
        staged = {key for source, key in self._keys.items() if places[source] is not None}
        self.sources: dict[str, list[SavedKey]] = {}
        for source, key in self._keys.items():
            if places[source] is not None or key not in staged:
                self.sources.setdefault(key, []).append(source)

    def _stages_clash(self, places: Mapping[SavedKey, int | None], values: Mapping[SavedKey, object]) -> bool:
        """Whether two stages use one key for different things. They may share a table, or a tied weight."""
        stages: dict[int, dict[str, object]] = {}
        for source, key in self._keys.items():
            if (place := places[source]) is not None:
                stages.setdefault(place, {}).setdefault(key, values[source])
        first: dict[str, object] = {}
        return len(set(map(frozenset, stages.values()))) < len(stages) or any(
            first.setdefault(key, value) != value for stage in stages.values() for key, value in stage.items()
        )

    def match(self, target: Outline, rank: int | None) -> dict[str, str]:
        """Map as many of a target's keys as possible to merged keys.

        ``rank`` is the loading rank, whose own saved keys are tried too, or None at another world size.
        """
        plain = {key: key for key in self.sources}
        by_place = {self._outlines[s.rank].by_place(s.key): key for key, (s, *_) in self.sources.items()}
        choices = [plain, by_place]
        if rank is not None and _may_be_alike(self._outlines[rank].stages.values(), target.stages.values()):
            choices.append({source.key: key for source, key in self._keys.items() if source.rank == rank})
        if exact := next((names for names in choices if names.keys() == set(target.keys)), None):
            return exact
        spellings = [
            {key: target.by_place(key) for key in target.keys},
            {key: key for key in target.keys if not target.numbered},
            {key: target.locate(key)[1] for key in target.keys},
        ]
        found = [
            {key: names[spelt] for key, spelt in spelling.items() if spelt in names}
            for spelling in spellings
            for names in (plain, by_place)
        ]
        return max(found, key=len)


def _may_be_alike(saved: Iterable[int], given: Iterable[int]) -> bool:
    saved, given = sorted(saved), sorted(given)
    return saved == given or not (saved and given)
