"""Which loops make one run, and what each figure in its tables covers."""

import copy
import math
import pickle
import re
import time

import pytest

import nbkit
from nbkit import MetricLogger
from nbkit.display import end_cell
from nbkit.monitor import MetricHistory
from nbkit.monitor.metrics import loops
from tests.monitor.metrics.test_logger import history_of


def run_loop(log, header, values, name="loss"):
    for value in log.log_every(values, header=header):
        log.update(**{name: value})
    return log


def curves(history, metric="loss"):
    return {run.name: run[metric].values.tolist() for run in history}


def row(view, first):
    (line,) = (line for line in view.text().splitlines()[1:] if line.startswith(first + "  "))
    return line.removeprefix(first).split()


@pytest.mark.parametrize("header", ["val", "Validation:", "val {}", "eval epoch {}"])
def test_a_validation_logger_for_each_epoch_is_one_run_with_a_point_each(sink, header):
    for epoch in range(8):
        run_loop(MetricLogger(), header.format(epoch), [epoch - 1, epoch + 1])
    (run,) = history_of(sink)
    assert run["loss"].values.tolist() == list(range(8))


def test_each_experiment_of_a_sweep_has_its_own_validation(sink):
    for offset in (0, 100):
        for epoch in range(3):
            run_loop(MetricLogger(), f"Epoch: [{epoch}]", [offset + epoch] * 2)
            run_loop(MetricLogger(), "Test:", [offset + epoch + 10] * 5)
    history = history_of(sink)
    assert curves(history) == {
        "Epoch": [0, 0, 1, 1, 2, 2],
        "Test": [10, 11, 12],
        "Epoch (2)": [100, 100, 101, 101, 102, 102],
        "Test (2)": [110, 111, 112],
    }
    assert history["Test (2)"]["loss"].steps.tolist() == [2, 4, 6]
    assert history["Epoch"].averages == {"loss": 1}
    assert row(history, "Epoch (2) + Test (2)") == ["6", "102", "100", "112", "110"]


def test_two_models_that_are_validated_after_each_epoch_stay_apart(sink):
    log = MetricLogger()
    for epoch in range(2):
        run_loop(log, f"epoch {epoch}", [0])
        for offset in (10, 20):
            run_loop(MetricLogger(), "val", [offset + epoch])
    history = history_of(sink)
    assert curves(history) == {"epoch": [0, 0], "val": [10, 11], "val (2)": [20, 21]}
    assert "val (2) loss" in history["epoch"].html()


def test_a_validation_before_training_is_not_drawn_on_the_experiment_before(sink):
    for offset in (0, 100):
        log = run_loop(MetricLogger(), "val", [offset + 9])
        for epoch in range(2):
            run_loop(log, f"epoch {epoch}", [offset])
            run_loop(log, "val", [offset + epoch])
    history = history_of(sink)
    assert curves(history, "val loss") == {"epoch": [9, 0, 1], "epoch (2)": [109, 100, 101]}
    assert "109" not in re.sub("<[^>]*>", " ", history["epoch"].html())


@pytest.mark.parametrize(
    "headers",
    [
        ("resnet 18", "resnet 50"),
        ("seed 0", "seed 1"),
        ("test", "test"),
        ("epoch 1", "epoch 0"),
        ("val 1", "val 0"),
    ],
)
def test_two_experiments_stay_two_runs(sink, headers):
    for value, header in enumerate(headers):
        run_loop(MetricLogger(), header, [value] * 2)
    assert list(curves(history_of(sink)).values()) == [[0, 0], [1, 1]]


def test_a_new_logger_does_not_continue_one_that_did_several_epochs(sink):
    for epochs in (range(2), range(2, 4)):
        log = MetricLogger()
        for epoch in epochs:
            run_loop(log, f"epoch {epoch}", [epoch])
    assert list(curves(history_of(sink)).values()) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda log: pickle.loads(pickle.dumps(log))])
def test_copies_of_a_blank_logger_are_runs_of_their_own(sink, clone):
    blank = MetricLogger()
    for value in (1, 2):
        run_loop(clone(blank), "train", [value])
    assert curves(history_of(sink)) == {"train": [1], "train (2)": [2]}


