"""Widgets while a cell runs, and on the ranks. Both lean on ipykernel and ipywidgets, as Colab has them."""

import re

import pytest

from tests.kernel import Kernel

TRAIN = """
import os, time
log = nbkit.MetricLogger()
for step in log.log_every(range(10**6), header="widgets"):
    log.update(loss=1 / (1 + step))
    time.sleep(0.02)
    if nbkit.all_reduce_mean(float(os.path.exists("enough"))):
        break
"""


@pytest.fixture
def flag(kernel):
    (path := kernel.cwd / "enough").unlink(missing_ok=True)
    kernel.run("""import ipywidgets, os
clicks = []
button = ipywidgets.Button(description="Count")
button.on_click(lambda _: clicks.append(print("clicked")))""")
    yield path
    path.touch()
    kernel.run("group.interrupt(); __import__('concurrent.futures').futures.wait(group.futures, 120);")


@pytest.mark.parametrize(
    "code",
    [
        "%%ranks" + TRAIN,
        TRAIN,
        f"def train():\n    exec({TRAIN!r}, {{'nbkit': nbkit}})\ngroup.submit(train).result()",
        "print('widgets', flush=True)\nwhile not os.path.exists('enough'): group.run(int)",
    ],
    ids=["ranks", "kernel", "result", "short calls"],
)
def test_a_click_is_answered_while_a_cell_runs(kernel, flag, code):
    cell = kernel.send(code + "\nprint('the end')")
    kernel.until(lambda: "widgets" in cell.text or any("widgets</" in str(m) for m in kernel.models.values()))
    assert kernel.click("Count").stdout == "clicked\n"
    assert not cell.done
    flag.touch()
    assert kernel.finish(cell).stdout.replace("widgets\n", "") == "the end\n"
    kernel.models.clear()


@pytest.mark.parametrize(("ending", "ran"), [("", "[0, 1, 2]"), ("1 / 0", "[]")])
def test_queued_cells_keep_their_order_and_are_dropped_after_an_error(kernel, flag, ending, ran):
    kernel.run("ran = []")
    first = kernel.send("%%ranks" + TRAIN + ending, stop_on_error=True)
    queued = [kernel.send(f"ran.append({number})", stop_on_error=True) for number in range(3)]
    kernel.click("Count")
    assert not any(cell.done for cell in (first, *queued))
    flag.touch()
    kernel.finish(queued[-1])
    kernel.until(lambda: kernel.finish(kernel.send("'ready'")).text)
    assert kernel.run("ran").text.strip() == ran


def test_a_callback_that_fails_or_uses_the_busy_group_does_not_cost_the_run(kernel, flag):
    kernel.run("button.on_click(lambda _: group.run(int))")
    cell = kernel.send("%%ranks" + TRAIN)
    kernel.until(lambda: "widgets" in cell.text)
    assert "busy" in kernel.click("Count").traceback
    flag.touch()
    assert kernel.finish(cell).error is None
    assert "fault" not in cell.displays[0]["text/html"]


def test_the_controls_of_a_chart_change_what_is_saved_and_stop_ends_the_run(kernel, flag):
    cell = kernel.send("%%ranks" + TRAIN)
    kernel.until(lambda: "widgets" in cell.text)
    kernel.until(lambda: "log scale" in kernel.live_html(cell))
    kernel.act("log", ["log scale", True])
    assert "by step, log scale" in kernel.live_html(cell)
    kernel.act("stop", near="pause")
    assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
    assert "by step, log scale" in cell.displays[0]["text/html"]
    later = kernel.run("group.metrics[-1]").displays[0]["text/html"]
    assert re.search(r"stopped at step \d+", later)
    assert "fault" not in later


def test_a_frame_is_never_sent_as_the_answer_to_a_request_for_the_whole_widget(kernel, flag):
    """A reloaded page that is slow asks each widget for its state, and believes the first answer."""
    cell = kernel.send("%%ranks --background" + TRAIN)
    kernel.until(lambda: cell.done and "widgets" in kernel.live_html(cell))
    request = kernel.tell(cell.widgets[-1], {"method": "request_state"})
    for _ in range(2):
        before = kernel.live_html(cell)
        kernel.until(lambda: kernel.live_html(cell) != before)  # noqa: B023
    (answer,) = [each["content"]["data"]["state"] for each in request.messages if "data" in each["content"]]
    assert {"_model_name", "_esm", "order", *answer["order"]} <= answer.keys()


def test_the_history_is_live_while_a_run_is_and_has_its_buttons(kernel, flag):
    run = kernel.run("%%ranks --background" + TRAIN)
    kernel.until(lambda: "widgets" in kernel.live_html(run))
    cell, seen = kernel.run("group.metrics"), set()
    kernel.until(lambda: seen.update(re.findall(r"\d+/1,000,000", kernel.live_html(cell))) or len(seen) > 1)
    kernel.act("stop", near="pause")
    kernel.until(lambda: "Not live" not in cell.displays[0]["text/html"])
    assert cell.text == kernel.run("print(group.metrics)").stdout
    assert not re.search("ETA|<button", kernel.live_html(cell))


