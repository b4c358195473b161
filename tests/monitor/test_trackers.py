"""What programs give to real trackers is charted once, and the recipes for the other direction work."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import nbkit
from tests.docs import example

OFFLINE = {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(scope="module")
def own_group():
    with nbkit.start(2, devices="cpu", name="tracked", start_method="forkserver", env=OFFLINE) as group:
        yield group


@pytest.fixture
def ranks(own_group, tmp_path):
    own_group.metrics.clear()
    own_group.execute(f"import os, nbkit, torch; os.chdir({str(tmp_path)!r})")
    return own_group


def charted(group):
    return {
        run.name: {name: dict(zip(*(row.tolist() for row in run[name]), strict=True)) for name in run.metrics}
        for run in group.metrics
    }


def in_tensorboard(folder, tag):
    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def in_wandb(folder):
    """The records of an offline run. Its file is a header, and then records that each have 7 bytes before."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, records = path.read_bytes()[7:], []
    while data:
        size = int.from_bytes(data[4:6], "little")
        records.append(Record.FromString(data[7 : 7 + size]))
        data = data[7 + size :]
    items = [each.history.item for each in records if each.HasField("history")]
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in items
    ]
    return rows, [each.metric for each in records if each.HasField("metric")]


def test_no_tracker_is_imported_for_it(ranks):
    names = "tensorboard", "tensorboardX", "wandb", "transformers", "lightning", "pytorch_lightning"
    assert ranks.run(lambda: [name for name in names if name in __import__("sys").modules]) == [[], []]


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_tensorboard_scalars_appear_at_their_own_steps(ranks, tmp_path, module):
    ranks.execute(
        f"""
import threading
from {module} import SummaryWriter
for epoch in range(2):
    with SummaryWriter("runs/a", filename_suffix=str(epoch)) as writer:
        for step in (0, 10):
            writer.add_scalar("loss", torch.tensor(step / 10 + epoch), global_step=100 * epoch + step)
        writer.add_scalars("acc", {{"train": 1.0, "val": 0.5}}, epoch)
        writer.add_scalar("counted", 7)
with SummaryWriter("runs/a") as writer:
    thread = threading.Thread(target=writer.add_scalar, args=("from a thread", 3, 5))
    thread.start(); thread.join()
    writer.add_hparams({{"lr": 0.1}}, {{"final": 2.0}})
""",
        ranks=0,
    )
    assert charted(ranks) == {
        "a": {
            "loss": {0: 0, 10: 1, 100: 1, 110: 2},
            "acc/train": {0: 1, 1: 1},
            "acc/val": {0: 0.5, 1: 0.5},
            "counted": {0: 7, 1: 7},
            "from a thread": {5: 3},
        }
    }
    assert (110, 2) in in_tensorboard(tmp_path / "runs/a", "loss")


def test_a_tracked_run_is_the_ranks_mean_and_never_mixes_two_attempts(ranks):
    ranks.execute("""
from torch.utils.tensorboard import SummaryWriter
writer, step = SummaryWriter("tb"), 0
def train(value):
    global step
    for step in range(step, step + 2): writer.add_scalar("loss", value + rank, step)
    step += 1
    return value
train(0)""")
    sweep = ranks.sweep(lambda value: __import__("__main__").train(value), {"value": [10, 20, 30]}, rounds=2)
    ranks.execute("step = 0; train(40); writer.close()")
    assert {name: run["loss"] for name, run in charted(ranks).items()} == {
        "tb": {0: 0.5, 1: 0.5},
        "value=10": dict.fromkeys(range(2, 6), 10.5),
        "value=20": dict.fromkeys(range(2, 6), 20.5),
        "value=30": {2: 30.5, 3: 30.5},
        "tb (2)": {0: 40.5, 1: 40.5},
    }
    assert sweep.runs_to_chart()[1] == ["value=10", "value=20", "value=30"]
    assert [mark.kind for mark in ranks.metrics["value=30"].marks] == ["restore"]


