"""What the charts draw, read back from their SVG."""

import html
import itertools
import math
import re
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit import MetricLogger
from nbkit.display.axes import Axis
from nbkit.monitor import MetricHistory
from nbkit.monitor.metrics.charts import ChartOptions, draw_charts
from nbkit.monitor.metrics.tracker import Curve

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def history(**runs):
    """Each run is a list with each rank's values."""
    found = MetricHistory()
    for name, by_rank in runs.items():
        for rank, values in enumerate(by_rank):
            log = MetricLogger(name=name)
            for value in values:
                log.update(loss=value)
            log._run_state.run_id = name
            found.observe(rank, log._frame())
    return found


def drawn(runs, **choices):
    return draw_charts(runs._logged(), ChartOptions(tuple(run.name for run in runs), **choices))


class Plot:
    """The only chart in some HTML. It reads values off the axes, as a person would."""

    def __init__(self, markup):
        (svg,) = re.findall(r'<div class="nbkit-plot"[^>]*>(.*?)</div>', markup)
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
    assert f"{spike:.0f}" in " ".join(plot.group("hover").itertext())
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
    ((steps, late),) = Plot(drawn(runs, span=(60, 100))).shapes("polyline")
    assert (steps, late) == (pytest.approx(range(12, 19 + 1), abs=0.05), pytest.approx([2] * 8, abs=0.01))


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
    assert "not charted: 3 of 15 metrics" in log.html()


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


def test_a_run_that_diverged_does_not_flatten_the_others():
    healthy = [[1 / step for step in range(1, 50)]]
    assert "log scale" not in drawn(history(healthy=healthy))
    assert "log scale" in drawn(history(healthy=healthy, diverged=[[1.0, 0.5, 1e12]]))
    assert "log scale" not in drawn(history(healthy=healthy, signed=[[1.0, -0.5, 1e12]]))
