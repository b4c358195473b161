"""Reading a notebook's cells as statements of plain Python, with IPython's syntax translated."""

import ast
import contextlib
import json
import re
import shlex
from pathlib import Path
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from nbkit.export.source import literal, replace_calls, split_statements
from nbkit.export.statements import OS, RUNTIME, Place, Statement, declared_global, dotted, names_bound
from nbkit.group.selection import options_in, select_ranks

_SHOWING_MAGICS = re.compile(
    r"aimport|autoreload|cat|config|debug|history|html|HTML|javascript|js|latex|ls|markdown|matplotlib|pdb|"
    r"pinfo2?|precision|pwd|pycat|(re)?load_ext|svg|tensorboard|whos?|xmode"
)
_SHOWING_COMMANDS = re.compile(r"\s*(cat|df|du|free|head|ls|nvidia-smi|pwd|tail|tree|wc)\b[^>;&|]*")
_INSTALLERS = re.compile(r"\b(pip3?|conda|mamba|micromamba|apt|apt-get)\b.* (install|uninstall|update)\b")
_LAUNCHERS = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)|accelerate launch|nbkit\W+export\b")
_WRAPPERS = ("time", "capture", "prun")
_MOST_RANKS = 1 << 16


class NotCarriedOver(Exception):
    """A statement has no counterpart in a script. The message says why."""


def read_cells(path: Path) -> list[dict[str, Any]]:
    """Return a notebook's cells, each with its source as one text."""
    try:
        cells: list[dict[str, Any]] = json.loads(path.read_bytes())["cells"]
        for cell in cells:
            cell["source"] = re.sub(r"\r\n?", "\n", "".join(cell["source"]))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not a Jupyter notebook of format 4 ({error!r}). Give the .ipynb file first."
        ) from None
    return cells


class CellReader:
    """Turns cells into statements, in order."""

    def __init__(self, folder: Path) -> None:
        self.statements: list[Statement] = []
        self._folder, self._number = folder, 0
        self._written: dict[str, str] = {}  # the files of %%writefile cells
        self._script_names: set[str] = set()

    def read(self, cell: dict[str, Any]) -> None:
        """Add the statements of the next cell."""
        self._number += 1
        source, tags = cell["source"], cell.get("metadata", {}).get("tags", ())
        if not source.strip():
            return
        if cell.get("cell_type") != "code":
            self._add(source, Place.COMMENT)
        elif tag := next((tag for tag in ("raises-exception", "skip-execution") if tag in tags), None):
            self._add(source, Place.LEFT_OUT, problem=f"It is tagged {tag}.")
        else:
            first = len(self.statements)
            self._code(source)
            errors = [each["ename"] for each in cell.get("outputs", ()) if "ename" in each]
            if errors and (kept := [each for each in self.statements[first:] if each.is_code]):
                kept[0].problem = f"It ended with {errors[0]} in the notebook, and the script runs all of it."

    def _add(self, text: str, place: Place = Place.EVERY_RANK, **details: Any) -> None:
        names, self._script_names = self._script_names, set()
        self.statements.append(Statement(self._number, text, place, binds_too=names, **details))

    def _code(self, source: str) -> None:
        try:
            pieces = split_statements(python := _python(source))
        except NotCarriedOver as problem:
            return self._add(source, Place.LEFT_OUT, problem=str(problem))
        if not pieces:
            self._add(re.sub(r"(?m)^\s*# ?", "", python), Place.COMMENT)
        for piece in pieces:
            self._statement(piece)

    def _statement(self, text: str) -> None:
        (node,) = ast.parse(text).body
        name, line, cell = (isinstance(node, ast.Expr) and _magic(node.value)) or ("", "", None)
        try:
            if name in _WRAPPERS:
                self._code(line if cell is None else cell)
            elif name == "ranks":
                if (found := _ranks_code(line, cell)) and (code := self._translated(_python(found[0]))):
                    self._add(code, Place.RANKS, ranks=found[1])
            elif code := self._translated(text):
                self._add(code)
        except NotCarriedOver as problem:
            self._add(replace_calls(text, _as_typed), Place.LEFT_OUT, problem=str(problem))

    def _translated(self, python: str) -> str:
        """Return code without IPython's calls, or nothing if it only shows things."""
        pieces = []
        for piece in split_statements(python):
            (node,) = ast.parse(piece).body
            name, line, cell = (isinstance(node, ast.Expr) and _magic(node.value)) or ("", "", None)
            if name in _WRAPPERS:
                pieces.append(self._translated(_python(line if cell is None else cell)))
            elif (text := replace_calls(piece, self._call)).strip().rpartition("\n")[2] != "None" or not name:
                pieces.append(text)
        code = "\n".join(pieces) if "get_ipython" in python else python.rstrip()
        if not ast.parse(code).body:
            return ""
        if _LAUNCHERS.search(ast.unparse(ast.parse(code))) and re.search(
            r"subprocess|\.shell\(|\.system\(", code
        ):
            raise NotCarriedOver("It exports or launches a script, which each rank would do again.")
        return code

    def _call(self, call: ast.Call) -> str | None:
        """Return the Python expression for a magic or a shell command, or None for any other call."""
        if not (magic := _magic(call)):
            return None
        name, line, cell = magic
        if _INSTALLERS.search(f"{name} {line}") and name not in ("ranks", "time"):
            raise NotCarriedOver("Install the packages before you start the script.")
        if _SHOWING_MAGICS.fullmatch(name) or (name == "!" and _SHOWING_COMMANDS.fullmatch(line)):
            return "None"
        if name in ("!", "!!"):
            return f"{RUNTIME}.shell({line!r}{', capture=True' * (name == '!!')})"
        if name == "time" and cell is None:
            with contextlib.suppress(SyntaxError):
                return f"({ast.unparse(ast.parse(line, mode='eval'))})"
        if name == "ranks":
            found = _ranks_code(line, cell)
            choice = f", ranks={found[1]!r}" if found and found[1] else ""
            return (
                f"{RUNTIME}.group.execute({self._translated(_python(found[0]))!r}{choice})"
                if found
                else "None"
            )
        if name == "run":
            return self._run(line)
        if name in ("writefile", "file") and cell is not None:
            *flags, path = _words(line)
            self._written[path] = (self._written.get(path, "") if flags else "") + cell
            return f"{RUNTIME}.write_file({path!r}, {literal(cell)}{', append=True' * bool(flags)})"
        is_literal = not re.search(r"[${~]", line)
        if name == "cd" and is_literal and (words := [w for w in _words(line) if not w.startswith("-")]):
            return f"{OS}.chdir({' '.join(words)!r})"
        if name in ("env", "set_env") and is_literal:
            key, *value = re.split(r"\s*=\s*" if "=" in line else r"\s+", line.strip(), maxsplit=1)
            return f"{OS}.environ.update({{{key!r}: {value[0]!r}}})" if value else "None"
        raise NotCarriedOver(
            f"A script has no {'%' if cell is None else '%%'}{name} like this. Write it in Python."
        )

    def _run(self, line: str) -> str:
        target = next(word for word in [*_words(line), "-"] if word not in ("-i", "-m"))
        if target.startswith("-") or target.endswith((".ipy", ".ipynb")):
            raise NotCarriedOver("Only %run [-i] [-m] of a Python script can be carried over.")
        stem = target.removesuffix(".py") if target.endswith(".py") else target.replace(".", "/")
        for path in (f"{stem}.py", f"{stem}/__main__.py"):
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                tree = ast.parse(self._written.get(path) or (self._folder / path).read_bytes())
                self._script_names |= names_bound(tree) | declared_global(tree)
                break
        else:
            self._script_names.add("*")
        return f"{RUNTIME}.run_script({line!r})"


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line) or [""]
    except ValueError as error:
        raise NotCarriedOver(f"Its arguments cannot be read: {error}.") from None


