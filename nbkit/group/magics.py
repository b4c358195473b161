"""``%%ranks`` and ``%ranks``, and ``%debug`` after them."""

import ast
import bdb
import contextlib
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from nbkit.display import get_sink
from nbkit.errors import GroupError, RankError
from nbkit.group import completion
from nbkit.group.following import MovedToBackground, end_cell_quietly
from nbkit.group.named import find_group
from nbkit.group.selection import options_in, select_ranks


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
        completion.install(shell)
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


def _run(shell: Any, line: str, cell: str | None) -> Any:
    options, rest = options_in(line if cell is None else line.partition("#")[0], anywhere=cell is not None)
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
        if cell is None or not end_cell_quietly(moved):
            raise
        print(f"nbkit: {moved}")
    except RankError as error:
        if not (isinstance(error.__cause__, bdb.BdbQuit) and end_cell_quietly(error)):
            raise
        print("nbkit: you left the debugger, which ended the cell.", str(error).splitlines()[-1])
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
