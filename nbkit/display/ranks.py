"""Grouping ranks by what they have in common, and naming such groups in messages."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby
from typing import TypeVar

V = TypeVar("V", bound=Hashable)


def rank_label(ranks: Iterable[int]) -> str:
    """Name some ranks briefly.

    Args:
        ranks: The ranks, in any order. Three or more in a row become a range.

    >>> rank_label([1]), rank_label([0, 1]), rank_label([5, 0, 1, 2])
    ('rank 1', 'ranks 0, 1', 'ranks 0-2, 5')
    """
    ordered = sorted(set(ranks))
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts.extend([f"{run[0]}-{run[-1]}"] if len(run) > 2 else run)
    return f"rank{'' if len(ordered) == 1 else 's'} {', '.join(parts)}"


def ranks_by_value(pairs: Iterable[tuple[int, V]]) -> dict[V, list[int]]:
    """Return the ranks that have each value, from the lowest rank up.

    >>> ranks_by_value({2: "same", 1: "odd", 0: "same"}.items())
    {'same': [0, 2], 'odd': [1]}
    """
    alike: dict[V, list[int]] = {}
    for rank, value in sorted(pairs, key=lambda pair: pair[0]):
        alike.setdefault(value, []).append(rank)
    return alike


def joined(by_rank: Mapping[int, str], most: int = 6) -> str:
    """Join each rank's phrase into one text, with equal phrases once. ``wait{s}`` agrees with its ranks.

    >>> joined({0: "wait{s}", 1: "wait{s}", 2: "run{s}"})
    'ranks 0, 1 wait; rank 2 runs'
    """
    parts = [
        f"{rank_label(ranks)} {text.replace('{s}', 's' if len(ranks) == 1 else '')}"
        for text, ranks in ranks_by_value(by_rank.items()).items()
    ]
    return "; ".join(parts[:most]) + (f"; and {len(parts) - most} more" if len(parts) > most else "")
