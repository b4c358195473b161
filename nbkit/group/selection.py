"""Reading a choice of ranks, as people type it."""

import operator
import re
from collections.abc import Iterable

Ranks = int | str | Iterable[int] | None


def select_ranks(choice: Ranks, size: int) -> list[int]:
    """The ranks that ``choice`` names, in order.

    >>> [select_ranks(choice, 4) for choice in ("0", "0,2", "0 2", "[0, 1]", "1-3", "", 3)]
    [[0], [0, 2], [0, 2], [0, 1], [1, 2, 3], [0, 1, 2, 3], [3]]
    """
    if choice is None or (isinstance(choice, str) and choice.strip() in ("", "all")):
        return list(range(size))
    if isinstance(choice, str):
        spans = _parse(choice)
    else:
        spans = [(operator.index(r),) * 2 for r in (choice if isinstance(choice, Iterable) else [choice])]
    if not spans:
        raise ValueError(f"{choice!r} selects no rank. Leave it out to use them all.")
    for rank in (end for span in spans for end in span):
        if not 0 <= rank < size:
            raise ValueError(f"There is no rank {rank} in a group of {size}. Choose from 0 to {size - 1}.")
    return sorted({rank for span in spans for rank in range(span[0], span[1] + 1)})


def _parse(text: str) -> list[tuple[int, ...]]:
    spans: list[tuple[int, ...]] = []
    for word in re.sub(r"\s*-\s*", "-", text.strip().strip("[]()")).replace(",", " ").split():
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", word)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(
                f"{text!r} is not a choice of ranks. Write it like 0, or 0,2, or [0, 1], or 1-3."
            )
        spans.append((int(match[1]), int(match[2] or match[1])))
    return spans


_OPTION = re.compile(
    r"\s*(?:(--background|--now|--keep|--profile)(?!\S)|(--group|--ranks)[=\s]\s*(\[[^\]]*\]|\S+))"
)


def options_in(line: str, *, anywhere: bool) -> tuple[dict[str, str], str]:
    """The options in the line of ``%%ranks`` or ``%ranks``, and the rest of it."""
    options = {}
    while match := (_OPTION.search if anywhere else _OPTION.match)(line):
        options[match[1] or match[2]] = (match[3] or "").strip("'\"")
        line = line[: match.start()] + line[match.end() :]
    return options, line.strip()
