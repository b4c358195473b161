"""How a set of ranks is written."""

from collections.abc import Iterable
from itertools import groupby


def rank_label(ranks: Iterable[int]) -> str:
    """Name some ranks briefly.

    >>> rank_label([1]), rank_label([0, 1]), rank_label([5, 0, 1, 2])
    ('rank 1', 'ranks 0, 1', 'ranks 0-2, 5')
    """
    ordered = sorted(set(ranks))
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts.extend([f"{run[0]}-{run[-1]}"] if len(run) > 2 else run)
    return f"rank{'' if len(ordered) == 1 else 's'} {', '.join(parts)}"
