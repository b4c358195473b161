"""What a user sees and clicks in JupyterLab. The tests share one page, one kernel and two ranks."""

import base64
import io
import re
import time

import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.lab import NOTEBOOK, open_lab
from tests.programs import require

SET_UP = '''import itertools, os, time, ipywidgets, nbkit, torch
group = nbkit.start(2, devices="cpu")
def train(header="endless"):
    """Until the test says so."""
    log = nbkit.MetricLogger()
    for step in log.log_every(range(10**6), header=header):
        log.update(loss=1 / (1 + step), accuracy=rank + step)
        time.sleep(0.03)
        if nbkit.all_reduce_mean(float(os.path.exists("enough"))):
            break'''
WIDE = {"width": 1100, "height": 1800}
CUT_OFF = """area => [...area.querySelectorAll('*')]
    .filter(each => each.checkVisibility({visibilityProperty: true}))
    .filter(each => each.getBoundingClientRect().right > area.getBoundingClientRect().right + 1 ||
        getComputedStyle(each).overflowX != 'visible' && each.scrollWidth > each.clientWidth + 1)
    .map(each => each.outerHTML.slice(0, 200))"""

BROKEN_LINKS = """area => [...area.querySelectorAll('.jupyter-widgets-disconnected')]
    .some(each => each.checkVisibility() && getComputedStyle(each, '::before').display != 'none')"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    require("chromium")
    expect.set_options(timeout=60_000)
    with open_lab(tmp_path_factory.mktemp("lab"), [SET_UP]) as lab:
        lab.run(0)
        yield lab


@pytest.fixture
def lab(session):
    (session.folder / "enough").unlink(missing_ok=True)
    yield session
    (session.folder / "enough").touch()
    session.page.set_viewport_size(WIDE)
    session.do("group.interrupt()")
    session.clear()


def enough(lab):
    (lab.folder / "enough").touch()


def until(lab, condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        lab.page.wait_for_timeout(100)
    return value


def changes(lab, read, times=3):
    seen = set()
    return until(lab, lambda: seen.add(read()) or len(seen) >= times)


def shows(output, text):
    """Only what is visible counts: a live output has a hidden still beside it."""
    expect(output).to_contain_text(text, use_inner_text=True)


def step_in(text):
    return int(re.search(r"([\d,]+)/1,000,000", text)[1].replace(",", ""))


def step_of(table):
    shows(table, "/1,000,000")
    return step_in(table.inner_text())


def rows(output, first):
    """The visible rows that begin with this text, as one mapping from column to text."""
    read = """(area, first) => [...area.querySelectorAll('tbody tr')]
        .filter(row => row.checkVisibility() && row.cells[0].innerText.trim() == first)
        .flatMap(row => [...row.cells].map((cell, i) =>
            [row.closest('table').rows[0].cells[i].innerText, cell.innerText]))"""
    return dict(output.evaluate(read, first))


def charts(output):
    return output.locator(".nbkit-chart:visible")


def pixel(picture, at=(1, 1)):
    data = base64.b64decode(picture.get_attribute("src").partition(",")[2])
    return Image.open(io.BytesIO(data)).convert("RGB").getpixel(at)


def slide(output, key, times=1, which=0):
    handle = output.locator(".noUi-handle").nth(which)
    for _ in range(times):
        handle.press(key)


def test_a_session_with_the_stop_button_a_debugger_and_a_video(lab):
    memory = lab.do("dashboard = nbkit.watch_memory(group, interval=0.3)\ndashboard")
    table = lab.begin("""%%ranks
