"""Laying out the script."""

import ast
import contextlib
import re
import shlex
import textwrap
from itertools import dropwhile, groupby

from nbkit.export.source import comment, indent
from nbkit.export.statements import OS, RUNTIME, Place, Statement, dotted, top_level
from nbkit.group.selection import select_ranks

_IN_BLOCK = (Place.EVERY_RANK, Place.RANK_ZERO)
_FUTURE = re.compile(r"^from __future__ import .*\n?", re.MULTILINE)


def start_options(starts: list[ast.Call]) -> dict[str, object]:
    """Return those arguments of the first ``start`` or ``launch`` that are literals."""
    options = {}
    for call in starts[:1]:
        count = call.args[2:3] if dotted(call).endswith("launch") else call.args[:1]
        given = [("nprocs", each) for each in count] + [(each.arg, each.value) for each in call.keywords]
        for name, value in given:
            with contextlib.suppress(ValueError):
                options[str(name)] = ast.literal_eval(value)
    return options


def torchrun_command(script: str, options: dict[str, object]) -> str:
    """Return the command that starts the script as the notebook started its ranks."""
    devices, env = options.get("devices"), options.get("env")
    variables = {"PYTHONHASHSEED": 0} | ({"CUDA_VISIBLE_DEVICES": ""} if devices == "cpu" else {})
    variables |= env if isinstance(env, dict) else {}
    count = options.get("nprocs") or (len(devices) if isinstance(devices, list | tuple) else "N")
    settings = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    return f"{settings} torchrun --standalone --nproc-per-node={count} {shlex.quote(script)}"


def problems(statements: list[Statement]) -> list[str]:
    """Return a line for each statement that the script does not carry over as it was."""
    lines = []
    for statement in statements:
        if statement.problem:
            code = [line for line in statement.typed.splitlines() if line.strip() and line.strip()[0] != "#"]
            first = textwrap.shorten(
                re.sub(rf"{RUNTIME}\.", "", " ".join(code[: 1 + code[0].startswith("%%")])),
                70,
                placeholder=" ...",
            )
            verdict = "differs" if statement.is_code else "is left out"
            lines.append(f"Cell {statement.cell}, `{first}`, {verdict}. {statement.problem}")
    return lines


