"""A resumed run equals an unbroken one: wrapped optimizers, open steps, schedules and resized buffers."""

import contextlib
import json
import os
import shutil
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import SGD, Adam, Optimizer, lr_scheduler

import nbkit
from nbkit import load_checkpoint, save_checkpoint
from nbkit.errors import CheckpointError
from nbkit.runtime import show_config
from nbkit.training import (
    CosineWarmup,
    full_state_dict,
    latest_checkpoint,
    load_weights,
    save_weights,
    set_lr,
)
from tests.training.models import loss_at, seeded_net, train

exactly = {"rtol": 0, "atol": 0}


def saved_keys(path):
    return list(json.loads(next(path.glob("*/index.json")).read_text()))


class Around(Optimizer):
    """As SAM: it shares its groups with the optimizer within."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = Adam(self.param_groups, 0.05)
        self.param_groups, self.steps = self.inner.param_groups, 0

    def step(self):
        self.steps += 1
        if self.steps % 3:
            self.inner.step()


class Lookahead:
    """It keys its state by parameter, and takes the groups of the optimizer within once, as LARC does."""

    def __init__(self, parameters):
        self.inner, self.slow = Adam(parameters, 0.05), {}
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(self.slow.setdefault(parameter, parameter.clone()).lerp_(parameter, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return {"slow": self.slow, "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.slow = state["slow"]
        self.inner.load_state_dict(state["inner"])


class Pair:
    """As Muon with AdamW: a state_dict of its own, and groups that belong to the two within."""

    def __init__(self, parameters):
        first, *others = parameters
        self.parts = [SGD([first], 0.05, momentum=0.9), Adam(others, 0.05)]
        self.param_groups = [group for part in self.parts for group in part.param_groups]

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, state):
        for part, own in zip(self.parts, state, strict=True):
            part.load_state_dict(own)


class PairOptimizer(Pair, Optimizer):
    pass


class Passing:
    """As schedule-free's wrapper: its state_dict is that of the optimizer within, without its own flag."""

    def __init__(self, parameters):
        self.inner, self.is_warm = Adam(parameters, 0.05), False
        self.param_groups = self.inner.param_groups

    def step(self):
        if self.is_warm:
            self.inner.step()
        self.is_warm = True

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class PassingOptimizer(Passing, Optimizer):
    pass


def with_a_wrapper(kind, path, resume, sharded=True):
    model = nbkit.wrap_fsdp(seeded_net(resume)) if sharded else seeded_net(resume)
    optimizer = kind(model.parameters())
    if resume:
        load_checkpoint(path, model=model, optimizer=optimizer, restore_rng=False)
    else:
        train(model, 2, optimizer)
        save_checkpoint(path, model=model, optimizer=optimizer)
    for group in optimizer.param_groups:
        group["lr"] = 0.01
    return train(model, 3, optimizer, 2)


@pytest.mark.parametrize("kind", [Around, Lookahead, Pair, PairOptimizer, Passing, PassingOptimizer])
def test_a_wrapper_resumes_with_the_state_within_it_and_still_sets_the_rate(group, tmp_path, kind):
    unbroken = group.run(with_a_wrapper, kind, tmp_path, 0)
    assert group.run(with_a_wrapper, kind, tmp_path, 1) == unbroken
    assert with_a_wrapper(kind, tmp_path, 1, False) == pytest.approx(unbroken[0], abs=1e-5)
    assert sum(key.endswith("exp_avg") for key in saved_keys(tmp_path)) <= len([*seeded_net().parameters()])


def spread(kind, seed):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    model = seeded_net(seed)
    if kind.startswith("FSDP1"):
        return FullyShardedDataParallel(model, device_id=nbkit.get_device(), use_orig_params="orig" in kind)
    wrappers = {
        "plain": lambda same: same,
        "DDP": nn.parallel.DistributedDataParallel,
        "wrap_fsdp": nbkit.wrap_fsdp,
        "replicas": lambda model: nbkit.wrap_fsdp(model, strategy="ddp"),
        "fully_shard": fully_shard,
    }
    return wrappers[kind](model)


