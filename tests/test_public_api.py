import ast
from pathlib import Path

import pytest

import nbkit
from tests import public_api


def only_adds_options(old, new):
    """Whether each call that fits the old signature means the same under the new one."""
    if old.partition("(")[0] != new.partition("(")[0] or "(" not in old:
        return False
    before, after = (line.partition("(")[2][:-1].split(", ") for line in (old, new))
    added = [each for each in after if each not in before]
    kept = [each for each in after if each in before]
    by_keyword = after[after.index("*") :] if "*" in before and "*" in after else after[len(before) :]
    return kept == before and all(("=" in each or each == "*") and each in by_keyword for each in added)


def test_public_names_and_signatures_are_those_pinned():
    """The file only grows: a signature that gains an option keeps its old line too."""
    current, pinned = set(public_api.current()), set(public_api.PINNED.read_text().splitlines())
    assert current - pinned == set()
    assert [old for old in pinned - current if not any(only_adds_options(old, new) for new in current)] == []


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("f(a, b=1, c=2)", True),
        ("f(a, b=1, *, c=2)", True),
        ("f(a, c=2, b=1)", False),
        ("f(a, b=1, *, c)", False),
        ("f(a, b=2)", False),
        ("f(a, *, b=1)", False),
        ("g(a, b=1)", False),
    ],
)
def test_what_counts_as_only_adding_options(new, fits):
    assert only_adds_options("f(a, b=1)", new) == fits


def test_every_class_is_documented():
    root = Path(nbkit.__file__).parent
    nodes = ((path, node) for path in root.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    bare = [
        (path, node) for path, node in nodes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert [f"{path.relative_to(root)}: {node.name}" for path, node in bare] == []


def test_the_reference_is_up_to_date():
    assert public_api.REFERENCE.read_text() == public_api.reference()
