"""An IPython shell on a rank, so that ``display``, inline figures and magics work there."""

import base64
import glob
import os
import shlex
from typing import Any, NoReturn

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.path import get_py_filename
from traitlets.config import Config

from nbkit.group.sync.namespace import Namespace
from nbkit.group.worker.scripts import Scripts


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
        self.displays.publish(data, metadata, (transient or {}).get("display_id"))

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
    for name in vars(main).keys() - before:
        del vars(main)[name]
    shell.display_pub.displays = displays
    shell.display_formatter.active_types = shell.display_formatter.format_types
    _replace_run(shell, scripts)
    return shell
