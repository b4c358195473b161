"""Deciding where each statement runs in the script, and which cannot be carried over.

A first pass goes forward, and settles what concerns the group. A second goes backward, to find the notebook's
statements that the ranks need. The rest of the notebook's code runs on rank 0.
"""

import ast
import builtins
import contextlib
import copy
import re
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from nbkit.export.effects import Effects
from nbkit.export.single_writer import SingleWriter
from nbkit.export.source import replace_calls, split_statements
from nbkit.export.statements import (
    DEFINITIONS,
    IMPORTS,
    RUNTIME,
    Place,
    Statement,
    calls,
    dotted,
    names_bound,
    top_level,
)
from nbkit.group.protocol.deltas import PREDEFINED

_GROUP = f"{RUNTIME}.group"
_STARTS = re.compile(r"nbkit\.(group\.)?(start|attach|launch)")
_RUNS = ("run", "submit", "execute", "launch")
_CARRIED = (*_RUNS, "push", "pull", "size", "close")
_VIEWS = ("alive", "closed", "futures", "hosts", "metrics", "name", "pids", "snapshot", "snapshots", "stacks")


@dataclass
class Facts:
    """What the forward pass has found out about one statement."""

    reads: set[str]
    binds: set[str]
    changes: set[str] = field(default_factory=set)
    """The variables whose values it may change in place."""
    is_needed: bool = False
    """Whether every rank has to run it, whatever it binds."""
    writes: bool = False
    only_shows: bool = False
    rank_binds: set[str] = field(default_factory=set)