def test_pause_says_so_at_once_and_spares_the_next_run(kernel, flag):
    cell = kernel.run("""%%ranks --background
import os, time
log = nbkit.MetricLogger()
for step in log.log_every(range(1), header="short"):
    log.update(loss=1)
open(f"past {rank}", "w").close()
while not os.path.exists("enough"): time.sleep(0.02)""")
    kernel.run("later = group.submit(lambda: len(list(nbkit.MetricLogger().log_every(range(50)))))")
    kernel.until(lambda: len(list(kernel.cwd.glob("past *"))) == 2 and ">Pause<" in kernel.live_html(cell))
    kernel.act("pause")
    assert "disabled>Pausing<" in kernel.live_html(cell)
    flag.touch()
    assert kernel.run("later.result(60)").text.strip() == "[50, 50]"


def test_ranks_that_show_a_widget_alike_share_one(kernel):
    cell = kernel.run("""%%ranks
import ipywidgets
knob, heard = ipywidgets.IntSlider(description="shared"), []
knob.observe(lambda change: heard.append(change.new), "value")
display(knob, ipywidgets.IntSlider(description=f"own {rank}"))
own = ipywidgets.Text(description=f"text {rank}")
own""")
    assert len(cell.widgets) == 5
    kernel.set(kernel.model(description="shared"), value=7)
    kernel.set(kernel.model(description="text 1"), value="typed")
    expected = "[([7], ''), ([7], 'typed')]\n"
    kernel.until(lambda: kernel.run("group.pull('heard, own.value')").text == expected)
    kernel.run("%ranks knob.value = 9")
    kernel.model(description="shared", value=9)


def test_a_rank_that_comes_late_to_a_widget_gets_what_was_entered(kernel, flag):
    cell = kernel.send("""%%ranks
import ipywidgets, os, time
while rank and not os.path.exists("enough"): time.sleep(0.02)
late = ipywidgets.IntSlider(description="late")
ipywidgets.HBox([late])""")
    kernel.set(kernel.model(description="late"), value=3)
    flag.touch()
    assert len(kernel.finish(cell).widgets) == 1
    kernel.until(lambda: kernel.run("group.pull('late.value')").text == "[3, 3]\n")
    kernel.set(kernel.model(description="late"), value=4)
    kernel.until(lambda: kernel.run("group.pull('late.value')").text == "[4, 4]\n")


def test_interact_on_a_rank_puts_its_output_under_its_slider(kernel):
    kernel.run(
        "%%ranks 1\nimport ipywidgets\nipywidgets.interact(lambda amount: print('got', amount), amount=2);"
    )
    kernel.set(kernel.model(description="amount"), value=5)
    kernel.model(outputs=[{"output_type": "stream", "name": "stdout", "text": "got 5\n"}])


def test_a_run_that_nobody_watches_makes_no_widget_and_prints_progress(kernel, flag):
    kernel.run("import nbkit.display.progress\nnbkit.display.progress.LOG_INTERVAL_S /= 100")
    try:
        cell = kernel.send("%%ranks" + TRAIN, watched=False)
        kernel.until(lambda: re.search(r"widgets  \[\d+/1,000,000\]  loss: 0\.\d+ .*ETA", cell.stdout))
        flag.touch()
        kernel.finish(cell)
    finally:
        kernel.run("nbkit.display.progress.LOG_INTERVAL_S *= 100")
    assert not [message for message in cell.messages if message["msg_type"].startswith("comm")]
    assert "<svg" in cell.displays[0]["text/html"]


def test_a_shared_output_widget_has_every_ranks_output_and_errors(kernel):
    kernel.run("""%%ranks
import ipywidgets
box = ipywidgets.Output(); display(box)""")
    kernel.run("%%ranks\nwith box: print('from', rank); 1 / (1 - rank)")

    def texts():
        shown = [own["outputs"] for own in kernel.models.values() if own.get("outputs")]
        return "".join(each["text"] for each in shown[-1]) if shown else ""

    kernel.until(lambda: re.match(r"\[rank 0]\nfrom 0\n\[rank 1]\nfrom 1\nZeroDivisionError", texts()))


KNOB = """%%ranks
import ipywidgets
knob, heard = ipywidgets.IntSlider(5, description="lasting"), []
knob.observe(lambda change: heard.append(change.new), "value")
ipywidgets.HBox([knob])"""


def test_a_ranks_widget_works_after_recover_and_after_attach(tmp_path):
    def is_heard(value):
        kernel.set(kernel.model(description="lasting"), value=value)
        kernel.until(
            lambda: kernel.run("group.pull('knob.value, heard[-1:]')").text == f"{[(value, [value])] * 2}\n"
        )

    with Kernel(tmp_path) as kernel:
        kernel.run("import nbkit, os; group = nbkit.start(2, devices='cpu', linger=600, name='with widgets')")
        try:
            kernel.run(KNOB)
            kernel.run("group.snapshot(); group.restart(); group.restore()")
            is_heard(6)
            kernel.run("os.kill(group.pids[1], 9); group.recover()")
            assert kernel.run("%ranks knob").widgets
            is_heard(7)
            cell = kernel.send("%ranks import time; print('training'); time.sleep(300)")
            kernel.until(lambda: "training" in cell.stdout)
            kernel.manager.restart_kernel()
            kernel.client.wait_for_ready(120)
            kernel.models.clear()
            attached = kernel.run("import nbkit; group = nbkit.attach('with widgets')")
            assert "the last run was stopped" in attached.stderr
            assert kernel.run("%ranks knob").widgets
            is_heard(8)
        finally:
            kernel.run("group.close()")