def _python(source: str) -> str:
    """Return a cell as Python, in which IPython's syntax has become calls of ``get_ipython()``."""
    try:
        python: str = TransformerManager().transform_cell(source)
        compile(python, "<cell>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise NotCarriedOver(f"It is not valid in a script: {getattr(error, 'msg', error)}.") from None
    return python


def _magic(node: ast.AST) -> tuple[str, str, str | None] | None:
    """Return the name, line and cell of a magic's call. A command's name is "!", or "!!" if captured."""
    if not isinstance(node, ast.Call) or not all(isinstance(each, ast.Constant) for each in node.args):
        return None
    words = [str(ast.literal_eval(each)) for each in node.args]
    match dotted(node), words:
        case "get_ipython.system", [command]:
            return "!", command, None
        case "get_ipython.getoutput", [command]:
            return "!!", command, None
        case "get_ipython.run_line_magic", [name, line]:
            return name, line, None
        case "get_ipython.run_cell_magic", [name, line, cell]:
            return name, line, cell
    return None


def _as_typed(call: ast.Call) -> str | None:
    if not (magic := _magic(call)):
        return None
    name, line, cell = magic
    return f"!{line}" if "!" in name else f"%{name} {line}" if cell is None else f"%%{name} {line}\n{cell}"


def _ranks_code(line: str, cell: str | None) -> tuple[str, str | None] | None:
    """Return the code of a ``%ranks`` or ``%%ranks``, with its choice of ranks, or None if it has none."""
    options, rest = options_in(line if cell is None else line.partition("#")[0], anywhere=cell is not None)
    if "--now" in options:
        raise NotCarriedOver("It visited a run at a step that the notebook does not record.")
    choice = options.get("--ranks") or (rest if cell is not None else None) or None
    try:
        is_all = len(select_ranks(choice, _MOST_RANKS)) == _MOST_RANKS
    except ValueError as error:
        raise NotCarriedOver(str(error)) from None
    code = rest if cell is None else cell
    return (code, None if is_all else choice) if code.strip() else None
