"""What the charts draw, read back from their SVG."""

import dataclasses
import html
import itertools
import math
import pickle
import re
import uuid
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit import MetricLogger
from nbkit.display import format_number
from nbkit.display.axes import Axis
from nbkit.monitor import MetricHistory
from nbkit.monitor.metrics import detail, logger, loops
from nbkit.monitor.metrics.charts import ChartOptions, draw_charts
from nbkit.monitor.metrics.points import points_of
from nbkit.monitor.metrics.records import RunMark, by_metric
from nbkit.monitor.metrics.tracker import Curve
from tests.display.capture import Capture, using

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def frame(log, run_id):
    """A logger's frame, as it arrives from a rank."""
    return pickle.loads(pickle.dumps(dataclasses.replace(log._frame(), run_id=run_id)))


def history(metric="loss", **runs):
    """Each run is a list with each rank's values."""
    found, own = MetricHistory(), uuid.uuid4().hex
    for name, by_rank in runs.items():
        for rank, values in enumerate(by_rank):
            log = MetricLogger(name=name)
            for step, value in enumerate(values):
                log.update(**{metric: value})
                if step % 5000 == 4999:
                    found.observe(rank, frame(log, own + name))
            found.observe(rank, frame(log, own + name))
    return found


def drawn(runs, **choices):
    return draw_charts(runs._logged(), ChartOptions(tuple(run.name for run in runs), **choices))


class Plot:
    """The only chart in some HTML. It reads values off the axes, as a person would."""

    def __init__(self, markup):
        (svg,) = re.findall(r'<div class="nbkit-plot"[^>]*>(<svg.*?</g></svg>)(?:<span|</div>)', markup)
        self.svg = ElementTree.fromstring(svg)

    def group(self, name):
        return self.svg.find(f"g[@class='nbkit-{name}']")

    def read(self, axis, fractions):
        ticks = [
            (float(t.get(axis)[:-1]) / 100, t.text.replace(",", "").replace("k", "e3"))
            for t in self.group(axis)
        ]
        places, values = np.array(ticks, float).T
        return np.polyval(np.polyfit(places, values, 1), fractions)

    def shapes(self, tag):
        points = [np.array(re.split("[ ,]", each.get("points")), float) for each in self.svg.iter(tag)]
        return [(self.read("x", each[::2] / 999), self.read("y", each[1::2] / 300)) for each in points]


