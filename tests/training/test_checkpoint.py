import argparse
import dataclasses
import json
import math
import os
import random
import threading
import time
import warnings
from collections import Counter, deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn

import nbkit
from nbkit import load_checkpoint, save_checkpoint
from nbkit.distributed import data_loader
from nbkit.errors import CheckpointError, DeadlockError
from nbkit.training import CosineWarmup, export_checkpoint, full_state_dict, latest_checkpoint
from tests.training.models import Net, loss_at, seeded_net, train

MANIFEST = "nbkit-checkpoint.json"
exactly = {"rtol": 0, "atol": 0}


def build(seed=0, strategy="full", dropout=0.0, **options):
    model = seeded_net(seed, dropout=dropout)
    if strategy == "torch ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif strategy:
        model = nbkit.wrap_fsdp(model, strategy=strategy, **options)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return {"model": model, "optimizer": optimizer, "ema": nbkit.EMA(model, (0.5, 0.9))}


def noisy_run(path, strategy, resume, background=False):
    state = build(resume, strategy, dropout=0.3)
    state |= {
        "schedule": CosineWarmup(state["optimizer"], 2, 9),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "loader": data_loader(range(11), 2),
        "generator": torch.Generator().manual_seed(nbkit.get_rank() + resume),
    }
    model, optimizer, ema, schedule, scaler, loader, generator = state.values()
    nbkit.seed_everything(resume, by_rank=True)
    step = load_checkpoint(path, **state)["step"] if resume else 0
    losses = []
    while step < 9:
        for tokens in loader:
            noise = random.random() + np.random.rand() + torch.rand((), generator=generator)
            loss = model(tokens).square().mean() * noise
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            ema.update()
            losses.append(loss.item())
            step += 1
            if step == 4 and not resume:
                save_checkpoint(path, background=background, step=step, **state)
    with ema.applied(0.9):
        return losses[-5:], full_state_dict(model), scaler.get_scale()


