"""Builds the objects in the pickles_COMMIT folders. It also holds the user classes that those pickles name.

For a new release, run ``python -m tests.stored_objects FOLDER`` with that release's nbkit first on the path.
It never replaces a file. Only calls that every release has are used here.
"""

import contextlib
import io
import math
import pickle
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import nbkit
from nbkit.display import end_cell
from nbkit.monitor import MetricHistory, MetricLogger, SmoothedValue
from nbkit.training import EMA, CosineWarmup

BUILDERS = {}


def builder(function):
    BUILDERS[f"{function.__name__}.pickle"] = function


class TeamLogger(MetricLogger):
    def __init__(self, team, **options):
        super().__init__(**options)
        self.team, self._notes = team, ["first try"]


class PercentMeter(SmoothedValue):
    def __str__(self):
        return f"{self.global_avg:.0%}{self.suffix}"


class LastValue:
    def update(self, value):
        self.value = value

    def __str__(self):
        return f"last {self.value}"


class NamedEMA(EMA):
    __slots__ = ("label",)


class HalvedCosine(CosineWarmup):
    def get_lr(self):
        return [rate / 2 for rate in super().get_lr()]


def run_loop(log, header, values):
    for value in log.log_every(values, header=header):
        log.update(loss=value)
    return log


def trained_ema(kind=EMA):
    model = nn.DataParallel(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False)))
    for value in (0, 1):
        for parameter in model.parameters():
            nn.init.constant_(parameter, value)
        if not value:
            average = kind(model, (0.5, 0.75), trainable_only=True)
    average.update()
    return average


def stepped_schedule(kind=CosineWarmup):
    schedule = kind(torch.optim.SGD([torch.ones(1)], 1.0), 2, 4, restarts=1, restart_decay=0.5)
    for _ in range(3):
        schedule.optimizer.step()
        schedule.step()
    return schedule


@builder
def blank_logger():
    return pickle.dumps(MetricLogger(" | ", window=3, name="blank"))


@builder
def validated_logger():
    log, validator = MetricLogger(), MetricLogger()
    for epoch in range(2):
        run_loop(log, f"epoch {epoch}/3", [epoch, epoch + 2])
        run_loop(log, "val", [10 + epoch] * 3)
        run_loop(validator, "test", [20 + epoch] * 2)
    return pickle.dumps((log, validator))


@builder
def running_logger():
    log = run_loop(MetricLogger(), "epoch 0", [1, math.nan])
    for value in log.log_every([3, 4, 5], header="epoch 1"):
        if value == 5:
            stored = pickle.dumps(log)
        log.update(loss=value)
    return stored


@builder
def last_epochs_logger():
    for epoch in range(3):
        values = [math.inf if step == 801 else step for step in range(400 * epoch, 400 * epoch + 400)]
        log = run_loop(MetricLogger(), f"Epoch: [{epoch}]", values)
    return pickle.dumps(log)


@builder
def custom_logger():
    log, percent = TeamLogger("vision", log_file="custom.jsonl", name="custom"), PercentMeter(2)
    percent.suffix = "!"
    log.add_meter("top1", percent)
    log.add_meter("lr", LastValue())
    for step in range(4):
        log.update(top1=step / 6, lr=step)
    return pickle.dumps((log, percent))


def train_on_a_rank(stage):
    main = sys.modules["__main__"]
    if stage == "begin":
        main.log = run_loop(MetricLogger(name="train"), "epoch 0", [nbkit.get_rank(), 2])
        run_loop(MetricLogger(), "val", [7 + nbkit.get_rank()])
        main.early = main.log.state_dict()
    elif stage == "fail":
        for value in main.log.log_every([1, 0], header="epoch 1"):
            main.log.update(loss=math.inf / value)
    else:
        main.log.load_state_dict(main.early)
        run_loop(main.log, "epoch 1", [5])


@builder
def group_history():
    with nbkit.start(2, devices="cpu", name="stored", start_method="forkserver") as group:
        for stage in ("begin", "fail", "go back"):
            with contextlib.suppress(nbkit.errors.RankError):
                group.run(train_on_a_rank, stage)
        group.metrics.comment = "two ranks"
        return pickle.dumps(group.metrics)


@builder
def read_history():
    log = run_loop(MetricLogger(name="read", log_file="read.jsonl"), "train", [1, 3])
    run_loop(log, "val", [8])
    return pickle.dumps(MetricHistory.read("read.jsonl"))


@builder
def wrapped_ema():
    average = trained_ema(NamedEMA)
    average.label, average.since = "teacher", 100
    return pickle.dumps(average)


@builder
def custom_schedule():
    schedule = stepped_schedule(HalvedCosine)
    schedule.note = "halved"
    return pickle.dumps(schedule)


def everything():
    """What a training script passes to torch.save, whose pickle protocol is older."""
    log = run_loop(MetricLogger(name="saved"), "train", [1, 3])
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    objects = {
        "blank": MetricLogger(),
        "log": log,
        "log state": log.state_dict(),
        "meter": log.loss,
        "history": log.history,
        "ema": trained_ema(),
        "schedule": stepped_schedule(),
        "model": nbkit.wrap_fsdp(model, precision="bf16", activation_checkpointing=True),
    }
    torch.save(objects, file := io.BytesIO())
    return file.getvalue()


BUILDERS["everything.pt"] = everything


def write_missing(folder):
    for name, build in BUILDERS.items():
        if not (folder / name).exists():
            (folder / name).write_bytes(build())
            end_cell()
    if not (folder / "checkpoint").exists():
        log = run_loop(run_loop(MetricLogger(), "train", [1, 3]), "val", [8])
        nbkit.save_checkpoint(folder / "checkpoint", log=log, ema=trained_ema(), schedule=stepped_schedule())


if __name__ == "__main__":
    from tests import stored_objects  # so that the pickles name this module, and not __main__

    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        print("Storing with", nbkit.__file__)
        stored_objects.write_missing(target)
