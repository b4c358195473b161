"""What a call's code refers to, which tells whether it runs an earlier attempt again or makes use of it."""

import ast
import contextlib
import shlex
import types
from collections.abc import Iterator
from typing import Any

from nbkit.group.codec.needs import Needs, global_names
from nbkit.group.protocol import jobs
from nbkit.group.protocol.leftovers import SCRIPT_WITH_VARIABLES, Mentions, script_name


def mentions_of(job: jobs.Job, needs: Needs, namespace: dict[str, Any]) -> Mentions:
    """The names that a call reads, itself or through functions. Defining a function mentions nothing."""
    code, bodies = jobs.code_of(job), dict[str, ast.AST]()
    if isinstance(job, jobs.Execute):
        try:
            statements = ast.parse(job.source).body
        except SyntaxError:
            return Mentions("", frozenset())
        bodies = {each.name: each for each in statements if isinstance(each, ast.FunctionDef | ast.ClassDef)}
        pending = [name for each in statements if each not in bodies.values() for name in _read_in(each)]
        # `model = train()` may go on to read the new model, which is no use of the old one.
        pending = [
            name for name in pending if name in needs.required or name not in needs.assigned - bodies.keys()
        ]
    else:
        pending = [code.partition(".")[0], *needs.required]
        for each in needs.definitions.values():
            pending += global_names(each.__code__) if isinstance(each, types.FunctionType) else ()
    names = set()
    while pending:
        if (name := pending.pop()) not in names:
            names.add(name)
            if name in bodies:
                pending += (
                    each for each in _read_in(bodies[name]) if each.partition(".")[0] in needs.lasting
                )
            elif isinstance(function := namespace.get(name), types.FunctionType):
                pending += global_names(function.__code__) if function.__globals__ is namespace else ()
    return Mentions("" if "<" in code and isinstance(job, jobs.CallFunction) else code, names)


def _read_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Load()):
                yield name
            case ast.Attribute(ast.Name(name), attribute):
                yield f"{name}.{attribute}"
            case ast.Call(
                ast.Attribute(attr="run_line_magic"), [ast.Constant("run"), ast.Constant(str(line))]
            ):
                yield from _script_in(line)


def _script_in(line: str) -> Iterator[str]:
    """The script that ``%run`` is given, and whether it is shown the rank's variables."""
    with contextlib.suppress(ValueError):  # unbalanced quotes, which the ranks report
        words = shlex.split(line, comments=True)
        for word in words if {"-h", "--help"}.isdisjoint(words) else ():
            if word == "-i":
                yield SCRIPT_WITH_VARIABLES
            elif not word.startswith("-"):
                yield script_name(word)
                return