@pytest.mark.parametrize(
    ("strategy", "background"), [("full", False), ("ddp", True), ("grad_op", True), ("torch ddp", False)]
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(group, tmp_path, strategy, background):
    unbroken = group.run(noisy_run, tmp_path, strategy, 0, background)
    torch.testing.assert_close(group.run(noisy_run, tmp_path, strategy, 1), unbroken, **exactly)


def first_half(path, steps=3):
    state = build()
    train(state["model"], steps, state["optimizer"])
    state["ema"].update()
    save_checkpoint(path, step=steps, mine=torch.tensor(nbkit.get_rank()), **state)
    return finish(state, steps)


def finish(state, step):
    losses = train(state["model"], 3, state["optimizer"], step)
    with state["ema"].applied():
        return [*losses, nbkit.all_reduce_mean(loss_at(state["model"], 0)).item()]


def second_half(path, **options):
    state = build(1, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        values = load_checkpoint(path, **state)
    return finish(state, values["step"]), values["mine"].item(), [str(warning.message) for warning in caught]


def test_it_loads_at_any_size_under_any_strategy_and_says_what_was_lost(group, group4, tmp_path):
    expected = pytest.approx(group.run(first_half, tmp_path)[0], abs=1e-5)
    note = (
        "Saved at world size 2 and loaded at {}, so the random state was not restored, "
        "and what differed by rank in mine is now rank 0's."
    )
    assert group.run(second_half, tmp_path, strategy="torch ddp") == [(expected, 0, []), (expected, 1, [])]
    assert group4.run(second_half, tmp_path) == [(expected, 0, [note.format(4)])] * 4
    assert group4.run(second_half, tmp_path, strategy="hybrid", shard_size=2)[3][0] == expected
    assert second_half(tmp_path, strategy=None) == (expected, 0, [note.format(1)])


def test_saving_a_new_optimizer_does_not_step_it(group, tmp_path):
    def unsaved():
        state = build()
        state["ema"].update()
        return finish(state, 0)

    expected = group.run(unsaved)[0]
    assert group.run(first_half, tmp_path, 0)[0] == group.run(second_half, tmp_path)[0][0] == expected


def own_statistics(path, resume):
    model, log = nbkit.wrap_fsdp(nn.BatchNorm1d(2)), nbkit.MetricLogger()
    if resume:
        load_checkpoint(path, model=model, log=log)
    else:
        model(torch.randn(4, 2) + 10 * nbkit.get_rank())
        log.update(loss=nbkit.get_rank() + 0.5)
        save_checkpoint(path, model=model, log=log)
    return model.running_mean.tolist(), repr(log.state_dict())


def test_buffers_and_loggers_that_differ_by_rank_come_back_to_their_ranks(group, tmp_path):
    saved = group.run(own_statistics, tmp_path, False)
    assert saved[0][0] != saved[1][0]
    assert group.run(own_statistics, tmp_path, True) == saved


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_optimizer_state_follows_parameter_names(tmp_path, kind):
    model, other = seeded_net(), Net()
    optimizer, backwards = kind(model.parameters()), kind(list(other.parameters())[::-1])
    train(model, 2, optimizer)
    save_checkpoint(tmp_path, model=model, optimizer=optimizer)
    load_checkpoint(tmp_path, optimizer=backwards, model=other)
    assert train(other, 3, backwards) == train(model, 3, optimizer)


@dataclasses.dataclass(frozen=True)
class Config:
    lr: float = 0.1
    betas: tuple = (0.9, 0.99)


VALUES = {
    "numbers": [1, 2**80, 0.1, math.inf, -0.0, None, True, 1j, "é\n"],
    "nested": {1: (2, {3}), ("a", 1): {}, "a.b": torch.ones(1), "a": {"b": torch.zeros(0, 2)}, "tensor": []},
    "arrays": [np.arange(3, dtype=np.int16), np.float32(0.1), torch.tensor(1.5, dtype=torch.bfloat16)],
    "others": [
        Path("x"),
        b"\0",
        torch.float16,
        deque([1], 3),
        Counter("aab"),
        argparse.Namespace(a=1),
        range(2),
    ],
}


@pytest.mark.parametrize("prefix", ["", "local://", "memory://"])
def test_plain_values_come_back_as_they_were(tmp_path, prefix):
    path = f"{prefix}{tmp_path}/new/checkpoint"
    save_checkpoint(path, old=1)
    save_checkpoint(path, **VALUES)
    assert repr(load_checkpoint(path)) == repr(VALUES)
    assert len(nbkit.storage.listdir(path)) == 2


def test_ranks_save_to_a_url(group, tmp_path):
    expected = group.run(first_half, f"local://{tmp_path}")[0]
    assert group.run(second_half, f"local://{tmp_path}")[0][0] == expected


def test_configs_and_bare_parameters(tmp_path):
    omega = OmegaConf.create({"a": 1, "b": "${a}"})
    save_checkpoint(tmp_path, config=Config(0.5), omega=omega, bare=nn.Parameter(torch.ones(1)))
    assert load_checkpoint(tmp_path)["config"] == {"lr": 0.5, "betas": (0.9, 0.99)}
    bare = nn.Parameter(torch.zeros(1))
    assert load_checkpoint(tmp_path, config=Config(), bare=bare) == {
        "config": Config(0.5),
        "omega": {"a": 1, "b": 1},
        "bare": 1,
    }
    assert bare == 1


def test_export_and_torchs_own_loader_give_whole_weights_under_plain_keys(group, tmp_path):
    import torch.distributed.checkpoint as dcp

    group.run(lambda: save_checkpoint(tmp_path / "c", **build(activation_checkpointing=True), **VALUES))
    expected = dict(seeded_net().state_dict())
    export_checkpoint(tmp_path / "c", tmp_path / "all.pt")
    export_checkpoint(tmp_path / "c", tmp_path / "model.pt", name="model")
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), expected, **exactly)
    assert list(torch.load(tmp_path / "all.pt")) == ["model", "optimizer", "ema", *VALUES]
    state = {"model": Net().state_dict()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=next((tmp_path / "c").glob("data-*")))
    torch.testing.assert_close(dict(state["model"]), expected, **exactly)
    with pytest.raises(CheckpointError, match="has no 'net'"):
        export_checkpoint(tmp_path / "c", tmp_path / "x.pt", name="net")


def test_keep_deletes_only_older_checkpoints_of_the_series(tmp_path):
    save_checkpoint(tmp_path / "best-1", step=0)
    (tmp_path / "step-0").mkdir()
    for step in (8, 9, 10, 3):
        save_checkpoint(tmp_path / f"step-{step}", step=step, keep=2)
        (tmp_path / "step-8" / "notes.txt").touch()
    assert sorted(os.listdir(tmp_path)) == ["best-1", "step-0", "step-10", "step-3", "step-8"]
    assert os.listdir(tmp_path / "step-8") == ["notes.txt"]


def test_a_background_save_holds_the_state_at_the_call(tmp_path):
    from nbkit.training.checkpoint.tensor_io import TensorWriter

    go, write, weights = threading.Event(), TensorWriter.write, torch.zeros(3)
    with mock.patch.object(TensorWriter, "write", lambda *args: go.wait() and write(*args)):
        future = save_checkpoint(tmp_path, background=True, weights=weights)
        weights += 1
        assert not future.done()
        go.set()
        assert latest_checkpoint(tmp_path) == future.result() == str(tmp_path)
    assert load_checkpoint(tmp_path)["weights"].tolist() == [0, 0, 0]


