"""Forwards that return anything, and losses that reach the weights by other ways."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributions import Independent, Normal

import nbkit
from tests.training.fsdp.reference import assert_trains_as_one_process, batch, seeded


@dataclass(frozen=True)
class Frozen:
    value: torch.Tensor


class Slotted:
    __slots__ = ("me", "value")

    def __init__(self, value):
        self.value, self.me = value, self


def in_a_module(value):
    holder = nn.Module()
    holder.value = value
    return holder


# How to pack a tensor, and how to get it back.
KINDS = {
    "distribution": (lambda x: Independent(Normal(x, 1.0), 1), lambda out: out.mean),
    "namespace": (lambda x: SimpleNamespace(inner=[{"x": x}]), lambda out: out.inner[0]["x"]),
    "dataclass": (Frozen, lambda out: out.value),
    "slots": (Slotted, lambda out: out.value),
    "closure": (lambda x: lambda: x, lambda out: out()),
    "set": (lambda x: {x}, lambda out: next(iter(out))),
    "module": (in_a_module, lambda out: out.value),
    "view written to": (lambda x: x.view(2, 2, 6), lambda out: out.add_(1).view(4, 6)),
}


class Packing(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.second, self.kind = nn.Linear(6, 6), nn.Linear(6, 6), kind

    def forward(self, x):
        return KINDS[self.kind][0](self.second(self.first(x).tanh()))


class Packed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.stem, self.kind = nn.Linear(6, 6), kind
        self.blocks = nn.ModuleList(Packing(kind) for _ in range(2))

    def forward(self, x):
        pack, unpack = KINDS[self.kind]
        x = self.stem(x)
        for block in self.blocks:
            x = unpack(block(x))
        return pack(x * 2)


def unpacked(model, rank, step):
    return KINDS[model.kind][1](model(batch(rank, step))).square().mean()


@pytest.mark.parametrize("kind", KINDS)
def test_the_root_and_its_blocks_may_return_anything(group, kind):
    assert_trains_as_one_process(group, partial(Packed, kind), unpacked)


@pytest.mark.parametrize("kind", ["distribution", "namespace", "dataclass"])
def test_results_keep_the_models_dtype_in_bf16(group, kind):
    def dtype():
        return unpacked(nbkit.wrap_fsdp(Packed(kind), precision="bf16"), 0, 0).dtype

    assert group.run(dtype)[0] == torch.float32


class Policy(nn.Module):
    """Its result holds a view of one weight, and another weight itself."""

    def __init__(self):
        super().__init__()
        self.mean, self.std, self.gain = (
            nn.Linear(6, 2),
            nn.Parameter(torch.ones(2)),
            nn.Parameter(torch.ones(2)),
        )

    def forward(self, x):
        return Normal(self.mean(x), self.std), self.gain


def surprise(model, rank, step):
    with torch.no_grad():
        earlier, gain = model(batch(rank, step))
    policy, again = model(batch(rank, step))
    return -(policy.log_prob(earlier.mean + earlier.stddev) * gain * again).mean()


def test_a_result_that_holds_weights_outlives_them(group):
    assert_trains_as_one_process(group, Policy, surprise)


class SideEffect(nn.Linear):
    def forward(self, x):
        self.loss = super().forward(x).square().mean()


def left_behind(model, rank, step):
    model(batch(rank, step))
    return model.loss


def test_a_loss_that_is_not_returned(group):
    assert_trains_as_one_process(group, partial(SideEffect, 6, 6), left_behind)


class WithALossOfItsOwn(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(6, 6), nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6))

    def forward(self, x):
        x = self.main(x).tanh()
        self.loss = self.side(x[None]).add_(1).square().mean()
        return x


def side_losses(model, rank, step):
    output = model(batch(rank, step))
    return model[1 + rank].loss + (output.square().mean() if step % 2 else 0)


def hooked_features(model, rank, step):
    features = []
    with model[1].main.register_forward_hook(lambda layer, args, output: features.append(output)):
        model(batch(rank, step))
    return features[0].square().mean()


@pytest.mark.parametrize(
    ("loss", "recompute"), [(side_losses, False), (side_losses, True), (hooked_features, False)]
)
def test_a_loss_that_leaves_a_block_by_the_side(group, loss, recompute):
    def make():
        return nn.Sequential(*(WithALossOfItsOwn() for _ in range(3)))

    assert_trains_as_one_process(group, make, loss, activation_checkpointing=recompute)


def critic():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))


def with_gradient_penalty(model, rank, step):
    x = batch(rank, step).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean() + model(-batch(rank, step)).mean()


def test_a_gradient_penalty(group):
    assert_trains_as_one_process(group, critic, with_gradient_penalty)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy, self.head = critic(), nn.Conv1d(4, 1, 1)

    def forward(self, x):
        (force,) = torch.autograd.grad(self.energy(x.requires_grad_()).sum(), x, create_graph=True)
        return self.head(force)


def test_a_forward_that_takes_gradients(group):
    assert_trains_as_one_process(group, Forces)


def test_inference_first_and_then_training(group):
    def after_inference(model, rank, step):
        with torch.inference_mode():
            model(batch(rank))
        return model(batch(rank, step)).square().mean()

    assert_trains_as_one_process(group, critic, after_inference)


def test_a_pass_without_a_graph_leaves_the_real_parameters(group):
    def frozen():
        model = nbkit.wrap_fsdp(seeded(Policy).requires_grad_(False))
        before = list(model.parameters())
        model(batch(0))
        return [now is then for now, then in zip(model.parameters(), before, strict=True)]

    assert group.run(frozen)[0] == [True] * 4
