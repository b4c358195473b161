"""What the notebook's own statements do, as far as their text shows it."""

import ast
import builtins
import re
from collections.abc import Iterable
from pathlib import Path

from nbkit.export.statements import (
    DEFINITIONS,
    RUNTIME,
    Place,
    Statement,
    calls,
    declared_global,
    dotted,
    names_read,
    top_level,
    words_for_ranks,
)

_WRITES = re.compile(
    r".*\.(save\w*|im(save|write)|write\w*|dump|export\w*|to_(csv|excel|json|parquet|pickle)|tofile|mkdir|"
    r"makedirs|unlink|touch|extractall|urlretrieve|cleanup|shell)|"
    r"os\.(remove|rename|replace|rmdir|symlink|system)|shutil\.(copy\w*|move|rmtree|\w+_archive)|subprocess\..*"
)
_SHOWS = re.compile(
    r"print|help|(IPython\.display\.)?display|IPython\.display\..*|pprint\..*|(matplotlib|seaborn)\..*|"
    r"nbkit\.(\w+\.)?(describe|summarize|show_\w+|scrub_video|flags)"
)
_FOLLOWED_SETTINGS = re.compile(
    r"(__import__|os)\.(environ|chdir).*|sys\.path.*|torch\.set_default_dtype|logging\.basicConfig|"
    r"nbkit\.(runtime\.)?register_resolvers|.*\.register_(new_)?resolver|dotenv\.load_dotenv|importlib\.reload"
)
_DETERMINISM = re.compile(r"nbkit\.(runtime\.)?(set_determinism|set_fast_defaults)")
_OWN_SETTINGS = re.compile(
    r"torch\.(backends\..*|(autograd\.|cuda\.)?set_(?!default_dtype|rng|print)\w+|use_deterministic_algorithms)|"
    r"nbkit\.runtime\.tf32"
)


