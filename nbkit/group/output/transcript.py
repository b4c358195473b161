"""Keeping a flood out of the notebook: its head and tail stay in the cell, and all of it goes to a file."""

import itertools
from collections import deque
from typing import TextIO

from nbkit.group.hosts import cleanup

HEAD_LINES = 500
HEAD_CHARACTERS = 100_000
TAIL_LINES = 20
_TAIL_WIDTH = 500
_numbers = itertools.count(1)


class Transcript:
    """The lines of one call. It opens a file only once the cell is full."""

    def __init__(self, *, has_limit: bool) -> None:
        self._has_limit = has_limit
        self._head: list[str] = []
        self._characters = 0
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._overflow = 0
        self._file: TextIO | None = None
        self.changed = False
        """Whether ``tail`` has changed since it was last read."""

    def admit(self, line: str, *, fits: bool = True) -> bool:
        """Record a line, and return whether the cell has room for it."""
        if fits and not self._has_limit:
            return True
        if self._file is None:
            self._characters += len(line)
            if fits and len(self._head) < HEAD_LINES and self._characters <= HEAD_CHARACTERS:
                self._head.append(line)
                return True
            path = cleanup.scratch_folder() / f"output-{next(_numbers)}.txt"
            self._file = path.open("w", encoding="utf-8")
            self._file.writelines(f"{each}\n" for each in self._head)
        self._file.write(f"{line}\n")
        self._tail.append(line)
        self._overflow += 1
        self.changed = True
        return False

    def clear(self) -> None:
        """Make room again, since the cell was cleared."""
        if self._file is None:
            self._head, self._characters = [], 0

    def tail(self) -> str:
        assert self._file is not None
        self._file.flush()
        self.changed = False
        lines = [line if len(line) <= _TAIL_WIDTH else f"{line[:_TAIL_WIDTH]} ..." for line in self._tail]
        omitted = self._overflow - len(lines)
        cut = f"{omitted:,} lines are left out" if omitted else "This is too much to show"
        note = f"... {cut}. Until the kernel ends, all output is in {self._file.name}"
        return "\n".join([note, *lines])

    def close(self) -> str | None:
        """Close the file, and return the last lines if there were too many to show."""
        if self._file is None:
            return None
        with self._file:
            return self.tail()