def start_a_held_save(path, go):
    from nbkit.training.checkpoint.tensor_io import TensorWriter

    write = TensorWriter.write

    def held(*args):
        TensorWriter.write = write
        while nbkit.get_rank() == 1 and not go.exists():
            time.sleep(0.01)
        return write(*args)

    TensorWriter.write = held
    save_checkpoint(path, background=True, model=nbkit.wrap_fsdp(Net()), step=1)


def test_a_background_save_outlives_its_call_and_an_error_in_the_next(group, tmp_path):
    group.run(start_a_held_save, tmp_path / "c", tmp_path / "go")
    with pytest.raises(nbkit.errors.RankError):
        group.run(lambda: dist.barrier() if nbkit.get_rank() else 1 / 0)
    (tmp_path / "go").touch()
    assert group.run(load_checkpoint, tmp_path / "c") == [{"step": 1}] * 2


def full_disk_on_rank_one(path, background):
    from nbkit.training.checkpoint.tensor_io import TensorWriter

    save_checkpoint(path, step=1)
    write = mock.Mock(side_effect=OSError("disk full")) if nbkit.get_rank() else TensorWriter.write
    with (
        mock.patch.object(TensorWriter, "write", write),
        pytest.raises(CheckpointError, match=r"full \(on rank 1"),
    ):
        save_checkpoint(path, step=2, background=background).result()
    return load_checkpoint(path)


@pytest.mark.parametrize("background", [False, True])
def test_a_failure_on_one_rank_raises_on_all_and_keeps_the_old(group, tmp_path, background):
    assert group.run(full_disk_on_rank_one, tmp_path, background) == [{"step": 1}] * 2
    assert len(os.listdir(tmp_path)) == 2


def test_saving_from_one_rank_is_an_error_not_a_hang(group, tmp_path):
    def only_rank_zero(**options):
        if nbkit.get_rank() == 0:
            save_checkpoint(tmp_path / "c", step=1, **options)

    def as_in_a_script():
        if nbkit.get_rank() == 0:
            with pytest.raises(CheckpointError, match="remove any `if rank == 0`"):
                only_rank_zero(timeout=0.2)
        dist.barrier()
        save_checkpoint(tmp_path / "c", step=2, timeout=60)

    with pytest.raises(DeadlockError):
        group.run(only_rank_zero)
    assert os.listdir(tmp_path) == []
    group.run(as_in_a_script)
    assert load_checkpoint(tmp_path / "c", restore_rng=False) == {"step": 2}
    with pytest.raises(nbkit.errors.RankError, match="same path and names"):
        group.run(lambda: save_checkpoint(tmp_path / str(nbkit.get_rank()), step=1))


def untied():
    model = Net()
    model.head.weight = nn.Parameter(torch.zeros(11, 6))
    return model


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        (Net, lambda: Net(depth=4), r"the checkpoint lacks blocks\.3\.norm\.weight"),
        (Net, lambda: Net(depth=2), r"the model lacks blocks\.2"),
        (Net, lambda: Net(width=8), r"scale \(saved \(6,\), here \(8,\)\)"),
        (untied, Net, r"embed\.weight and other\.head\.weight are tied"),
        (Net, lambda: 3, "saved as a model"),
        (Net, lambda: Net().to("meta"), "meta device"),
        (None, Net, "other: it was not saved. The checkpoint has model, schedule"),
        (
            lambda: torch.optim.SGD(Net().parameters()),
            lambda: torch.optim.Adam(Net().parameters()),
            "from SGD",
        ),
        (
            lambda: torch.optim.SGD(Net().parameters()),
            lambda: torch.optim.SGD(Net(8).parameters()),
            "had shape",
        ),
        (
            lambda: torch.optim.SGD(Net().parameters()),
            lambda: torch.optim.SGD([torch.ones(1)]),
            r"hold \[1\]",
        ),
        (lambda: nbkit.EMA(Net(), 0.5), lambda: nbkit.EMA(Net(), 0.9), "other: The saved decays are 0.5"),
        (lambda: {"lr": 1, "gone": 2}, Config, "no field gone"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(tmp_path, saved, given, message):
    def new_schedule(steps):
        schedule = CosineWarmup(torch.optim.SGD([torch.ones(1)]), 1, 9)
        schedule.last_epoch = steps
        return schedule

    save_checkpoint(tmp_path, model=Net(), schedule=new_schedule(5), **({"other": saved()} if saved else {}))
    model, schedule, other = Net(), new_schedule(7), given()
    before = full_state_dict(model), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path, model=model, other=other, schedule=schedule)
    torch.testing.assert_close((full_state_dict(model), torch.get_rng_state()), before, **exactly)
    assert schedule.last_epoch == 7