def test_wandb_values_appear_at_the_steps_that_wandb_gives_them(ranks, tmp_path):
    ranks.execute(
        """
import wandb
from torch.utils.tensorboard import SummaryWriter
with wandb.init(name="mine") as run, SummaryWriter("tb") as writer:
    wandb.log({"loss": 1, "note": "text"})
    wandb.log({"loss": 2}, commit=False)
    run.log({"val": {"acc": torch.tensor(0.5)}})
    wandb.log({"loss": 3}, step=10)
    wandb.log({"loss": 99}, step=4)
    writer.add_scalar("loss", 3, 10)
    wandb.define_metric("test/*", step_metric="epoch")
    wandb.log({"test/acc": 0.25, "epoch": 2})
wandb.teardown()
""",
        ranks=0,
    )
    loss = {0: 1, 1: 2, 10: 3}
    assert charted(ranks) == {"mine": {"loss": loss, "val.acc": {1: 0.5}, "test/acc": {2: 0.25}}}
    assert {row["_step"]: row["loss"] for row in in_wandb(tmp_path)[0]} == loss


def test_steps_that_a_restore_takes_back_are_charted_though_wandb_drops_them(ranks):
    ranks.execute("import wandb; wandb.init(name='mine'); wandb.log({'loss': 1}, step=0)", ranks=0)
    warm = ranks.snapshot()
    for name in "ab":
        ranks.restore(warm, name=name)
        ranks.execute("for step in (1, 2, 3): wandb.log({'loss': step}, step=step)", ranks=0)
    ranks.execute("wandb.finish(); wandb.teardown()", ranks=0)
    assert charted(ranks)["a"] == charted(ranks)["b"] == {"loss": {1: 1, 2: 2, 3: 3}}


def test_an_object_that_holds_a_writer_is_rewound_and_writes_on_after_a_recovery(ranks, tmp_path):
    ranks.execute("""
import asyncio, threading
from torch.utils.tensorboard import SummaryWriter
class Job:
    def __init__(self):
        self.step, self.writer = 0, SummaryWriter(os.path.abspath("job")) if rank == 0 else None
        self.thread = threading.Thread()
from tqdm.notebook import tqdm
job, bar = Job(), tqdm(total=1)  # its class now has a thread too
bar.close(); del bar
future = asyncio.Future(loop=asyncio.new_event_loop())  # as in a run of W&B
""")
    start = ranks.snapshot()
    ranks.execute("job.step = 5")
    ranks.restore(start)
    assert ranks.pull("job.step") == [0, 0]
    assert "tqdm" not in start.skipped
    assert start.skipped["job.thread"] == "a Thread"
    ranks.execute("job.writer.add_scalar('loss', 1, 0); job.writer.close()", ranks=0)
    ranks.recover()
    ranks.execute("job.writer.add_scalar('loss', 2, 1); job.writer.close()", ranks=0)
    assert sorted(in_tensorboard(tmp_path / "job", "loss")) == [(0, 1), (1, 2)]


def test_a_visit_is_marked_at_its_step_though_the_program_logs_rarely(ranks):
    ranks.execute("""
import time
from torch.utils.tensorboard import SummaryWriter
model = torch.nn.Linear(1, 1)
sgd = torch.optim.SGD(model.parameters(), 0.1)
def train():
    with SummaryWriter("rare") as writer:
        for step in range(1, 10**6):
            model(torch.ones(1)).backward(); sgd.step(); time.sleep(0.005)
            if step in (5, 10):
                writer.add_scalar("loss", 1, step)
""")
    future = ranks.submit(lambda: __import__("__main__").train())
    ranks.pause(step=20)
    step = ranks.pull("scope.step", rank=0)
    ranks.execute("nbkit.training.set_lr(sgd, 0.5)")
    ranks.interrupt()
    assert isinstance(future.exception(120), KeyboardInterrupt)
    assert [mark.step for mark in ranks.metrics["rare"].marks if mark.kind == "visit"] == [step]


