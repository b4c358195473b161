"""Output from ``display()``, as a view."""

from typing import Any

from nbkit.display.view import View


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
