"""Just enough of a terminal to tell finished lines from progress bars."""

import re

_CONTROLS = re.compile(r"(\r\n|\n|\r|\x1b\[\d{0,3}[AFG]|\x1b\[2K)")
_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()].|[0-Z\\^-~])|\x07")
_CUT_CODE = re.compile(r"\x1b(?:\[[0-?]{0,40}|\][^\x07\x1b\n]{0,2000}\x1b?|[()])?\Z")
_SETTLE_S = 0.3
_LONGEST_LINE = 100_000


def without_codes(text: str) -> str:
    return _CODES.sub("", text)


def _if_understood(code: re.Match[str]) -> str:
    """Keep an escape code if it is a colour or a cursor move that is followed. Others would show as text."""
    return code[0] if re.fullmatch(r"\x1b\[[\d;:]*m", code[0]) or _CONTROLS.fullmatch(code[0]) else ""


class Bar(str):
    """A line that was drawn over itself."""


class Screen:
    """One stream of one rank. Rows are held until the cursor is not expected to come back to them.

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
        self._erased = -1  # down to this row, a display of several rows is being drawn again
        self._drawn = -1  # the row that was last drawn over
        self._highest = 0  # the highest row that the cursor has been in since then
        self._cut = ""  # the start of a control code, whose end is yet to come

    def feed(self, text: str, now: float) -> list[str]:
        """Take output, and return the lines that it finishes."""
        text, moves = self._cut + text, "\r" in text
        if "\x1b" in text or "\x07" in text:
            cut = _CUT_CODE.search(text)
            self._cut = cut[0] if cut else ""
            text = _CODES.sub(_if_understood, text.removesuffix(self._cut))
            moves = any(part != "\n" for part in _CONTROLS.findall(text))
        if not self._bars and not moves:
            *lines, self._rows[0] = (self._rows[0] + text).split("\n")
            return lines + (self.finish() if len(self._rows[0]) > _LONGEST_LINE else [])
        self._bars, self._touched = True, now
        lines = []
        plain = False  # the row under the cursor holds text that no carriage return came before
        for part in _CONTROLS.split(text):
            code = part[-1] if part.startswith("\x1b") and _CONTROLS.fullmatch(part) else None
            if part == "\r" or code == "G":
                self._overwrite = True
            elif code == "K":
                self._rows[self._cursor], self._overwrite = "", True
                self._erased = max(self._erased, self._cursor)
            elif code:
                self._move_up(int(part[2:-1] or 1))
                self._overwrite |= code == "F"
            elif part in ("\n", "\r\n"):
                self._cursor += 1
                self._overwrite = False
                self._rows += [""] * (self._cursor + 1 - len(self._rows))
                if plain:
                    lines += self._take_above(self._cursor)
                plain = False
            elif part:
                if self._overwrite:
                    if self._cursor == self._drawn:  # a whole redraw has passed, and left these rows alone
                        lines += self._take_above(self._highest)
                    self._drawn = self._highest = self._cursor
                row = self._rows[self._cursor]
                plain = plain or not (self._overwrite or row or self._cursor <= self._erased)
                drawn = self._overwrite or isinstance(row, Bar)
                row = part if self._overwrite else row + part
                self._rows[self._cursor] = Bar(row) if drawn else row
                self._overwrite = False
        return lines

    def settle(self, now: float) -> list[str]:
        """Return the rows above the cursor, if it has come to rest on a new line below them all."""
        is_below = self._cursor > self._erased and not self._rows[self._cursor]
        return self._take_above(self._cursor) if is_below and now - self._touched > _SETTLE_S else []

    def unfinished(self) -> list[str]:
        return [row for row in self._rows if row.strip()]

    def finish(self) -> list[str]:
        lines = self._take_above(self._cursor) + self.unfinished()
        self._rows, self._bars, self._erased, self._drawn = [""], False, -1, -1
        return lines

    def _move_up(self, rows: int) -> None:
        if rows == 1 and self._cursor == 0 <= self._erased and not self._rows[0]:
            # The upper rows of this display looked like plain lines. Make room to hold its next frame whole.
            self._rows.insert(0, "")
            self._erased, self._drawn = self._erased + 1, -1
        self._cursor = max(0, self._cursor - rows)
        self._highest = min(self._highest, self._cursor)

    def _take_above(self, row: int) -> list[str]:
        if not row:
            return []
        lines, self._rows = self._rows[:row], self._rows[row:]
        self._cursor, self._highest = self._cursor - row, 0
        self._erased, self._drawn = max(-1, self._erased - row), max(-1, self._drawn - row)
        self._bars = self._rows != [""] or self._erased >= 0
        return lines
