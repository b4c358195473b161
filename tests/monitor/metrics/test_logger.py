import json
import math
import os
import pickle
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nbkit import MetricLogger, SmoothedValue
from nbkit.display import end_cell
from nbkit.monitor import MetricHistory


def mae_epoch(epoch, batches=4):
    log = MetricLogger(delimiter="  ")
    log.add_meter("lr", SmoothedValue(window_size=1, fmt="{value:.6f}"))
    for step, _ in enumerate(log.log_every(range(batches), 2, f"Epoch: [{epoch}]")):
        log.update(loss=float(epoch * batches + step))
        log.update(lr=0.001)
        log.meters["acc1"].update(50.0, n=8)
    log.synchronize_between_processes()
    return {name: meter.global_avg for name, meter in log.meters.items()}


def history_of(sink):
    history = MetricHistory()
    for _, view, _ in sink.frames:
        history.observe(0, view)
    return history


def test_an_mae_loop_prints_plain_lines_to_a_file(script, capsys):
    assert mae_epoch(0) == {"lr": 0.001, "loss": 1.5, "acc1": 50.0}
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[2] for line in lines] == ["[1/4]", "[3/4]", "[4/4]", "Total"]
    assert "lr: 0.001000  loss: 1.5000 (1.5000)  acc1: 50.0000 (50.0000)" in lines[2]


def test_a_logger_for_each_epoch_makes_one_table_and_one_run(sink):
    for epoch in range(10):
        mae_epoch(epoch)
    (table,) = sink.outputs.values()
    assert len(table.text().splitlines()) == 17
    assert table.text().splitlines()[-1].split() == ["Epoch:", "[9]", "0.001000", "37.500", "50"]
    (run,) = history_of(sink)
    assert run["loss"].steps.tolist() == run["loss"].values.tolist() == list(range(40))


def test_loggers_under_one_header_are_separate_runs(sink):
    for value in (1.0, 2.0):
        log = MetricLogger()
        for _ in log.log_every(range(3), header="train"):
            log.update(loss=value)
        log.update(score=-value)
    end_cell()
    assert {run.name: run.averages for run in history_of(sink)} == {
        "train": {"loss": 1, "score": -1},
        "train (2)": {"loss": 2, "score": -2},
    }


@pytest.mark.parametrize(
    ("items", "total", "heading"),
    [([], None, "0/0"), (iter("abc"), None, "3 steps"), (iter("abc"), 3, "3/3")],
)
def test_empty_loaders_and_generators(sink, items, total, heading):
    list(MetricLogger().log_every(items, total=total))
    _, view, final = sink.frames[-1]
    assert final
    assert heading in view.text()


def test_the_last_frame_is_sent_after_an_error(sink):
    def train(log):
        for step in log.log_every(range(10)):
            log.update(loss=1 / (3 - step))

    with pytest.raises(ZeroDivisionError):
        train(MetricLogger())
    _, view, final = sink.frames[-1]
    assert final
    assert "3/10  stopped early" in view.text()
    assert view.stats["loss"].value == 1


def test_a_loop_abandoned_in_an_earlier_cell_stays_quiet(sink):
    steps = MetricLogger().log_every(range(10))
    next(steps)
    end_cell()
    sent = len(sink.frames)
    steps.close()
    assert len(sink.frames) == sent


def test_a_hand_written_loop_counts_steps_by_repeated_names(sink):
    log = MetricLogger(name="manual")
    log.show()
    for step in range(5):
        log.update(a=step)
        log.update(b=step)
    end_cell()
    assert history_of(sink)["manual"]["b"].steps.tolist() == [0, 1, 2, 3, 4]


def test_nan_is_reported_in_a_script(script, capsys):
    log = MetricLogger()
    for step in log.log_every(range(5)):
        log.update(loss=math.nan if step == 3 else 1.0)
    assert capsys.readouterr().err == "loss was nan on rank 0 at step 3\n"