class Effects:
    """Answers questions about a statement, with the imports and functions of those before it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._imports: dict[str, str] = {}
        self._definitions: dict[str, ast.AST] = {}
        self._made_from: dict[str, set[str]] = {}  # by variable, the definitions that it may hold

    def learn(self, statement: Statement) -> None:
        """Take note of what a statement imports and defines."""
        if statement.place is not Place.RANKS:
            for name in statement.binds:
                self._imports.pop(name, None)
        for node in top_level(statement.tree):
            if isinstance(node, ast.Assign):
                held = self._definitions_in(node.value)
                self._made_from |= {dotted(each).partition(".")[0]: held for each in node.targets if held}
            if isinstance(node, DEFINITIONS):
                self._definitions[node.name] = node
            elif isinstance(node, ast.Assign) and any(
                isinstance(each, ast.Lambda) for each in ast.walk(node)
            ):
                self._definitions |= dict.fromkeys(map(dotted, node.targets), node.value)
            elif isinstance(node, ast.ImportFrom):
                self._imports |= {
                    each.asname or each.name: f"{node.module}.{each.name}" for each in node.names
                }
            elif isinstance(node, ast.Import):
                for each in node.names:
                    package = each.name.partition(".")[0]
                    self._imports[each.asname or package] = each.name if each.asname else package

    def path(self, node: ast.AST) -> str:
        """Return what a call or attribute names, with the import's full name in place of its alias."""
        root, dot, rest = dotted(node).partition(".")
        return self._imports.get(root, root) + dot + rest

    def reached(self, tree: ast.AST) -> list[ast.AST]:
        """Return code, and the notebook's functions and classes that it mentions at any depth."""
        found, seen = [tree], set[str]()
        for each in found:
            names = self._definitions_in(each) - seen
            seen |= names
            found += [self._definitions[name] for name in names]
        return found

    def reads(self, tree: ast.AST) -> set[str]:
        """Return the global names that code may read, also through the notebook's functions."""
        return set().union(*map(self._mentions, self.reached(tree)))

    def assigns_globals(self, tree: ast.AST) -> set[str]:
        """Return the names that the functions which code mentions declare ``global``."""
        return set().union(*map(declared_global, self.reached(tree)))

    def variables(self, names: Iterable[str]) -> set[str]:
        """Return the names whose values a call may change: all but functions, classes and libraries."""
        others = {*self._definitions, *dir(builtins)}
        return {name for name in names if name not in others and not self._is_library(name)}

    def changes(self, node: ast.AST) -> set[str]:
        """Return the variables that code may change in place: those that it assigns into or hands to a call.

        Assertions, and calls that only show or write something, change none.
        """
        if isinstance(node, (ast.Assert, *DEFINITIONS)):
            return set()
        if isinstance(node, ast.Call):
            is_output = self.is_write(node) or _SHOWS.fullmatch(self.path(node))
            return set() if is_output else self.variables(self.reads(node))
        is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        own = self.variables([dotted(node).partition(".")[0]] * is_target)
        return own.union(*map(self.changes, ast.iter_child_nodes(node)))

    def called(self, tree: ast.AST) -> list[ast.Call]:
        """Return the calls in code, and in the notebook's functions that it calls by name at any depth."""
        found, seen = calls(tree), set()
        for call in found:
            function = self._definitions.get(name := dotted(call))
            if function and name not in seen and not isinstance(function, ast.ClassDef):
                seen.add(name)
                found += calls(function)
        return found

    def writes(self, tree: ast.AST) -> bool:
        """Whether code, or a function of the notebook that it calls, writes files or runs a command."""
        return any(map(self.is_write, self.called(tree)))

    def only_shows(self, node: ast.stmt) -> bool:
        """Whether a statement is an expression whose only purpose is to be seen."""
        if not isinstance(node, ast.Expr) or any(map(self.is_write, calls(node))):
            return False
        if any(dotted(call) in self._definitions for call in calls(node)):
            return False
        if isinstance(node.value, ast.Call):
            return bool(_SHOWS.fullmatch(self.path(node.value))) or dotted(node.value).endswith(".pull")
        return not any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))

    def sets_for_ranks(self, node: ast.stmt) -> bool:
        """Whether a statement changes a setting of the process in which the ranks follow the kernel."""
        return self._sets(node, _FOLLOWED_SETTINGS) or self.sets_determinism(node)

    def sets_determinism(self, node: ast.stmt) -> bool:
        return self._sets(node, _DETERMINISM)

    def sets_for_notebook(self, node: ast.stmt) -> bool:
        """Whether a statement is one of torch's settings that never reach the ranks."""
        return isinstance(node, ast.Expr | ast.Assign) and self._sets(node, _OWN_SETTINGS)

    def _sets(self, node: ast.stmt, settings: re.Pattern[str]) -> bool:
        changed: list[ast.AST] = []
        for each in top_level(node):
            if isinstance(each, ast.Expr) or (isinstance(each, ast.Assign) and settings is _DETERMINISM):
                changed += [each.value] if isinstance(each.value, ast.Call) else []
            elif isinstance(getattr(each, "ctx", None), ast.Store | ast.Del):
                changed.append(each)
        return any(settings.fullmatch(self.path(each)) for each in changed)

    def _definitions_in(self, tree: ast.AST) -> set[str]:
        names = self._mentions(tree)
        return names.union(*(self._made_from.get(name, ()) for name in names)) & self._definitions.keys()

    def _mentions(self, tree: ast.AST) -> set[str]:
        return names_read(ast.unparse(tree)) | words_for_ranks(tree)

    def _is_library(self, name: str) -> bool:
        package = self._imports.get(name, "").partition(".")[0]
        is_local = (self._folder / package).is_dir() or (self._folder / f"{package}.py").exists()
        return name == RUNTIME or (bool(package) and (package == "nbkit" or not is_local))

    def is_write(self, call: ast.Call) -> bool:
        """Whether a call is itself one that writes a file or runs a command, going by its name."""
        path = self.path(call)
        if path.rpartition(".")[2] == "open":
            modes = [*call.args[:2], *(each.value for each in call.keywords if each.arg == "mode")]
            return any(re.fullmatch(r"'[wax][bt+]*'", ast.unparse(mode)) for mode in modes)
        is_printed_to_file = path == "print" and any(each.arg == "file" for each in call.keywords)
        return is_printed_to_file or bool(_WRITES.fullmatch(path))
