"""A notebook's statements, with the names that each reads and binds."""

import ast
import enum
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nbkit.group.codec.needs import cell_needs

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
RUNTIME = "nbkit_notebook_"
"""What statements call the script's ``Notebook``, until ``writing`` has chosen a name that is free."""
OS = "__import__('os')"
"""What translated magics call the module ``os``, until ``writing`` has imported it."""


class Place(enum.Enum):
    """Where a statement runs in the script."""

    RANKS = enum.auto()
    """It is the ranks' code, as in the notebook."""
    PLAIN = enum.auto()
    """It is a definition or a setting of the notebook, which every rank makes."""
    EVERY_RANK = enum.auto()
    """It is the notebook's code, and the ranks need it or take part in it."""
    RANK_ZERO = enum.auto()
    """It is the notebook's code, and runs once."""
    START = enum.auto()
    """It started the group."""
    COMMENT = enum.auto()
    LEFT_OUT = enum.auto()


@dataclass
class Statement:
    """One top-level statement of the notebook's own code, or all the code of one ``%%ranks`` cell."""

    cell: int
    """The cell's number, counting all cells from 1."""
    text: str
    place: Place = Place.EVERY_RANK
    ranks: str | None = None
    """The choice of ranks, for the ranks' code that not all of them run."""
    problem: str = ""
    """Why the script does not do here what the notebook did."""
    binds_too: set[str] = field(default_factory=set)
    """Names that it binds without showing them, as ``%run`` does."""
    set_aside: list[str] = field(default_factory=list)
    """The notebook's names that the ranks first assign here."""

    def __post_init__(self) -> None:
        self.typed = self.text
        """The text as it was read, before any rewriting."""

    @property
    def is_code(self) -> bool:
        return self.place not in (Place.COMMENT, Place.LEFT_OUT)

    @property
    def runs_script(self) -> bool:
        return ".run_script(" in self.text

    @property
    def tree(self) -> ast.Module:
        return _parsed(self.text)

    @property
    def reads(self) -> set[str]:
        """The global names that it, or a function that it defines, may read."""
        return names_read(self.text)

    @property
    def binds(self) -> set[str]:
        return names_bound(self.tree) | self.binds_too

    def leave_out(self, problem: str = "") -> None:
        self.place, self.problem = Place.LEFT_OUT, problem


@functools.cache
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def names_read(text: str) -> set[str]:
    """Return the global names that code may read, with the words in its commands and remote code."""
    needs = cell_needs(text, "<cell>", {})
    return needs.required | needs.optional | needs.lasting


def words_for_ranks(tree: ast.AST) -> set[str]:
    """Return the names in the strings that code has run, as in ``pull("model")`` and ``!echo $name``."""
    methods = ("execute", "pull", "shell", "run_script", "write_file")
    texts = [
        node.value
        for call in calls(tree)
        if isinstance(call.func, ast.Attribute) and call.func.attr in methods and call.args
        for node in ast.walk(call.args[0])
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    return set(re.findall(r"[^\W\d]\w*", " ".join(texts)))


def calls(tree: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def top_level(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run in the module's own scope."""
    yield node
    if not isinstance(node, (*DEFINITIONS, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from top_level(child)


def names_bound(tree: ast.AST) -> set[str]:
    """Return the names that code may bind or delete in the module's scope."""
    names = set()
    for node in top_level(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs)) and node.name:
            names.add(node.name)
    return names


def declared_global(tree: ast.AST) -> set[str]:
    return {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}


def dotted(node: ast.AST) -> str:
    """Return the path of an attribute, item or call, such as ``a.b.c`` for ``a.b[0].c()``."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    if isinstance(node, ast.Subscript | ast.Call):
        return dotted(node.value if isinstance(node, ast.Subscript) else node.func)
    return node.id if isinstance(node, ast.Name) else ""
