"""``%%ranks`` and ``%ranks``, Tab completion inside them, and ``%debug`` after them."""

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.completer import Completion
from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from nbkit.display import get_sink
from nbkit.errors import GroupError
from nbkit.group.following import MovedToBackground
from nbkit.group.named import find_group
from nbkit.group.protocol.deltas import PREDEFINED
from nbkit.group.protocol.messages import Attributes
from nbkit.group.selection import select_ranks

_OPTION = re.compile(
    r"\s*(?:(--background|--now|--keep|--profile)(?!\S)|(--group|--ranks)[=\s]\s*(\[[^\]]*\]|\S+))"
)


def register(shell: Any) -> None:
    @no_var_expand  # braces and dollars in the line are Python's
    def ranks(line: str, cell: str | None = None) -> Any:
        """Run code on the ranks of a group.

        %%ranks [RANKS] [--group NAME] [--background | --now] [--keep] [--profile]
            The cell, on all ranks or some: 0, or 0,2, or 0 2, or [0, 1], or 1-3. With --now, a
            background run is paused for it, and with --keep that run goes on with the modes and random
            states that the cell leaves. With --profile, its result is where the ranks' time went.
        %ranks [--ranks RANKS] [--group NAME] [--now] [--keep] [--profile] STATEMENT
            One line. With no statement, shows the group's status.
        """
        return _run(shell, line, cell)

    if not shell.find_cell_magic("ranks"):
        # Before version 8.6, as on Colab, IPython shows a matcher only the line and not the cell.
        shell.Completer.completions = functools.partial(_completions, shell.Completer.completions)
        shell.debugger = functools.partial(_debug, shell, shell.debugger)
    shell.register_magic_function(ranks, "line_cell")
    get_sink()  # made now, so that it hears the end of this very cell


def _debug(shell: Any, ipythons: Callable[[bool], None], force: bool = False) -> None:
    """Send ``%debug`` and ``%pdb`` to the rank that failed. The kernel's own frames only show it waiting."""
    name = getattr(getattr(sys, "last_value", None), "_group_name", None)
    if name is None or not (force or shell.call_pdb):
        return ipythons(force)
    try:
        find_group(name).debug()
    except GroupError as error:
        print(error, file=sys.stderr)


def _options(line: str, *, anywhere: bool) -> tuple[dict[str, str], str]:
    """The options in a magic's line, and the rest of it."""
    options = {}
    while match := (_OPTION.search if anywhere else _OPTION.match)(line):
        options[match[1] or match[2]] = (match[3] or "").strip("'\"")
        line = line[: match.start()] + line[match.end() :]
    return options, line.strip()


def _run(shell: Any, line: str, cell: str | None) -> Any:
    options, rest = _options(line if cell is None else line.partition("#")[0], anywhere=cell is not None)
    if unknown := (re.match if cell is None else re.search)(r"--[a-z]\S*", rest):
        raise UsageError(
            f"{unknown[0]} is not understood. The options are --background, --now, --keep, --profile, "
            "--group NAME and --ranks."
        )
    if {"--background", "--now"} <= options.keys():
        raise UsageError("--background queues a cell behind the run, and --now runs it at once. Choose one.")
    group = find_group(options.get("--group"))
    if cell is None and not rest:
        shell.display_pub.publish(group._status().bundle())
        return None
    choice = options.get("--ranks") or (rest if cell is not None else None) or None
    try:
        select_ranks(choice, group.size)
    except ValueError as error:
        raise UsageError(str(error)) from None
    source = _as_python(shell, rest if cell is None else cell)
    if cell is not None:  # keep the line numbers of the editor, whose first line is the magic
        source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + source.lstrip("\n")
    label, background = f"cell {_cell_number(shell)}", "--background" in options
    try:
        with group.paused() if "--now" in options else contextlib.nullcontext():
            return group._execute(
                source,
                choice,
                label,
                background=background,
                waits=True,
                profiled="--profile" in options,
                keep="--keep" in options,
            )
    except MovedToBackground as moved:
        if cell is None or shell.displayhook.exec_result is None:
            raise
        # No error is shown. But a cell that counts as failed keeps Run All from going on with half a run.
        shell.displayhook.exec_result.error_in_exec = moved
        print(f"nbkit: {moved}")
        return None


def _as_python(shell: Any, cell: str) -> str:
    """Translate IPython's syntax. Valid Python stays so, though the ranks' ``run`` is a magic's name here."""
    source: str = shell.input_transformer_manager.transform_cell(cell)
    try:
        ast.parse(source)
    except (SyntaxError, ValueError):
        source = shell.transform_cell(cell)  # which also knows magics without their % sign
    return source


def _cell_number(shell: Any) -> int:
    # Some IPython versions advance execution_count before the cell runs, and some after.
    result = shell.displayhook.exec_result
    return int(getattr(result, "execution_count", None) or shell.execution_count)


def _completions(ipythons: Callable[[str, int], Any], text: str, offset: int) -> Iterator[Any]:
    ours = _ranks_names(text, text[:offset].rpartition("\n")[2])
    yield from (Completion(offset - typed, offset, name, type="", signature="") for name, typed in ours)
    yield from ipythons(text, offset)


def _ranks_names(text: str, line: str) -> list[tuple[str, int]]:
    """The names that could follow the ``line`` so far, each with how much of it is typed."""
    first = text.lstrip().partition("\n")[0]
    word = re.search(r"(?<![\w.)\]'\"])((?:[^\W\d]\w*\.)*)(\w*)$", line)
    if not (word and (first.startswith("%%ranks") or line.lstrip().startswith("%ranks "))):
        return []
    try:
        group = find_group(_options(first, anywhere=True)[0].get("--group"))
    except GroupError:
        return []
    path, start = word[1].split(".")[:-1], word[2]
    health = group._owner.state().health
    names = set(PREDEFINED).union(
        *group._sender.owned, *(each.names for each in list(health.scopes.values()))
    )
    if path:
        answers = group._owner.ask(health.living[:8], Attributes(path), timeout=0.5)
        names = {name for answer in answers.values() if isinstance(answer, list) for name in answer}
    found = [name for name in sorted(names) if name.startswith(start) and (start or not name.startswith("_"))]
    return [(name, len(start)) for name in found]