def flip_a_weight(content):
    at = content.index(seeded_net().blocks[2].down.bias.detach().numpy().tobytes()[-8:])
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (MANIFEST, None, "no save there was completed"),
        (MANIFEST, lambda content: content[:40], "cannot be read"),
        (MANIFEST, lambda content: b"[]", "cannot be read"),
        (MANIFEST, lambda content: content.replace(b'"version": 1', b'"version": 2'), "version 2.*Upgrade"),
        (MANIFEST, lambda content: content.replace(b'"data-', b'"../data-'), "data is '../data"),
        ("*/*.distcp", None, r"__0_0\.distcp is missing"),
        ("*/*.distcp", lambda content: content[:-1], r"__0_0\.distcp is truncated"),
        ("*/*.distcp", flip_a_weight, r"model\.blocks\.2\.down\.bias in .* is corrupt"),
        ("*/rank-0.json", lambda content: content.replace(b"12345", b"12346"), "fails its checksum"),
    ],
)
def test_damage_is_named_and_changes_nothing(tmp_path, file, change, message):
    save_checkpoint(tmp_path, model=seeded_net(), step=12345)
    (target,) = tmp_path.glob(file)
    target.write_bytes(change(target.read_bytes())) if change else target.unlink()
    model = seeded_net(1)
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path, model=model)
    torch.testing.assert_close(model.state_dict(), seeded_net(1).state_dict(), **exactly)


def test_damage_to_one_ranks_shard_changes_no_rank(group, tmp_path):
    def load():
        model = nbkit.wrap_fsdp(seeded_net(1))
        with pytest.raises(CheckpointError, match=r"corrupt.*on rank 1"):
            load_checkpoint(tmp_path, model=model)
        return full_state_dict(model)

    group.run(lambda: save_checkpoint(tmp_path, model=nbkit.wrap_fsdp(seeded_net())))
    (target,) = tmp_path.glob("*/__1_0.distcp")
    target.write_bytes(flip_a_weight(target.read_bytes()))
    torch.testing.assert_close(group.run(load)[0], dict(seeded_net(1).state_dict()), **exactly)


def test_loading_does_not_read_torchs_pickle(tmp_path):
    save_checkpoint(tmp_path, weights=torch.ones(1))
    next(tmp_path.glob("*/.metadata")).write_bytes(b"not a pickle")
    assert load_checkpoint(tmp_path) == {"weights": 1}


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    for call, message in [
        (lambda: load_checkpoint(tmp_path / "absent"), "does not exist"),
        (lambda: load_checkpoint(tmp_path / "file"), "torch.load"),
        (lambda: load_checkpoint(None), "latest_checkpoint"),
        (lambda: save_checkpoint(tmp_path / "file", step=1), "is a file"),
        (lambda: save_checkpoint(tmp_path / "c"), "nothing to save"),
        (lambda: save_checkpoint(tmp_path / "c", step=1, keep=2), "numbered name"),
        (lambda: save_checkpoint(tmp_path / "c1", step=1, keep=0), "keep=0"),
        (lambda: save_checkpoint(tmp_path / "c", config={"act": print}), r"config\.act is a builtin"),
        (lambda: save_checkpoint(tmp_path / "c", models=[Net()]), "a name of its own"),
    ]:
        with pytest.raises((CheckpointError, ValueError), match=message):
            call()
    assert os.listdir(tmp_path) == ["file"]


def test_the_version_1_fixture_always_loads():
    """Two ranks saved it after one step of SGD with momentum, from weights 0..5 with all gradients 1."""
    path = Path(__file__).parent / "checkpoint_v1"
    assert json.loads((path / MANIFEST).read_text())["version"] == 1
    model = nn.Linear(2, 3, bias=False)
    optimizer, ema = torch.optim.SGD(model.parameters(), 9.0), nbkit.EMA(model, 0.5)
    with pytest.warns(match="world size 2"):
        values = load_checkpoint(path, model=model, optimizer=optimizer, ema=ema)
    start = torch.arange(6.0).view(3, 2)
    assert values == {"step": 1, "config": {"betas": (0.9, 0.99), "data": Path("digits")}}
    assert torch.equal(model.weight, start - 0.5)
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], torch.ones(3, 2))
    assert optimizer.param_groups[0]["lr"] == 0.5
    with ema.applied():
        assert torch.equal(model.weight, start - 0.25)


def test_an_interrupted_load_does_not_leave_half_of_each_state(tmp_path):
    saved, model = (nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(2))
    nbkit.save_checkpoint(tmp_path, model=saved)
    interrupts = [KeyboardInterrupt]

    def interrupt_once(*_):
        if interrupts:
            raise interrupts.pop()

    model[1].register_load_state_dict_pre_hook(interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        nbkit.load_checkpoint(tmp_path, model=model)
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