log, held = nbkit.MetricLogger(), []
for step in log.log_every(itertools.count(), header="endless"):
    if step < 400:
        held.append(torch.ones(1 << 17))
    log.update(loss=1 / (1 + step))
    torch.distributed.barrier()
    time.sleep(0.05)""")
    shows(table, "loss")
    changes(lab, table.inner_text)
    changes(lab, lambda: rows(memory, "rank 0 cpu")["resident"])
    assert table.locator("table:visible").count() == 1

    lab.page.locator("[data-command='notebook:interrupt-kernel']").first.click()
    lab.finish()
    shows(table, "The ranks stopped.")
    shows(
        lab.do("%ranks 'sum', nbkit.all_reduce_mean(rank) * world_size, len(held) > 0"), "('sum', 1.0, True)"
    )

    debugger = lab.begin("%%ranks\nsecret = 6\nif rank: breakpoint()\ntorch.distributed.barrier()")
    prompt = debugger.locator(".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) input")
    for command in ("p secret * 7", "continue"):
        prompt.fill(command)
        prompt.press("Enter")
        shows(debugger, "42")
    lab.finish()

    video = lab.do("%ranks --ranks 0 nbkit.show_video(torch.rand(2, 3, 32, 16, 16), format='mp4')").locator(
        "video"
    )
    changes(lab, lambda: video.evaluate("video => video.currentTime"))

    lab.do("dashboard.stop()")
    final = rows(table, "loss")
    lab.save_and_reload()
    until(lab, lambda: rows(table, "loss") == final)
    shows(memory, "rank 1")
    expect(video).to_be_attached()


def saved_text(lab, kind="text/html"):
    """Save, and return the last cell's streams, errors and one form of its displays from the file."""
    outputs = lab.save().cells[-1].outputs
    return "".join(each.get("text") or each.get("ename") or each.data.get(kind, "") for each in outputs)


@pytest.mark.parametrize("option", ["", "--background"])
def test_a_run_goes_on_after_a_reload_and_a_save_keeps_its_end(lab, option):
    code = "print('opening')\ntrain()\nprint('closing')\ntrain('second')\nraise LookupError"
    table = lab.begin(f"%%ranks {option}\n{code}")
    until(lab, lambda: step_of(table) > 3)
    lab.save_and_reload()
    changes(lab, lambda: step_of(table))
    shown, running = step_of(table), saved_text(lab)
    assert step_in(running) >= shown
    assert "Not live" in running

    enough(lab)
    shows(table, "LookupError")
    expect(table.get_by_role("button", name="Stop")).to_have_count(0)
    expected = {"opening": 1, "closing": 1, "/1,000,000": 2, "RankError": 1}
    expected |= dict.fromkeys(["ETA", "Not live", "Running in the background"], 0)
    until(lab, lambda: all(saved_text(lab).count(part) == count for part, count in expected.items()))
    assert {part: table.inner_text().count(part) for part in expected} == expected
    assert f"{step_of(table):,}/1,000,000" in saved_text(lab, "text/plain")
    lab.save_and_reload()
    shows(table, "smoothing")
    assert {part: table.inner_text().count(part) for part in expected} == expected
    shows(lab.do("'reached', group.metrics[-2].steps"), f"('reached', {step_of(table) + 1})")


LATE_TIMER = """if (sessionStorage.isBusy) {
    delete sessionStorage.isBusy;
    const onTime = setTimeout;
    window.setTimeout = (callback, delay, ...rest) =>
        onTime(callback, delay == 100 && new Error().stack.includes('get_model') ? 3000 : delay, ...rest);
}"""


def test_a_view_comes_alive_on_a_page_so_busy_that_lab_gives_up_on_its_widget(lab):
    table = lab.begin("%%ranks --background\ntrain()")
    step_of(table)
    lab.page.add_init_script(LATE_TIMER)
    lab.page.evaluate("sessionStorage.isBusy = true")
    lab.save_and_reload()
    changes(lab, lambda: step_of(table))
    expect(table.get_by_role("button", name="Stop")).to_have_count(1)
    lab.page.reload()  # for the other tests, whose timers are on time
    lab.ready()


def test_a_running_cell_gets_its_view_back_although_it_was_not_saved(lab):
    table = lab.do("%%ranks\nif 'again' in globals(): train(); print('closing')")
    lab.do("%ranks again = True")
    lab.save()
    lab.start(1)
    step_of(table)
    lab.page.reload()
    changes(lab, lambda: step_of(table))
    enough(lab)
    until(lab, lambda: "closing" in lab.save().cells[1].outputs[-1].get("text", ""))