def test_a_nan_spoils_only_its_own_epochs_average(sink):
    log = MetricLogger()
    for loss in (math.inf, 2.0):
        for _ in log.log_every(range(2)):
            log.update(loss=loss)
    assert [line.split() for line in sink.frames[-1][1].text().splitlines()[-3:-1]] == [
        ["#1", "nan"],
        ["#2", "2"],
    ]


def test_a_foreign_meter_is_fed_and_printed():
    class Last:
        def update(self, value):
            self.value = value

        def __str__(self):
            return f"last {self.value}"

    log = MetricLogger()
    log.add_meter("x", Last())
    log.update(x=2.0)
    assert str(log) == "x: last 2.0"


def test_a_header_in_place_of_print_freq_is_refused():
    with pytest.raises(ValueError, match="header="):
        MetricLogger().log_every([], "train")


def test_a_long_run_keeps_a_small_faithful_curve():
    log = MetricLogger()
    for step in range(100_000):
        log.update(x=2.0 * step)
    steps, values = log.history[0]["x"]
    assert 256 <= len(steps) <= 512
    np.testing.assert_allclose(values, 2 * steps)
    assert len(pickle.dumps(log)) < 20_000


def test_256_ranks_fit_one_screen(sink):
    mae_epoch(0)
    (frame,) = sink.outputs.values()
    merged = type(frame).merge(dict.fromkeys(range(256), frame))
    assert len(merged.text().splitlines()) == len(frame.text().splitlines())
    assert "ranks 0-255" in merged.text()


def test_history_is_bounded_and_can_be_plotted_and_exported(tmp_path):
    history = MetricHistory(max_runs=2)
    for name in ("a", "_b", "$c_$"):
        log = MetricLogger(name=name)
        log.update(loss=1.0)
        log.update(loss=3.0)
        history.observe(0, log._frame())
    figure = pickle.loads(pickle.dumps(history)).plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == ["_b", "$c_$"]
    lines = history.export(tmp_path / "new" / "runs.CSV").read_text().splitlines()
    assert lines[:3] == ["run,rank,metric,step,value", "_b,0,loss,0.0,1.0", "_b,0,loss,1.0,3.0"]
    assert json.loads(history.export(tmp_path / "runs.json").read_text()) == history.records()
    with pytest.raises(KeyError, match="'_b'"):
        history["a"]


def test_the_log_file_survives_a_kill(tmp_path):
    path = tmp_path / "logs" / "run.jsonl"
    code = f"""
import os, nbkit
log = nbkit.MetricLogger(log_file={str(path)!r})
for step in range(50):
    log.update(loss=step, step=-1)
log.add("odd", float("nan"), n=4)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    records = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    assert [record["step"] for record in records] == [*range(50), 49]
    with path.open("a") as file:
        file.write('{"step": 50, "lo')
    MetricLogger(log_file=path).update(later=7)
    with pytest.warns(UserWarning, match="line 52"):
        (run,) = MetricHistory.read(path)
    assert run.averages == pytest.approx({"loss": 24.5, "step": -1, "odd": math.nan, "later": 7}, nan_ok=True)


@pytest.mark.parametrize("loops", [("train", "val", "test"), ("val", "train", "test")])
def test_a_log_read_back_keeps_validation_out_of_training(sink, tmp_path, loops):
    levels = {"train": 1, "val": 10, "test": 100}
    log = MetricLogger(log_file=tmp_path / "log", name="run")
    for epoch in range(2):
        for loop in loops:
            for _ in log.log_every(range(3), header=f"{loop} {epoch}"):
                log.update(loss=levels[loop] + epoch, top1=0.5 if loop == "val" else None)
    (run,) = MetricHistory.read(tmp_path / "log")
    assert run.averages == {"loss": 1.5, "val loss": 10.5, "top1": 0.5, "test loss": 100.5}
    assert run.averages == log.history[0].averages
    assert run["loss"].values.tolist() == [1, 1, 1, 2, 2, 2]


def test_a_metric_may_be_named_like_the_field_for_validation(sink, tmp_path):
    (tmp_path / "log").write_text('{"step": 0, "run": "val", "validation_loop": 2, "loss": 1}\n')
    log = MetricLogger(log_file=tmp_path / "log")
    for _ in log.log_every(range(1), header="val"):
        log.update(validation_loop=4)
    (run,) = MetricHistory.read(tmp_path / "log")
    assert run.averages == {"validation_loop": 2, "loss": 1, "val validation_loop": 4}


def test_a_version_1_log_always_opens():
    train, evaluation = MetricHistory.read(Path(__file__).with_name("log_v1.jsonl"))
    assert (train.name, train.ranks, train.steps) == ("train", [0, 1], 2)
    assert train.series("loss", rank=1).values.tolist() == [3, 4]
    assert train.averages == {"loss": 2.5, "step": 7, "norm": math.inf}
    assert evaluation.averages == {"accuracy": 0.75}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "log").write_bytes('{"step": 0, "é": 1}\r\n\r\n{"step": 1, "é": 3}'.encode(encoding))
    assert MetricHistory.read(tmp_path / "log")[0].averages == {"é": 2}


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n0,1\n")
    with pytest.raises(ValueError, match="not a metrics log: line 1"):
        MetricHistory.read(tmp_path / "log.csv")


def test_a_log_can_go_to_a_url(sink):
    log = MetricLogger(log_file="memory://monitor-test/{rank}.jsonl")
    for step in log.log_every(range(3)):
        log.update(loss=step)
    assert MetricHistory.read("memory://monitor-test/0.jsonl")[0]["loss"].values.tolist() == [0, 1, 2]


def test_a_terminal_is_redrawn_in_place_and_imports_stay_light():
    code = """
