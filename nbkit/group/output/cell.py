"""All that the ranks write and show during one call, merged for the cell that asked."""

import contextlib
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any, assert_never

from nbkit.display import View, is_live, rank_label
from nbkit.display.live import FRAME_INTERVAL_S
from nbkit.display.panels import WIDGET_TYPE, Interactive, Remote, WithStill
from nbkit.display.view import BundleView
from nbkit.errors import fault_of
from nbkit.group.output.background import BackgroundConsole
from nbkit.group.output.console import Console, PlainText
from nbkit.group.output.lines import BarPosition, Blocks, bar_position
from nbkit.group.output.merge import Merger
from nbkit.group.output.mirrors import Mirrors
from nbkit.group.output.screen import Bar, Screen
from nbkit.group.output.transcript import Transcript
from nbkit.group.protocol import messages
from nbkit.group.protocol.messages import BLOCK_GOES_ON, HANDLE_PREFIX
from nbkit.group.protocol.widgets import WidgetEvent
from nbkit.monitor.metrics.loops import HISTORY_ONLY, TABLE_PREFIX

_MOST_DISPLAYS = 300
_MOST_BARS = 12
_MOST_HELD = 20_000
_TIMES = re.compile(r"\|.*\||\[[\d:]+[^,]*,[^,\]]*| +$")  # a bar's picture, its times and its rate
_numbers = itertools.count()
_handles: dict[str, tuple[dict[int, View], Callable[[View], None]]] = {}
"""For each of the latest display handles, the ranks' views, and how a later call redraws its output."""
_Shown = tuple[str, Any, Mapping[int, Any]]
"""A stream, and an item as the merger gives it."""


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    """Catch a method's errors. Output that cannot be shown must not cost the run, nor leave it unwatched."""

    @functools.wraps(method)
    def guarded(self: "CellOutput", *args: Any) -> None:
        try:
            method(self, *args)
        except Exception as error:
            if not self._complained:
                self._complained = True
                with contextlib.suppress(Exception):
                    self._console.write("stderr", f"nbkit could not show some output: {error!r}\n")

    return guarded


