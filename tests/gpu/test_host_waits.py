"""How often the host waits for the GPU, which drains its queue. The stand-in counts each time."""

import contextlib
import subprocess
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import nbkit
from nbkit.display import progress
from tests.gpu.conftest import TORCHRUN_PAIR
from tests.stand_in import host_waits

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]
STEPS = 12
SHARED = ["DDP", "fully_shard", "wrap_fsdp"]


@pytest.fixture
def cards(pair):
    with nbkit.watch_memory(pair, interval=0.02):
        yield pair


def spread(kind):
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 6)).to(nbkit.get_device())
    if kind == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    if kind == "fully_shard":
        for module in (model[0], model[2], model):
            fully_shard(module)
    return nbkit.wrap_fsdp(model, blocks=nn.Linear) if kind == "wrap_fsdp" else model


class Tally(Counter):
    @contextlib.contextmanager
    def under(self, name):
        before = host_waits()
        yield
        self[name] += host_waits() - before


def waits_in_training(kind, micro_batches=1, scaled=False):
    """Those of each phase, and of the rest of the loop, over STEPS steps after a warm-up."""
    model, tally, x = spread(kind), Tally(), torch.ones(4, 6, device=nbkit.get_device())
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(enabled=scaled)
    log = nbkit.MetricLogger()
    for step in log.log_every(range(-2, STEPS)):
        if step == 0:
            tally, before = Tally(), host_waits()
        for _ in range(micro_batches):
            with tally.under("forward"):
                loss = model(x).square().mean()
            with tally.under("backward"):
                scaler.scale(loss).backward()
        with tally.under("step"):
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log.update(loss=loss)
        if step == STEPS - 1:
            tally["rest"] = host_waits() - before - tally.total()
    return dict(+tally)


@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize("options", [{}, {"micro_batches": 8}, {"scaled": True}], ids=str)
def test_a_shared_model_waits_once_in_a_step(cards, kind, options):
    assert cards.run(waits_in_training, kind, **options) == [{"step": STEPS}] * 2


def test_a_model_that_no_ranks_share_never_waits(cards):
    assert cards.run(waits_in_training, "plain") == [{}] * 2


def waits_of_two_optimizers():
    model = spread("DDP")
    optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
    model(torch.ones(4, 6, device="cuda")).sum().backward()
    before = host_waits()
    for optimizer in optimizers:
        optimizer.step()
    return host_waits() - before


def test_optimizers_that_follow_the_same_collective_share_a_wait(cards):
    assert cards.run(waits_of_two_optimizers) == [1, 1]


def begin(communication, tensor):
    """Returns what ends it."""
    if communication == "a late wait":
        return dist.all_reduce(tensor, async_op=True).wait
    if communication == "a future":
        return dist.all_reduce(tensor, async_op=True).get_future().wait
    if communication == "a functional collective":
        return functional.all_reduce(tensor, "sum", dist.group.WORLD).wait
    return lambda: (dist.send if dist.get_rank() else dist.recv)(tensor, 1 - dist.get_rank())


def waits_after(communication):
    weight = torch.zeros(1, device="cuda")
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight])
    end = begin(communication, torch.ones_like(weight))
    optimizer.step()
    end()
    weight.grad.add_(1)
    before = host_waits()
    optimizer.step()
    return host_waits() - before


@pytest.mark.parametrize(
    "communication", ["a late wait", "a future", "a functional collective", "a transfer"]
)
def test_a_step_also_waits_after_what_nccl_does_not_count(cards, communication):
    assert cards.run(waits_after, communication) == [1, 1]


def waits_in_generating(kind):
    """From the model's very first pass on."""
    model, x = spread(kind), torch.ones(1, 6, device=nbkit.get_device())
    before = host_waits()
    with torch.no_grad():
        for _ in range(40):
            x = model(x)
    return host_waits() - before


@pytest.mark.parametrize("kind", SHARED)
def test_generating_never_waits(cards, kind):
    assert cards.run(waits_in_generating, kind) == [0, 0]


def test_under_torchrun_wrap_fsdp_never_waits():
    result = subprocess.run([*TORCHRUN_PAIR, "-m", __name__], capture_output=True, text=True)
    assert result.stdout.count("waits: {} 0") == 2, result.stdout + result.stderr


def write_to_the_bias(layer, _):
    layer.bias.data.add_(1)


def passes_until_a_write_is_reported():
    model, x = spread("wrap_fsdp"), torch.ones(1, 6, device="cuda")
    model[2].register_forward_pre_hook(write_to_the_bias)
    before = host_waits()
    for passes in range(1, 10):
        try:
            model(x)
        except RuntimeError as error:
            return passes, host_waits() - before, str(error).partition(" during")[0]


def test_a_write_to_the_weights_is_reported_a_pass_later_without_a_wait(cards):
    assert cards.run(passes_until_a_write_is_reported) == [(2, 0, "2.bias was written to")] * 2


if __name__ == "__main__":
    progress.LOG_INTERVAL_S = 600  # A script's line of progress reads the meters, which is a wait.
    nbkit.init_distributed()
    print(f"waits: {waits_in_training('wrap_fsdp', 8)} {waits_in_generating('wrap_fsdp')}", flush=True)
    dist.destroy_process_group()
