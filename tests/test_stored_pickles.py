"""Objects pickled by earlier releases load, hold their values and go on working.

The files in each pickles_COMMIT folder were made by that commit, and those in pickles_layout_N by the first
code with that layout. Never make them again.
stored_objects.py shows how most were built. This module imports nbkit only within tests, as it also runs
as the process that has not imported it.
"""

import copy
import inspect
import io
import json
import os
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
PICKLES = sorted(str(path.relative_to(TESTS)) for path in TESTS.glob("pickles_*/*.p*"))
LAYOUTS = {"pickles_0dfc33e": 1, "pickles_af545f1": 2, "pickles_layout_3": 3, "pickles_layout_4": 4}
PUBLIC = {
    "nbkit.monitor.MetricHistory",
    "nbkit.monitor.MetricLogger",
    "nbkit.monitor.SmoothedValue",
    "nbkit.training.CosineWarmup",
    "nbkit.training.EMA",
}
FORWARDS = {"nbkit.training.forwards.Autocast", "nbkit.training.forwards.Recompute"}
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
def wrapped_model(model):
    output = model(torch.full((1, 2), 1.001))
    assert (output.tolist(), output.dtype) == ([[2, 2]], torch.float32)  # In bf16, 1.001 is 1.
    output.sum().backward()
    assert model[0].bias.grad.tolist() == [1, 1]


def go_on(log, header, values):
    for value in log.log_every(values, header=header):
        log.update(loss=value)
    return log.history[0]


@check
def blank_logger(log):
    run = go_on(log, "train", [1, 2, 3, 4])
    log.update(lr=1)
    assert (run.name, str(log)) == ("blank", "loss: 3.0000 (2.5000) | lr: 1.0000 (1.0000)")


@check
def validated_logger(pair, layout):
    log, validator = pair
    assert (log.loss.count, validator.loss.global_avg) == (10, 20.5)
    if layout == 1:  # it did not keep validation apart
        assert log.history[0].averages == {"loss": 6.9}
        return
    assert "last test loss" in log.history.text()
    assert validator.history[0]["loss"].values.tolist() == [20, 21]
    go_on(log, "epoch 2/3", [5])
    run = go_on(log, "val", [12, 14])
    assert run["loss"].values.tolist() == [0, 2, 1, 3, 5]
    assert run["val loss"].values.tolist() == [10, 11, 13]
    assert all(label in log.text() for label in ("epoch 0/3", "val #1", "val #3"))


@check
def running_logger(log):
    steps, values = go_on(log, "epoch 1", [5])["loss"]
    assert (steps.tolist(), values.tolist()) == ([0, 2, 3, 4], [1, 3, 4, 5])
    assert "loss was nan on rank 0 at step 1" in log.text()


@check
def last_epochs_logger(log):
    assert all(part in log.text() for part in ("Epoch: [2]", "400/400", "inf on rank 0 at step 801"))
    run = go_on(log, "Epoch: [3]", range(1200, 1204))
    steps, values = run["loss"]
    assert (run.steps, len(steps), steps[0], steps[-1]) == (1204, 301, 1.5, 1201.5)
    assert steps.tolist() == values.tolist()


@check
def custom_logger(pair):
    log, percent = pair
    assert (type(log).__name__, log.team, log._notes) == ("TeamLogger", "vision", ["first try"])
    assert log.top1 is percent
    log.update(top1=1.0, lr=9)
    assert str(log) == "top1: 40%!\tlr: last 9.0"
    assert json.loads(Path("custom.jsonl").read_text().splitlines()[-1])["step"] == 4


@check
def group_history(runs, layout):
    last = runs["train" if layout == 1 else "train (2)"]
    assert (runs.comment, last.ranks, runs["val"].averages) == ("two ranks", [0, 1], {"loss": 7.5})
    assert [last.series("loss", rank=rank).values.tolist() for rank in (0, 1)] == [[0, 2, 5], [1, 2, 5]]
    assert "epoch 1" in last.text()
    if layout > 1:
        assert "train + val" in runs.text()
        assert all(
            part in runs["train"].html() for part in ("fault at step 3", "loss was inf", "stopped early")
        )


@check
def read_history(runs, layout):
    assert runs["read"].averages == ({"loss": 4} if layout == 1 else {"loss": 2, "val loss": 8})
    assert "<svg" in runs.html()


def check_two_decays(average):
    assert list(average.state_dict()["averages"]["0.5"]) == ["0.weight", "0.bias"]
    average.update()
    for decay in average.decays:
        with average.applied(decay) as model:
            assert model.module[0].weight.item() == 1 - decay**2
    assert (average.decays, average.updates, model.module[0].weight.item()) == ((0.5, 0.75), 2, 1)


def next_rates(schedule):
    rates = []
    for _ in range(3):
        schedule.optimizer.step()
        schedule.step()
        rates.append(schedule.optimizer.param_groups[0]["lr"])
    return rates


@check
def wrapped_ema(average):
    assert (type(average).__name__, average.label, average.since) == ("NamedEMA", "teacher", 100)
    check_two_decays(average)


@check
def custom_schedule(schedule):
    assert (schedule.note, next_rates(schedule)) == ("halved", [0.25, 0.125, 0])