def accumulated(path, kind, sync, resume):
    """Two steps of three batches each, with a checkpoint before the last batch."""
    model = spread(kind, resume)
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    if resume:
        loss_at(model, 9).backward() if resume > 1 else None
        load_checkpoint(path, model=model, optimizer=optimizer, restore_rng=False)
    for item in range(5 if resume else 0, 6):
        syncs = sync or item % 3 == 2
        if kind == "replicas":
            model.set_requires_all_reduce(syncs)
        elif hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(syncs)
        with model.no_sync() if hasattr(model, "no_sync") and not syncs else contextlib.nullcontext():
            loss_at(model, item).backward()
        if item % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=not sync)
        if item == 4:
            save_checkpoint(path, model=model, optimizer=optimizer)
    return full_state_dict(model)


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("kind", ["DDP", "wrap_fsdp", "fully_shard", "replicas", "FSDP1", "FSDP1 orig"])
def test_a_checkpoint_in_mid_accumulation_resumes_bit_for_bit(group, tmp_path, kind, sync):
    unbroken = group.run(accumulated, tmp_path, kind, sync, 0)[0]
    for resume in 1, 2:
        resumed = group.run(accumulated, tmp_path, kind, sync, resume)[0]
        torch.testing.assert_close(resumed, unbroken, **exactly)
    torch.testing.assert_close(unbroken, accumulated(tmp_path / "alone", "plain", True, 0))
    if kind.startswith("FSDP1") or (kind, sync) == ("replicas", False):
        with pytest.warns(UserWarning, match="the next step lacks those batches"):
            accumulated(tmp_path, "plain", True, 1)
    else:
        torch.testing.assert_close(accumulated(tmp_path, "plain", True, 1), unbroken)
        other = "wrap_fsdp" if kind == "DDP" else "DDP"
        torch.testing.assert_close(group.run(accumulated, tmp_path, other, sync, 1)[0], unbroken)


def stored_gradients(path, kind):
    model = spread(kind, 0)
    optimizer, stored = SGD(model.parameters(), 0.1), []
    latest_checkpoint(path)
    for action in (
        lambda: train(model, 1, optimizer),
        lambda: loss_at(model, 1).backward(),
        lambda: optimizer.zero_grad(set_to_none=False),
    ):
        action()
        save_checkpoint(path, model=model, optimizer=optimizer)
        stored.append(any("gradients" in key for key in saved_keys(path)))
    return stored


def test_gradients_are_stored_only_while_a_step_is_open(group, tmp_path):
    assert stored_gradients(tmp_path, "plain") == [False, True, False]
    assert group.run(stored_gradients, tmp_path, "wrap_fsdp") == [[False, True, False]] * 2


def test_a_load_drops_the_gradients_of_the_abandoned_step_and_keeps_sparse_ones(tmp_path):
    model = nn.Embedding(4, 2, sparse=True)
    state = {"model": model, "optimizer": SGD(model.parameters(), 0.1)}
    save_checkpoint(tmp_path / "before", **state)
    model(torch.tensor([1, 1, 2])).sum().backward()
    save_checkpoint(tmp_path / "open", **state)
    load_checkpoint(tmp_path / "before", **state)
    assert model.weight.grad is None
    load_checkpoint(tmp_path / "open", **state)
    model(torch.tensor([3])).sum().backward()
    assert model.weight.grad.to_dense()[:, 0].tolist() == [0, 2, 1, 1]


class MasterWeights(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("count", torch.tensor(1001)).add_(1)
            parameter.copy_(state.setdefault("master", parameter.float()).sub_(1e-4))


def test_optimizer_state_keeps_its_dtype_unless_the_weights_have_another(tmp_path):
    model, other = (nn.Linear(2, 2, dtype=torch.bfloat16) for _ in range(2))
    first, second = MasterWeights(model.parameters()), MasterWeights(other.parameters())
    first.step()
    save_checkpoint(tmp_path, model=model, optimizer=first)
    load_checkpoint(tmp_path, model=other, optimizer=second)
    torch.testing.assert_close(second.state[other.weight], first.state[model.weight], **exactly)
    load_checkpoint(tmp_path, model=other.double(), optimizer=second)
    assert second.state[other.weight]["master"].dtype == torch.float64


def test_a_group_that_the_run_added_is_asked_for(tmp_path):
    optimizer, fresh = (SGD([torch.ones(1)]) for _ in range(2))
    optimizer.add_param_group({"params": [torch.ones(2)], "lr": 0.5})
    save_checkpoint(tmp_path, optimizer=optimizer)
    with pytest.raises(CheckpointError, match="add_param_group, do the same before loading"):
        load_checkpoint(tmp_path, optimizer=fresh)
    fresh.add_param_group({"params": [torch.ones(2)]})
    load_checkpoint(tmp_path, optimizer=fresh)
    assert fresh.param_groups[1]["lr"] == 0.5


def quantization_aware():
    from torch.ao import quantization

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3))
    with warnings.catch_warnings(action="ignore"):
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        return quantization.prepare_qat(model)


