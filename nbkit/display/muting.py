"""Running code without showing its views or writing its metrics, because its work will be undone."""

import contextlib
import contextvars
from collections.abc import Iterator

from nbkit.display.live import end_cell, get_sink, set_sink
from nbkit.display.view import View


class _NullSink:
    """A sink that drops everything."""

    def show(self, view: View) -> None:
        pass

    def frame(self, key: str, view: View, *, final: bool) -> None:
        pass

    def end_cell(self) -> None:
        pass


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Run a block as a cell of its own, and show none of its views."""
    sink = set_sink(_NullSink())
    try:
        yield
    finally:
        try:
            end_cell()
        finally:
            set_sink(sink)


def is_muted() -> bool:
    return isinstance(get_sink(), _NullSink)


_is_uncharted = contextvars.ContextVar("uncharted", default=False)


@contextlib.contextmanager
def uncharted() -> Iterator[None]:
    """Within this block, what trackers such as TensorBoard are given is not charted, as it already is."""
    token = _is_uncharted.set(True)
    try:
        yield
    finally:
        _is_uncharted.reset(token)


def is_uncharted() -> bool:
    return _is_uncharted.get() or is_muted()
