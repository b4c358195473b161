"""Having only rank 0 write files, within a statement that every rank runs."""

import ast
from collections.abc import Callable

from nbkit.export.statements import DEFINITIONS, RUNTIME, calls, names_bound, top_level

_MAY_SKIP_OR_REPEAT = (
    ast.For,
    ast.While,
    ast.If,
    ast.IfExp,
    ast.BoolOp,
    ast.Lambda,
    ast.comprehension,
    ast.Try,
)


class SingleWriter(ast.NodeTransformer):
    """Puts each writing call or ``with`` block under a test of the rank, after the group's calls in it.

    Args:
        writes: Tells whether code writes a file.
        is_write: Tells whether a call does so itself, and not through a function that may do more.
        uses_group: Tells whether code calls the group, in which all ranks must take part.
    """

    def __init__(
        self,
        writes: Callable[[ast.AST], bool],
        is_write: Callable[[ast.Call], bool],
        uses_group: Callable[[ast.AST], bool],
    ) -> None:
        self._writes, self._is_write, self._uses_group = writes, is_write, uses_group
        self.is_complete = True
        """Whether all the writes that it met are now rank 0's."""

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if not isinstance(node, ast.stmt) or isinstance(node, DEFINITIONS) or not self._writes(node):
            return self.generic_visit(node) if isinstance(node, ast.Module | ast.ExceptHandler) else node
        heads = [each.context_expr for each in node.items] if isinstance(node, ast.With) else []
        heads += [node.value] if isinstance(node, ast.Expr) else []
        if not any(self._is_write(call) for head in heads for call in calls(head)):
            self.is_complete &= hasattr(node, "body")
            return self.generic_visit(node)
        if (results := self._results_first(node)) is None:
            self.is_complete = False
            return node
        return [*results, ast.If(ast.parse(f"{RUNTIME}.rank == 0", mode="eval").body, [node], [])]

    def _results_first(self, node: ast.stmt) -> list[ast.stmt] | None:
        """Move the group's calls out of a statement. Return their assignments, or None if that is unsafe."""
        using = [call for call in calls(node) if self._uses_group(call)]
        innermost = [call for call in using if not any(each in using for each in calls(call)[1:])]
        own = names_bound(node)
        for call in innermost:
            names = {each.id for each in ast.walk(call) if isinstance(each, ast.Name)}
            if (
                self._writes(call)
                or names & own
                or any(isinstance(x, _MAY_SKIP_OR_REPEAT) for x in top_level(node))
            ):
                return None
        results = []
        for number, call in enumerate(innermost):
            name = f"from_ranks_{number}" if number else "from_ranks"
            results += ast.parse(f"{name} = {ast.unparse(call)}").body
            _Replace(call, ast.Name(name, ast.Load())).visit(node)
        return results


class _Replace(ast.NodeTransformer):
    """Puts one node in the place of another."""

    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> ast.AST:
        return self._new if node is self._old else self.generic_visit(node)