def test_buffers_take_another_shape_only_if_their_module_resizes_them(tmp_path):
    model = quantization_aware()
    model(torch.randn(4, 3))
    model.register_buffer("fixed", torch.ones(2))
    save_checkpoint(tmp_path, model=model)
    for load in lambda m: load_checkpoint(tmp_path, model=m), lambda m: load_weights(m, model.state_dict()):
        fresh = quantization_aware()
        fresh.register_buffer("fixed", torch.zeros(3))
        before = full_state_dict(fresh)
        with pytest.raises(CheckpointError, match="shape"):
            load(fresh)
        torch.testing.assert_close(full_state_dict(fresh), before, **exactly)
        fresh.fixed = torch.zeros(2)
        load(fresh)
        torch.testing.assert_close(fresh.state_dict(), model.state_dict(), **exactly)


def test_a_lazy_model_takes_its_shapes_from_the_checkpoint(tmp_path):
    model, lazy = (nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()) for _ in range(2))
    first, second, x = Adam(model.parameters()), Adam(lazy.parameters()), torch.randn(4, 3)
    model(x)[0, 0].backward()
    first.step()
    save_checkpoint(tmp_path, model=model, optimizer=first)
    load_checkpoint(tmp_path, model=lazy, optimizer=second)
    assert torch.equal(lazy(x), model(x))
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], **exactly)


class Triangle(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, length, calls=0):
        self.length, self.calls = length, calls
        super().__init__(optimizer)

    def step(self):
        self.calls += 1
        super().step()

    def get_lr(self):
        return [base * (1 - self.calls / (self.length + 1)) for base in self.base_lrs]


class Delegating(lr_scheduler.LRScheduler):
    """It holds a function and another scheduler, as warm-up wrappers do."""

    def __init__(self, optimizer):
        self.after, self.shape = lr_scheduler.LinearLR(optimizer, 1, 0.5, 30), lambda rate: rate
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch:
            self.after.step()
        return list(map(self.shape, self.after.get_last_lr()))


class Derived(lr_scheduler.LRScheduler):
    """It keeps its length under other names, and has state that no method assigns."""

    def __init__(self, optimizer, length):
        self._decay, self.table, self.counts = length - 2, np.linspace(1, 0.5, length + 1), [length * 0]
        super().__init__(optimizer)

    def step(self):
        self.counts[0] += 1
        super().step()

    def get_lr(self):
        factor = self.table[self.last_epoch] * (1 - self.counts[0] / (self._decay + 9))
        return [base * float(factor) for base in self.base_lrs]


class Falling:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return 1 - step / self.length


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, _):
        self.calls += 1
        return 1 / self.calls


SCHEDULES = {
    "derived": Derived,
    "callable": lambda o, n: lr_scheduler.LambdaLR(o, Falling(n)),
    "counting": lambda o, _: lr_scheduler.LambdaLR(o, Counting()),
    "cyclic": lambda o, n: lr_scheduler.CyclicLR(o, 0.01, 0.1, n // 2),
    "warm restarts": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingWarmRestarts(o, n // 4)], [n // 2]
    ),
    "nbkit": lambda o, n: CosineWarmup(o, 2, n, min_lr=n / 1e4),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "restarts": lambda o, n: lr_scheduler.CosineAnnealingWarmRestarts(o, n // 2),
    "linear": lambda o, n: lr_scheduler.LinearLR(o, 1, 0, n),
    "steps": lambda o, n: lr_scheduler.MultiStepLR(o, [n // 2]),
    "one cycle": lambda o, n: lr_scheduler.OneCycleLR(o, 0.1, n + 1),
    "lambda": lambda o, n: lr_scheduler.LambdaLR(o, lambda step: 1 - step / n),
    "own": Triangle,
    "delegating": lambda o, _: Delegating(o),
    "sequence": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=n // 4), lr_scheduler.CosineAnnealingLR(o, n)], [n // 4]
    ),
    "chain": lambda o, n: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(o, 0.9), lr_scheduler.PolynomialLR(o, n)]
    ),
}


def scheduled(kind, length):
    optimizer = SGD([torch.zeros(1)], 0.1)
    return {"optimizer": optimizer, "schedule": SCHEDULES[kind](optimizer, length)}


def rates(steps, optimizer, schedule):
    seen = []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return seen


@pytest.mark.filterwarnings("ignore:schedule goes on from the saved position")
@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_longer_schedule_goes_on_from_the_saved_position(tmp_path, kind):
    rates(8, **(short := scheduled(kind, 8)))
    save_checkpoint(tmp_path, **short)
    load_checkpoint(tmp_path, **(longer := scheduled(kind, 24)))
    assert rates(12, **longer) == pytest.approx(rates(20, **scheduled(kind, 24))[8:])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SCHEDULES)
