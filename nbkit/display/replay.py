"""Recording a running cell's outputs, for a page that was reloaded and so no longer receives them.

The recording begins under the cell's first live output. That output's widget hands it to a page that asks,
and ``widget.js`` adds it to the cell there, as ordinary outputs that a save keeps.
"""

import re
import threading
from dataclasses import dataclass
from typing import Any

_MOST_OUTPUTS = 400
_TEXT_AT_EACH_END = 100_000
_MOST_DISPLAY_BYTES = 4_000_000
_LEFT_OUT = "\n[Some output is left out here, as the page was reloaded.]\n"
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\n])", re.MULTILINE)
_OUTPUT_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
    "error": ("ename", "evalue", "traceback"),
}

_recordings: dict[str, "CellRecording"] = {}
"""The recordings under way, by the id of their cell's request."""


@dataclass
class _Recorded:
    """One output in the notebook's format. ``display_id`` is set if the kernel may update it."""

    output: dict[str, Any]
    display_id: str | None = None


class CellRecording:
    """The outputs that a cell sends after the display called ``anchor``, until the cell ends."""

    def __init__(self, request: dict[str, Any], anchor: str) -> None:
        self.origin = {"client": request["header"]["session"], "cell": request["metadata"].get("cellId")}
        """The ids of the page that ran the cell, which needs no replay, and of the cell in its notebook."""
        self.is_complete = False
        self._anchor = anchor
        self._outputs: list[_Recorded] = []
        self._display_bytes = 0
        # Streams are sent by ipykernel's own thread, for which others wait. So no other lock is taken there.
        self._lock = threading.Lock()

    @classmethod
    def unless_begun(cls, kernel: Any, anchor: str) -> "CellRecording | None":
        """Begin to record the running cell. Return None if it is being recorded, or if no cell is running."""
        request = kernel.get_parent("shell")
        if request.get("msg_type") != "execute_request" or request["msg_id"] in _recordings:
            return None
        if threading.current_thread() is not threading.main_thread():  # the cell may be over
            return None
        _tap(kernel.session)
        recording = _recordings[request["msg_id"]] = cls(request, anchor)
        return recording

    def state(self) -> dict[str, Any]:
        """Return the recording as the page reads it."""
        with self._lock:
            outputs = [
                {"output": each.output, "may_change": "text" in each.output or bool(each.display_id)}
                for each in self._outputs
            ]
            return {"outputs": outputs, "is_complete": self.is_complete}

    def add(self, kind: str, content: dict[str, Any]) -> None:
        """Take one of the cell's messages."""
        display_id = (content.get("transient") or {}).get("display_id")
        with self._lock:
            if kind == "clear_output" or display_id == self._anchor:
                self._outputs.clear()
                self._display_bytes = 0
            elif (
                kind == "stream" and self._outputs and self._outputs[-1].output.get("name") == content["name"]
            ):
                last = self._outputs[-1]
                last.output = last.output | {"text": _capped(last.output["text"] + content["text"])}
            elif kind in _OUTPUT_FIELDS:
                output = {"output_type": kind} | {name: content[name] for name in _OUTPUT_FIELDS[kind]}
                self._append(_Recorded(output, None if _is_a_live_view(content) else display_id))

    def update(self, content: dict[str, Any]) -> None:
        """Take an update of a display, which any cell or thread may send."""
        with self._lock:
            for each in self._outputs:
                if each.display_id and each.display_id == content["transient"].get("display_id"):
                    each.output = each.output | {"data": content["data"], "metadata": content["metadata"]}

    def _append(self, new: _Recorded) -> None:
        if "text" in new.output:
            new.output["text"] = _capped(new.output["text"])
        elif "data" in new.output and not _is_a_live_view(new.output):
            self._display_bytes += sum(len(each) for each in new.output["data"].values() if type(each) is str)
            if self._display_bytes > _MOST_DISPLAY_BYTES:
                new.output["data"] = {"text/plain": _LEFT_OUT.strip()}
        self._outputs.append(new)
        if len(self._outputs) > _MOST_OUTPUTS:
            note = {"output_type": "display_data", "data": {"text/plain": _LEFT_OUT.strip()}, "metadata": {}}
            self._outputs[_MOST_OUTPUTS // 2 : _MOST_OUTPUTS * 3 // 4] = [_Recorded(note)]


def _is_a_live_view(content: dict[str, Any]) -> bool:
    """Whether an output is a widget or its still. That widget keeps both up to date in any page."""
    return not {"nbkit/widget", "nbkit/still"}.isdisjoint(content.get("metadata") or ())


def _capped(text: str) -> str:
    text = _OVERWRITTEN.sub("", text) if "\r" in text else text
    if len(text) <= 3 * _TEXT_AT_EACH_END:
        return text
    return text[:_TEXT_AT_EACH_END] + _LEFT_OUT + text[-_TEXT_AT_EACH_END:]


def _tap(session: Any) -> None:
    """Have the recordings see all that the kernel sends. ipykernel's own hooks miss errors and threads."""
    if "send" in vars(session):
        return
    send = session.send

    def send_and_record(*args: Any, **options: Any) -> Any:
        message = send(*args, **options)
        if _recordings and message:
            _record(message)
        return message

    session.send = send_and_record


def _record(message: dict[str, Any]) -> None:
    kind, request = message["header"]["msg_type"], message["parent_header"].get("msg_id")
    if kind == "update_display_data":
        for each in list(_recordings.values()):
            each.update(message["content"])
    elif recording := _recordings.get(request):
        if kind == "status" and message["content"]["execution_state"] == "idle":
            _recordings.pop(request).is_complete = True
        else:
            recording.add(kind, message["content"])
