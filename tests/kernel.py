"""A real Jupyter kernel, driven the way a front end drives it."""

import contextlib
import os
import queue
import re
import sys
import time
from dataclasses import dataclass, field

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
LONG_S = 60
"""In place of one of nbkit's short waits, where a test needs what is waited for to come in time."""


def is_stand_in(output):
    return "nbkit/widget" in output.get("metadata", {})


def was_taken_back(output):
    """Whether it was text that is shown only while it is true, such as a half-written line, and is gone."""
    return output.get("had_text") and output["data"] == {"text/plain": ""}


@dataclass
class Cell:
    """What a front end holds after a cell: every message, and the outputs as it would save them."""

    msg_id: str
    messages: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    done: bool = False

    @property
    def error(self):
        return next((output for output in self.outputs if output["type"] == "error"), None)

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(self.error["traceback"]))

    def stream(self, name):
        return "".join(o["text"] for o in self.outputs if o["type"] == "stream" and o["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def stills(self):
        """The outputs, without passing text that is gone, or the widgets that stand in for the next one."""
        return [output for output in self.outputs if not (is_stand_in(output) or was_taken_back(output))]

    @property
    def displays(self):
        return [output["data"] for output in self.stills if "data" in output]

    @property
    def widgets(self):
        """The ids of the widgets that the cell shows."""
        views = [output.get("data", {}).get(WIDGET_TYPE) for output in self.outputs]
        return [view["model_id"] for view in views if view]

    @property
    def updates(self):
        contents = [m["content"] for m in self.messages if m["msg_type"] == "update_display_data"]
        return [content["data"] for content in contents if not is_stand_in(content)]

    @property
    def text(self):
        """All that the cell shows, as plain text."""
        return "".join(
            o["data"].get("text/plain", "") + "\n" if "data" in o else o.get("text", "") for o in self.stills
        )


class Kernel:
    def __init__(self, cwd, env=None, prefix=()):
        from jupyter_client import KernelManager

        self.cwd = cwd
        self.cells = {}
        self.models = {}
        self.manager = KernelManager(transport="ipc", ip=str(cwd / "k"), connection_file=str(cwd / "k.json"))
        self.manager.kernel_spec.argv[:1] = [*prefix, sys.executable]
        self.manager.start_kernel(cwd=str(cwd), env=os.environ | {"NBKIT_LIVE": "1"} | (env or {}))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())

    def send(self, code, *, watched=True, stop_on_error=False):
        """Start a cell without waiting for it. papermill and nbconvert send cells that are not watched."""
        cell = Cell(self.client.execute(code, allow_stdin=watched, stop_on_error=stop_on_error))
        self.cells[cell.msg_id] = cell
        return cell

    def until(self, condition, timeout=120):
        """Take messages until `condition()` holds."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out; last cell: {list(self.cells.values())[-1].text}"
            try:
                self._apply(self.client.get_iopub_msg(timeout=0.05))
            except queue.Empty:
                continue

    def finish(self, cell):
        self.until(lambda: cell.done)
        return cell

    def run(self, code, *, raises=None):
        """Run a cell, which must end without an error or with the one named."""
        cell = self.finish(self.send(code))
        assert (cell.error and cell.error["ename"]) == raises, cell.traceback if cell.error else cell.text
        return cell

    def assign(self, module, **values):
        """Set variables of a module in the kernel, without using up a cell's number."""
        code = f"vars(__import__('importlib').import_module({module.__name__!r})).update({values!r})"
        cell = Cell(self.client.execute(code, silent=True, stop_on_error=False))
        self.cells[cell.msg_id] = cell
        assert self.finish(cell).error is None, cell.traceback

    @contextlib.contextmanager
    def patched(self, module, **constants):
        """Give constants of one of nbkit's modules other values in the kernel, for a block."""
        usual = {name: getattr(module, name) for name in constants}
        self.assign(module, **constants)
        try:
            yield
        finally:
            self.assign(module, **usual)

    def tell(self, model_id, data):
        """Send a widget what a front end sends, and return what came of it."""
        message = self.client.session.msg("comm_msg", {"comm_id": model_id, "data": data})
        cell = self.cells[message["msg_id"]] = Cell(message["msg_id"])
        self.client.shell_channel.send(message)
        return self.finish(cell)

    def click(self, description):
        return self.tell(
            self.model(description=description), {"method": "custom", "content": {"event": "click"}}
        )

    def act(self, action, value=None, *, near=None):
        """Use a control of the newest live view that has one for this action, or for the one ``near`` it."""

        def parts():
            wanted = f'data-nbkit-action="{near or action}"'
            return [(key, name) for key in self.models for name, html in self.parts(key) if wanted in html]

        self.until(parts)
        model_id, part = parts()[-1]
        content = {"part": part, "action": action, "value": value}
        return self.tell(model_id, {"method": "custom", "content": content})

    def parts(self, model_id):
        state = self.models[model_id]
        return [(name, state[name]["html"]) for name in state.get("order") or ()]

    def live_html(self, cell):
        """What a page shows of a cell's live views."""
        return "".join(html for model_id in cell.widgets for _, html in self.parts(model_id))

    def set(self, model_id, **state):
        return self.tell(model_id, {"method": "update", "state": state, "buffer_paths": []})

    def model(self, **state):
        """The id of the newest widget that has this state, once there is one."""

        def matching():
            return [key for key, own in self.models.items() if state.items() <= own.items()]

        self.until(matching)
        return matching()[-1]

    def answer(self, text):
        """Wait for an input prompt, type `text`, and return the prompt."""
        prompt = self.client.get_stdin_msg(timeout=60)["content"]["prompt"]
        self.client.input(text)
        return prompt

    def _apply(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind in ("comm_open", "comm_msg") and "state" in content["data"]:
            self.models.setdefault(content["comm_id"], {}).update(content["data"]["state"])
        if kind == "update_display_data":
            for cell in self.cells.values():
                for output in cell.outputs:
                    if output.get("transient") == content["transient"]:
                        output["data"], output["metadata"] = content["data"], content["metadata"]
                        cell.messages.append(message)
            return
        cell = self.cells.get(message["parent_header"].get("msg_id"))
        if cell is None:
            return
        cell.messages.append(message)
        if kind in ("stream", "display_data", "execute_result", "error"):
            had_text = bool(content.get("data", {}).get("text/plain"))
            cell.outputs.append({"type": kind, "had_text": had_text, **content})
        elif kind == "clear_output":
            cell.outputs.clear()
        elif kind == "status" and content["execution_state"] == "idle":
            cell.done = True