class ScriptWriter:
    """Writes placed statements in order, and joins the process group where that is first needed."""

    def __init__(self, statements: list[Statement], options: dict[str, object]) -> None:
        self._statements = [each for each in statements if each.place is not Place.LEFT_OUT or each.problem]
        code = [each for each in statements if each.is_code]
        self._source = "\n".join(each.text for each in code if each.place is not Place.START)
        self._needs_runtime = bool(
            re.search(rf"{RUNTIME}|(init|destroy)_process_group", self._source)
        ) or any(each.place in _IN_BLOCK or each.set_aside for each in code)
        self._reads = set[str]().union(*(each.reads for each in code if each.place is not Place.START))
        self._binds = set[str]().union(*(each.binds for each in code))
        self._rank = f"{RUNTIME}.rank" if "rank" in self._binds else "rank"
        self._needs_runtime |= "rank" in self._binds or any(map(self._names_a_used_group, code))
        self._backend = options.get("backend")
        self._has_joined = False

    def script(self, header: str) -> str:
        """Return the script, under ``header`` as a comment."""
        cells = [self._cell(list(cell)) for _, cell in groupby(self._statements, lambda each: each.cell)]
        body = "\n\n\n".join(filter(None, cells))
        futures = "".join(dict.fromkeys(line.rstrip() + "\n" for line in _FUTURE.findall(self._source)))
        imports = futures + "from IPython.display import display\n" * ("display" in self._reads - self._binds)
        if OS in body:
            imports, body = f"{imports}import os\n", body.replace(OS, "os")
        name = "notebook"
        while name in self._binds:
            name += "_"
        text = "\n\n".join(filter(None, [comment(header), imports.rstrip(), body]))
        return text.replace(f"{RUNTIME}.rank", self._rank).replace(RUNTIME, name) + "\n"

    def _names_a_used_group(self, statement: Statement) -> bool:
        return statement.place is Place.START and bool(statement.binds & self._notebook_reads())

    def _notebook_reads(self) -> set[str]:
        own = [each for each in self._statements if each.place in (*_IN_BLOCK, Place.PLAIN)]
        return set[str]().union(*(each.reads for each in own))

    def _cell(self, statements: list[Statement]) -> str:
        lines: list[str] = []
        for in_block, items in groupby(statements, lambda each: each.place in _IN_BLOCK):
            run = list(items)
            lines += self._blocks(run) if in_block else [line for each in run for line in self._single(each)]
        return "\n".join(lines).strip("\n")

    def _single(self, statement: Statement) -> list[str]:
        text = _FUTURE.sub("", statement.text) if statement.is_code else statement.text
        if statement.place is Place.COMMENT:
            return [comment(text)]
        if statement.place is Place.LEFT_OUT:
            return [comment(f"LEFT OUT. {statement.problem}\n{textwrap.indent(text.strip(), '    ')}")]
        if statement.place is Place.START:
            return self._join() + self._note(statement) + [text.strip()] * self._names_a_used_group(statement)
        if statement.place is Place.PLAIN:
            return [*self._note(statement), text]
        lines, code = (
            self._join(),
            "\n".join([*self._set_aside(statement), text.strip("\n")]),
        )
        if statement.ranks:
            chosen = select_ranks(statement.ranks, 1 << 16)
            test = f"== {chosen[0]}" if len(chosen) == 1 else f"in {chosen}"
            code = f"if {RUNTIME}.rank {test}:\n{indent(code)}"
        return [*lines, *self._note(statement), code, *self._barrier(statement)]

    def _blocks(self, statements: list[Statement]) -> list[str]:
        """Return the notebook's own code, in ``with`` blocks.

        A new block begins after rank 0 has worked alone, so that the others take on its random states.
        """
        lines, is_open = [*self._join(), ""], False
        for place, run in groupby(statements, lambda each: each.place):
            chosen = list(run)
            code = "\n".join("\n".join([*self._note(each), each.text]) for each in chosen).strip("\n")
            if set_aside := [line for each in chosen for line in self._set_aside(each)]:
                lines, is_open = lines + set_aside, False
            if place is Place.RANK_ZERO:
                code = f"if {RUNTIME}.rank == 0:\n{indent(code)}"
            lines += [f"with {RUNTIME}:"] * (not is_open) + [indent(code)]
            is_open = place is Place.EVERY_RANK
        return lines

    def _join(self) -> list[str]:
        if self._has_joined:
            return []
        self._has_joined = True
        backend = repr(self._backend) if self._backend else ""
        lines = ["", "import nbkit.export" if self._needs_runtime else "import nbkit", ""]
        lines.append(f"rank, world_size, _, device, _ = nbkit.init_distributed({backend})")
        return lines + [f"{RUNTIME} = nbkit.export.Notebook(globals())"] * self._needs_runtime

    def _barrier(self, statement: Statement) -> list[str]:
        """Return the wait that ends a cell of the ranks, since the next may read what another rank wrote."""
        later = dropwhile(lambda each: each is not statement, self._statements)
        places = [each.place for each in later if each.place in (Place.RANKS, *_IN_BLOCK)]
        has_run = any(isinstance(node, ast.Call) for node in top_level(statement.tree))
        return ["nbkit.distributed.barrier()"] * (has_run and places[1:2] in ([], [Place.RANKS]))

    def _set_aside(self, statement: Statement) -> list[str]:
        names = ", ".join(f'"{name}"' for name in statement.set_aside)
        return [f"{RUNTIME}.set_aside({names})  # the notebook and the ranks each have their own"] * bool(
            names
        )

    def _note(self, statement: Statement) -> list[str]:
        return [comment(f"DIFFERS. {statement.problem}")] if statement.problem else []
