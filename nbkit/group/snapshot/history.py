"""Which automatic snapshots to keep: many near the present, and ever fewer further back."""

from collections.abc import Container, Sequence

from nbkit.group.snapshot.record import Snapshot

MOST_KEPT = 12
MEMORY_SHARE = 0.25
"""What automatic snapshots may take of the memory that a host would have free without them."""


def least_needed(history: Sequence[Snapshot], kept: Container[Snapshot | None]) -> Snapshot | None:
    """The one to drop first, from a history that is oldest first.

    The newest always stays, as do the newest with finite weights and those that are to be ``kept``. The last
    of each earlier run goes only after all others, and the shortest run's first.
    """
    finite = [each for each in history if each._facts.is_finite][-1:]
    ends = {each._facts.run: each for each in history if each._facts.is_finite}.values()
    count = len(history)

    def need(at: int) -> tuple[bool, float]:
        if history[at] in ends:
            return True, history[at].step
        age, after = history[-1]._key[1] - history[at]._key[1], history[at + 1]._key[1]
        gap = after - history[at - 1]._key[1] if at else age  # that dropping it would leave
        return False, gap / max(age, 1)

    places = [at for at in range(count - 1) if history[at] not in kept and history[at] not in finite]
    if len(ends) > MOST_KEPT // 2:  # else many short runs would leave the present one no history
        places = [at for at in places if history[at] in ends][:-1] or places
    return history[min(places, key=need)] if places else None


def host_bytes(snapshots: Sequence[Snapshot], apart_from: Sequence[Snapshot] = ()) -> dict[str, int]:
    """By host, the memory that these snapshots hold between them, and that the others do not."""
    files = {key: size for each in snapshots for key, size in each._facts.files.items()}
    shared = {key for each in apart_from for key in each._facts.files}
    totals: dict[str, int] = {}
    for key in files.keys() - shared:
        totals[key[0]] = totals.get(key[0], 0) + files[key]
    return totals