def test_going_back_to_a_checkpoint_branches(sink):
    log = run_loop(MetricLogger(), "train", [1, 2])
    run_loop(log, "val", [7])
    state = log.state_dict()
    run_loop(log, "train", [3, 4])
    end_cell()
    log.load_state_dict(state)
    run_loop(log, "train", [5])
    history = history_of(sink)
    assert curves(history) == {"train": [1, 2, 3, 4], "train (2)": [1, 2, 5]}
    assert curves(history, "val loss") == {"train": [7], "train (2)": [7]}
    assert sink.frames[-1][1].runs_to_chart()[1] == ["train (2)", "train"]


@pytest.mark.parametrize(("header", "name"), [("train {}", "train"), ("gpt 2, round {}", "gpt 2, round")])
def test_a_run_is_not_named_after_its_first_epoch(sink, header, name):
    log = MetricLogger()
    for epoch in range(3):
        run_loop(log, header.format(epoch), [1])
    assert [run.name for run in history_of(sink)] == [run.name for run in log.history] == [name]


def test_an_average_is_of_the_loop_in_the_heading_and_validation_is_kept_apart(sink):
    log = MetricLogger()
    for epoch in range(4):
        run_loop(log, f"epoch {epoch}", [epoch, epoch + 2])
        trained = sink.frames[-1][1]
        run_loop(log, "val", [100 + epoch] * 30)
    assert row(trained, "loss")[:3] == ["5", "2.500", "4"]
    assert row(trained, "val loss")[:3] == ["102", "-", "-"]
    assert row(log, "loss")[2] == "4"  # a run that has ended shows its last loop of each kind
    assert row(log, "val loss")[2] == "103"
    assert log.history[0].averages == {"loss": 2.5, "val loss": 101.5}
    assert log.loss.count == 128  # the meter is DETR's, which has all of it


def test_an_explosion_does_not_drown_the_next_epochs_average(sink):
    log = run_loop(MetricLogger(), "epoch 0", [1e30])
    run_loop(log, "epoch 1", [1.0, 2.0])
    assert float(row(log, "epoch 1")[0]) == 1.5


def test_a_state_from_version_1_loads_and_goes_on(sink):
    meter = {
        "window_size": 20,
        "fmt": None,
        "recent": [1.0, 3.0],
        "updates": 0,
        "totals": [2.0, 4.0, 0.0, 0.0],
    }
    meter |= {"curve": [1, [[1.0, 1.0], [1.0, 3.0], [0.0, 1.0]]], "nonfinite": None}
    log = MetricLogger()
    log.load_state_dict({"step": 2, "names_this_step": [], "meters": {"loss": meter}})
    assert curves(run_loop(log, "train", [8.0]).history) == {"train": [1, 3, 8]}
    assert log.history[0].averages == {"loss": 4}


def test_validation_within_an_epoch_leaves_its_average_alone(sink):
    log = MetricLogger()
    for step in log.log_every(range(4), header="epoch 0"):
        log.update(loss=1.0)
        run_loop(log, "val", [math.nan if step == 1 else 50])
    assert row(log, "epoch 0")[-1] == "1"
    assert log.history[0]["val loss"].values.tolist() == [50] * 3
    assert "val loss was nan" in log.text()


def test_the_epoch_table_has_every_metric_and_counts_the_loops_that_it_leaves_out(sink):
    log = MetricLogger()
    for epoch in range(35):
        for _ in log.log_every(range(2), header=f"epoch {epoch}"):
            log.update(**{f"m{i}": 100 * i + epoch + 0.5 for i in range(8)})
    assert all(part in log.text() for part in ("705.5", "734.5", "not listed: 5 earlier loops"))
    assert max(len(line) for line in log.text().splitlines()[11:]) <= 74


def test_a_column_has_one_format(sink):
    log = MetricLogger()
    for _ in log.log_every(range(1)):
        log.update(loss=0.03807, accuracy=1, lr=1e-7, tokens=3e9)
    assert [row(log, name)[0] for name in log.meters] == ["0.03807", "1.00000", "1.000e-07", "3.000e+09"]
    assert log.html().count("<table") == 2


