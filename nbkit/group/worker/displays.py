"""Sending views, ``display()`` calls and figures from a rank to the kernel."""

import builtins
import contextlib
import datetime
import numbers
import os
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from nbkit._torch.late_import import when_imported
from nbkit.display import View, end_cell, set_sink
from nbkit.display.live import cell_set_aside, emptied
from nbkit.display.panels import WIDGET_TYPE
from nbkit.display.view import BundleView
from nbkit.group.protocol import widgets
from nbkit.group.protocol.messages import HANDLE_PREFIX, Clear, Display, Frame, Output
from nbkit.group.sync.namespace import Namespace
from nbkit.group.worker.scripts import Scripts
from nbkit.group.worker.streams import capture
from nbkit.group.worker.widgets import connect_widgets
from nbkit.monitor.metrics.run_ids import RunIds


class Displays:
    """The rank's sink, and the owner of its IPython shell, which is made only when something needs it."""

    def __init__(
        self,
        namespace: Namespace,
        scripts: Scripts,
        ask: Callable[[Output], None],
        tell: Callable[[Output], None],
    ) -> None:
        self._namespace, self._scripts, self._ask, self._tell = namespace, scripts, ask, tell
        self._shell: Any = None
        self._last_result: Callable[[], Any] | None = None
        self._pid = os.getpid()
        self._keys: dict[str, str] = {}  # by a display's id, the key of its frames
        self._frames: set[str] = set()
        set_sink(self)
        vars(builtins).update(display=self.display, get_ipython=self.shell)
        when_imported("IPython", self.shell)  # importing it up front would slow every start
        when_imported("tqdm.notebook", _draw_bars_as_text)
        when_imported("ipywidgets", lambda: connect_widgets(self._tell_of_widget))

    def show(self, view: View) -> None:
        self.publish(view.bundle())

    def frame(self, key: str, view: View, *, final: bool) -> None:
        message = Frame(key, pickle.dumps(view), final)
        if key in self._frames:
            self._tell(message)
        else:
            self._frames.add(key)
            self._ask(message)  # waiting keeps later prints below the output that this opens

    def end_cell(self) -> None:
        self._frames.clear()

    def end_call(self) -> None:
        if self._shell is not None:
            self._shell.events.trigger("post_execute")  # matplotlib shows its open figures
        end_cell()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Send the call's latest frames, and keep its displays from a call that runs within this block."""
        with cell_set_aside(), emptied(self._frames):
            yield

    def publish(
        self,
        data: dict[str, Any],
        metadata: Any = None,
        display_id: str | None = None,
        is_update: bool = False,
    ) -> None:
        # What Jupyter cannot send must fail here, as an error of the user's cell.
        data, metadata = _as_json([data, metadata or {}])
        if capture.targets:
            data.pop(WIDGET_TYPE, None)  # the kernel mirrors only those that it is shown
            capture.targets[-1]({"output_type": "display_data", "data": data, "metadata": metadata})
        elif display_id is None or WIDGET_TYPE in data:
            self._ask(Display(data, metadata))
        else:
            # Each rank makes up its own ids, so the outputs are matched by their order.
            if display_id not in self._keys or not is_update:
                ids = RunIds.of_this_call()
                self._keys[display_id] = HANDLE_PREFIX + (ids.take("display") if ids else display_id)
            self.frame(self._keys[display_id], BundleView(data), final=False)

    def clear(self, wait: bool) -> None:
        if capture.targets:
            capture.targets[-1]({"output_type": "clear_output", "wait": bool(wait)})
        else:
            self._ask(Clear(bool(wait)))

    def display(self, *values: Any, **options: Any) -> Any:
        from IPython.display import display

        return display(*values, **options)

    def offer_last_result(self, source: str) -> None:
        """Let a cell that mentions ``_`` find the last result there. No other cell pays for that name."""
        if self._last_result and re.search(r"\b_\b", source):
            last, self._last_result = self._last_result, None
            if (value := last()) is not None:
                self._namespace.assign({"_": value})

    def display_result(self, value: Any) -> None:
        if value is not None:
            self._last_result = lambda: value
            if any(each is value for each in list(self._namespace.names.values())):
                with contextlib.suppress(TypeError):  # so that deleting the variable still frees it
                    self._last_result = weakref.ref(value)
        if isinstance(value, View):
            self.show(value)
        elif type(value) in (bool, int, float, str):
            self.publish({"text/plain": repr(value)})
        elif value is not None:
            self.display(value)

    def shell(self) -> Any:
        if self._shell is None:
            import IPython  # noqa: F401  (the import hook calls back here)
        if self._shell is None:
            from nbkit.group.worker.shell import make_shell

            self._shell = make_shell(self._namespace, self._scripts, self)
        return self._shell

    def _tell_of_widget(self, event: widgets.WidgetEvent) -> None:
        if os.getpid() == self._pid:  # a fork, such as a DataLoader's worker, has no link
            self._tell(Frame(widgets.KEY, pickle.dumps(event), False))


def _as_json(value: Any) -> Any:
    """Convert a value to JSON's types, as leniently as a kernel does."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {_as_json(str(key)): _as_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if isinstance(value, Iterable):
        return list(map(_as_json, value))
    raise TypeError(f"{value!r:.80} cannot be displayed, as it is not JSON. Try nbkit.tensors.serialize.")


def _draw_bars_as_text() -> None:
    """Have tqdm draw text bars in place of widgets, so that they get rank labels and can be saved."""

    class tqdm_notebook(sys.modules["tqdm.std"].tqdm):  # type: ignore[misc]
        """The text bar, under the widget's name."""

        def __init__(self, *args: Any, display: bool = True, **options: Any) -> None:
            super().__init__(*args, **options)

    tqdm_notebook.__module__, tqdm_notebook.__qualname__ = "tqdm.notebook", "tqdm_notebook"  # for pickle
    vars(sys.modules["tqdm.notebook"]).update(tqdm=tqdm_notebook, tqdm_notebook=tqdm_notebook)
