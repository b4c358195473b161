"""set_lr: the rest of a run equals that of an untouched one, times one factor."""

import pytest
import torch
from torch.optim import lr_scheduler as torchs
from torch.optim.swa_utils import SWALR

from nbkit.training import CosineWarmup, set_lr


def transformers(name, **options):
    def make(optimizer):
        from transformers import get_scheduler

        return get_scheduler(name, optimizer, 3, 30, options)

    return make


SCHEDULES = {
    "none": lambda o: None,
    "lambda": lambda o: torchs.LambdaLR(o, lambda step: 1 / (1 + step)),
    "step": lambda o: torchs.StepLR(o, 4, 0.5),
    "linear": lambda o: torchs.LinearLR(o, 0.1, 1, 12),
    "polynomial": lambda o: torchs.PolynomialLR(o, 30, 2),
    "cosine": lambda o: torchs.CosineAnnealingLR(o, 12, eta_min=0.001),
    "restarts": lambda o: torchs.CosineAnnealingWarmRestarts(o, 7, eta_min=0.001),
    "cyclic": lambda o: torchs.CyclicLR(o, [0.1, 0.01], [0.5, 0.05], 4),
    "one cycle": lambda o: torchs.OneCycleLR(o, [0.5, 0.05], 30),
    "plateau": lambda o: torchs.ReduceLROnPlateau(o, patience=7, min_lr=0.002),
    "sequential": lambda o: torchs.SequentialLR(
        o, [torchs.LinearLR(o, 0.1, 1, 8), torchs.CosineAnnealingLR(o, 20, 0.001)], [8]
    ),
    "chained": lambda o: torchs.ChainedScheduler(
        [torchs.ConstantLR(o, 0.5, 9), torchs.ExponentialLR(o, 0.9)]
    ),
    "swa": lambda o: SWALR(o, 0.02, 10),
    "nbkit": lambda o: CosineWarmup(o, 8, 16, min_lr=0.001, warmup_lr=0.0005),
    "transformers": transformers("cosine"),
    "transformers with a floor": transformers("polynomial", lr_end=0.0001),
}


def two_groups(wrap=float):
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": wrap(lr)} for lr in (0.1, 0.01)]
    return torch.optim.SGD(groups, momentum=0.9)


def rates(optimizer, scheduler, changes=None):
    used = []
    for step in range(25):
        if changes and step in changes:
            set_lr(optimizer, changes[step])
        used.append([float(group["lr"]) for group in optimizer.param_groups])
        if changes and step in changes and scheduler:
            assert list(map(float, scheduler.get_last_lr())) == used[-1]
        optimizer.step()
        if scheduler:
            scheduler.step(*[1.0] * isinstance(scheduler, torchs.ReduceLROnPlateau))
    return torch.tensor(used, dtype=torch.float64)


def run(name, changes=None, wrap=float):
    return rates(optimizer := two_groups(wrap), SCHEDULES[name](optimizer), changes)


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_schedule_goes_on_in_shape(name):
    plain, changed = run(name), run(name, {5: 0.003})
    assert changed[5, 0] == 0.003
    torch.testing.assert_close(changed[5:], plain[5:] * 0.003 / plain[5, 0], rtol=1e-9, atol=0)


@pytest.mark.parametrize("name", ["none", "lambda", "nbkit", "transformers"])
def test_a_rate_of_zero_holds_and_can_be_left(name):
    plain, changed = run(name), run(name, {5: 0, 7: 0, 10: 0.003})
    assert not changed[5:10].any()
    torch.testing.assert_close(changed[10:], plain[10:] * 0.003 / plain[10, 0], rtol=1e-9, atol=0)


def test_at_the_start_of_a_warm_up_the_rate_becomes_the_peak():
    plain, changed = run("transformers"), run("transformers", {0: 0.003})
    assert changed[0].tolist() == pytest.approx([0.003, 0.0003])
    torch.testing.assert_close(changed[1:], plain[1:] * 0.03, rtol=1e-9, atol=0)


def test_a_rate_that_is_a_tensor_stays_that_tensor():
    optimizer = two_groups(torch.tensor)
    tensor = optimizer.param_groups[0]["lr"]
    changed = rates(optimizer, SCHEDULES["lambda"](optimizer), {5: 0.003})
    assert optimizer.param_groups[0]["lr"] is tensor
    torch.testing.assert_close(changed, run("lambda", {5: 0.003}), rtol=1e-5, atol=0)


def rates_inside_accelerate():
    from accelerate import Accelerator

    optimizer = two_groups()
    wrapped = Accelerator(cpu=True).prepare(optimizer, SCHEDULES["lambda"](optimizer))
    return rates(*wrapped, {5: 0.003})


def test_inside_accelerates_wrappers():
    from accelerate.state import AcceleratorState

    try:
        torch.testing.assert_close(rates_inside_accelerate(), run("lambda", {5: 0.003}))
    finally:
        AcceleratorState._reset_state(True)


@pytest.mark.parametrize("lr", [-1, float("nan"), float("inf"), "1e-3"])
def test_a_bad_rate_changes_nothing(lr):
    with pytest.raises(ValueError, match="lr="):
        set_lr(optimizer := two_groups(), lr)
    assert optimizer.param_groups[0]["lr"] == 0.1