@pytest.mark.parametrize(
    ("options", "header", "first", "nested"),
    [
        ({}, "epoch {}/5", 1, False),
        ({}, "Epoch [{}/5]", 0, False),
        ({"epochs": 5}, "train", 0, False),
        ({"epochs": 5}, "epoch {}", 0, False),
        ({}, "train", 0, True),
    ],
)
def test_the_time_left_covers_all_epochs_and_what_comes_between(
    sink, monkeypatch, options, header, first, nested
):
    now = [0.0]
    monkeypatch.setattr(loops, "perf_counter", lambda: now[0])
    log, epochs, seen = MetricLogger(**options), range(first, first + 5), []
    for epoch in MetricLogger().log_every(epochs, header="all") if nested else epochs:
        for step in log.log_every(range(10), header=header.format(epoch)):
            seen += re.findall(r"ETA [^·]*", log.text()) if step == 4 else []
            now[0] += 1
        now[0] += 2
    assert (seen[1], seen[4]) == ("ETA 42.00 s (this epoch 6.00 s) ", "ETA 6.00 s ")


def test_the_table_of_runs_has_exact_last_and_best_values_at_any_length():
    history = MetricHistory()
    for name, dip in (("a", 0.25), ("b", 0.5)):
        log = MetricLogger(name=name)
        for step in range(5000):
            log.update(loss=dip if step == 1234 else 1.0, top1=9.0 if step == 77 else 2.0, drift=step)
        history.observe(0, log._frame())
    cells = re.findall(r"^a +(.*)", history.text(), re.MULTILINE)
    assert " ".join(cells).split()[1:] == ["1.0000", "0.2500", "2", "9", "4,999", "0", "4,999"]


def validate_unevenly():
    log = nbkit.MetricLogger(name="uneven")
    for epoch in range(2):
        run_loop(log, f"epoch {epoch}", [0.0] * (2 + nbkit.get_rank()))
        values = [[1.0], [5.0] * 3][nbkit.get_rank()]
        run_loop(nbkit.MetricLogger(), "val uneven", [value + epoch for value in values])


def test_a_validation_point_is_the_mean_of_all_ranks_samples(group):
    group.metrics.clear()
    group.run(validate_unevenly)
    assert group.metrics["val uneven"]["loss"].values.tolist() == [4, 5]
    assert row(group.metrics, "uneven + val uneven")[-2:] == ["5", "4"]


def test_experiments_on_different_ranks_in_different_cells_stay_apart(group):
    group.metrics.clear()
    code = "for _ in (own := nbkit.MetricLogger()).log_every([0], header='x'): own.update(loss=rank)"
    for rank in (0, 1):
        group.execute(f"import nbkit\n{code}\ndel own", ranks=rank)
    assert curves(group.metrics) == {"x": [0], "x (2)": [1]}


@pytest.mark.parametrize("every", [None, 2])
@pytest.mark.parametrize("own_logger", [False, True])
def test_validation_batches_are_no_steps(sink, tmp_path, every, own_logger):
    seen = []
    log = MetricLogger(log_file=tmp_path / "log", on_log=seen.append)
    validator = MetricLogger(log_file=tmp_path / "log") if own_logger else log
    run_loop(validator if not own_logger else MetricLogger(), "val", [9] * 7)
    for epoch in range(2):
        for step in log.log_every(range(4), header=f"epoch {epoch}"):
            log.update(loss=1.0)
            if every and step == 1:
                run_loop(validator, "val", [1, 3] * 10)
        run_loop(validator, "val", [2, 6] * 25)
    points = [0] * (not own_logger) + ([2, 4, 6, 8] if every else [4, 8])
    assert max(record["step"] for record in seen) <= 8
    for history in (history_of(sink), MetricHistory.read(tmp_path / "log")):
        trained = next(run for run in history if "loss" in run.metrics and run.averages["loss"] == 1)
        assert (trained["loss"].steps.tolist(), trained.steps) == (list(range(8)), 8)
        steps, values = history[-1]["loss"] if own_logger else trained["val loss"]
        assert (steps.tolist(), values[-1]) == (points, 4)
        assert re.search(rf" 4 +{2 if every else 4}\b", history.text())  # the last and best loop, not batch


