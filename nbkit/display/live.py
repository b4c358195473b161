"""Showing a view once, or keeping it up to date, through this process's sink."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from nbkit.display import page_messages
from nbkit.display.notebook import NotebookSink
from nbkit.display.sinks import Sink, StreamSink, notebook_shell
from nbkit.display.view import View

FRAME_INTERVAL_S = 0.25
Guard = Callable[[], contextlib.AbstractContextManager[object]]

_sink: Sink | None = None
_unfinished: dict[int, "Live"] = {}
_cell_state: dict[str, Any] = {}
_cell_enders: dict[Callable[[], None], None] = {}


def get_sink() -> Sink:
    """Return this process's sink: by default the notebook in a kernel, and standard output elsewhere."""
    global _sink
    if _sink is None:
        if shell := notebook_shell():
            shell.events.register("post_execute", end_cell)
        _sink = NotebookSink(shell) if shell else StreamSink()
    return _sink


def set_sink(sink: Sink | None) -> Sink | None:
    """Send views to ``sink`` from now on.

    Args:
        sink: The new destination, or None for the default.

    Returns:
        The sink that it replaces, or None if there was none yet.
    """
    global _sink
    previous, _sink = _sink, sink
    return previous


def show(view: View) -> None:
    """Display a view in the cell that is running, from the kernel or a rank, or print it in a script.

    Args:
        view: The view, which is drawn once as it is now.
    """
    get_sink().show(view)


def display_live(view: View) -> None:
    """Show a view with its controls, from its ``_ipython_display_``.

    Where controls cannot be shown it raises ``NotImplementedError``, which makes IPython ask for the bundle.
    """
    sink = get_sink()
    if not (isinstance(sink, NotebookSink) and sink.has_controls(view)):
        raise NotImplementedError
    sink.show(view)


def show_merged(name: str, view: View) -> None:
    """Display a view once. Those that ranks show under ``name`` are combined by the view's ``merge``."""
    number = _cell_state[f"merged:{name}"] = _cell_state.get(f"merged:{name}", 0) + 1
    get_sink().frame(f"once:{name}:{number}", view, final=True)


def cell_state() -> dict[str, Any]:
    """Return a dict for what live outputs must remember during a cell. It is emptied when the cell ends."""
    return _cell_state


class Live:
    """An output redrawn in place from ``draw()``, about four times a second.

    Args:
        key: Names the output. Within one cell, all ``Live`` objects with one key share it. Frames that ranks
            send under one key are combined in the kernel by the view's ``merge``.
        draw: Returns the view as it is now. It is called for each frame.
    """

    def __init__(self, key: str, draw: Callable[[], View]) -> None:
        self._key = key
        self._draw = draw
        self._due = 0.0

    def tick(self) -> None:
        """Send a frame if one is due. It is cheap enough to call in every step."""
        if monotonic() >= self._due:
            self.refresh()

    def touch(self) -> None:
        """Note that the data changed, so that the end of the cell sends a frame even if none is due."""
        _unfinished[id(self)] = self

    def refresh(self) -> None:
        """Send a frame now."""
        _unfinished[id(self)] = self
        get_sink().frame(self._key, self._draw(), final=False)
        self._due = monotonic() + FRAME_INTERVAL_S
        answer_page()

    def finish(self) -> None:
        """Send the last frame. The end of the cell does so for outputs left unfinished, as by an error."""
        _unfinished.pop(id(self), None)
        self._due = 0.0
        get_sink().frame(self._key, self._draw(), final=True)


def at_cell_end(callback: Callable[[], None]) -> None:
    """Call ``callback`` once when the running cell ends, however often it is passed. It must not raise."""
    if callback not in _cell_enders and not isinstance(get_sink(), StreamSink):
        _cell_enders[callback] = None


def end_cell() -> None:
    """Send the last frame of each unfinished live output. It runs after each cell and each call on a rank."""
    try:
        while _cell_enders:
            _cell_enders.popitem()[0]()
        for live in list(_unfinished.values()):
            live.finish()
    finally:
        _cell_state.clear()
        get_sink().end_cell()


def answer_page(guard: Guard = contextlib.nullcontext) -> None:
    """Handle clicks on widgets, and let a reloaded page connect, although this kernel's cell is running."""
    page_messages.answer(functools.partial(_as_a_cell_of_its_own, guard))


@contextlib.contextmanager
def _as_a_cell_of_its_own(guard: Guard) -> Iterator[None]:
    sink = get_sink()
    outputs = sink.set_aside() if isinstance(sink, NotebookSink) else contextlib.nullcontext()
    with cell_set_aside(), outputs, guard():
        yield


@contextlib.contextmanager
def cell_set_aside() -> Iterator[None]:
    """Bring the cell's live outputs up to date, and keep them from another cell that runs within it."""
    for live in list(_unfinished.values()):
        live.refresh()
    with emptied(_unfinished), emptied(_cell_state), emptied(_cell_enders), _figures_set_aside():
        yield


@contextlib.contextmanager
def emptied(held: dict[Any, Any] | set[Any]) -> Iterator[None]:
    """Empty a container within a block. Afterwards it has what it had before, and nothing else."""
    before: Any = held.copy()
    held.clear()
    try:
        yield
    finally:
        held.clear()
        held.update(before)


@contextlib.contextmanager
def _figures_set_aside() -> Iterator[None]:
    """Hide pyplot's open figures, since the end of any cell shows and closes all, even a half-drawn one."""
    show = getattr(sys.modules.get("matplotlib_inline.backend_inline"), "show", None)
    if show is None:
        yield
        return
    pending = show._to_draw, show._draw_called
    show._to_draw, show._draw_called = [], False
    try:
        with emptied(sys.modules["matplotlib._pylab_helpers"].Gcf.figs):
            yield
    finally:
        show._to_draw, show._draw_called = pending
