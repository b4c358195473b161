import math
import re

import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import nbkit
from nbkit import training
from tests.distributed.test_collectives import count_collectives
from tests.training.models import Net, loss_at, seeded_net


def wrapped_every_way(model):
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    return torch.compile(nn.DataParallel(model), backend="eager")


def test_wrappers_are_seen_through():
    model = Net()
    model.module = nn.Linear(1, 1)
    keys = list(model.state_dict())
    wrapped = wrapped_every_way(model)
    assert training.unwrap(wrapped) is model
    state = training.full_state_dict(wrapped)
    assert list(state) == keys
    assert state["head.weight"] is state["embed.weight"]
    assert state["gain"].data_ptr() != model.gain.data_ptr()


def test_weight_decay_groups():
    model = Net()
    names = {p: name for name, p in model.named_parameters()}
    model.blocks[2].down.requires_grad_(False)
    plain, decayed = training.add_weight_decay(
        wrapped_every_way(model), 0.1, ["head", "blocks.0.up", "*.1.d*"]
    )
    assert {names[p] for p in decayed["params"]} == {
        "blocks.0.down.weight",
        "blocks.1.up.weight",
        "blocks.2.up.weight",
    }
    assert len(plain["params"]) == len(names) - 3 - 2
    assert (plain["weight_decay"], decayed["weight_decay"]) == (0, 0.1)
    with pytest.raises(ValueError, match="skip='hed' matches no parameter"):
        training.add_weight_decay(model, skip="hed")


def test_freezing_converting_and_counting():
    model, tokens = Net(depth=1), torch.arange(3)
    model.codes = nn.Parameter(torch.arange(4), requires_grad=False)
    floats = 66 + (12 + 63 + 60) + 1
    assert training.count_parameters(training.requires_grad(model, False)) == (floats + 4, 0)
    assert training.count_parameters(training.requires_grad(model)) == (floats + 4, floats)
    keys, expected = set(model.state_dict()), model(tokens)
    training.parameters_to_buffers(model)
    assert training.count_parameters(model) == training.count_parameters(nn.ReLU()) == (0, 0)
    assert model.head.weight is model.embed.weight
    assert set(model.state_dict()) == keys
    assert torch.equal(model(tokens), expected)
    assert not model(tokens).requires_grad


def rates(steps, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedule = training.CosineWarmup(optimizer, **options)
    for _ in range(steps):
        assert schedule.get_last_lr() == [optimizer.param_groups[0]["lr"]]
        yield schedule
        optimizer.step()
        schedule.step()


def test_cosine_warmup_agrees_with_torchs_schedules():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    cosine = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 6, T_mult=2, eta_min=0.01)
    expected = list(np.linspace(0.02, 0.1, 5)[:4])
    for _ in range(6 + 12):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    options = {"warmup_steps": 4, "total_steps": 10, "min_lr": 0.01, "warmup_lr": 0.02}
    found = [s.get_last_lr()[0] for s in rates(25, **options, restarts=1, restart_mult=2)]
    assert found == pytest.approx([*expected, 0.01, 0.01, 0.01])
    assert found[4] == 0.1


def test_restarts_decay_the_peak():
    found = [
        s.get_last_lr()[0] for s in rates(7, warmup_steps=0, total_steps=2, restarts=2, restart_decay=0.5)
    ]
    assert found == pytest.approx([0.1, 0.05, 0.05, 0.025, 0.025, 0.0125, 0])


def test_loading_a_schedule_restores_the_rate():
    *_, advanced = rates(6, warmup_steps=2, total_steps=10)
    (fresh,) = rates(1, warmup_steps=2, total_steps=10)
    fresh.load_state_dict(advanced.state_dict())
    assert fresh.optimizer.param_groups[0]["lr"] == pytest.approx(0.05)
    with pytest.raises(ValueError, match="warmup_steps=10"):
        next(rates(1, warmup_steps=10, total_steps=10))


ORDERS = [0.5, 1, 2, math.inf]


def sharded_norms(options):
    model = nbkit.wrap_fsdp(seeded_net(), **options)
    loss_at(model, 0).backward()
    norms = [training.grad_norm(model, p) for p in ORDERS]
    if nbkit.get_rank() % 2:
        nbkit.tensors.to_local(model.embed.weight.grad)[0] = math.nan
    return norms, training.grad_norm(model, "inf").total, training.count_parameters(model).total