def test_buttons_and_a_scrubber_answer_while_the_ranks_train(lab):
    memory = lab.do("nbkit.watch_memory(group)")
    own = lab.do("""button, place = ipywidgets.Button(description="Mine"), ipywidgets.Output()
button.on_click(place.capture()(lambda _: print("clicked")))
ipywidgets.VBox([button, place])""")
    scrubber = lab.do(
        "clip = (torch.arange(20) * 10).byte().view(1, 1, 20, 1, 1).expand(1, 3, 20, 8, 8)\n"
        "nbkit.media.scrub_video(clip)"
    )
    table = lab.begin("%%ranks\ntrain()")
    step_of(table)
    own.get_by_role("button", name="Mine").click()
    shows(own, "clicked")
    memory.get_by_role("button", name="Stop").click()
    shows(memory, "stopped")
    slide(scrubber, "ArrowRight", 7)
    picture = scrubber.get_by_alt_text("frame 7", exact=True)
    assert pixel(picture, (4, 4)) == (70, 70, 70)
    changes(lab, lambda: step_of(table))
    assert "clicked" not in table.inner_text()


@pytest.mark.parametrize("where", ["%%ranks", "%%ranks --background", "rank = 0"])
def test_the_tables_buttons_pause_resume_and_stop_the_run(lab, where):
    table = lab.begin(f"{where}\ntrain()")
    pause, resume, stop = (table.get_by_role("button", name=name) for name in ("Paus", "Resume", "Stop"))
    until(lab, lambda: step_of(table) > 1)
    assert pause.evaluate("button => (button.click(), button.innerText)") == "Pausing"
    expect(pause).to_have_text("Paused")

    def step_if_still():
        before = step_of(table)
        lab.page.wait_for_timeout(1500)
        return step_of(table) == before and before

    held = until(lab, step_if_still)
    resume.click()
    until(lab, lambda: step_of(table) > held)
    stop.click()
    shows(table, "KeyboardInterrupt")
    shows(table, re.compile(r"stopped at step \d+"))
    expect(stop).to_be_hidden()
    lab.do("globals().pop('rank', None)")


def test_a_slider_on_the_ranks_is_live_also_while_they_work(lab):
    output = lab.begin("""%%ranks
knob = ipywidgets.IntSlider(description="knob")
display(knob)
while knob.value != 3 and not os.path.exists("enough"):
    time.sleep(0.02)
torch.distributed.barrier()
print("saw", knob.value)
knob.value = 41""")
    slide(output, "ArrowRight", 3)
    shows(output, "saw 3")
    expect(output.locator(".widget-readout")).to_have_text("41")
    lab.finish()
    slide(output, "ArrowRight")
    until(lab, lambda: "[42, 42]" in lab.do("print(group.pull('knob.value'))").inner_text())


def test_a_tqdm_bar_ends_as_finished(lab):
    output = lab.do("%%ranks\nfrom tqdm.auto import tqdm\nfor _ in tqdm(range(20)): time.sleep(0.02)")
    shows(output, "20/20")
    expect(output.locator("[data-mime-type='application/vnd.jupyter.stderr'], .bar-danger")).to_have_count(0)


EPOCHS = """%%ranks
log = nbkit.MetricLogger(name=NAME)
for epoch in range(10):
    for step in log.log_every(range(30), header=f"epoch {epoch}"):
        log.update(loss=epoch + 1.0 + 90 * (step == epoch == 5))
        log.update(**{f"metric_{i}": 100 * i + epoch + rank for i in range(1, 8)})
    val = nbkit.MetricLogger(name=NAME + " val")
    for step in val.log_every(range(3), header="val"):
        val.update(loss=20.0 + epoch)"""


def test_every_epoch_and_metric_can_be_seen_and_an_average_is_its_epochs(lab):
    output = lab.do(EPOCHS.replace("NAME", "'ten'"))
    until(lab, lambda: rows(output, "epoch 9"))
    for epoch in (0, 9):
        row = rows(output, f"epoch {epoch}")
        assert [float(row[f"metric_{i}"]) for i in range(1, 8)] == [
            100 * i + epoch + 0.5 for i in range(1, 8)
        ]
    assert float(rows(output, "metric_7")["average"]) == 709.5
    assert float(rows(output, "epoch 3")["loss"]) == 4
    expect(charts(output)).to_have_count(8)


def test_a_validation_logger_for_each_epoch_is_one_run_on_the_trainings_chart(lab):
    loss = charts(lab.do(EPOCHS.replace("NAME", "'checked'"))).first
    shows(loss, "val loss")
    expect(loss.locator("svg > g > circle")).to_have_count(10)
    names = lab.do("[(run.name, len(run['loss'].steps)) for run in group.metrics if 'checked' in run.name]")
    shows(names, "[('checked', 300), ('checked val', 10)]")


