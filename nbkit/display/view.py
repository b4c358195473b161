"""The base of everything that nbkit draws."""

from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING, Any, Self

from nbkit.display.ranks import rank_label, ranks_by_value

if TYPE_CHECKING:
    from rich.console import RenderableType


class View:
    """Data that draws itself. A live view is pickled on its way from a rank, so it holds plain data only."""

    def text(self) -> str:
        """Return the view as plain text, without colour codes."""
        raise NotImplementedError

    def html(self) -> str:
        """Return the view as HTML without scripts, with all user text escaped."""
        return f"<pre>{escape(self.text())}</pre>"

    def terminal(self) -> "RenderableType":
        """Return what rich draws in a terminal."""
        from rich.text import Text

        return Text(self.text())

    def log_line(self) -> str | None:
        """Return one line of progress for a log file, or None if only the final frame belongs there."""
        return None

    def bundle(self) -> dict[str, Any]:
        """Return the MIME bundle that a notebook receives."""
        return {"text/plain": self.text(), "text/html": self.html()}

    @classmethod
    def merge(cls, by_rank: Mapping[int, Self]) -> "View":
        """Combine the ranks' frames into one view.

        Args:
            by_rank: The latest frame of each rank that has sent one.
        """
        return ByRank(by_rank)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, Any]:
        return self.bundle()

    def __repr__(self) -> str:
        return self.text()


class ByRank(View):
    """Several ranks' views: shown once if all are alike, and else each under its ranks' label.

    Args:
        by_rank: Each rank's view.
    """

    def __init__(self, by_rank: Mapping[int, View]) -> None:
        alike = ranks_by_value((rank, view.html()) for rank, view in by_rank.items())
        self._parts = [(rank_label(ranks), by_rank[ranks[0]]) for ranks in alike.values()]

    def text(self) -> str:
        if len(self._parts) == 1:
            return self._parts[0][1].text()
        return "\n".join(f"[{label}]\n{view.text()}" for label, view in self._parts)

    def html(self) -> str:
        if len(self._parts) == 1:
            return self._parts[0][1].html()
        return "".join(
            f'<div style="opacity:.7;font-family:monospace">[{label}]</div>{view.html()}'
            for label, view in self._parts
        )


class BundleView(View):
    """A view of a MIME bundle that is already made, such as the output of ``display()``."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    def text(self) -> str:
        """Return the plain text, or the source of Markdown and LaTeX, whose plain text is a class name."""
        plain = str(self._data.get("text/plain", ""))
        sources = [self._data[kind] for kind in ("text/markdown", "text/latex") if kind in self._data]
        return str(sources[0]) if sources and plain.startswith("<IPython.") else plain

    def html(self) -> str:
        for kind in ("text/html", "image/svg+xml"):
            if kind in self._data:
                return str(self._data[kind])
        for kind in ("image/png", "image/jpeg", "image/gif"):
            if kind in self._data:
                return f'<img src="data:{kind};base64,{self._data[kind]}">'
        return super().html()

    def bundle(self) -> dict[str, Any]:
        return self._data
