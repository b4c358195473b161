"""One rank's finished lines, as the items that are compared with other ranks' to be shown once."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from nbkit.group.output.screen import Bar
from nbkit.group.protocol.messages import BLOCK_GOES_ON

_HOLD_S = 0.5
_TQDM = re.compile(r"(.*?)(?: *\d+%\|.*?\| *)?([\d.]+[kMGT]?)(/\S+|[a-zA-Z]*) \[[\d:]+[<,].*\] *")


class BarPosition(NamedTuple):
    """What tqdm's bars have in common where ranks have come equally far. Their times always differ."""

    title: str
    done: str
    of: str


def bar_position(row: str) -> BarPosition | None:
    """Read a row as one of tqdm's bars.

    >>> bar_position("epoch 1:  50%|##  | 2/4 [00:01<00:01,  2.0it/s, loss=3]")
    BarPosition(title='epoch 1:', done='2', of='/4')
    """
    match = _TQDM.fullmatch(row) if len(row) < 1000 else None
    return BarPosition(*match.groups()) if match else None


class Blocks:
    r"""Joins the lines that one stream of one rank has written at once.

    >>> blocks = Blocks()
    >>> blocks.add(["one", "a\x1e"], now=0), blocks.add(["b"], now=0)
    (['one'], ['a\nb'])
    """

    def __init__(self) -> None:
        self._open: list[str] = []
        self._since = 0.0

    def add(self, lines: Iterable[str], now: float) -> list[str]:
        """Take finished lines, and return the blocks that they complete, or that have waited too long."""
        blocks: list[str] = []
        for line in lines:
            if isinstance(line, Bar):
                blocks += [*self._close(), Bar(line.removesuffix(BLOCK_GOES_ON))]
            elif line.endswith(BLOCK_GOES_ON):
                self._open.append(line[:-1])
                self._since = now
            else:
                self._open.append(line)
                blocks += self._close()
        return blocks + (self._close() if now >= self._since + _HOLD_S else [])

    def _close(self) -> list[str]:
        lines, self._open = self._open, []
        return ["\n".join(lines)] if lines else []