def point_at(lab, chart, x, y=0.5):
    """Move the pointer to a place in a chart's plot, given in fractions from its top left."""
    chart.scroll_into_view_if_needed()
    box = chart.locator(".nbkit-plot > svg").bounding_box()
    lab.page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
    return box


def drag(lab, chart, start, end):
    point_at(lab, chart, *start)
    lab.page.mouse.down()
    point_at(lab, chart, *end)
    lab.page.mouse.up()


def reads_the_spike(lab, loss):
    spike = loss.get_by_text("96 at 155")
    expect(spike).to_be_hidden()
    plot = point_at(lab, loss, 155 / 300)
    expect(spike).to_be_visible()
    figures, name = spike.bounding_box(), loss.locator(".nbkit-legend > div").first.bounding_box()
    assert figures["y"] == pytest.approx(name["y"], abs=2)
    assert figures["y"] > plot["y"] + plot["height"]


def test_a_chart_gives_values_under_its_plot_and_obeys_its_controls(lab):
    lab.do(EPOCHS.replace("NAME", "'earlier'"))
    output = lab.do(EPOCHS.replace("NAME", "'later'"))
    loss = charts(output).first
    shows(loss, "val loss")
    reads_the_spike(lab, loss)

    output.get_by_text("metrics: 8 of 8").click()
    output.get_by_role("checkbox", name="metric_1").uncheck()
    expect(charts(output)).to_have_count(7)
    shows(output, "not charted: 1 of 8 metrics (metric_1)")
    output.get_by_text("runs: 1 of").click()
    output.get_by_label("earlier", exact=True).check()
    shows(loss, "earlier, val loss")
    output.get_by_label("log scale").check()
    expect(loss.locator(".nbkit-y text")).to_have_text(["1", "10", "100"])
    line = loss.locator("polyline").nth(1)
    smoothed = line.get_attribute("points")
    output.get_by_label("smoothing").press("End")
    expect(line).not_to_have_attribute("points", smoothed)
    assert all(part in saved_text(lab) for part in ("earlier, val loss", "by step, log scale"))


def test_a_drag_zooms_both_axes_down_to_single_steps(lab):
    output = lab.do("""%%ranks
log = nbkit.MetricLogger()
for step in log.log_every(range(4000), header="long"):
    log.update(ramp=step, parity=step % 2)""")
    ramp, parity = charts(output).first, charts(output).last
    shows(ramp, "(3,992…3,999)")
    drag(lab, ramp, (0.5, 0.5), (0.53, 0.5))
    shows(parity, re.compile(r"\s[01] at 2,1\d\d"))
    assert len(parity.locator("polyline").first.get_attribute("points").split()) == pytest.approx(120, abs=15)
    drag(lab, parity, (0.5, 0.01), (0.5, 0.4))
    expect(parity.locator(".nbkit-y text").first).to_have_text(re.compile(r"0\.[67]"))
    assert "Reset zoom" not in saved_text(lab)
    assert re.search(r">[01] at 2,1\d\d<", saved_text(lab))
    output.get_by_role("button", name="Reset zoom").click()
    shows(ramp, "(3,992…3,999)")


def test_a_mark_shows_its_text_on_hover(lab):
    output = lab.do("""%%ranks
log = nbkit.MetricLogger()
for step in log.log_every(range(9), header="marked"):
    log.update(loss=step)
    if step == 5: raise ValueError("<b>odd</b>")""")
    mark = charts(output).locator(".nbkit-mark")
    text = mark.get_by_text("ValueError: <b>odd</b>")
    expect(text).to_be_attached()
    expect(text).to_be_hidden()
    mark.get_by_text("▼").hover()
    expect(text).to_be_visible()


def test_the_ranks_follow_plot_styles_and_pandas_options(lab):
    lab.do(
        "import matplotlib.pyplot as plt, pandas\nplt.style.use('dark_background')\n"
        "pandas.set_option('display.precision', 2)"
    )
    output = lab.do("%%ranks 1\ndisplay(pandas.DataFrame([1 / 3]))\nplt.plot([0, 1]);")
    assert pixel(output.locator("img")) == (0, 0, 0)
    expect(output.locator("td")).to_have_text("0.33")


