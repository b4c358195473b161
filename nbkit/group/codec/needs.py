"""Which of the notebook's names a piece of code may read."""

import ast
import dis
import functools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

READS_BY_STRING = frozenset({"eval", "exec", "globals"})
"""The built-in functions through which any code can read a variable without naming it."""
_CELLS_READ_BY_STRING = READS_BY_STRING | {"get_ipython", "locals", "vars"}


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> frozenset[str]:
    """The global names that code, or code nested in it, loads."""
    return frozenset(
        instruction.argval
        for block in nested_code(code)
        for instruction in dis.get_instructions(block)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    )


def imported_submodules(code: types.CodeType, values: Iterable[object]) -> list[str]:
    """Submodules that code may reach as attributes, as after ``import xml.dom``."""
    packages = [value.__name__ for value in values if isinstance(value, types.ModuleType)]
    if not packages:
        return []
    attributes = {name for block in nested_code(code) for name in block.co_names}
    found: set[str] = set()
    while packages:
        package = packages.pop()
        children = [name for part in attributes if (name := f"{package}.{part}") in sys.modules]
        found.update(children)
        packages += children
    return sorted(found)


@dataclass
class Needs:
    """The notebook's names that one call may use."""

    required: set[str] = field(default_factory=set)
    """Names that may be read before the code assigns them."""
    optional: set[str] = field(default_factory=set)
    """Words in strings handed to ``eval`` or a magic. Sent if they can be."""
    assigned: set[str] = field(default_factory=set)
    """Names that are sure to be assigned by the end."""
    lasting: set[str] = field(default_factory=set)
    """Names read by functions that the code defines, which later calls may run."""
    submodules: list[str] = field(default_factory=list)
    definitions: dict[int, Any] = field(default_factory=dict)
    """By token, the notebook's functions and classes that the arguments mention."""
    filenames: set[str] = field(default_factory=set)
    for_ranks_value: bool = False
    """The caller asks for what the ranks hold, so a hidden notebook edit is no surprise."""


def cell_needs(source: str, filename: str, namespace: dict[str, object]) -> Needs:
    """Work out a cell's needs, or raise its SyntaxError.

    >>> sorted(cell_needs("y = f(x)\\nfor x in y: print(x, lr)", "<cell>", {}).required)
    ['f', 'lr', 'print', 'x']
    """
    tree = ast.parse(source, filename)
    code = compile(tree, filename, "exec", dont_inherit=True)
    needs = Needs()
    needs.assigned = _walk(tree.body, set(), needs.required)
    needs.required &= global_names(code)  # drops the locals of nested scopes
    if "_" in needs.required and any(namespace.get("_") is each for each in _results_in(namespace)):
        needs.required.remove("_")  # each rank has its own last result
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            needs.lasting |= global_names(constant)
    if needs.required & _CELLS_READ_BY_STRING:
        strings = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        needs.optional = set(re.findall(r"[^\W\d]\w*", " ".join(s for s in strings if isinstance(s, str))))
    needs.submodules = imported_submodules(code, [namespace.get(name) for name in needs.required])
    return needs


def _results_in(namespace: dict[str, Any]) -> list[object]:
    """What IPython may have put into ``_``."""
    return ["", *getattr(namespace.get("_oh"), "values", list)()]


def expression_needs(expression: str, namespace: dict[str, object]) -> Needs:
    """The needs of what ``pull`` is asked for."""
    try:
        ast.parse(expression.strip(), mode="eval")
    except (AttributeError, SyntaxError, ValueError):
        raise ValueError(
            f'pull takes a name or an expression, such as "model.head.weight", not {expression!r:.80}.'
        ) from None
    needs = cell_needs(expression.strip(), "<pull>", namespace)
    needs.for_ranks_value = True
    return needs


def _walk(statements: Iterable[ast.AST], assigned: set[str], reads: set[str]) -> set[str]:
    """Add to ``reads`` what may be read while unassigned; return what is surely assigned afterwards."""
    assigned = set(assigned)
    for node in statements:
        if isinstance(node, ast.For):
            _walk([node.iter, node.target, *node.body], assigned, reads)
            _walk(node.orelse, assigned, reads)
        elif isinstance(node, ast.While):
            _walk([node.test, *node.body], assigned, reads)
            _walk(node.orelse, assigned, reads)
        elif isinstance(node, ast.If):
            assigned = _walk([node.test, *node.body], assigned, reads) & _walk(node.orelse, assigned, reads)
        elif isinstance(node, ast.With):
            assigned = _walk([*node.items, *node.body], assigned, reads)
        elif isinstance(node, ast.Try):
            for block in [node.body + node.orelse, node.finalbody]:
                _walk(block, assigned, reads)
            for handler in node.handlers:
                caught = [handler.type] if handler.type else []
                _walk([*caught, *handler.body], assigned | {handler.name or ""}, reads)
        else:
            reads |= _loads(node) - assigned
            assigned |= _stores(node)
            if isinstance(node, ast.Delete):
                assigned -= {target.id for target in node.targets if isinstance(target, ast.Name)}
    return assigned


def _loads(node: ast.AST) -> set[str]:
    names = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load):
            names.add(each.id)
        elif isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name):
            names.add(each.target.id)
    return names


def _stores(node: ast.AST) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    targets: list[ast.expr] = []
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AnnAssign) and node.value:
        targets = [node.target]
    elif isinstance(node, ast.withitem) and node.optional_vars:
        targets = [node.optional_vars]
    elif isinstance(node, ast.Tuple | ast.List):
        targets = node.elts
    elif isinstance(node, ast.Starred):
        targets = [node.value]
    return {name for target in targets for name in _stores(target)}