import sys, torch
loaded = set(sys.modules)
import nbkit.monitor
assert not {"IPython", "ipywidgets", "matplotlib", "rich", "pynvml"} & (set(sys.modules) - loaded)
log = nbkit.MetricLogger()
for _ in log.log_every(range(3), header="[red]train"):
    log.update(loss=0.25)
"""
    reader, writer = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NBKIT_LIVE": "1"}
    subprocess.run([sys.executable, "-c", code], stdout=writer, env=env, check=True)
    screen = os.read(reader, 2**16).decode()
    os.close(reader)
    os.close(writer)
    redrawn, _, kept = screen.rpartition("\x1b[2K")
    assert "0/3" in redrawn
    assert all(part in kept for part in ("[red]train", "3/3", "0.2500"))


def test_a_loop_that_is_left_early_does_not_reuse_its_last_step(sink):
    log = MetricLogger()
    for epoch in range(3):
        for index in log.log_every(range(9)):
            if (epoch, index) == (1, 2):
                break  # before anything is logged, so this is no step
            log.update(value=10 * epoch + index)
            if index == 2:
                break
    steps, values = log.history[0]["value"]
    assert (steps.tolist(), values.tolist()) == (list(range(8)), [0, 1, 2, 10, 11, 20, 21, 22])


def test_a_state_taken_within_a_step_resumes_at_the_next(sink):
    log, resumed = MetricLogger(), MetricLogger()
    for value in log.log_every([1, 2]):
        log.update(value=value)
        resumed.load_state_dict(log.state_dict())
    for value in resumed.log_every([4]):
        resumed.update(value=value)
    assert resumed.history[0]["value"].values.tolist() == [1, 2, 4]


class CopyingLogger(MetricLogger):
    def __getstate__(self):
        return self.__dict__.copy()


class CopyingMeter(SmoothedValue):
    def __setstate__(self, state):
        self.__dict__.update(state)

    def __getstate__(self):
        return self.__dict__.copy()


def test_a_subclass_that_stores_its_attributes_as_they_are_loads():
    logger = CopyingLogger()
    logger.add_meter("loss", CopyingMeter())
    logger.update(loss=1.0)
    loaded = pickle.loads(pickle.dumps(logger))
    loaded.update(loss=3.0)
    assert (loaded.loss.global_avg, logger.loss.global_avg) == (2, 1)
