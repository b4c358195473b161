"""The kernel's copies of the ranks' widgets.

Widgets that ranks display alike share one copy and its input.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbkit.display.ranks import rank_label, ranks_by_value
from nbkit.group.protocol.widgets import WidgetEvent, portable

_REFERENCE = "IPY_MODEL_"
Deliver = Callable[[Mapping[int, WidgetEvent]], bool]
"""Gives each rank its event, and returns whether any of them is still there."""


@dataclass(eq=False)
class _Original:
    """A widget on a rank. It has a ``mirror`` once it is displayed."""

    rank: int
    model_id: str
    state: dict[str, Any]
    mirror: Any = None
    looks: str = ""
    is_gone: bool = False
    """Whether its rank has been replaced."""


class Mirrors:
    """All widgets of a group's ranks. Any thread may call."""

    def __init__(self, deliver: Deliver) -> None:
        self._deliver = deliver
        self._originals: dict[str, _Original] = {}
        self._links: list[_Original] = []
        self._lock = threading.RLock()

    def receive(self, rank: int, event: WidgetEvent) -> None:
        with self._lock:
            if event.kind == "open" and event.model_id not in self._originals:
                original = self._originals[event.model_id] = _Original(rank, event.model_id, event.content)
                if original.state["_model_name"].endswith("LinkModel"):
                    self._links.append(original)
                    self._open_links()
            elif original := self._originals.get(event.model_id):  # type: ignore[assignment]
                self._change(original, event)

    def note_fresh_ranks(self) -> None:
        """Forget the widgets that no page shows. The others wait for a restore to replace them."""
        with self._lock:
            self._originals = {key: each for key, each in self._originals.items() if each.mirror}
            self._links.clear()
            for each in self._originals.values():
                each.is_gone = True

    def signature(self, model_id: str) -> str:
        """A key that is equal for widgets that look alike, whatever their ids."""
        with self._lock:
            return repr(self._inlined(_REFERENCE + model_id, frozenset()))

    def widget(self, model_ids: Sequence[str]) -> Any:
        """The one widget that stands for these, each on another rank. None if they are closed."""
        with self._lock:
            mirror = self._mirror([self._originals[each] for each in model_ids if each in self._originals])
            self._open_links()
            return mirror

    def _change(self, original: _Original, event: WidgetEvent) -> None:
        mirror = original.mirror
        if event.kind == "close":
            del self._originals[original.model_id]
            if mirror:
                del mirror.originals[original.rank]
                if not mirror.originals:
                    mirror.close()
        elif event.kind == "replace":
            self._replace(self._originals.get(event.content), original)
        elif event.kind == "update":
            original.state |= event.content
            for name in event.content if mirror else ():
                self._mirror_parts(list(mirror.originals.values()), name)
                # Ranks go at their own pace, so a value comes from the first of those that set it.
                if name == "outputs":
                    mirror.change(name, _merged_outputs(mirror.originals))
                elif mirror.setters.setdefault(name, original.rank) >= original.rank:
                    mirror.setters[name] = original.rank
                    mirror.change(name, self._translated(original.state[name]))
        elif event.kind == "custom" and mirror and original.rank == min(mirror.originals):
            mirror.send(*event.content)

    def _replace(self, earlier: _Original | None, new: _Original) -> None:
        """Connect what the page shows of a widget that ended with its rank to the one that was restored."""
        mirror = earlier and earlier.mirror
        if mirror and (last := mirror.originals.get(new.rank)) and last.is_gone:
            new.mirror, mirror.originals[new.rank] = mirror, new
            for name in new.state.keys() & {"value", "index", "disabled"} - mirror.inputs.keys():
                mirror.change(name, new.state[name])
            if mirror.inputs:
                mirror.give([new], mirror.inputs)

    def _mirror(self, originals: list[_Original]) -> Any:
        mirror = next((each.mirror for each in originals if each.mirror), None)
        new = [
            each for each in originals if not each.mirror and not (mirror and each.rank in mirror.originals)
        ]
        if new:
            is_first = mirror is None
            mirror = mirror or _mirror_class()(new[0].model_id, self._deliver)
            for each in new:
                each.mirror, mirror.originals[each.rank] = mirror, each
            for name in new[0].state:
                self._mirror_parts(list(mirror.originals.values()), name)
            if is_first:
                mirror.begin(self._translated(new[0].state))
            elif mirror.inputs:
                mirror.give(new, mirror.inputs)
            if "outputs" in new[0].state:
                mirror.change("outputs", _merged_outputs(mirror.originals))
        return mirror

    def _mirror_parts(self, originals: list[_Original], name: str) -> None:
        """The widgets that a trait refers to. Those in the same place on each rank become one, if alike."""
        places: dict[tuple[int, str], list[_Original]] = {}
        for original in originals:
            for position, part in enumerate(self._parts(original.state.get(name))):
                places.setdefault((position, self._first_looks(part)), []).append(part)
        for parts in places.values():
            self._mirror(parts)
            for part in parts:
                self._mirror([part])

    def _first_looks(self, original: _Original) -> str:
        """A widget's state when it was first mirrored. The page may change it before another rank's comes."""
        original.looks = original.looks or self.signature(original.model_id)
        return original.looks

    def _open_links(self) -> None:
        """Mirror the ``jslink`` objects between mirrored widgets, since nothing else refers to them."""
        for link in list(self._links):
            if all(part.mirror for part in self._parts(link.state)):
                self._links.remove(link)
                self._mirror([link])

    def _parts(self, value: Any) -> Iterator[_Original]:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._parts(item)
        elif part := self._referred(value):
            yield part

    def _referred(self, value: Any) -> _Original | None:
        is_reference = isinstance(value, str) and value.startswith(_REFERENCE)
        return self._originals.get(value.removeprefix(_REFERENCE)) if is_reference else None

    def _replaced(self, value: Any, by: Callable[[_Original], Any]) -> Any:
        if isinstance(value, dict):
            return {key: self._replaced(item, by) for key, item in sorted(value.items(), key=str)}
        if isinstance(value, list):
            return [self._replaced(item, by) for item in value]
        return by(part) if (part := self._referred(value)) else value

    def _translated(self, value: Any) -> Any:
        return self._replaced(value, lambda part: _REFERENCE + part.mirror.own_id)

    def _inlined(self, value: Any, within: frozenset[_Original]) -> Any:
        return self._replaced(
            value, lambda part: None if part in within else self._inlined(part.state, within | {part})
        )