class CellOutput:
    """Takes each rank's output as it comes, and gives the console what is ready at each ``flush``."""

    def __init__(self, console: Console, ranks: Sequence[int]) -> None:
        self._console, self._ranks = console, ranks
        self._number = next(_numbers)
        self._screens: dict[tuple[int, str], Screen] = {}
        self._blocks: defaultdict[tuple[int, str], Blocks] = defaultdict(Blocks)
        # The two streams race each other, so they are lined up apart. Displays keep their place in stdout.
        self._mergers: dict[str, Merger] = {}
        #: What the cell shows, and whose it is, since one rank's ``clear_output`` spares the others'.
        self._shown: list[_Shown] = []
        self._displays = 0
        self._widgets: dict[str, list[tuple[set[int], list[str]]]] = {}
        self._views: dict[str, dict[int, View]] = {}
        self._opened: set[str] = set()
        self._changed: set[str] = set()
        self._transients: dict[str, str] = {}
        self._due = 0.0
        self._complained = False
        self._latest = self._fault = ""
        self.remote: Remote | None = None
        self.mirrors: Mirrors | None = None
        self.in_place_of_tables: Callable[[Remote | None], None] | None = None
        """If set, no table of metrics is shown. This is called a few times a second to draw another view."""

    @functools.cached_property
    def _transcript(self) -> Transcript:
        return Transcript(has_limit=not self._console.is_captured)

    @_harmless
    def show(self, rank: int, output: messages.Output) -> None:
        match output:
            case messages.Text(stream, text):
                screen = self._screens.get((rank, stream)) or self._screens.setdefault(
                    (rank, stream), Screen()
                )
                self._add_lines(rank, stream, screen.feed(text, monotonic()))
            case messages.Display(data, metadata):
                # The plain form of a picture or table often holds an address, which differs by rank.
                rich = {kind: value for kind, value in data.items() if kind != "text/plain"}
                if WIDGET_TYPE in data and self.mirrors:
                    rich[WIDGET_TYPE] = self.mirrors.signature(data[WIDGET_TYPE]["model_id"])
                self._add(rank, "stdout", ("display", repr(rich or data)), (data, metadata))
            case messages.Clear(wait):
                self._clear(rank, wait)
            case messages.Frame(key, _, final):
                self._frame(rank, key, output.view, final)
            case _:
                assert_never(output)

    def _clear(self, rank: int, wait: bool) -> None:
        for stream in ("stdout", "stderr"):
            if screen := self._screens.get((rank, stream)):
                self._add_lines(rank, stream, screen.finish(), now=math.inf)
        if errors := self._mergers.get("stderr"):  # what it has written there so far goes too
            self._emit("stderr", errors.take())
        self._add(rank, "stdout", ("clear", wait))

    def _frame(self, rank: int, key: str, view: View, final: bool) -> None:
        if isinstance(view, WidgetEvent):
            if self.mirrors:
                self.mirrors.receive(rank, view)
            return
        if key == HISTORY_ONLY or (self.in_place_of_tables and key.startswith(TABLE_PREFIX)):
            return
        if key not in self._views and (earlier := _handles.get(key)):
            earlier[0][rank] = view
            earlier[1](self._merged(dict(sorted(earlier[0].items()))))
            return
        views = self._views.setdefault(key, {})
        self._latest = key if isinstance(view, Interactive) else self._latest
        if rank not in views:
            self._add(rank, "stdout", ("open", key))
        views[rank] = view
        self._changed.add(key)
        if final and not self._console.in_place:  # where frames replace each other, only the newest counts
            self._add(rank, "stdout", ("final", key), view)

    @_harmless
    def note(self, text: str) -> None:
        """Show a line of nbkit's own."""
        self._console.write("stderr", text + "\n")

    @_harmless
    def state(self, words: str) -> None:
        self._console.state(words)

    @_harmless
    def failed(self, error: BaseException) -> None:
        """Show a call's error. A background call has no cell left to raise it in, so its console shows it."""
        self._fault = fault_of(error)
        if isinstance(self._console, BackgroundConsole):
            self._drain()
            self.note(f"{type(error).__name__}: {error}")

    @_harmless
    def transient(self, name: str, text: str) -> None:
        """Show text for as long as it is true. An empty text removes it."""
        if text != self._transients.get(name, "") and self._console.redraws:
            self._transients[name] = text
            self._console.frame(f"{name}-{self._number}", PlainText(text), final=False)

    def move_to(self, make_console: Callable[[], Console]) -> None:
        """Go on in another console, and take the live tables and bars along."""
        self.flush()
        for name in self._transients:
            self.transient(name, "")
        moving = [
            key for key in self._opened if isinstance(next(iter(self._views[key].values())), Interactive)
        ]
        for key in moving:
            self._console.frame(key, PlainText(""), final=True)
        self._console = make_console()
        self.state("Running in the background.")
        self._changed.update(moving)
        self._due = 0.0

    def read_line(self, prompt: str) -> str:
        self._drain()
        self._transcript.clear()
        return self._console.read_line(prompt)

    @_harmless
    def flush(self) -> None:
        """Show what is ready."""
        now = monotonic()
        for (rank, stream), screen in self._screens.items():
            self._add_lines(rank, stream, screen.settle(now))
        for stream, merger in self._mergers.items():
            if is_live() or merger.backlog > _MOST_HELD:
                self._emit(stream, merger.take(now if merger.backlog <= _MOST_HELD else math.inf))
        if now >= self._due:
            self._due = now + FRAME_INTERVAL_S
            for key in sorted(self._changed & self._opened):
                self._draw(key, {}, final=False)
            if self.in_place_of_tables:
                self.in_place_of_tables(self.remote)
            self.transient("bars", self._bars())
            if self._transcript.changed:
                self._console.frame(f"tail-{self._number}", PlainText(self._transcript.tail()), final=False)
        self._console.flush(final=False)

    @_harmless
    def close(self) -> None:
        if not (
            self._screens or self._mergers or self._views or self._transients or "_transcript" in vars(self)
        ):
            return self._console.flush(final=True)  # most small calls show nothing
        self._drain()
        for key, views in self._views.items() if self.remote else ():
            if any(isinstance(view, Interactive) for view in views.values()):
                if isinstance(merged := self._merged(views), Interactive):
                    merged.call_ended(self._fault, latest=key == self._latest)
                if self._console.in_place:
                    self._changed.add(key)
        for key in sorted(self._changed):
            self._draw(key, {}, final=True)
        for name in self._transients:
            self.transient(name, "")
        if tail := self._transcript.close():
            self._console.frame(f"tail-{self._number}", PlainText(tail), final=True)
        self._console.flush(final=True)

    def _drain(self) -> None:
        for (rank, stream), screen in self._screens.items():
            self._add_lines(rank, stream, screen.finish(), now=math.inf)
        for stream, merger in sorted(self._mergers.items(), reverse=True):
            self._emit(stream, merger.take())

    def _add_lines(self, rank: int, stream: str, lines: Iterable[str], now: float | None = None) -> None:
        blocks = self._blocks[rank, stream]
        for block in blocks.add(lines, monotonic()) + (blocks.add([], now) if now else []):
            if isinstance(block, Bar) and (position := bar_position(block)):
                self._add(rank, stream, position, block)
            elif not block.startswith("[Gloo] Rank "):  # torch 2.10 announces each connection
                self._add(rank, stream, block)

    def _add(self, rank: int, stream: str, key: Any, payload: Any = None) -> None:
        if rank in self._ranks:
            merger = self._mergers.get(stream) or self._mergers.setdefault(stream, Merger(self._ranks))
            merger.add(rank, key, payload, monotonic())
        else:  # from a thread on a rank that this call is not for
            self._emit(stream, [(key, {rank: payload})])

    def _label(self, ranks: Iterable[int]) -> str:
        ranks = list(ranks)
        if len(ranks) == 1 and len(self._ranks) > 1:
            return f"[rank {ranks[0]}] "
        return "" if ranks == list(self._ranks) else f"[{rank_label(ranks)}] "

    def _emit(self, stream: str, items: Iterable[tuple[Any, Mapping[int, Any]]]) -> None:
        lines: list[str] = []
        for key, by_rank in items:
            if isinstance(key, Bar | BarPosition) and stream == "stderr" and self._console.in_place:
                # tqdm writes to stderr, which a notebook paints as a warning.
                self._write(stream, lines)
                self._emit("stdout", [(key, by_rank)])
            elif isinstance(key, str | BarPosition):
                label = self._label(by_rank)
                text = self._bar_row(by_rank) if isinstance(key, BarPosition) else label + key
                rows = text.replace("\n", f"\n{label}").split("\n")
                if admitted := [f"{row}\n" for row in rows if self._transcript.admit(row)]:
                    self._shown.append((stream, key, by_rank))
                    lines += admitted
            else:
                self._write(stream, lines)
                self._emit_other(*key, by_rank)
        self._write(stream, lines)

    def _write(self, stream: str, lines: list[str]) -> None:
        if lines:
            self._console.write(stream, "".join(lines))
            lines.clear()

    @_harmless
    def _emit_other(self, kind: str, detail: Any, by_rank: Mapping[int, Any]) -> None:
        if kind == "display":
            data, metadata = next(iter(by_rank.values()))
            label, self._displays = self._label(by_rank), self._displays + 1
            self._shown += [("stdout", (kind, detail), by_rank)] * (self._displays <= _MOST_DISPLAYS)
            model_ids = [each[WIDGET_TYPE]["model_id"] for each, _ in by_rank.values() if WIDGET_TYPE in each]
            data = {kind: value for kind, value in data.items() if kind != WIDGET_TYPE}
            if self._displays > _MOST_DISPLAYS:
                self._transcript.admit(label + str(data.get("text/plain", "")), fits=False)
            elif model_ids and self._joins_earlier_widget(detail, by_rank, model_ids):
                self._console.write("stdout", f"{label}shares the widget above\n")
            elif model_ids and (widget := self._widget(model_ids)):
                if label:
                    self._console.write("stdout", label.rstrip() + "\n")
                self._console.widget(WithStill(widget, BundleView(data)))
            elif label and list(data) == ["text/plain"]:
                gap = "\n" if "\n" in data["text/plain"] else " "
                self._console.display({"text/plain": label.rstrip() + gap + data["text/plain"]}, metadata)
            else:
                if label:
                    self._console.write("stdout", label.rstrip() + "\n")
                self._console.display(data, metadata)
        elif kind == "clear":
            self._console.clear(detail)
            self._transcript.clear()
            self._displays = 0
            self._widgets.clear()
            self._changed |= self._opened
            shown, self._shown = self._shown, []
            for stream, key, owners in shown:
                if others := {rank: each for rank, each in owners.items() if rank not in by_rank}:
                    self._emit(stream, [(key, others)])
        elif kind == "final" or detail not in self._opened:
            self._opened.add(detail)
            self._draw(detail, by_rank if kind == "final" else {}, final=kind == "final")

    def _joins_earlier_widget(self, looks: str, ranks: Iterable[int], model_ids: list[str]) -> bool:
        """Join a rank's widget to a like one that another rank has shown, and say whether there was one.

        A slider must reach all ranks that show it, however late some come to that line.
        """
        for known_ranks, known_ids in self._widgets.setdefault(looks, []):
            if known_ranks.isdisjoint(ranks) and self._widget([*known_ids, *model_ids]):
                known_ranks.update(ranks)
                return True
        self._widgets[looks].append((set(ranks), model_ids))
        return False

    def _widget(self, model_ids: list[str]) -> Any:
        return (
            self.mirrors.widget(model_ids) if self.mirrors and self._console.in_place and is_live() else None
        )

    def _merged(self, views: Mapping[int, View]) -> View:
        view = type(next(iter(views.values()))).merge(views)
        if isinstance(view, Interactive):
            view.remote, view.is_from_ranks = self.remote, True
        return view

    def _draw(self, key: str, finals: Mapping[int, View], *, final: bool) -> None:
        latest = self._views[key]
        views = dict(sorted({**latest, **finals}.items()))
        if all(view is latest[rank] for rank, view in views.items()):
            self._changed.discard(key)
        else:
            self._changed.add(key)
        try:
            self._console.frame(key, self._merged(views), final=final)
            if key.startswith(HANDLE_PREFIX) and (redraw := self._console.redrawer(key)):
                _handles[key] = latest, redraw
                if len(_handles) > _MOST_DISPLAYS:
                    del _handles[next(iter(_handles))]
        except Exception as error:  # a picture must not cost the run
            self._console.frame(key, PlainText(f"nbkit could not draw this view: {error!r}"), final=final)

    def _bar_row(self, by_rank: Mapping[int, str]) -> str:
        """One row for a bar that several ranks draw. If their figures differ, it says whose it is."""
        first = min(by_rank)
        if len({_TIMES.sub("", row) for row in by_rank.values()}) == 1:
            return self._label(by_rank) + by_rank[first]
        return f"[rank {first}, one of {len(by_rank)}] {by_rank[first]}"

    def _bars(self) -> str:
        screens = sorted(self._screens.items())
        alike: dict[object, dict[int, str]] = {}
        for (rank, _), screen in screens:
            for place, row in enumerate(
                each[-500:].removesuffix(BLOCK_GOES_ON) for each in screen.unfinished()
            ):
                position = bar_position(row)
                alike.setdefault((place, position.title, position.of) if position else row, {})[rank] = row
        rows = list(map(self._bar_row, alike.values()))
        hidden = [f"... and {len(rows) - _MOST_BARS} more"] if len(rows) > _MOST_BARS else []
        return "\n".join(rows[:_MOST_BARS] + hidden)