def test_a_trainer_is_charted_once_though_it_reports_to_tensorboard(ranks, tmp_path):
    ranks.execute("""
from transformers import Trainer, TrainingArguments
class Line(torch.nn.Linear):
    def forward(self, x, labels): return {"loss": (super().forward(x) - labels).square().mean()}
points = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(48, 2)]
options = TrainingArguments("out", run_name="tuned", use_cpu=True, ddp_backend="gloo", num_train_epochs=1,
    per_device_train_batch_size=4, save_strategy="no", report_to=["tensorboard"], logging_steps=2,
    eval_strategy="steps", eval_steps=3, disable_tqdm=True)
trainer = Trainer(Line(2, 1), options, train_dataset=points, eval_dataset=points)
trainer.train();""")
    logged, (name, run) = ranks.pull("trainer.state.log_history", rank=0), *charted(ranks).items()
    assert (name, list(run["loss"]), list(run["eval_loss"])) == ("tuned", [2, 4, 6], [3, 6])
    assert run["loss"] == pytest.approx({row["step"]: row["loss"] for row in logged if "loss" in row})
    (events,) = tmp_path.rglob("events.out.*")
    assert dict(in_tensorboard(events.parent, "train/loss")) == pytest.approx(run["loss"])


@pytest.mark.parametrize(("package", "logger"), [("lightning.pytorch", True), ("pytorch_lightning", False)])
def test_lightnings_log_is_charted_once_with_or_without_a_logger(ranks, tmp_path, package, logger):
    ranks.execute(f"""
import {package} as L
class Fit(L.LightningModule):
    def __init__(self, width=2):
        super().__init__(); self.save_hyperparameters(); self.line = torch.nn.Linear(width, 1)
    def training_step(self, x, _):
        self.log("loss", float(self.global_step)); return self.line(x).sum()
    def validation_step(self, x, _): self.log("val_loss", float(rank), sync_dist=True)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
loader = torch.utils.data.DataLoader(torch.ones(8, 2))
L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, log_every_n_steps=2, logger={logger},
    enable_checkpointing=False, enable_progress_bar=False).fit(Fit(), loader, loader)
""")
    assert charted(ranks) == {"Fit": {"loss": {1: 1, 3: 3, 5: 5, 7: 7}, "val_loss": {3: 0.5, 7: 0.5}}}
    if logger:
        assert in_tensorboard(tmp_path / "lightning_logs/version_0", "val_loss") == [(3, 0.5), (7, 0.5)]


LOOP = """
for epoch in range(2):
    for step in log.log_every(range(2), header="train"):
        log.update(loss=float(step)); log.update(lr=0.5)
    for _ in log.log_every(range(3), header="val"):
        log.update(val_loss=4.0)
"""


def test_the_recipe_for_tensorboard(ranks, tmp_path):
    ranks.execute(
        example("reference/metrics.md", "from torch.utils.tensorboard") + LOOP + "writer and writer.close()"
    )
    assert in_tensorboard(tmp_path / "runs/first", "loss") == [(0, 0), (1, 1), (2, 0), (3, 1)]
    assert {step for step, _ in in_tensorboard(tmp_path / "runs/first", "val_loss")} == {2, 4}
    assert list(charted(ranks)) == ["train"]


def test_the_recipe_for_wandb(ranks, tmp_path):
    ranks.execute(example("reference/metrics.md", "import wandb") + LOOP + "wandb.teardown()")
    rows, metrics = in_wandb(tmp_path)
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == [(0, 0), (1, 1), (2, 0), (3, 1)]
    assert ("*", "step") in [(each.glob_name, each.step_metric) for each in metrics]
    assert list(charted(ranks)) == ["train"]


def test_a_burst_of_scalars_is_shown_while_the_cell_goes_on(kernel, tmp_path):
    cell = kernel.send(f"""%%ranks 0
import os, time
from torch.utils.tensorboard import SummaryWriter
with SummaryWriter({str(tmp_path)!r}) as writer:
    for name in ("first", "second", "third"): writer.add_scalar(name, 1.0, 0)
sgd = torch.optim.SGD([torch.ones(1)])
while not os.path.exists({str(tmp_path / "seen")!r}): sgd.step(); time.sleep(0.01)""")
    kernel.until(lambda: "third" in cell.text)
    (tmp_path / "seen").touch()
    assert not kernel.finish(cell).error