class Placer:
    """Gives each statement its place. ``starts`` then holds the calls that started groups."""

    def __init__(self, statements: list[Statement], folder: Path) -> None:
        self.statements = statements
        self.starts: list[ast.Call] = []
        self._effects = Effects(folder)
        self._facts: dict[int, Facts] = {}
        self._groups: set[str] = set()
        self._lost: dict[str, int] = {}  # names that only left-out code has bound, with its cell
        self._seen_by_ranks: set[str] = set()

    def place(self) -> None:
        """Set each statement's ``place``, ``problem`` and ``set_aside``."""
        for statement in self.statements:
            if statement.is_code:
                (self._rank_code if statement.place is Place.RANKS else self._notebook_code)(statement)
        self._leave_out_displays()
        self._find_shadowed()
        self._find_needed()
        self._find_undefined()
        for statement, facts in self._code():
            if statement.place is Place.EVERY_RANK and facts.writes:
                self._write_on_rank_zero(statement)

    def _code(self) -> list[tuple[Statement, Facts]]:
        return [(each, self._facts[id(each)]) for each in self.statements if each.is_code]

    def _rank_code(self, statement: Statement) -> None:
        effects, tree = self._effects, statement.tree
        effects.learn(statement)
        reads, binds = effects.reads(tree), statement.binds | effects.assigns_globals(tree)
        if lost := sorted(statement.reads & self._lost.keys()):
            statement.problem = f"It needs `{lost[0]}`, from cell {self._lost[lost[0]]}. Give that a value."
        for name in binds:
            self._lost.pop(name, None)
        self._seen_by_ranks |= reads
        only_shows = all(isinstance(node, ast.Expr) and not calls(node) for node in tree.body)
        self._facts[id(statement)] = Facts(
            reads, set(), is_needed=True, only_shows=only_shows, rank_binds=binds
        )

    def _notebook_code(self, statement: Statement) -> None:
        effects = self._effects
        effects.learn(statement)
        self._replace_starts(statement)
        node, binds = statement.tree.body[0], statement.binds
        if statement.is_code:
            self._leave_out_if_impossible(statement, node)
        if not statement.is_code:
            statement.text = statement.typed
            self._lost |= dict.fromkeys(binds, statement.cell)
            return
        for name in binds:
            self._lost.pop(name, None)
        facts = self._facts[id(statement)] = Facts(effects.reads(node), binds)
        if statement.place is Place.START:
            return
        if isinstance(node, DEFINITIONS + IMPORTS):
            statement.place, facts.is_needed, facts.reads = Place.PLAIN, True, _read_at_once(node)
            return
        group_calls = self._group_calls(node)
        for call in group_calls:
            self._note_call(statement, facts, call)
        is_setting = effects.sets_for_ranks(node)
        facts.writes = effects.writes(self._without_rank_code(node))
        facts.is_needed = bool(group_calls) or is_setting or statement.runs_script
        facts.is_needed |= isinstance(node, ast.Expr) and "seed" in effects.path(node.value)
        facts.only_shows = effects.only_shows(node) and all(
            self._method(c.func) == "pull" for c in group_calls
        )
        if not any(self._method(call.func) in _RUNS for call in group_calls):
            facts.binds = binds | effects.assigns_globals(node)
        facts.changes = effects.changes(node)
        if is_setting and not (group_calls or facts.writes or effects.variables(facts.reads)):
            statement.place = Place.PLAIN
        elif self._becomes_rank_code(statement, node):
            self._rank_code(statement)

    def _method(self, node: ast.AST) -> str | None:
        """Return the name of the group's attribute that a node is, if it is one."""
        is_of_group = isinstance(node, ast.Attribute) and dotted(node.value) in (*self._groups, _GROUP)
        return node.attr if isinstance(node, ast.Attribute) and is_of_group else None

    def _group_calls(self, node: ast.AST) -> list[ast.Call]:
        """Return the calls that all ranks take part in, also those in the functions that code mentions."""
        reached = [call for each in self._effects.reached(node) for call in calls(each)]
        return [call for call in reached if self._method(call.func) in (*_RUNS, "push", "pull")]

    def _without_rank_code(self, node: ast.AST) -> ast.AST:
        """Return a statement without the functions that it has the ranks run."""
        node = copy.deepcopy(node)
        for call in calls(node):
            if self._method(call.func) in _RUNS:
                del call.args[:1]
        return node

    def _replace_starts(self, statement: Statement) -> None:
        def replacement(call: ast.Call) -> str | None:
            if not (found := _STARTS.fullmatch(self._effects.path(call))) or isinstance(call.func, ast.Call):
                return None
            if found[2] == "attach":
                statement.problem = (
                    "It attached to ranks that had run other code. The script's ranks are new."
                )
            elif self.starts:
                statement.problem = (
                    "It started other ranks. The script goes on with the same, and their variables."
                )
            self.starts.append(call)
            return _GROUP + (".launch" + ast.unparse(call).removeprefix(ast.unparse(call.func))) * (
                found[2] == "launch"
            )

        statement.text = replace_calls(statement.text, replacement)
        for node in ast.walk(statement.tree):
            if isinstance(node, ast.Assign) and ast.unparse(node.value) == _GROUP:
                self._groups |= set(map(dotted, node.targets))
            elif (
                isinstance(node, ast.withitem) and node.optional_vars and dotted(node.context_expr) == _GROUP
            ):
                self._groups.add(dotted(node.optional_vars))
        (first,) = statement.tree.body
        if isinstance(first, ast.Assign | ast.Expr) and ast.unparse(first.value) == _GROUP:
            statement.place = Place.START

    def _leave_out_if_impossible(self, statement: Statement, node: ast.stmt) -> None:
        effects = self._effects
        # A function's own `group` is another variable, such as an optimizer's.
        uses_group = statement.reads & {*self._groups, RUNTIME} or isinstance(node, ast.With)
        methods = {
            self._method(each) for each in ast.walk(node) if uses_group and not _loops_over(node, each)
        }
        paths = [effects.path(call) for call in calls(node)]
        views = [f"group.{name}" for name in _VIEWS if name in methods]
        views += [path for path in paths if path.endswith(".watch_memory")]
        lost = sorted(statement.reads & self._lost.keys())
        waits = bool(paths) and isinstance(node, ast.Expr) and paths[0].endswith((".result", ".stop"))
        is_harmless = effects.only_shows(node) or waits
        is_harmless |= bool(views) and isinstance(node, ast.Assign | ast.Expr) and len(paths) <= 1
        is_harmless &= not (methods & {*_RUNS, "push"} or effects.writes(node))
        if others := sorted(name for name in methods if name and name not in (*_CARRIED, *_VIEWS)):
            statement.leave_out(
                f"A script has no group.{others[0]}, and goes on as if this had not been called."
            )
        elif any(path.endswith(".cancel") for path in paths) and self.starts:
            statement.leave_out("A script runs each call to its end.")
        elif views or lost:
            need = (
                f"{views[0]}, which a script lacks"
                if views
                else f"`{lost[0]}`, from cell {self._lost[lost[0]]}"
            )
            statement.leave_out("" if is_harmless else f"It needs {need}.")
        elif isinstance(node, ast.Expr) and "close" in methods:
            statement.leave_out()
        elif isinstance(node, ast.Expr) and paths == ["matplotlib.pyplot.show"]:
            statement.text = f'{dotted(node.value).removesuffix("show")}close("all")'  # as a notebook's does
        elif effects.sets_for_notebook(node) or (self.starts and effects.sets_determinism(node)):
            statement.leave_out(
                "This setting did not reach the ranks. If it should, move it to a %%ranks cell."
            )

    def _note_call(self, statement: Statement, facts: Facts, call: ast.Call) -> None:
        """Note what a call of the group assigns on the ranks."""
        method = self._method(call.func)
        if method == "push":
            facts.rank_binds |= {each.arg for each in call.keywords if each.arg}
            sent = {each.arg for each in call.keywords if each.arg and dotted(each.value) == each.arg}
            if stale := sorted(sent & self._seen_by_ranks - facts.binds - self._rebound_since_use(statement)):
                statement.problem = (
                    f"If the ranks have changed `{stale[0]}` in place, this no longer resets it."
                )
        elif method in _RUNS and call.args:
            facts.rank_binds |= self._effects.assigns_globals(call.args[0])
            if method == "execute":
                with contextlib.suppress(ValueError, SyntaxError, TypeError):
                    facts.rank_binds |= names_bound(ast.parse(ast.literal_eval(call.args[0])))

    def _rebound_since_use(self, statement: Statement) -> set[str]:
        """Return the names whose notebook values the ranks have not borrowed before this statement."""
        fresh, owned = set[str](), set[str]()
        for each in self.statements[: self.statements.index(statement)]:
            if facts := self._facts.get(id(each)):
                fresh = fresh - (facts.reads - owned) if each.place is Place.RANKS else fresh | facts.binds
                owned |= facts.rank_binds
        return fresh

    def _becomes_rank_code(self, statement: Statement, node: ast.stmt) -> bool:
        """Write a plain call of the group, with only literal arguments, as the code that the ranks run."""
        if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
            return False
        method = self._method(call.func)
        try:
            for each in [*call.args[method != "execute" :], *(each.value for each in call.keywords)]:
                ast.literal_eval(each)
            if method == "execute" and not call.keywords:
                code = "\n".join(split_statements(ast.literal_eval(call.args[0]))).strip()
            elif method in ("run", "submit") and isinstance(call.args[0], ast.Name):
                if any(call.args[0].id in facts.rank_binds for facts in self._facts.values()):
                    return False
                code = ast.unparse(ast.Call(call.args[0], call.args[1:], call.keywords))
            elif method == "push":
                code = "\n".join(
                    f"{each.arg} = {ast.unparse(each.value)}" for each in call.keywords if each.arg
                )
            else:
                return False
        except (ValueError, SyntaxError, IndexError):
            return False
        if code:
            statement.text = "\n".join([*statement.text.split("\n")[: node.lineno - 1], code])
            statement.place = Place.RANKS
        return bool(code)

    def _leave_out_displays(self) -> None:
        """Leave out the cells that only show things, and the values that other cells end with."""
        for _, items in groupby(self._code(), lambda item: item[0].cell):
            cell = list(items)
            only_shows = all(facts.only_shows or each.place is Place.PLAIN for each, facts in cell)
            for statement, facts in cell:
                if facts.only_shows and (only_shows or not _prints(statement)):
                    statement.leave_out(statement.problem)

    def _find_shadowed(self) -> None:
        """Have the notebook's value of a name set aside before the ranks assign it, if it is used again."""
        code = self._code()
        known, shadowed, on_all_ranks = set[str](), set[str](), set[str]()
        imports = [(each, facts) for each, facts in code if isinstance(each.tree.body[0], IMPORTS)]
        imported = set().union(*(facts.binds for each, facts in imports if each.place is Place.PLAIN))
        for index, (statement, facts) in enumerate(code):
            later = [each for other, each in code[index:] if other.place is not Place.RANKS]
            rebound = set().union(*(each.binds for each in later))
            used = rebound | (known & set().union(*(each.reads for each in later)))
            assigned = facts.rank_binds | (PREDEFINED & facts.binds)
            assigned -= imported & _imported(statement)
            statement.set_aside = sorted((assigned & used) - on_all_ranks - {"*"})
            on_all_ranks.update(() if statement.ranks else statement.set_aside)
            shadowed.update(statement.set_aside)
            known |= facts.binds
            is_constant = statement.place is Place.EVERY_RANK and _is_constant(statement.tree.body[0])
            if statement.place is Place.PLAIN or is_constant:
                is_apart = shadowed & (facts.binds | facts.reads)
                statement.place = Place.EVERY_RANK if is_apart else Place.PLAIN

    def _find_needed(self) -> None:
        """Send to rank 0 the notebook's statements that do not make or change what the ranks read later."""
        needed: set[str] = set()
        for statement, facts in reversed(self._code()):
            is_needed = facts.is_needed or needed & (facts.binds | facts.changes) or "*" in facts.binds
            if statement.place is Place.EVERY_RANK and not is_needed:
                statement.place = Place.RANK_ZERO
                continue
            needed |= facts.reads | (facts.binds if isinstance(statement.tree.body[0], ast.Delete) else set())

    def _write_on_rank_zero(self, statement: Statement) -> None:
        def writes(node: ast.AST) -> bool:
            return self._effects.writes(self._without_rank_code(node))

        before, tree = statement.tree, copy.deepcopy(statement.tree)
        writer = SingleWriter(writes, self._effects.is_write, lambda node: bool(self._group_calls(node)))
        writer.visit(tree)
        after = ast.unparse(ast.fix_missing_locations(tree))
        if after != ast.unparse(before):
            statement.text = "\n".join([*statement.text.split("\n")[: before.body[0].lineno - 1], after])
        if not writer.is_complete:
            statement.problem = (
                statement.problem or "Each rank needs it, and so repeats its writes or commands."
            )

    def _find_undefined(self) -> None:
        """Name the statements that read what only a kernel or a rank provides, such as ``scope``."""
        code = self._code()
        defined = {RUNTIME, "display", "__file__", *PREDEFINED, *dir(builtins), *self._lost} - {"_"}
        has_script = False  # which leaves variables of its own
        for statement, facts in code:
            has_script |= statement.runs_script
            defined |= facts.binds | facts.rank_binds | self._effects.assigns_globals(statement.tree)
            at_once = {node.id for node in top_level(statement.tree) if isinstance(node, ast.Name)}
            unknown = (statement.reads & at_once) - defined
            if "*" not in defined and (missing := sorted(unknown & {"scope"} if has_script else unknown)):
                statement.problem = statement.problem or f"It needs `{missing[0]}`, which no cell assigns."
            elif "_" in statement.reads & at_once and "_" not in facts.binds | facts.rank_binds:
                statement.problem = statement.problem or (
                    "It needs `_`, which in a notebook is the last result. Assign that to a variable."
                )


def _loops_over(statement: ast.stmt, node: ast.AST) -> bool:
    """Whether a node is an attribute of a variable that a loop or a function in the statement binds."""
    loops = [each.target for each in ast.walk(statement) if isinstance(each, ast.For | ast.comprehension)]
    return isinstance(node, ast.Attribute) and dotted(node.value) in map(dotted, loops)


def _prints(statement: Statement) -> bool:
    """Whether a display is a call that the cell's other code may build on, or that a log can show."""
    node = statement.tree.body[0]
    return (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and ".pull" not in dotted(node.value)
    )


def _imported(statement: Statement) -> set[str]:
    return set().union(*(names_bound(node) for node in statement.tree.body if isinstance(node, IMPORTS)))


def _is_constant(node: ast.stmt) -> bool:
    """Whether a statement gives names to literal values."""
    is_assignment = isinstance(node, ast.Assign | ast.AnnAssign)
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute | ast.Subscript)]
    return is_assignment and all(
        isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store) for each in names
    )


def _read_at_once(node: ast.AST) -> set[str]:
    """Return the names that a definition reads as it is made: all but those in its functions' bodies."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    body = node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
    return set().union(*(_read_at_once(each) for each in ast.iter_child_nodes(node) if each not in body))