def _merged_outputs(originals: Mapping[int, _Original]) -> list[Any]:
    """What an ``Output`` widget has on each rank: once if all are alike, and else under the ranks' labels."""
    outputs = {rank: each.state["outputs"] for rank, each in sorted(originals.items())}
    alike = ranks_by_value((rank, repr(own)) for rank, own in outputs.items())
    merged = []
    for ranks in alike.values():
        if len(alike) > 1 and outputs[ranks[0]]:
            merged.append({"output_type": "stream", "name": "stdout", "text": f"[{rank_label(ranks)}]\n"})
        merged += outputs[ranks[0]]
    return merged


@functools.cache
def _mirror_class() -> Any:
    import ipywidgets

    class Mirror(ipywidgets.Widget):  # type: ignore[misc]
        """A copy of a rank's widget, of any model. As a real widget, it survives a reload of the page."""

        def __init__(self, model_id: str, deliver: Deliver) -> None:
            self.own_id, self._deliver = model_id, deliver
            self.originals: dict[int, _Original] = {}
            self.setters: dict[str, int] = {}
            self.inputs: dict[str, Any] = {}

        def begin(self, state: dict[str, Any]) -> None:
            self._state = state
            for name in ("_model_name", "_model_module", "_model_module_version"):
                self.set_trait(name, state[name])
            super().__init__(model_id=self.own_id)

        def change(self, name: str, value: Any) -> None:
            if name not in self._state or self._state[name] != value:
                self._state[name] = value
                self.send_state(name)

        def get_state(self, key: Any = None, drop_defaults: bool = False) -> dict[str, Any]:
            names = self._state if key is None else [key] if isinstance(key, str) else key
            return {name: self._state[name] for name in names}

        def set_state(self, sync_data: dict[str, Any]) -> None:
            self._state |= (state := portable(sync_data))
            self.inputs |= state
            self.give(list(self.originals.values()), state)

        def give(self, originals: list[_Original], state: dict[str, Any]) -> None:
            for original in originals:
                original.state |= state
            self._forward(originals, "update", state)

        def _handle_custom_msg(self, content: Any, buffers: Any) -> None:
            self._forward(list(self.originals.values()), "custom", portable([content, buffers]))

        def _forward(self, originals: list[_Original], kind: Any, content: Any) -> None:
            events = {
                each.rank: WidgetEvent(kind, each.model_id, content) for each in originals if not each.is_gone
            }
            if not self._deliver(events) and "disabled" in self._state:
                self.change("disabled", True)

    return Mirror
