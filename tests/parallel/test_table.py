"""Each cell of the table in docs/reference/parallelism.md, against one plain process."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import nbkit
from nbkit.errors import DeadlockError, RankError
from nbkit.training import export_checkpoint
from tests.group.conftest import eventually
from tests.parallel import runs
from tests.parallel.runs import alone, assert_same_weights, begin, current, faulty_step, train

ROWS = {
    "`DistributedDataParallel`": [runs.DDP],
    "`fully_shard`, `wrap_fsdp`": [runs.FSDP2],
    "`FullyShardedDataParallel`": [runs.FSDP1, runs.FSDP1Original],
    "`parallelize_module`": [runs.TensorParallel],
    "`torch.distributed.pipelining`": [runs.GPipe, runs.OneForwardOneBackward, runs.Interleaved],
    "`ZeroRedundancyOptimizer`": [runs.ZeRO],
}
COLUMNS = {
    "Trains on after a fault": "test_training_goes_on_after_each_kind_of_fault",
    "`pull`": "test_pull_gives_a_plain_whole_model",
    "`summarize`": "test_summarize_counts_whole_weights",
    "`EMA`": "test_an_ema_averages_and_applies",
    "Checkpoint": "test_a_resumed_run_equals_an_unbroken_one",
    "Loads elsewhere": "test_a_checkpoint_moves_to_one_process_and_back",
    "Export": "test_export_holds_every_ranks_part",
}
each_kind = pytest.mark.parametrize("kind", [kind for kinds in ROWS.values() for kind in kinds])
close = {"atol": 1e-5, "rtol": 0}


def test_the_table_in_the_docs_is_the_one_tested_here():
    text = (Path(__file__).parents[2] / "docs/reference/parallelism.md").read_text()
    (table,) = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    assert header[1:] == list(COLUMNS)
    assert set(COLUMNS.values()) <= globals().keys()
    assert [row[0] for row in rows] == list(ROWS)


def assert_trained(group, steps):
    pulled = group.pull("run.model", rank=0)
    torch.testing.assert_close(pulled.state_dict(), alone(steps).model.state_dict(), **close)


@each_kind
def test_training_goes_on_after_each_kind_of_fault(group, kind, tmp_path):
    group.run(begin, kind)
    # The first is in the very first step. The second comes when rank 1 needs nothing more from rank 0.
    last = 7 if issubclass(kind, runs.GPipe) else 3
    for number, fault in enumerate([("forward", 1, 1), ("backward", 0, last)]):
        with pytest.raises(RankError, match=r"(?s)planted.*The group was repaired.*were cleared\.$"):
            group.run(faulty_step, number, *fault)
        group.run(train, number)
    future = group.submit(faulty_step, 2, "backward", 1, 1, tmp_path / "waiting")
    eventually((tmp_path / "waiting").exists)
    group.interrupt()
    assert str(future.exception(60)).endswith("were cleared.")
    with pytest.raises(DeadlockError, match=r"were cleared\.$"):
        group.execute("run.train(2)", ranks=0)
    group.run(train, 2, 3)
    assert_trained(group, 4)


@each_kind
def test_pull_gives_a_plain_whole_model(group, kind):
    group.run(begin, kind, 2)
    x = runs.batch(9)[0]
    for model in [*group.pull("run.model"), group.pull("run.model", rank=1)]:
        assert [type(each) for each in model.modules()] == [type(each) for each in alone(2).model.modules()]
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
        torch.testing.assert_close(model.state_dict(), alone(2).model.state_dict(), **close)
        torch.testing.assert_close(model(x), alone(2).model(x), **close)
    group.run(train, 2)
    assert_trained(group, 3)


def summary(with_inputs):
    found = nbkit.summarize(current().model, *[torch.ones(5, 6)] * with_inputs)
    return found.total, found.local_total, repr(found)


@each_kind
def test_summarize_counts_whole_weights(group, kind):
    group.run(begin, kind, 1)
    is_staged, total = issubclass(kind, runs.GPipe), nbkit.summarize(runs.plain_model()).total
    totals, local, texts = zip(*group.run(summary, not is_staged), strict=True)
    if is_staged:
        assert sum(totals) == total
        assert "runs pipeline stage 1" in texts[1]
    else:
        assert totals == (total, total)
        unsplit = {runs.DDP: total, runs.ZeRO: total, runs.TensorParallel: 12 + 104 + 27}.get(kind, 0)
        assert sum(local) == total + unsplit
        assert "[5, 3]" in texts[0]
    group.run(train, 1)
    assert_trained(group, 2)


def apply_ema():
    current().applied = current().ema.applied()
    current().applied.__enter__()


@each_kind
def test_an_ema_averages_and_applies(group, kind):
    group.run(begin, kind, 3)
    group.run(apply_ema)
    averaged = group.pull("run.model", rank=0).state_dict()
    torch.testing.assert_close(averaged, alone(3).ema.state_dict()["averages"]["0.5"], **close)
    group.execute("run.applied.__exit__(None, None, None); run.train(3)")
    assert_trained(group, 4)


def save(path, **options):
    if future := nbkit.save_checkpoint(path, **current().state, **options):
        future.result()


def load(path):
    nbkit.load_checkpoint(path, **current().state, restore_rng=False)


@each_kind
def test_a_resumed_run_equals_an_unbroken_one(group, kind, tmp_path):
    """Some save in the background, and load into an optimizer that has already stepped."""
    background = kind in (runs.FSDP1Original, runs.Interleaved, runs.ZeRO)
    group.run(begin, kind, 2)
    group.run(save, tmp_path, background=background)
    group.run(train, 2, 3)
    unbroken = group.pull("run.model, run.ema.state_dict()", rank=1)
    group.run(begin, kind, int(background), seed=1)
    group.run(load, tmp_path)
    group.run(train, 2, 3)
    model, ema = group.pull("run.model, run.ema.state_dict()", rank=1)
    torch.testing.assert_close(model.state_dict(), unbroken[0].state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(ema, unbroken[1], atol=0, rtol=0)


@each_kind
@pytest.mark.filterwarnings("ignore:TypedStorage")  # from torch 2.10's own writer
@pytest.mark.filterwarnings("error")
def test_a_checkpoint_moves_to_one_process_and_back(group, kind, tmp_path):
    group.run(begin, kind, 2)
    group.run(save, tmp_path)
    here = runs.Plain(seed=1)
    nbkit.load_checkpoint(tmp_path, **here.state, restore_rng=False)
    here.train(2)
    torch.testing.assert_close(here.ema.state_dict(), alone(3).ema.state_dict(), **close)
    nbkit.save_checkpoint(tmp_path, **here.state)
    group.run(load, tmp_path)
    group.run(train, 3)
    assert_trained(group, 4)


@each_kind
@pytest.mark.filterwarnings("error")
def test_export_holds_every_ranks_part(group, kind, tmp_path):
    group.run(begin, kind, 2)
    group.run(save, tmp_path / "run")
    export_checkpoint(tmp_path / "run", tmp_path / "all.pt")
    saved, expected = torch.load(tmp_path / "all.pt"), alone(2)
    assert list(saved["model"]) == list(expected.model.state_dict())
    torch.testing.assert_close(saved["model"], expected.model.state_dict(), **close)
    torch.testing.assert_close(saved["ema"], expected.ema.state_dict(), **close)
    torch.testing.assert_close(saved["optimizer"]["state"], expected.optimizer.state_dict()["state"], **close)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (runs.FSDP1Original, runs.GPipe),
        (runs.GPipe, runs.GPipe),
        (runs.ZeRO, runs.FSDP1),
        (runs.FSDP1, runs.ZeRO),
    ],
)
def test_a_checkpoint_of_two_ranks_loads_on_four_of_another_kind(group, group4, first, second, tmp_path):
    group.run(begin, first, 2)
    group.run(save, tmp_path)
    group4.run(begin, second, seed=1)
    group4.run(load, tmp_path)
    group4.run(train, 2)
    assert_trained(group4, 3)


@pytest.mark.parametrize("kind", [runs.ShardedStages, runs.Hybrid])
def test_kinds_on_two_by_two_ranks(group4, kind, tmp_path):
    group4.run(begin, kind, 1)
    with pytest.raises(RankError, match=r"were cleared\.$"):
        group4.run(faulty_step, 1, "backward", 1, 3)
    group4.run(train, 1)
    group4.run(save, tmp_path / "run")
    group4.run(begin, kind, seed=1)
    group4.run(load, tmp_path / "run")
    group4.run(train, 2)
    assert_same_weights(group4.pull("run.model", rank=3).state_dict(), alone(3).model.state_dict())
    export_checkpoint(tmp_path / "run", tmp_path / "model.pt", name="model")
    assert_same_weights(torch.load(tmp_path / "model.pt"), alone(2).model.state_dict())
