"""Ranks that take different ways through a model."""

import random
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbkit
from nbkit.distributed import unanimity
from nbkit.errors import RankError
from nbkit.training import full_state_dict
from tests.distributed.test_collectives import count_collectives
from tests.training.fsdp.reference import assert_trains_as_one_process, batch, fit, seeded


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.spare = nn.Linear(6, width), nn.Linear(width, 6), nn.Linear(6, 6)

    def forward(self, x, spare=False):
        return x + self.down(self.up(self.spare(x) if spare else x).tanh())


class Routed(nn.Module):
    """Runs the blocks of a route, in any order and as often as it says, and then one head."""

    def __init__(self, widths=(5, 5, 5, 9), reentrant=None):
        super().__init__()
        self.blocks = nn.ModuleList(map(Expert, widths))
        self.heads = nn.ModuleList([nn.Linear(6, 2), nn.Linear(6, 2), nn.Linear(6, 7)])
        self.stem, self.reentrant = nn.Linear(6, 6), reentrant

    def forward(self, x, route, head=0, spare=False):
        x = self.stem(x)
        for block in (self.blocks[index] for index in route):
            if self.reentrant is None:
                x = block(x, spare)
            else:
                x = checkpoint(block, x, spare, use_reentrant=self.reentrant)
        return self.heads[head](x)


def wandering(model, rank, step):
    """Spells in which all ranks repeat one route, so that it becomes the plan, and then each goes its way."""
    if step % 8 < 5 and step < 16:
        return model(batch(rank, step), [0, 1, 2, 3], spare=True).square().mean() / 4
    draw = random.Random(100 * step + rank)
    route = draw.choices(range(4), k=draw.randrange(5))
    return model(batch(rank, step), route, draw.randrange(3), draw.random() < 0.3).square().mean() / 4


@pytest.mark.parametrize(
    "options",
    [{}, {"strategy": "grad_op"}, {"strategy": "ddp"}, {"activation_checkpointing": True}],
    ids=str,
)
def test_any_routes(group, options):
    assert_trains_as_one_process(group, Routed, wandering, steps=18, **options)


@pytest.mark.parametrize("reentrant", [True, False])
def test_any_routes_under_torchs_checkpoint(group, reentrant):
    assert_trains_as_one_process(group, partial(Routed, reentrant=reentrant), wandering, steps=8)


def test_any_routes_over_replicas_and_shards(group4):
    assert_trains_as_one_process(group4, Routed, wandering, steps=8, strategy="hybrid", shard_size=2)


def test_any_routes_in_bf16(group):
    assert_trains_as_one_process(group, Routed, wandering, steps=8, precision="bf16", atol=5e-3)


def own_expert(model, rank, step):
    return model(batch(rank, step), [rank], rank).square().mean()


def without_gradients(leaves_a_plan):
    model = nbkit.wrap_fsdp(seeded(Routed))
    fit(model, wandering, [nbkit.get_rank()], range(4 * leaves_a_plan))
    fit(model, own_expert, [nbkit.get_rank()], range(1))
    return {name.rpartition(".")[0] for name, weight in model.named_parameters() if weight.grad is None}


@pytest.mark.parametrize("leaves_a_plan", [False, True])
def test_what_no_rank_used_has_no_gradient(group, leaves_a_plan):
    unused = {"blocks.0.spare", "blocks.1.spare", "heads.2"}
    unused |= {f"blocks.{index}.{name}" for index in (2, 3) for name in ("up", "down", "spare")}
    assert group.run(without_gradients, leaves_a_plan) == [unused] * 2


def accumulating(switch, model, loss, ranks, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.1)
    for step in steps:
        if hasattr(model, switch):
            getattr(model, switch)(step % 3 == 2)
        (sum(loss(model, rank, step + 16) for rank in ranks) / len(ranks)).backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    ("switch", "options"),
    [
        ("none", {}),
        ("set_requires_gradient_sync", {}),
        ("set_requires_gradient_sync", {"precision": "bf16", "atol": 5e-3}),
        ("set_requires_all_reduce", {"strategy": "ddp"}),
    ],
    ids=str,
)
def test_accumulated_gradients(group, switch, options):
    train = partial(accumulating, switch)
    assert_trains_as_one_process(group, Routed, wandering, steps=9, train=train, **options)


def collectives_in_each_step():
    from torch.distributed.fsdp import fully_shard

    ours, theirs = nbkit.wrap_fsdp(Routed()), Routed()
    for module in (*theirs.blocks, theirs):
        fully_shard(module, mesh=ours.stem.weight.device_mesh)
    with mock.patch.object(unanimity, "board", None):  # so that every vote is a collective
        return [
            [count_collectives(partial(fit, model, wandering, [0], [0]))[1] for _ in range(4)][2:]
            for model in (ours, theirs)
        ]


def test_a_model_that_repeats_itself_votes_once_in_each_direction(group):
    ours, theirs = group.run(collectives_in_each_step)[0]
    assert ours == [count + 2 for count in theirs]


def replica_alone():
    model = nbkit.wrap_fsdp(seeded(Routed), strategy="ddp")
    if nbkit.get_rank() == 0:
        with torch.no_grad():
            torch.testing.assert_close(model(batch(0), [1]), seeded(Routed)(batch(0), [1]))
    fit(model, own_expert, [nbkit.get_rank()], range(2))
    return full_state_dict(model)


def test_a_replica_can_evaluate_alone(group):
    fit(model := seeded(Routed), own_expert, [0, 1], range(2))
    torch.testing.assert_close(group.run(replica_alone)[1], dict(model.state_dict()))


def test_calling_the_model_unequally_often_is_an_error_that_says_so(group):
    def unequal():
        model = nbkit.wrap_fsdp(Routed())
        sum(own_expert(model, 0, 0) for _ in range(1 + nbkit.get_rank())).backward()

    with pytest.raises(RankError, match="must call the model, and backward, equally often"):
        group.run(unequal)


def after_a_caught_error(model, rank, step):
    with suppress(IndexError):
        model(batch(rank), [0, 1, 99])
    return wandering(model, rank, step)


def test_an_error_that_all_ranks_catch_leaves_no_trace(group):
    assert_trains_as_one_process(group, Routed, after_a_caught_error, steps=7)


def fail(model, where):
    def typo(*_):
        if dist.get_rank() == 1:
            raise KeyboardInterrupt if where == "interrupt" else KeyError("typo")

    layer = model.blocks[1].up
    with (
        layer.register_full_backward_hook(typo) if where == "backward" else layer.register_forward_hook(typo)
    ):
        wandering(model, dist.get_rank(), 0).backward()


@pytest.mark.parametrize("strategy", ["full", "ddp"])
@pytest.mark.parametrize("where", ["forward", "backward", "interrupt"])
def test_training_goes_on_after_a_fault(group, where, strategy):
    group.push(wandering=wandering, fit=fit, fail=fail, start=seeded(Routed))
    group.execute(
        f"import nbkit; model = nbkit.wrap_fsdp(start, strategy={strategy!r})\n"
        "optimizer = fit(model, wandering, [rank], range(4))"
    )
    with pytest.raises((RankError, KeyboardInterrupt)):
        group.execute(f"fail(model, {where!r})")
    group.execute("fit(model, wandering, [rank], range(4, 8), optimizer)")
    fit(model := seeded(Routed), wandering, [0, 1], range(8))
    torch.testing.assert_close(group.pull("model", rank=0).state_dict(), model.state_dict())
    group.execute("del model, optimizer, start")
