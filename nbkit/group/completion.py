"""Tab and Shift+Tab in a ``%%ranks`` cell.

They follow the rule for names. If an expression begins with a name that is the ranks' own, a rank's IPython
answers, also during a background run. For any other, the notebook's does.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from IPython.core.completer import Completion
from IPython.utils.tokenutil import token_at_cursor

from nbkit.errors import GroupError
from nbkit.group.group import Group
from nbkit.group.named import find_group
from nbkit.group.protocol.deltas import PREDEFINED
from nbkit.group.protocol.messages import Complete, Inspect
from nbkit.group.selection import options_in, select_ranks

_PATIENCE_S = 10.0  # a rank's first answer imports IPython and jedi
_CLOSED = re.compile(r"""\([^()\[\]]*\)|\[[^()\[\]]*\]""")
_CHAIN = r"(?<![\w.])([^\W\d]\w*)(?:\.\w*|\0)*"
_SUBJECT = re.compile(rf"""{_CHAIN}(?:\.\w*|\[\s*["'][^"'\n]*)$""")
_OPEN_CALL = re.compile(rf"{_CHAIN}\([^()]*$")


class _Place(NamedTuple):
    """A cursor in code that will run on some ranks. In ``code``, spaces stand for the magic."""

    group: Group
    ranks: list[int]
    code: str

    def names_of(self, rank: int) -> set[str]:
        scope = self.group._owner.state().health.scopes.get(rank)
        return {*PREDEFINED, *self.group._sender.owned[rank], *(scope.names if scope else ())}

    def ask(self, name: str, about: Complete | Inspect) -> Any:
        """The answer of the first rank that has a name, or None."""
        living = [rank for rank in self.ranks if rank in self.group._owner.state().health.living]
        owners = (rank for rank in living if name in self.names_of(rank))
        # A running cell's names are reported only at its end, so one that the notebook lacks may be there.
        rank = next(owners, None if name in vars(sys.modules["__main__"]) else next(iter(living), None))
        answer = None if rank is None else self.group._owner.ask([rank], about, _PATIENCE_S).get(rank)
        return answer if isinstance(answer, list | dict) else None


def install(shell: Any) -> None:
    # Before version 8.6, as on Colab, IPython shows a matcher only the line and not the cell.
    shell.Completer.completions = functools.partial(_completions, shell, shell.Completer.completions)
    if kernel := getattr(shell, "kernel", None):
        kernel.do_inspect = functools.partial(_inspect, kernel.do_inspect)


def _place_in(text: str, cursor: int) -> _Place | None:
    """Return None if the cursor is in code for the notebook."""
    line_start = text.rfind("\n", 0, cursor) + 1
    if magic := re.compile(r"\s*(?:%%(?:time|capture)\b.*\s+)*%%ranks\b(.*)\n").match(text, 0, cursor):
        options, choice = options_in(magic[1].partition("#")[0], anywhere=True)
        code = re.sub(".", " ", magic[0]) + text[magic.end() :]
    elif magic := re.compile(r" *%ranks +(.*)").match(text, line_start, cursor):
        (options, statement), choice = options_in(magic[1], anywhere=False), ""
        start = text.rindex(statement, 0, cursor)
        code = "\n" * start + text[start:]
    else:
        return None
    try:
        group = find_group(options.get("--group"))
        with group._packing:
            group._apply_receipts()
        return _Place(group, select_ranks(options.get("--ranks") or choice or None, group.size), code)
    except (GroupError, ValueError):
        return None


def _completions(shell: Any, notebooks: Callable[[str, int], Any], text: str, cursor: int) -> Iterator[Any]:
    if (place := _place_in(text, cursor)) is None:
        yield from notebooks(text, cursor)
        return
    before, count = place.code[:cursor], 1
    while count:
        before, count = _CLOSED.subn("\0", before)
    subject, call = _SUBJECT.search(before), _OPEN_CALL.search(before)
    asked = Complete(place.code, cursor, shell.Completer.use_jedi)
    offers = place.ask(root[1], asked) if (root := subject or call) else None
    found = [Completion(*offer[:3], type=offer[3], signature=offer[4]) for offer in offers or ()]
    if not (subject and (found or any(subject[1] in place.names_of(rank) for rank in place.ranks))):
        found += notebooks(place.code, cursor)
    if not subject and (word := re.search(r"(?<![\w.%'\"])\w*$", before)):
        names = sorted(set().union(*map(place.names_of, place.ranks)))
        own = [name for name in names if name.startswith(word[0]) and (word[0] or name[0] != "_")]
        found += [Completion(cursor - len(word[0]), cursor, name, type="", signature="") for name in own]
    wants_magic = before.rpartition("\n")[2].lstrip().startswith("%")
    yield from {
        place.code[: each.start] + each.text: each
        for each in found
        if wants_magic or not each.text.startswith("%")
    }.values()


def _inspect(notebooks: Callable[..., Any], code: str, cursor: int, detail_level: int = 0, *rest: Any) -> Any:
    if (place := _place_in(code, cursor)) is None:
        return notebooks(code, cursor, detail_level, *rest)
    name = token_at_cursor(place.code, cursor)
    if name and (data := place.ask(name.partition(".")[0], Inspect(name, detail_level))):
        return {"status": "ok", "found": True, "data": data, "metadata": {}}
    return notebooks(place.code, cursor, detail_level, *rest)
