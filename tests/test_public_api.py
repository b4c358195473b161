import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import nbkit
from tests import public_api
from tests.public_api import Page, only_adds_options


def pinned():
    return public_api.PINNED.read_text().splitlines()


def test_no_pinned_name_is_gone_or_takes_other_arguments():
    assert list(filter(public_api.is_broken, pinned())) == []


def test_the_pin_has_what_the_docs_show_and_no_more():
    assert pinned() == public_api.current(public_api.user_pages()), "Run python -m tests.public_api"


def test_each_path_that_the_docs_spell_out_is_pinned():
    """This also catches a name that no subpackage exports, which the pin cannot see."""
    paths = set()
    for page in public_api.user_pages():
        paths.update(page.imports(), re.findall(r"(?<![\w/.-])nbkit(?:\.[a-zA-Z]\w*)+", page.code))
    subpackages = {f"nbkit.{part}" for part in public_api.SUBPACKAGES}
    file_names = {"nbkit.log"}
    assert paths - subpackages - file_names - set(map(public_api.name_of, pinned())) == set()


def test_each_top_level_name_is_shown():
    assert [name for name in nbkit.__all__ if f"nbkit.{name}" not in pinned()] == []


@pytest.mark.parametrize(
    ("markdown", "names"),
    [
        ("Use `nbkit.storage.join`.", ["storage.join"]),
        ("In `nbkit.storage`, `join(a, b)` adds names, unlike `os.path.exists`.", ["storage.join"]),
        ("Call `show()`, and then join the ranks.", []),
        ("```python\nfrom nbkit.storage import join as j, remove\n```", ["storage.join", "storage.remove"]),
        ("`nbkit.storage.Roots(a='/').path('a')`", ["storage.Roots", "storage.Roots.path"]),
        ("`nbkit.get_rank()`", ["distributed.get_rank", "get_rank"]),
        ("`group.close()`", ["Group", "group.Group", "group.Group.close"]),
    ],
)
def test_what_counts_as_shown(markdown, names):
    lines = public_api.current([Page.of(markdown)])
    assert [public_api.name_of(line).removeprefix("nbkit.") for line in lines] == names


@pytest.mark.parametrize(
    ("line", "broken"),
    [
        ("nbkit.storage.open_file(path, mode='rb', **options)", False),
        ("nbkit.storage.atomic_write(path)", False),
        ("nbkit.storage.atomic_write(path, mode='w')", True),
        ("nbkit.storage.exists(path, follow=True)", True),
        ("nbkit.storage.Roots.gone()", True),
        ("nbkit.gone", True),
    ],
)
def test_what_counts_as_broken(line, broken):
    assert public_api.is_broken(line) == broken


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


RESULTS = "Group", "Profile", "Summary", "Sweep", "Trial", "VideoInfo"  # users never construct these


def public_functions():
    """Each exported function, constructor and method, with its name and its docstring."""
    for part in set(public_api.SUBPACKAGES) - {"display", "parallel", "export", "errors"}:
        module = importlib.import_module(f"nbkit.{part}")
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.isclass(value):
                yield name, value, value.__doc__
                continue
            if "__init__" in vars(value) and name not in RESULTS:
                yield name, value.__init__, value.__doc__
            for member in public_api.member_names(value):
                if member in vars(value) and inspect.isroutine(method := getattr(value, member)):
                    yield f"{name}.{member}", method, method.__doc__


def test_each_public_parameter_is_explained_where_a_notebook_shows_it():
    unexplained = [
        f"{name}: {parameter}"
        for name, function, doc in public_functions()
        if callable(function)
        for parameter in inspect.signature(function).parameters
        if parameter != "self" and not re.search(rf"^ +\**{parameter}: ", doc or "", re.MULTILINE)
    ]
    assert unexplained == []
