"""Objects pickled by earlier releases load, hold their values and go on working.

The files in each pickles_COMMIT folder were made by that commit. Never make them again.
"""

import json
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
PICKLES = sorted(str(path.relative_to(TESTS)) for path in TESTS.glob("pickles_*/*.pickle"))
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


@check
def metric_logger(log):
    assert (log.loss.global_avg, log.accuracy.max) == (2.5, 0.5)
    for _ in log.log_every(range(2), header="epoch 1"):
        log.update(loss=6.5)
    log.meters["loss"].update(3.5)
    assert (log.loss.count, log.loss.global_avg) == (9, 3.5)
    assert log.history["stored"]["loss"].steps.tolist() == list(range(9))
    assert pickle.loads(pickle.dumps(log)).loss.count == 9


@check
def smoothed_value(value):
    assert (value.median, value.global_avg) == (3, 4)
    value.update(9)
    assert (list(value.deque), value.global_avg) == ([3, 10, 9], 5)


@check
def ema(average):
    average.update()
    with average.applied() as model:
        assert model.weight.item() == 1 - 0.75**2
    assert model.weight.item() == 1


@check
def cosine_warmup(schedule):
    fresh = type(schedule)(torch.optim.SGD([torch.ones(1)], 1.0), warmup_steps=4, total_steps=12)
    for step in range(12):
        for each in (fresh, schedule) if step >= 2 else (fresh,):
            each.optimizer.step()
            each.step()
        assert step < 1 or schedule.optimizer.param_groups[0]["lr"] == fresh.get_last_lr()[0]


@check
def history(runs):
    assert runs["stored"].averages["loss"] == 2.5
    assert len(runs.records()) == 12
    assert "accuracy" in runs.html()


@check
def run_and_series(pair):
    run, series = pair
    assert run["loss"].values.tolist() == series.values.tolist() == [0, 1, 2]


@check
def summary(table):
    assert table.total == 9
    assert table.estimate_memory(2).ddp.optimizer == 72
    assert "Linear" in table.text()


@check
def memory_estimate(estimate):
    assert estimate.ddp.total == 180
    assert "adamw" in estimate.text()


@check
def description(tree):
    assert (tree.rows[0].shape, tree.rows[0].mean) == ((2,), 1)
    assert "float32" in tree.text()


@check
def memory_stats(stats):
    assert 0 < stats.allocated_bytes < stats.total_bytes
    assert "resident" in stats.text()


@check
def memory_view(view):
    assert all(figure in view.text() for figure in ("1.0 GiB", "8.0 GiB"))


@check
def track_memory(used):
    with used:
        torch.ones(2**24).sum()
    assert used.extra_bytes > 2**25


@check
def timer(timed):
    assert timed.seconds > 0
    assert timed(abs)(-1) == 1
    assert timed.text().startswith("block")


@check
def step_timer(steps):
    with steps.section("data"):
        steps.step()
    assert (list(steps.averages), steps.steps) == (["data"], 1)


@check
def used_step_timer(steps):
    with steps.section("data"):
        steps.step()
    assert (list(steps.averages), steps.steps) == (["forward", "data"], 2)


@check
def streak(counter):
    assert [counter.update(True) for _ in range(3)] == [False, False, True]


@check
def straggler_detector(detector):
    assert detector.last_report.step == 2
    with detector.section("more"):
        pass
    assert list(detector.step().seconds) == ["work", "more"]


@check
def straggler_error(error):
    from nbkit.monitor import StragglerError

    assert (type(error), str(error)) == (StragglerError, "slow")


@check
def straggler_report(error):
    assert error.report.slow_ranks == [1]
    assert "rank 1 on node is slow in work" in error.report.text()


@check
def rank_error(error):
    assert (str(error), error.rank) == ("typo", 1)


@check
def wrapped_model(model):
    output = model(torch.full((1, 2), 1.001))
    assert (output.tolist(), output.dtype) == ([[2, 2]], torch.float32)  # In bf16, 1.001 is 1.
    output.sum().backward()
    assert model[0].bias.grad.tolist() == [1, 1]


@check
def parameter_count(count):
    assert (count.total, count.trainable) == (12, 12)


@check
def grad_norm(norm):
    assert (norm.total, norm.by_name["1.weight"]) == (pytest.approx(17**0.5), 3)


@check
def replica_report(report):
    assert "Nothing to compare" in report.text()


@check
def settings(switched):
    switched.restore()
    assert repr(switched) == "TF32 off"


@check
def roots(places):
    assert places.user_path("data", "x") == "/data/ada/x"


@check
def page(view):
    assert view.text().split() == ["title", "a", "1"]


def failure_of(name):
    try:
        assert not [module for module in sys.modules if module.startswith("nbkit")]
        CHECKS[Path(name).stem](pickle.loads((TESTS / name).read_bytes()))
    except Exception:
        return traceback.format_exc()
    return ""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    report = tmp_path_factory.mktemp("pickles") / "failures.json"
    subprocess.run([sys.executable, "-m", __name__, report], check=True, cwd=TESTS.parent)
    return json.loads(report.read_text())


@pytest.mark.parametrize("name", PICKLES)
def test_it_works_in_a_process_that_has_not_imported_nbkit(failures, name):
    assert not failures[name], failures[name]


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports torch's compiler
    found = {}
    for name in PICKLES:
        # A fork for each pickle, so that torch is imported only once.
        with ProcessPoolExecutor(1, get_context("fork")) as process:
            found[name] = process.submit(failure_of, name).result()
    Path(sys.argv[1]).write_text(json.dumps(found))
