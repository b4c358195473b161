"""An IPython shell on a rank, so that ``display``, inline figures and magics work there."""

import base64
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class _Publisher(DisplayPublisher):
    """Hands what is displayed to the rank's ``Displays``."""

    displays: Any = None

    def publish(
        self, data: Any, metadata: Any = None, *args: Any, transient: Any = None, **options: Any
    ) -> None:
        data = {
            kind: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for kind, value in data.items()
            if kind
            != "application/vnd.jupyter.widget-view+json"  # the front end cannot reach a rank's widget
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


def make_shell(main: Any, displays: Any) -> Any:
    config = Config()
    config.HistoryManager.enabled = False
    before = set(vars(main))
    shell: Any = _RankShell.instance(user_module=main, config=config, display_pub_class=_Publisher)
    for name in vars(main).keys() - before:
        del vars(main)[name]
    shell.display_pub.displays = displays
    shell.display_formatter.active_types = shell.display_formatter.format_types
    return shell