def test_a_traceback_is_coloured_and_names_the_cell_by_its_number(lab):
    output = lab.do("%%ranks\nif rank: 1 / 0")
    number = re.search(r"\d+", lab.page.locator(".jp-InputPrompt").last.inner_text())[0]
    expect(output.locator(".ansi-green-fg")).to_contain_text([f"cell {number}"])


def test_nothing_is_cut_off_in_a_narrow_window(lab):
    lab.page.set_viewport_size(WIDE | {"width": 760})
    outputs = [
        lab.do(
            EPOCHS.replace("NAME", "'a run with a name that goes on and on'").replace(
                "metric_", "decoder/" * 4
            )
        ),
        lab.do("group.metrics"),
        lab.do("dashboard = nbkit.watch_memory(group)\ndashboard"),
        lab.do("""from nbkit.monitor.memory import gauges, nvml
card, rows = nvml.Card(used_bytes=70 << 30, total_bytes=80 << 30, utilisation=0.9), {}
for number in range(16):
    gauge = rows[f"rank {number} on node-17.cluster"] = gauges.Gauge()
    gauge.record(gauges.MemorySample("cuda:7", 50 << 30, 60 << 30, 55 << 30, card))
gauge.record(None, "not answering")
gauges.MemoryView("Memory", rows)"""),
    ]
    for output, text in zip(outputs, ["smoothing", "smoothing", "Reset peaks", "reserved"], strict=True):
        shows(output, text)
        assert output.evaluate(CUT_OFF) == [], text
    # In one go, since each redraw replaces the bars.
    used, whole = outputs[2].evaluate("""area => {
        const bar = [...area.querySelectorAll('.nbkit-bar')]
            .find(each => each.checkVisibility({visibilityProperty: true}));
        return [bar.firstElementChild, bar].map(each => each.getBoundingClientRect().width);
    }""")
    assert used > whole / 8
    lab.do("dashboard.stop()")


def test_after_a_restart_views_say_that_they_are_not_live(lab):
    memory, table = lab.do("nbkit.watch_memory(group)"), lab.do("%%ranks --background\ntrain()")
    shows(table, "ETA")
    shows(memory, "Reset peaks")
    lab.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
    for reopen in (bool, lab.save_and_reload):
        reopen()
        for output, kept in ((memory, "rank 1"), (table, "/1,000,000")):
            shows(output, "Not live")
            until(lab, lambda: "model not found" not in output.inner_text())  # noqa: B023
            text = output.inner_text()
            assert [text.count(part) for part in (kept, "Not live", "ETA", "Running in", "Stop")] == [
                1,
                1,
                0,
                0,
                0,
            ]
            assert not output.evaluate(BROKEN_LINKS)
    lab.run(0)


def test_with_a_new_kernel_a_saved_notebook_shows_stills(lab):
    outputs = {
        "rank 1": lab.do("nbkit.watch_memory(group)"),
        "": lab.do("nbkit.media.scrub_video(torch.rand(1, 3, 5, 16, 16))"),
        "val loss": lab.do(EPOCHS.replace("NAME", "'saved'")),
    }
    expect(outputs[""].locator(".noUi-handle")).to_be_visible()
    shows(outputs["val loss"], "val #10")
    lab.reopen_with_a_new_kernel()
    expect(outputs[""].get_by_text("model not found")).to_be_attached()
    for text, output in outputs.items():
        shows(output, text)
        assert "model not found" not in output.inner_text()
    expect(outputs[""].locator("img:visible")).to_have_attribute("src", re.compile("^data:image/gif"))
    table = outputs["val loss"]
    expect(table.locator(".nbkit-plot:visible")).to_have_count(8)
    expect(table.locator(".nbkit-picture:visible")).to_have_count(0)
    reads_the_spike(lab, charts(table).first)

    # One that was changed elsewhere is not trusted, and loses its styles and inline SVG.
    notebook = nbformat.read(lab.folder / "test.ipynb", 4)
    notebook.cells[1].source += " "
    nbformat.write(notebook, lab.folder / "test.ipynb")
    lab.page.evaluate(f"{NOTEBOOK}.context.revert()")
    pictures = table.locator(".nbkit-picture:visible, img[alt=chart]:visible")
    expect(pictures).to_have_count(8)
    assert pictures.first.evaluate("async image => (await image.decode(), image.naturalWidth)")
    assert " at 155" not in table.inner_text()
    lab.run(0)
