"""Editing Python source as text, so that its comments and layout stay."""

import ast
import re
from collections.abc import Callable

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff]")


def comment(text: str) -> str:
    """Return ``text`` as comment lines, whatever characters it holds."""
    return "\n".join(f"# {_CONTROL.sub('?', line)}".rstrip() for line in text.strip("\n").splitlines())


def indent(source: str) -> str:
    """Indent code by one level, and leave the inside of its strings as it is."""
    inside = {
        line
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for line in range(node.lineno, node.end_lineno or 0)
    }
    lines = enumerate(source.split("\n"))
    return "\n".join(line if number in inside or not line else f"    {line}" for number, line in lines)


def literal(text: str) -> str:
    """Return a string literal, in triple quotes if that shows ``text`` as it is."""
    quoted = f'"""\\\n{text}"""'
    is_plain = "\n" in text and text.replace("\n", "").isprintable() and "\\" not in text
    if is_plain and not text.endswith('"') and '"""' not in text:
        return quoted
    return (
        quoted.replace('"""', "'''", 1)[:-3] + "'''" if is_plain and "'''" not in text + "''" else repr(text)
    )


def replace_calls(source: str, replacement: Callable[[ast.Call], str | None]) -> str:
    """Replace each outermost call for which ``replacement`` returns a text."""
    data = source.encode()
    starts = [0, *(match.end() for match in re.finditer(b"\n", data))]
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    pieces, done = [], 0
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        start = starts[call.lineno - 1] + call.col_offset
        if start >= done and (text := replacement(call)) is not None:
            pieces += [data[done:start], text.encode()]
            done = starts[(call.end_lineno or 1) - 1] + (call.end_col_offset or 0)
    return b"".join([*pieces, data[done:]]).decode()


def split_statements(source: str) -> list[str]:
    """Split code into its top-level statements, each with the comments and blank lines above it."""
    body, lines = ast.parse(source).body, source.rstrip().split("\n")
    pieces, done = [], 0
    for node, following in zip(body, [*body[1:], None], strict=False):
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        last = node.end_lineno or first
        if first <= done or (following and following.lineno == last):  # joined by a semicolon
            pieces.append("\n".join([*lines[done : first - 1], ast.get_source_segment(source, node) or ""]))
        else:
            pieces.append("\n".join(lines[done : last if following else None]))
        done = last
    return pieces