@pytest.mark.parametrize("own_logger", [False, True])
def test_validation_stays_off_a_trackers_training_curve(sink, own_logger):
    seen = []
    log = MetricLogger(on_log=seen.append)
    validator = MetricLogger(on_log=seen.append) if own_logger else log
    for _ in log.log_every(range(2), header="train"):
        log.update(loss=1.0)
        for _ in validator.log_every(range(1), header="val"):
            validator.update(loss=5.0, accuracy=0.5)
    assert [{name: value for name, value in each.items() if name != "step"} for each in seen] == [
        {"loss": 1},
        {"val loss": 5, "accuracy": 0.5},
    ] * 2


def test_validation_between_plain_updates_leaves_their_steps_alone(sink):
    log = MetricLogger()
    for step in range(6):
        log.update(loss=step)
        if step % 3 == 2:
            run_loop(log, "val", [5] * 10)
    run = log.history[0]
    assert (run["loss"].steps.tolist(), run["val loss"].steps.tolist()) == (list(range(6)), [3, 6])


def test_the_validation_argument_overrules_the_header(sink, tmp_path):
    log = MetricLogger(log_file=tmp_path / "log")
    for header, validation, value in [("test run", False, 1), ("check", True, 5), (None, True, 7)] * 2:
        for _ in log.log_every(range(3), header=header, validation=validation):
            log.update(loss=value)
    for run in (log.history[0], MetricHistory.read(tmp_path / "log")[0]):
        assert run["loss"].values.tolist() == [1] * 6
        assert (run["val check loss"].steps.tolist(), run["val loss"].values.tolist()) == ([3, 6], [7, 7])
    with pytest.raises(TypeError, match="'val' is not a flag"):
        log.log_every([], validation="val")


@pytest.mark.parametrize("warm_up", [3, 5000])
def test_a_branchs_best_is_its_own_and_its_name_can_be_set(sink, tmp_path, warm_up):
    log = run_loop(run_loop(MetricLogger(log_file=tmp_path / "log"), "train", [1] * warm_up), "val", [2])
    state = log.state_dict()
    run_loop(log, "train", [1] * 2)
    for name, value in (("high", 7), ("low", 5)):
        log.load_state_dict(state)
        log.name = name
        run_loop(run_loop(log, "train", [value, value + 1]), "val", [value + 10])
    for history in (history_of(sink), MetricHistory.read(tmp_path / "log")):
        assert [run.name for run in history] == ["train", "high", "low"]
        assert row(history, "low")[1:] == ["6", "5", "15", "15"]
        assert history["low"]["val loss"].values.tolist() == [2, 15]


def test_a_log_resumed_from_an_abandoned_branch_has_that_branchs_curve(sink, tmp_path):
    log = run_loop(MetricLogger(log_file=tmp_path / "log"), "train", [1])
    early = log.state_dict()
    abandoned = run_loop(log, "train", [2, 2, 2]).state_dict()
    log.load_state_dict(early)
    run_loop(log, "train", [3])
    resumed = MetricLogger(log_file=tmp_path / "log")
    resumed.load_state_dict(abandoned)
    run_loop(resumed, "train", [4])
    assert curves(MetricHistory.read(tmp_path / "log")) == {"train": [1, 2, 2, 2, 4], "train (2)": [1, 3]}


def test_a_subclass_may_have_a_name_of_its_own(sink):
    class Named(MetricLogger):
        def __init__(self):
            self.name = "mine"
            super().__init__()

    assert run_loop(Named(), "train", [1]).name == history_of(sink)[0].name == "mine"


def log_at_odd_times():
    for number in range(3):
        if (number, nbkit.get_rank()) != (0, 1):  # it sits the first run out, and is far ahead in the others
            time.sleep(0.2 * (nbkit.get_rank() == 0))
            run_loop(MetricLogger(), f"seed {number}", [number])
    for value in (5, 6):
        time.sleep(0.2 * (nbkit.get_rank() == 0))
        run_loop(MetricLogger(), "alike", [value])


def test_ranks_join_by_the_runs_id_whenever_their_frames_arrive(group):
    group.metrics.clear()
    group.run(log_at_odd_times)
    assert {run.name: (run.ranks, run.averages["loss"]) for run in group.metrics} == {
        "seed 0": ([0], 0),
        "seed 1": ([0, 1], 1),
        "seed 2": ([0, 1], 2),
        "alike": ([0, 1], 5),
        "alike (2)": ([0, 1], 6),
    }
