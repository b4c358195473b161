"""What differs on Colab and Kaggle. `make colab` runs this against Colab's own versions."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from tests.kernel import Cell

HERE = Path(__file__).parent


def test_installing_upgrades_nothing_that_colab_or_kaggle_has():
    lines = (HERE / "colab.txt").read_text().splitlines()
    installed = dict(line.split("==") for line in lines if not line.startswith("#")) | {"torch": "2.10.0"}
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    needed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert needed.keys() - installed.keys() == {"av"}
    assert [name for name in needed.keys() & installed if installed[name] not in needed[name]] == []


def models(cell):
    """The widgets that a cell has opened, by their id."""
    opened = [each["content"] for each in cell.messages if each["msg_type"] == "comm_open"]
    return {each["comm_id"]: each["data"]["state"] for each in opened}


def tell(kernel, model_id, data):
    """Send what a front end sends, and return the widget states that come back."""
    message = kernel.client.session.msg("comm_msg", {"comm_id": model_id, "data": data})
    cell = kernel.cells[message["msg_id"]] = Cell(message["msg_id"])
    kernel.client.shell_channel.send(message)
    kernel.finish(cell)
    return [m["content"]["data"].get("state", {}) for m in cell.messages if m["msg_type"] == "comm_msg"]


def test_the_memory_widget_is_live_has_a_still_and_obeys_its_buttons(kernel):
    cell = kernel.run("dashboard = nbkit.watch_memory(group)\ndashboard")
    (shown,), (widget,) = cell.displays, cell.widgets
    assert models(cell)[widget]["_model_name"] == "VBoxModel"
    assert "rank 1" in shown["text/html"]
    (stop,) = (key for key, state in models(cell).items() if state.get("description") == "Stop")
    states = tell(kernel, stop, {"method": "custom", "content": {"event": "click"}})
    assert any("stopped" in state.get("value", "") for state in states)
    assert kernel.run("dashboard.running").text.strip() == "False"


def test_the_scrubber_is_live_has_a_still_and_follows_its_slider(kernel):
    cell = kernel.run("nbkit.media.scrub_video(torch.rand(1, 3, 5, 16, 16))")
    (shown,), (widget,) = cell.displays, cell.widgets
    assert models(cell)[widget]["_model_name"] == "VBoxModel"
    assert "base64" in shown["text/html"]
    assert cell.stderr == ""
    (slider,) = (key for key, state in models(cell).items() if state["_model_name"] == "IntSliderModel")
    states = tell(kernel, slider, {"method": "update", "state": {"value": 3}, "buffer_paths": []})
    assert any("frame 3" in str(state.get("value")) for state in states)


def test_a_live_table_and_a_video_come_from_the_ranks(kernel):
    cell = kernel.run("""%%ranks
log = nbkit.MetricLogger()
for step in log.log_every(range(3)):
    log.update(loss=step + rank)
if rank == 0:
    display(nbkit.media.scrub_video(torch.rand(1, 3, 5, 16, 16)))""")
    table, video = (each["text/html"] for each in cell.displays if "text/html" in each)
    assert "loss" in table
    assert "base64" in video