@pytest.mark.parametrize("steps", [50, 400, 200_000])
@pytest.mark.parametrize("spike", [50.0, -50.0])
def test_one_ranks_spike_is_drawn_at_its_height_however_long_the_run(steps, spike):
    values = np.ones((2, steps))
    values[1, steps // 3] = spike
    markup = drawn(history(run=values.tolist()))
    plot = Plot(markup)
    xs, ys = np.concatenate(plot.shapes("polyline") + plot.shapes("polygon"), axis=1)
    assert ys[np.abs(ys).argmax()] == pytest.approx(spike, abs=0.3)
    assert xs[np.abs(ys).argmax()] == pytest.approx(steps // 3, abs=steps / 100)
    assert f"{spike:.0f}" in re.search('nbkit-hover" .*', markup)[0]
    assert len(markup) < 40_000


def test_the_smoothed_line_lies_over_the_raw_one_within_the_ranks_spread():
    plot = Plot(drawn(history(run=[[0.0, 2.0] * 50, [2.0, 4.0] * 50]), smoothing=0.95))
    (_, raw), (_, smooth) = plot.shapes("polyline")
    ((_, band),) = plot.shapes("polygon")
    assert raw == pytest.approx([1, 3] * 50, abs=0.02)
    assert smooth[0] == pytest.approx(1, abs=0.02)
    assert smooth[20:] == pytest.approx(2, abs=0.1)
    assert band == pytest.approx([0, 2] * 50 + [4, 2] * 50, abs=0.02)


def test_runs_share_one_scale_and_a_range_rescales_it():
    runs = history(low=[[1.0] * 10], high=[[100.0] * 10 + [2.0] * 10])
    (_, low), (_, high) = Plot(drawn(runs)).shapes("polyline")
    assert (low, high) == (pytest.approx([1] * 10, abs=0.3), pytest.approx([100] * 10 + [2] * 10, abs=0.3))
    ((steps, late),) = Plot(drawn(runs, steps=(12, 20))).shapes("polyline")
    assert (steps, late) == (pytest.approx(range(11, 19 + 1), abs=0.05), pytest.approx([2] * 9, abs=0.01))


def test_every_stretch_with_a_nan_is_marked():
    values = [math.nan if step in (100, 7000) else 1.0 for step in range(10_000)]
    plot = Plot(drawn(history(run=[values])))
    marks = plot.read("x", [float(mark.get("x")[:-1]) / 100 for mark in plot.group("nan")])
    assert marks == pytest.approx([100, 7000], abs=20)


def test_a_log_scale_counts_what_it_cannot_draw():
    assert "2 points at or below 0 not drawn" in drawn(history(run=[[1.0, 0.0, -1.0, 10.0]]), log=True)


def test_names_stay_text_and_the_image_is_well_formed():
    name = "<script>\"'&#%"
    log = MetricLogger(name=name)
    for value in (1.0, math.nan):
        log.update(**{name: value})
    markup = log.history.html()
    assert "<script" not in markup
    assert Plot(markup).svg.get("aria-label") == name
    ElementTree.fromstring(unquote(html.unescape(re.search(r'svg\+xml,([^"]*)"', markup)[1])))


def test_training_and_validation_metrics_share_a_chart_and_hidden_ones_are_counted():
    log = MetricLogger()
    log.update(**{"train/loss": 1, "val_loss": 2}, **{f"m{i}": i for i in range(14)})
    assert log.html().count('class="nbkit-chart"') == 12
    assert "not charted: 3 of 15 metrics (m11; m12; m13)" in log.html()


@given(st.lists(st.floats(), min_size=1, max_size=40), st.booleans())
def test_any_floats_can_be_charted(values, log):
    svg = ElementTree.tostring(Plot(drawn(history(run=[values, values[::-1]]), log=log)).svg).decode()
    assert not re.search(r'="-?(nan|inf)|points="[^"]*-', svg)


@given(st.floats(-1e12, 1e12), st.floats(1e-6, 1e12))
def test_ticks_are_round_even_and_say_their_value(low, span):
    ticks = Axis.around(low, low + span).ticks()
    assert 2 <= len(ticks) <= 7
    gaps = [after - before for before, after in itertools.pairwise(ticks.values())]
    assert gaps == pytest.approx([float(f"{gaps[0]:.0e}")] * len(gaps), rel=1e-4)
    assert f"{gaps[0]:.0e}"[0] in "125"
    assert [float(text.replace(",", "")) for text in ticks] == pytest.approx([*ticks.values()], rel=1e-12)


@given(st.lists(st.tuples(st.integers(0, 5000), st.floats(-9, 9)), min_size=1), st.integers(0, 20))
def test_a_curve_keeps_each_buckets_mean_and_extremes_in_any_order(entries, cut):
    steps, values = np.array(entries).T
    curve = Curve()
    for part in (slice(cut), slice(cut, None)):
        curve = curve.extended(steps[part], values[part], np.ones(len(steps[part])))
    buckets = [values[steps // curve.width == each] for each in np.unique(steps // curve.width)]
    assert curve.points()[1] == pytest.approx([each.mean() for each in buckets], abs=1e-9)
    assert np.array(curve.extremes()).T.tolist() == [[each.min(), each.max()] for each in buckets]


HEALTHY = [[1 / step for step in range(1, 50)]]


def scale(markup):
    return [float(end) for end in re.search(r'data-y="(.*?)"', markup)[1].split()]


@pytest.mark.parametrize("peak", [40.0, 1e12])
def test_a_run_that_diverged_does_not_flatten_the_others(peak):
    runs = history(healthy=HEALTHY, diverged=[[1.0, -0.5, peak]], too=[[1.0, 2 * peak]])
    assert scale(drawn(runs)) == scale(drawn(history(healthy=HEALTHY)))
    assert f"diverged goes up to {format_number(peak)}" in drawn(runs)
    assert scale(drawn(runs, ignores_outliers=False))[1] > 2 * peak


@pytest.mark.parametrize("metric", ["accuracy", "lr", "tokens"])
def test_a_run_that_rises_as_it_should_stays_on_the_scale(metric):
    assert scale(drawn(history(metric, stuck=[[0.01] * 3], learns=[[0.01, 0.5, 0.9]])))[1] > 0.9


def test_a_lone_run_that_explodes_gets_a_log_scale():
    assert "log scale" not in drawn(history(healthy=HEALTHY))
    assert "log scale" in drawn(history(diverged=[[1.0, 0.5, 1e12]]))
    assert "log scale" not in drawn(history(signed=[[1.0, -0.5, 1e12]]))


@pytest.mark.parametrize("name", ["lr", "train/learning_rate"])
def test_a_rate_is_drawn_as_logged(name):
    rates = [1.0] * 20 + [0.1] * 20
    ((_, line),) = Plot(drawn(history(name, run=[rates]), smoothing=0.9)).shapes("polyline")
    assert line == pytest.approx(rates, abs=0.01)


def colours_in(markup):
    """Each legend entry's colours, over all charts."""
    found = {}
    for colour, label in re.findall(r'<div><span style="color:(#\w+)">\W+</span> (.*?)</div>', markup):
        found.setdefault(label.partition(",")[0], set()).add(colour)
    return found


def test_a_run_has_one_colour_whatever_is_shown_and_those_left_out_are_named():
    runs = MetricHistory()
    for number in range(12):
        log = MetricLogger(name=f"run {number}")
        log.update(**{"top1": 1} if number % 2 else {}, loss=1, val_loss=2)
        runs.observe(0, log._frame())
    everyone = colours_in(drawn(runs))
    assert [len(each) for each in everyone.values()] == [1] * 12
    assert len(set.union(*everyone.values())) == 12
    assert colours_in(runs.html()) == {name: everyone[name] for name in list(everyone)[4:]}
    assert "runs not charted: run 0; run 1; run 2; run 3<" in runs.html()
    assert set.union(*colours_in(runs["run 7"].html()).values()) == everyone["run 7"]
    assert {runs.plot("top1", runs=["run 7"]).axes[0].lines[0].get_color()} == everyone["run 7"]


def test_a_cell_with_many_runs_names_those_that_its_table_does_not_chart():
    runs = MetricHistory()
    with using(Capture()) as sink:
        for number in range(10):
            log = MetricLogger(name=f"try {number}")
            for _ in log.log_every(range(2), header="many"):
                log.update(loss=number)
    for _, each, _ in sink.frames:
        runs.observe(0, each)
    assert "runs not charted: try 1; try 0<" in sink.frames[-1][1].html()


def test_a_mark_that_all_branches_have_is_given_once():
    mark = RunMark(1, "restore", "back()")
    runs = [run._replace(marks=(mark,)) for run in history(**dict.fromkeys("abc", HEALTHY))._logged()]
    markup = draw_charts(runs, ChartOptions(tuple("abc")))
    assert re.findall(r"restore at [^<]*", markup) == ["restore at step 1 of 3 runs: back()"] * 2


def test_spellings_of_one_metric_share_a_column_and_a_chart():
    runs = MetricHistory()
    for names in (("loss", "val loss"), ("train/loss", "val_loss"), ("Loss/train", "Loss/validation")):
        log = MetricLogger()
        log.update(**dict(zip(names, (1, 2), strict=True)))
        runs.observe(0, log._frame())
    heading, *rows = runs.text().splitlines()
    assert re.findall(r"last (.*?)  ", heading) == ["loss", "val loss"]
    assert [row.split()[-4:] for row in rows] == [["1", "1", "2", "2"]] * 3
    assert runs.html().count('class="nbkit-chart"') == 1


def test_marks_are_drawn_at_their_steps_with_their_text():
    (run,) = history(run=[[1.0] * 100])._logged()
    marks = RunMark(20, "visit", "a = 1\nb = a < 2"), RunMark(50, "restore", "back()")
    marks += RunMark(70, "fault", "OSError: no"), RunMark(90, "fault", "stopped")
    markup = draw_charts([run._replace(marks=marks)], ChartOptions(("run",)))
    plot = Plot(markup)
    steps = plot.read("x", [float(line.get("x1")[:-1]) / 100 for line in plot.group("events")])
    assert steps == pytest.approx([20, 50, 70, 90], abs=0.2)
    assert re.findall(r"▼</b><span>(.*?)</span>", markup, re.DOTALL) == [
        "visit at step 20:\na = 1\nb = a &lt; 2",
        "restore at step 50: back()",
        "fault at step 70: OSError: no",
        "stopped at step 90",
    ]


def zoomed(runs, first, last):
    """The steps and values in a range of the first run, and whether detail is said to be lacking."""
    rows, lacks_detail = points_of(by_metric(runs._logged()[0].records)["loss"], (first, last))
    return rows[:2, (rows[0] >= first) & (rows[0] <= last)].tolist(), lacks_detail


NOISE = np.random.default_rng(0).integers(0, 1000, (2, 30_000)).astype(float)


@pytest.mark.parametrize("first", [0, 12_345, 29_899])
def test_a_zoom_shows_each_step_as_it_was_logged(first):
    steps = list(range(first, first + 101))
    expected = [steps, NOISE.mean(0)[steps].tolist()]
    assert zoomed(history(run=NOISE.tolist()), first, first + 100) == (expected, False)


def test_a_log_that_is_read_back_can_be_zoomed_too(tmp_path):
    log = MetricLogger(log_file=tmp_path / "log")
    for value in NOISE[0, :3000]:
        log.update(loss=value)
    (_, values), _ = zoomed(MetricHistory.read(tmp_path / "log"), 100, 199)
    assert values == NOISE[0, 100:200].tolist()


def test_beyond_its_room_a_zoom_shows_the_oldest_steps_as_means_and_says_so(monkeypatch, tmp_path):
    with open(tmp_path / "blocks", "w+b", buffering=0) as file:
        monkeypatch.setattr(detail, "_file", lambda: file)
        monkeypatch.setattr(detail, "_MOST_BLOCKS", 20)
        runs = history(run=NOISE[:1].tolist())
        assert (tmp_path / "blocks").stat().st_size == 20 * detail._BLOCK_BYTES
        assert zoomed(runs, 25_000, 25_099)[0][1] == NOISE[0, 25_000:25_100].tolist()
        (_, means), _ = zoomed(runs, 0, 127)
        assert means == pytest.approx(NOISE[0, :128].reshape(2, 64).mean(1))
        assert "Not all single steps" in drawn(runs, steps=(0, 127))
        assert "Not all single steps" in drawn(pickle.loads(pickle.dumps(runs)), steps=(25_000, 25_099))


@pytest.mark.parametrize("own_logger", [False, True])
def test_a_finished_run_shows_its_total_time_and_its_training(monkeypatch, own_logger):
    clock = [0.0]
    for module in (logger, loops):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    with using(Capture()):
        log = MetricLogger()
        for epoch in range(3):
            for _ in log.log_every(range(5), header=f"epoch {epoch}"):
                clock[0] += 2
                log.update(loss=epoch + 0.5)
            val = MetricLogger() if own_logger else log
            for _ in val.log_every(range(3), header="val"):
                clock[0] += 1
                val.update(loss=9.0)
    heading, pace, _, loss, *_ = log.text().splitlines()
    assert re.match(r"epoch 2 .* 5/5", heading)
    assert pace.startswith("elapsed 39.00 s in all · 0.5000 it/s")
    assert loss.split()[:4] == ["loss", "2.500", "1.500", "2.500"]