def test_the_same_schedule_resumes_exactly_after_set_lr_and_without_its_optimizer(tmp_path, kind):
    rates(7, **(run := scheduled(kind, 12)))
    save_checkpoint(tmp_path / "plain", **run)
    load_checkpoint(tmp_path / "plain", schedule=(alone := scheduled(kind, 12))["schedule"])
    assert alone["optimizer"].param_groups[0]["lr"] == run["optimizer"].param_groups[0]["lr"]
    set_lr(run["optimizer"], 0.003)
    save_checkpoint(tmp_path / "steered", **run)
    load_checkpoint(tmp_path / "steered", **(resumed := scheduled(kind, 12)))
    assert rates(4, **resumed) == rates(4, **run)


class OutsideScheduler:
    """As timm's: it is no LRScheduler, it is told the step, and its state is its attributes."""

    def __init__(self, optimizer, length):
        self.optimizer, self.t_initial, self.drops, self.epoch = optimizer, length, [length // 2], 0

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = (1 - epoch / self.t_initial) / (1 + (epoch >= self.drops[0]))

    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_scheduler_that_is_not_torchs_keeps_its_arguments(tmp_path):
    short, longer = (OutsideScheduler(SGD([torch.zeros(1)], 0.1), length) for length in (8, 40))
    short.epoch = 8
    save_checkpoint(tmp_path, schedule=short)
    with pytest.warns(UserWarning, match=r"t_initial=40 \(saved 8\).*from the schedule's next step"):
        load_checkpoint(tmp_path, schedule=longer)
    longer.step(10)
    assert (longer.optimizer.param_groups[0]["lr"], longer.epoch) == (0.75, 8)


class OwnPeaks(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self):
        return [peak * 0.5**self.last_epoch for peak in self.peaks]


def test_a_schedule_that_is_made_after_its_optimizer_was_loaded_gets_the_saved_peak(tmp_path):
    first, second = SGD([torch.zeros(1)], 0.1), SGD([torch.zeros(1)], 0.1)
    rates(3, first, schedule := OwnPeaks(first))
    save_checkpoint(tmp_path, optimizer=first, schedule=schedule)
    load_checkpoint(tmp_path, optimizer=second)
    load_checkpoint(tmp_path, schedule=(later := OwnPeaks(second)))
    assert rates(3, second, later) == rates(3, first, schedule)


def test_a_load_names_the_arguments_that_differ(tmp_path):
    save_checkpoint(tmp_path, **scheduled("cosine", 8))
    with pytest.warns(UserWarning, match=r"its own T_max=24 \(saved 8\)"):
        load_checkpoint(tmp_path, **scheduled("cosine", 24))


def test_an_entry_of_a_config_that_cannot_be_resolved_keeps_its_text(tmp_path):
    given = {"lr": 0.1, "more": [{"out": "${hydra:run.dir}", "lr": "${lr}"}, "???"], "loop": "${loop}"}
    config = OmegaConf.create(given)
    given["more"][0]["lr"] = 0.1
    save_checkpoint(tmp_path, config=config)
    assert load_checkpoint(tmp_path)["config"] == given
    assert "${hydra:run.dir}" in str(show_config(config))


def test_the_latest_is_the_last_saved_also_in_a_copy_and_by_a_slow_clock(tmp_path):
    run = tmp_path / "run"
    for step in 600, 700, 100:
        save_checkpoint(run / f"step-{step}", step=step, keep=3)
    with mock.patch("time.time", return_value=time.time() - 3600):
        save_checkpoint(run / "step-200", step=200, keep=3)
    for name in "best", "vit_224":
        save_checkpoint(run / name, step=0)
    torch.save({}, run / "step-900.pt")
    shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copyfile)
    for folder in run, tmp_path / "copy":
        assert latest_checkpoint(folder) == str(folder / "step-200")
        save_checkpoint(folder / "step-300", step=300, keep=2)
        assert sorted(path.name for path in folder.glob("step-?00")) == ["step-200", "step-300"]


