"""Writing CSV so that a spreadsheet shows names as text, and numbers as numbers."""

import csv
import functools
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Matches just before the first sign of a formula, in its ASCII or full-width form. Where the list separator
# is a semicolon or a tab, a cell also begins after one of those, whatever the quotes say.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")
_MONTH = "jan|feb|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug|sept?|oct|nov|dec"
# Matches a name that would become a number, a date, a time or a truth value, such as 1e-3 or 007.
_VALUE = re.compile(
    rf"[\s($.]*\d[-\d\s.,:/%)]*(?:e[-+]?\d+|[ap]m)?\s*|true|false|(?:\d+[- ])?(?:{_MONTH})[- ]?\d+",
    re.IGNORECASE,
)


def _as_text(name: str) -> str:
    marked = _FORMULA.sub("'", name)
    return "'" + marked if name.startswith(("'", "\t", "\r")) or _VALUE.fullmatch(name) else marked


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Return the rows as CSV, with an apostrophe before any text that a spreadsheet would compute or convert.

    >>> to_csv(["run", "value"], [{"run": "=1+1", "value": -0.5}])
    b"run,value\\n'=1+1,-0.5\\n"
    """
    as_text, line = functools.cache(_as_text), io.StringIO()
    writer, lines = csv.writer(line), [",".join(columns)]
    for row in rows:
        # With its own line ending, the writer quotes a lone carriage return in every version of Python.
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in map(row.get, columns))
        lines.append(line.getvalue().removesuffix("\r\n"))
        line.truncate(line.seek(0))
    text = "\n".join(lines) + "\n"
    # Excel takes a file without the byte order mark to be in the local code page.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")
