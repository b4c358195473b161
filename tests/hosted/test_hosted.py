"""What differs on Colab and Kaggle. `make colab` runs this against Colab's own versions."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

HERE = Path(__file__).parent


def test_installing_upgrades_nothing_that_colab_or_kaggle_has():
    lines = (HERE / "colab.txt").read_text().splitlines()
    installed = dict(line.split("==") for line in lines if not line.startswith("#")) | {"torch": "2.10.0"}
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    needed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert needed.keys() - installed.keys() == {"av"}
    assert [name for name in needed.keys() & installed if installed[name] not in needed[name]] == []


def test_the_memory_widget_is_live_has_a_still_and_obeys_its_buttons(kernel):
    cell = kernel.run("dashboard = nbkit.watch_memory(group)\ndashboard")
    (shown,), (widget,) = cell.displays, cell.widgets
    assert kernel.models[widget]["_model_name"] == "AnyModel"
    assert "rank 1" in shown["text/html"]
    kernel.act("stop")
    assert "stopped" in cell.text
    assert kernel.run("dashboard.running").text.strip() == "False"


def test_a_ranks_own_memory_widget_works_inside_another_widget(kernel):
    kernel.run("%%ranks 1\nimport ipywidgets\nown = nbkit.watch_memory()\nipywidgets.HBox([own])")
    kernel.act("stop", near="empty cache")
    kernel.until(lambda: kernel.run("group.pull('own.running', rank=1)").text.strip() == "False")


def test_the_scrubber_is_live_has_a_still_and_follows_its_slider(kernel):
    cell = kernel.run("nbkit.media.scrub_video(torch.rand(1, 3, 5, 16, 16))")
    (shown,), (widget,) = cell.displays, cell.widgets
    assert kernel.models[kernel.models[widget]["part 0.0"]["widget"]]["_model_name"] == "VBoxModel"
    assert "base64" in shown["text/html"]
    assert cell.stderr == ""
    assert "frame 3" in str(kernel.set(kernel.model(description="frame"), value=3).messages)


def test_where_outputs_cannot_style_each_other_one_holds_widget_and_still(kernel):
    kernel.run("__vsc_ipynb_file__ = 'here.ipynb'")
    try:
        cell = kernel.run(
            "%%ranks\nlog = nbkit.MetricLogger()\nfor step in log.log_every(range(3)): log.update(loss=step)"
        )
    finally:
        kernel.run("del __vsc_ipynb_file__")
    (output,) = cell.outputs
    assert cell.widgets
    assert all(part in output["data"]["text/html"] for part in ("3/3", "<svg"))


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
