"""Just enough of a terminal to tell finished lines from progress bars."""

import re

_CONTROLS = re.compile(r"(\r\n|\n|\r|\x1b\[A)")
_SETTLE_S = 0.3
_LONGEST_LINE = 100_000


class Screen:
    """One stream of one rank.

    >>> screen = Screen()
    >>> screen.feed("one\\n\\r 10%\\r 90%", now=0), screen.unfinished()
    (['one'], [' 90%'])
    >>> screen.feed("\\r100%\\ntwo\\n", now=0)
    ['100%', 'two']
    """

    def __init__(self) -> None:
        self._rows = [""]
        self._cursor = 0
        self._overwrite = False
        self._bars = False
        self._touched = 0.0

    def feed(self, text: str, now: float) -> list[str]:
        """Take output, and return the lines that it finishes."""
        if not self._bars and "\r" not in text and "\x1b[A" not in text:
            *lines, self._rows[0] = (self._rows[0] + text).split("\n")
            return lines + (self.finish() if len(self._rows[0]) > _LONGEST_LINE else [])
        self._bars, self._touched = True, now
        lines = []
        plain = False  # the row under the cursor holds text that no carriage return came before
        for part in _CONTROLS.split(text):
            if part == "\r":
                self._overwrite = True
            elif part == "\x1b[A":
                self._cursor = max(0, self._cursor - 1)
            elif part in ("\n", "\r\n"):
                self._cursor += 1
                self._overwrite = False
                self._rows += [""] * (self._cursor + 1 - len(self._rows))
                if plain:
                    lines += self._take_above()
                plain = False
            elif part:
                row = self._rows[self._cursor]
                plain = plain or not (self._overwrite or row)
                self._rows[self._cursor] = part if self._overwrite else row + part
                self._overwrite = False
        return lines

    def settle(self, now: float) -> list[str]:
        """Bars above the cursor are finished once it stays below: nested bars move down and straight up."""
        return self._take_above() if self._cursor and now - self._touched > _SETTLE_S else []

    def unfinished(self) -> list[str]:
        return [row for row in self._rows if row.strip()]

    def finish(self) -> list[str]:
        lines = self._take_above() + self.unfinished()
        self._rows, self._bars = [""], False
        return lines

    def _take_above(self) -> list[str]:
        lines, self._rows = self._rows[: self._cursor], self._rows[self._cursor :]
        self._cursor = 0
        self._bars = self._rows != [""]
        return lines
