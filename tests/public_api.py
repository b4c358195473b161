"""The public API: each name that a subpackage exports and the docs show, with its signature.

``python -m tests.public_api`` rewrites tests/public_api.txt. It refuses to if that would hide
an incompatible change. To make one on purpose, first delete its line from tests/public_api.txt.
"""

import functools
import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_suffix(".txt")
SUBPACKAGES = [
    "errors",
    "group",
    "monitor",
    "media",
    "training",
    "runtime",
    "distributed",
    "tensors",
    "storage",
    "parallel",
    "display",
    "export",
]


class Page(NamedTuple):
    """The code on a page or in a notebook: its inline spans, and all of it as one text."""

    spans: list[str]
    code: str

    @classmethod
    def of(cls, markdown):
        fence = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
        spans = re.findall(r"`([^`]+)`", fence.sub("", markdown))
        return cls(spans, "\n".join([*fence.findall(markdown), *spans]))

    def has(self, pattern):
        return re.search(pattern, self.code) is not None

    def quotes(self, name):
        """Whether an inline span is the name, a call of it or one of its attributes."""
        return any(re.match(rf"{name}($|[(.])", span) for span in self.spans)

    def imports(self):
        """The dotted path of each name that is imported from nbkit."""
        found = re.findall(r"from (nbkit[\w.]*) import (\([^)]*\)|.*)", self.code)
        return [
            f"{module}.{name}" for module, names in found for name in re.findall(r"(?:^\(?|,)\s*(\w+)", names)
        ]


def as_markdown(path):
    if path.suffix == ".md":
        return path.read_text()
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_text())["cells"]]
    return "\n".join(f"```python\n{text}\n```" if kind == "code" else text for kind, text in cells)


@functools.cache
def user_pages():
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    return [Page.of(as_markdown(path)) for path in paths if path.name != "architecture.md"]


def pages_showing(pages, part, name):
    """The pages that show a subpackage's name: with its prefix, in an import, quoted or called."""
    prefix = rf"(nbkit\.)?{part}\." if part != "group" else r"nbkit\.group\."  # `group` is also a variable
    if name in import_module("nbkit").__all__:
        prefix = rf"({prefix}|nbkit\.)"
    # A word such as `show` is no sign of a subpackage that the docs never mention.
    is_known = any(page.has(rf"nbkit\.{part}\b") for page in pages)
    return [
        page
        for page in pages
        if page.has(rf"(?<![\w.]){prefix}{name}\b")
        or {f"nbkit.{part}.{name}", f"nbkit.{name}"} & {*page.imports()}
        or (is_known and (page.quotes(name) or page.has(rf"(?<![\w.]){name}\(")))
    ]


def shows_member(page, name):
    """Whether a page uses a method or attribute, quotes it, or defines it in a subclass."""
    return page.has(rf"((?<!nbkit)\.|def ){name}\b|\n    {name} = ") or page.quotes(name)


class Shown(str):
    """A default value, written the same way in every process."""

    def __repr__(self):
        return self


def signature(value):
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except ValueError:  # an exception that takes what its built-in base takes
        return ""
    plain = [
        each.replace(
            annotation=each.empty, default=Shown("...") if " at 0x" in repr(each.default) else each.default
        )
        for each in parameters
        if each.name != "self"
    ]
    return str(inspect.Signature(plain))


def member_names(cls):
    """The public methods and attributes that nbkit itself defines for a class, but not those that draw it."""
    own = {name for base in cls.__mro__ if base.__module__.startswith("nbkit") for name in vars(base)}
    drawing = () if cls.__module__.startswith("nbkit.display") else dir(import_module("nbkit.display").Layout)
    return sorted(name for name in own.difference(drawing) if not name.startswith("_"))


def entries(pages, part):
    """Each name of a subpackage that the pages show, as its line and its value."""
    module = import_module(f"nbkit.{part}")
    for name in module.__all__:
        value = getattr(module, name)
        showing = pages_showing(pages, part, name)
        if not inspect.isclass(value):
            if showing:
                yield name + (signature(value) if callable(value) else ""), value
            continue
        # Users get some classes only as instances: from a function, or in the variable `group`.
        for maker in module.__all__:
            if getattr(getattr(module, maker), "__annotations__", {}).get("return") in (value, name):
                showing += pages_showing(pages, part, maker)
        showing += [page for page in pages if name == "Group" and page.has(r"\bgroup\.")]
        if showing:
            is_constructed = any(page.has(rf"\b{name}\(") for page in showing)
            yield name + (signature(value) if is_constructed else ""), value
        for attribute in member_names(value):
            if any(shows_member(page, attribute) for page in showing):
                member = getattr(value, attribute)
                yield f"{name}.{attribute}{signature(member) if inspect.isroutine(member) else ''}", member


def by_subpackage(pages):
    """The entries of each subpackage. A name that two of them export is listed under the first."""
    found, seen = {}, set()
    for part in SUBPACKAGES:
        if new := [(line, value) for line, value in entries(pages, part) if (line, id(value)) not in seen]:
            found[part] = new
            seen.update((line, id(value)) for line, value in new)
    return found


def top_level(listed):
    names = {name_of(line) for own in listed.values() for line, _ in own}
    return [name for name in import_module("nbkit").__all__ if name in names]


def current(pages):
    """The lines of tests/public_api.txt."""
    listed = by_subpackage(pages)
    lines = [f"nbkit.{part}.{line}" for part, own in listed.items() for line, _ in own]
    return sorted([*lines, *(f"nbkit.{name}" for name in top_level(listed))])


def name_of(line):
    return line.partition("(")[0]


def only_adds_options(old, new):
    """Whether each call that fits the old signature means the same under the new one."""
    if name_of(old) != name_of(new) or "(" not in old:
        return False
    before, after = (line.partition("(")[2][:-1].split(", ") for line in (old, new))
    before = [each for each in before if each]
    added = [each for each in after if each not in before]
    kept = [each for each in after if each in before]
    by_keyword = after[after.index("*") :] if "*" in before and "*" in after else after[len(before) :]
    return kept == before and all(("=" in each or each == "*") and each in by_keyword for each in added)


def look_up(path):
    """What a dotted path leads to. It raises ``AttributeError`` if nothing does."""
    _, first, *rest = path.split(".")
    start = (
        import_module(f"nbkit.{first}") if first in SUBPACKAGES else getattr(import_module("nbkit"), first)
    )
    return functools.reduce(getattr, rest, start)


def is_broken(line):
    """Whether a pinned line no longer holds, because its name is gone or its signature is incompatible."""
    try:
        value = look_up(name_of(line))
    except AttributeError:
        return True
    now = name_of(line) + signature(value) if "(" in line else line
    return now != line and not only_adds_options(line, now)


if __name__ == "__main__":
    if broken := list(filter(is_broken, PINNED.read_text().splitlines())):
        advice = f"Undo the change, or if it is meant, delete these lines from {PINNED} and run this again:"
        sys.exit("\n".join([f"The public API has changed incompatibly. {advice}", *broken]))
    PINNED.write_text("\n".join(current(user_pages())) + "\n")
