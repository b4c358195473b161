"""Lists the public names with their signatures.

``python -m tests.public_api`` rewrites docs/api.md, and adds new names to tests/public_api.txt.
"""

import inspect
from importlib import import_module
from pathlib import Path

PINNED = Path(__file__).with_suffix(".txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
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
    "display",
]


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


def members(cls):
    """Public methods and properties that nbkit itself defines for a class."""
    own = {name for base in cls.__mro__ if base.__module__.startswith("nbkit") for name in vars(base)}
    drawing = (
        set()
        if cls.__module__.startswith("nbkit.display")
        else set(dir(import_module("nbkit.display").Layout))
    )
    for name in sorted(own - drawing):
        if not name.startswith("_"):
            member = getattr(cls, name)
            yield name + (signature(member) if inspect.isroutine(member) else ""), member


def entries(module):
    for name in import_module(module).__all__:
        value = getattr(import_module(module), name)
        yield name + (signature(value) if callable(value) else ""), value
        if inspect.isclass(value):
            yield from ((f"{name}.{text}", member) for text, member in members(value))


def current():
    lines = [f"nbkit.{name}" for name in import_module("nbkit").__all__]
    return lines + [f"nbkit.{part}.{text}" for part in SUBPACKAGES for text, _ in entries(f"nbkit.{part}")]


def reference():
    top = ", ".join(f"`{name}`" for name in import_module("nbkit").__all__)
    lines = [
        "# API reference",
        "",
        "Made from the code by `python -m tests.public_api`. `help(name)` has the rest.",
    ]
    lines += ["", f"These are also at the top level, as `nbkit.NAME`: {top}."]
    for part in SUBPACKAGES:
        lines += ["", f"## `nbkit.{part}`", "", "| Name | Does |", "|---|---|"]
        for text, value in entries(f"nbkit.{part}"):
            documented = callable(value) or inspect.isdatadescriptor(value)
            summary = " ".join((value.__doc__ or "").split("\n\n")[0].split()) if documented else ""
            lines.append(f"| `{text}` | {summary.replace('``', '`').replace('|', '&#124;')} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    pinned = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*pinned, *current()})) + "\n")