@check
def everything(stored):
    blank, log = stored["blank"], stored["log"]
    assert log.loss is stored["meter"]
    blank.load_state_dict(stored["log state"])
    for each in (log, blank):
        assert go_on(each, "train", [8])["loss"].values.tolist() == [1, 3, 8]
    assert stored["history"]["saved"].averages == {"loss": 2}
    check_two_decays(stored["ema"])
    assert next_rates(stored["schedule"]) == [0.5, 0.25, 0]
    assert stored["model"](torch.full((1, 2), 1.001)).tolist() == [[7, 7]]


def layout_of(name):
    return LAYOUTS[Path(name).parent.name]


def load(name):
    if name.endswith(".pt"):
        return torch.load(TESTS / name, weights_only=False)
    return pickle.loads((TESTS / name).read_bytes())


def run_check(name, value):
    function = CHECKS[Path(name).stem]
    function(value, *[layout_of(name)] * ("layout" in inspect.signature(function).parameters))


def failure_of(name):
    try:
        assert not [module for module in sys.modules if module.startswith("nbkit")]
        run_check(name, load(name))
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


class NotingUnpickler(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.names = set()

    def find_class(self, module, name):
        if module.startswith("nbkit"):
            self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("name", PICKLES)
def test_a_new_pickle_names_only_public_classes_and_loses_nothing(name, monkeypatch, tmp_path):
    from nbkit.display import end_cell

    monkeypatch.chdir(tmp_path)
    unpickler = NotingUnpickler(pickle.dumps(load(name)))
    try:
        run_check(name, unpickler.load())
    finally:
        end_cell()
    assert unpickler.names <= PUBLIC | (
        FORWARDS if Path(name).stem in ("wrapped_model", "everything") else set()
    )


def five_kinds():
    from tests import stored_objects

    log = stored_objects.MetricLogger()
    for header in ("epoch 0", "val"):
        stored_objects.run_loop(log, header, [1, 2])
    return [log, log.loss, log.history, stored_objects.trained_ema(), stored_objects.stepped_schedule()]


def test_only_public_attributes_are_stored_as_they_are():
    *ours, schedule = five_kinds()
    for value in ours:
        assert [name for name in value.__getstate__() if name.startswith("_")] == ["_nbkit"]
    assert schedule.__getstate__().keys() == {*vars(schedule), "_nbkit"}
    for value in (*ours, schedule):
        assert vars(pickle.loads(pickle.dumps(value))).keys() == vars(value).keys()


@pytest.mark.parametrize("name", [name for name in PICKLES if "model" not in name])
def test_no_old_attribute_is_left_behind(name):
    from nbkit._stored import Storable

    stored = load(name)
    values = stored.values() if type(stored) is dict else stored if type(stored) is tuple else [stored]
    for value in values:
        if isinstance(value, Storable) and not hasattr(value, "optimizer"):
            assert {name for name in value.__getstate__() if name.startswith("_")} <= {"_nbkit", "_notes"}


def test_a_state_from_a_newer_release_is_refused():
    for value in five_kinds():
        state = value.__getstate__()
        state["_nbkit"]["version"] += 1
        with pytest.raises(ValueError, match=f"{type(value).__name__} was stored by a newer nbkit.*Upgrade"):
            object.__new__(type(value)).__setstate__(state)


def test_an_unchanged_object_hashes_alike_and_can_be_copied():
    from nbkit.group.sync.outbound import survey

    for value in five_kinds():
        before = survey(value, {}).digest
        assert str(copy.deepcopy(value)) == str(copy.copy(value)) or hasattr(value, "optimizer")
        assert survey(value, {}).digest == before


def test_an_ema_subclass_may_store_its_attributes_itself(monkeypatch):
    from tests import stored_objects

    monkeypatch.setattr(stored_objects.NamedEMA, "__getstate__", lambda self: dict(vars(self)))
    check_two_decays(pickle.loads(pickle.dumps(stored_objects.trained_ema(stored_objects.NamedEMA))))


@pytest.mark.parametrize("folder", LAYOUTS)
def test_the_states_in_a_checkpoint_load(folder):
    from tests import stored_objects

    log, average = stored_objects.MetricLogger(), stored_objects.trained_ema()
    schedule = stored_objects.stepped_schedule()
    average.update()
    next_rates(schedule)
    path = TESTS / folder / "checkpoint"
    stored_objects.nbkit.load_checkpoint(path, restore_rng=False, log=log, ema=average, schedule=schedule)
    assert log.history[0].averages == ({"loss": 4} if LAYOUTS[folder] == 1 else {"loss": 2, "val loss": 8})
    check_two_decays(average)
    assert next_rates(schedule) == [0.5, 0.25, 0]


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports torch's compiler
    os.chdir(Path(sys.argv[1]).parent)  # a logger's log_file goes here
    found = {}
    for name in PICKLES:
        # A fork for each pickle, so that torch is imported only once.
        with ProcessPoolExecutor(1, get_context("fork")) as process:
            found[name] = process.submit(failure_of, name).result()
    Path(sys.argv[1]).write_text(json.dumps(found))