@pytest.mark.parametrize("options", [{}, {"strategy": "hybrid", "shard_size": 2}])
def test_grad_norm_is_global(group4, options):
    model = seeded_net()
    loss_at(model, 0).backward()
    gradients = {name: p.grad.flatten().double().numpy() for name, p in model.named_parameters()}
    whole = np.concatenate(list(gradients.values()))
    for norms, with_nan, count in group4.run(sharded_norms, options):
        assert math.isnan(with_nan)
        assert count == len(whole)
        for p, norm in zip(ORDERS, norms, strict=True):
            assert norm.total == pytest.approx(np.linalg.norm(whole, p), rel=1e-4)
            assert norm.by_name == pytest.approx(
                {k: np.linalg.norm(g, p) for k, g in gradients.items()}, rel=1e-4
            )


def test_grad_norm_takes_one_collective(group):
    def count():
        model = nbkit.wrap_fsdp(Net())
        loss_at(model, 0).backward()
        return count_collectives(lambda: training.grad_norm(model))[1]

    assert group.run(count) == [1, 1]


def test_grad_norm_edges():
    weight = nn.Parameter(torch.zeros(4))
    assert training.grad_norm([weight]) == (0, {})
    weight.grad = torch.full((4,), 2.0**100)
    assert training.grad_norm([weight]).total == 2.0**101
    sparse = nn.Embedding(3, 1, sparse=True)
    sparse(torch.tensor([1, 1])).sum().backward()
    assert training.grad_norm(sparse).total == 2
    for p in (0, -1, math.nan):
        with pytest.raises(ValueError, match=f"p={p}"):
            training.grad_norm([weight], p)


def test_accuracy_agrees_with_scikit_learn():
    torch.manual_seed(0)
    logits, targets = torch.randn(200, 5), torch.randint(5, (200,))
    expected = [100 * top_k_accuracy_score(targets, logits, k=k) for k in (1, 3)]
    found = training.accuracy(logits.view(10, 20, 5), targets.view(10, 20), (1, 3, 9))
    assert [value.item() for value in found] == pytest.approx([*expected, 100])


def test_accuracy_edges():
    logits = torch.tensor([[math.nan, 0], [1, math.nan], [0, 0], [0, 0]])
    assert training.accuracy(logits, torch.tensor([0, 0, 0, 1]), (1, 5)) == [25, 50]
    with pytest.raises(ValueError, match=r"shape \(4,\), not \(1,\)"):
        training.accuracy(logits, torch.tensor([0]))
    with pytest.raises(ValueError, match="Target -100"):
        training.accuracy(logits, torch.tensor([0, 0, 0, -100]))


def test_rename_keys():
    state = {"layer1.w": 1, "layer2.w": 2, "aux.w": 3}
    rules = [(re.compile(r"layer(\d)"), r"layers.\1"), (".w", ".weight"), ("aux", None)]
    assert training.rename_keys(state, rules) == {"layers.1.weight": 1, "layers.2.weight": 2}
    with pytest.raises(ValueError, match=r"'layer1\.w' and 'layer2\.w' would both become"):
        training.rename_keys(state, {"2": "1"})


@pytest.mark.parametrize(
    "names",
    [
        ["resnet50_9.ckpt", "resnet50_10.ckpt", "resnet50_123.ckpt"],
        ["best.pth", "checkpoint-7.pth", "checkpoint-10.pth"],
        ["vit_224.pt", "step-100.pt"],
        ["epoch=1-step=5.ckpt", "epoch=1-step=10.ckpt", "epoch=10-step=50.ckpt", "last.ckpt"],
        ["loss=0.91-epoch=2.ckpt", "loss=0.15-epoch=11.ckpt"],
    ],
)
def test_latest_checkpoint_counts_numerically(tmp_path, names):
    for name in reversed(names):
        torch.save({}, tmp_path / name)
    for name in reversed(names):
        assert training.latest_checkpoint(tmp_path) == str(tmp_path / name)
        (tmp_path / name).unlink()
    assert training.latest_checkpoint(tmp_path) is training.latest_checkpoint(tmp_path / "absent") is None


def test_latest_checkpoint_skips_partial_ones(tmp_path):
    for step in (1, 2, 3):
        nbkit.save_checkpoint(tmp_path / f"step-{step}", step=step)
    (tmp_path / "step-3" / "nbkit-checkpoint.json").unlink()
    next((tmp_path / "step-2").glob("*/*.distcp")).write_bytes(b"")
    for name in ("step-4.ckpt", "step-5.ckpt.tmp", "step-6.tmp.ckpt"):
        torch.save({}, tmp_path / name)
    (tmp_path / "step-4.ckpt").write_bytes((tmp_path / "step-4.ckpt").read_bytes()[:-30])
    (tmp_path / "last.ckpt").touch()
    (tmp_path / "log-9.txt").write_text("x")
    assert (
        training.latest_checkpoint(tmp_path)
        == training.latest_checkpoint(tmp_path / "step-1")
        == str(tmp_path / "step-1")
    )