def test_the_fixture_with_a_wrapped_optimizer_and_an_open_step_always_loads():
    """Two DDP ranks saved it after one step from a weight of 0, with gradients of 1 and 2 under no_sync."""
    model = nn.Linear(1, 1, bias=False)
    optimizer = Around(model.parameters())
    with pytest.warns(match="world size 2"):
        load_checkpoint(Path(__file__).with_name("checkpoint_v1_open_step"), model=model, optimizer=optimizer)
    assert (model.weight.item(), model.weight.grad.item(), optimizer.steps) == (pytest.approx(-0.05), 1.5, 1)
    assert optimizer.inner.state[model.weight]["exp_avg"].item() == pytest.approx(0.1)


@pytest.mark.parametrize("key", ["weight", "running_var"])
def test_a_value_that_the_models_dtype_cannot_hold_is_refused(tmp_path, key):
    wide, narrow = nn.BatchNorm1d(2), nn.BatchNorm1d(2).half()
    for each in wide, narrow:
        each.register_buffer("mask", torch.zeros(2, dtype=each.weight.dtype))
    wide.mask[0], wide.mask[1], wide.bias.data[0] = -1e9, -torch.inf, 65510
    load_weights(narrow, wide.state_dict())
    assert narrow.mask.isinf().all()
    getattr(wide, key).data[1] = 1e5
    save_checkpoint(tmp_path, model=wide)
    with pytest.raises(CheckpointError, match=f"{key} has the value 100000"):
        load_weights(narrow, wide.state_dict())
    with pytest.raises(CheckpointError, match=f"{key} has the value 100000"):
        load_checkpoint(tmp_path, model=narrow)
    assert getattr(narrow, key).tolist() == [1, 1]
    load_weights(narrow.bfloat16(), wide.state_dict())


def too_large_on_the_last_rank():
    model, source = nbkit.wrap_fsdp(nn.Linear(2, 4).half()), nn.Linear(2, 4).state_dict()
    source["weight"][-1] = 1e5
    with pytest.raises(CheckpointError, match="weight has the value 100000"):
        load_weights(model, source)


def test_all_ranks_refuse_a_value_that_is_too_large_in_one_shard(group):
    group.run(too_large_on_the_last_rank)


def test_older_weights_that_are_written_again_count_even_if_one_number_changed(tmp_path):
    model, other, file = nn.Linear(300, 300), nn.Linear(300, 300), tmp_path / "first/model.safetensors"
    save_weights(model, file)
    os.utime(file, (1, 1))
    save_weights(other, file.with_name("mine.pt"))
    copied = shutil.copytree(file.parent, tmp_path / "copy", copy_function=shutil.copyfile)
    os.utime(copied / "mine.pt", (2, 2))
    load_weights(back := nn.Linear(300, 300), copied)
    assert torch.equal(back.weight, other.weight)
    model.weight.data[20, 0] = 5
    save_weights(model, tmp_path / file.name)
    shutil.copyfile(tmp_path / file.name, file)
    load_weights(back, file.parent)
    assert torch.equal(back.weight, model.weight)


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("clears_first", [False, True])
def test_an_unused_parameter_resumes_with_zeros_or_none_as_the_loop_leaves_it(
    tmp_path, to_none, clears_first
):
    def run(resume):
        torch.manual_seed(0)
        model = nn.ModuleList(nn.Linear(2, 1) for _ in range(2))
        state = {"model": model, "optimizer": Adam(model.parameters(), 0.1)}
        first = load_checkpoint(tmp_path, **state)["step"] if resume else 0
        latest_checkpoint(tmp_path)
        for step in range(first, 6):
            if clears_first:
                state["optimizer"].zero_grad(to_none)
            model[1 - step % 2](torch.ones(2)).square().sum().backward()
            state["optimizer"].step()
            if step == 2:
                save_checkpoint(tmp_path, step=3, **state)
            if not clears_first:
                state["optimizer"].zero_grad(to_none)
        return model.state_dict()

    torch.testing.assert_close(run(resume=False), run(resume=True), **exactly)
