"""An IPython shell on a rank, so that ``display``, inline figures and magics work there."""

import ast
import base64
import glob
import os
import re
import shlex
from typing import Any, NoReturn

from IPython.core.completer import provisionalcompleter
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.path import get_py_filename
from torch import nn
from traitlets.config import Config

from nbkit.group.sync.namespace import Namespace
from nbkit.group.worker.scripts import Scripts

_AFTER_INDEX = re.compile(r"(?<![\w.])([^\W\d]\w*(?:\.\w+|\[[^\[\]]+\])+)\.(\w*)$")
_INDEXED = list, tuple, dict, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict


class _Publisher(DisplayPublisher):
    """Hands what is displayed to the rank's ``Displays``."""

    displays: Any = None

    def publish(
        self, data: Any, metadata: Any = None, *args: Any, transient: Any = None, **options: Any
    ) -> None:
        data = {
            kind: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for kind, value in data.items()
        }
        self.displays.publish(
            data, metadata, (transient or {}).get("display_id"), bool(options.get("update"))
        )

    def clear_output(self, wait: bool = False) -> None:
        self.displays.clear(wait)


class _RankShell(InteractiveShell):
    """A shell that leaves the rank's namespace and process as they are."""

    def init_user_ns(self) -> None:
        """IPython's ``In``, ``Out`` and ``_`` would count as names that the rank assigned."""

    def init_virtualenv(self) -> None:
        """The rank already has the kernel's import path."""

    def init_prompts(self) -> None:
        """Libraries take ``sys.ps1`` to mean that someone is typing."""

    def enable_gui(self, gui: Any = None) -> None:
        """Inline figures need no event loop."""


def shell_words(line: str) -> list[str]:
    """Split as a shell does, which expands ``~`` and patterns that are not in quotes."""
    words = []
    for word in shlex.split(line):
        bare = word in line.split()
        if bare and word.startswith("#"):
            break
        words += (sorted(glob.glob(path := os.path.expanduser(word))) or [path]) if bare else [word]
    return words


def _replace_run(shell: Any, scripts: Scripts) -> None:
    ipythons = shell.find_line_magic("run")

    def reraise(*_: Any, **__: Any) -> NoReturn:
        raise

    def run(line: str) -> Any:
        """Run a script as torchrun would: %run [-i] [-m] TARGET [ARGUMENTS]. Its variables stay."""
        words, flags = shell_words(line), []
        while words and words[0] in ("-i", "-m") and "-m" not in flags:
            flags.append(words.pop(0))
        if words and not words[0].startswith("-") and not words[0].endswith((".ipy", ".ipynb")):
            target = words[0] if "-m" in flags else get_py_filename(words[0])
            return scripts.run(target, words[1:], as_module="-m" in flags, fresh="-i" not in flags)
        shell.showtraceback = reraise  # IPython prints a script's error, and the cell would end well
        try:
            return ipythons(line)
        finally:
            del shell.showtraceback

    shell.register_magic_function(run)


def make_shell(namespace: Namespace, scripts: Scripts, displays: Any) -> Any:
    main, config = namespace.module, Config()
    config.HistoryManager.enabled = False
    before = set(vars(main))
    shell: Any = _RankShell.instance(user_module=main, config=config, display_pub_class=_Publisher)
    for name in {"_", "__", "___", "__builtin__"} - before:  # a cell may be running, and assign others
        vars(main).pop(name, None)
    shell.display_pub.displays = displays
    shell.display_formatter.active_types = shell.display_formatter.format_types
    _replace_run(shell, scripts)
    return shell


def completions(
    shell: Any, code: str, cursor: int, *, use_jedi: bool
) -> list[tuple[int, int, str, str, str]]:
    """What Tab offers here: each with the span that it replaces, its text, its type and its signature."""
    shell.Completer.use_jedi = use_jedi
    with provisionalcompleter():
        found = shell.Completer.completions(code, cursor)
        offers = [(each.start, each.end, each.text, each.type or "", each.signature or "") for each in found]
    if not offers and (typed := _AFTER_INDEX.search(code[:cursor].rpartition("\n")[2])):
        names = dir(_layer_at(ast.parse(typed[1], mode="eval").body, shell.user_ns))
        wanted = [name for name in names if name.startswith(typed[2]) and (typed[2] or name[0] != "_")]
        return [(cursor - len(typed[2]), cursor, name, "", "") for name in wanted]
    return offers


def _layer_at(node: ast.expr, names: dict[str, Any]) -> Any:
    """Evaluate a path such as ``model.blocks[0]``. IPython indexes only Python's own containers."""
    match node:
        case ast.Attribute(owner, name):
            return getattr(_layer_at(owner, names), name)
        case ast.Subscript(owner, index) if isinstance(container := _layer_at(owner, names), _INDEXED):
            return container[ast.literal_eval(index)]
        case ast.Name(name):
            return names[name]
    raise LookupError("Indexing this could run the user's code.")


def help_on(shell: Any, name: str, detail_level: int) -> dict[str, Any]:
    """What Shift+Tab shows for a name, or nothing if the rank lacks it."""
    try:
        return dict(shell.object_inspect_mime(name, detail_level=detail_level))
    except KeyError:
        return {}
