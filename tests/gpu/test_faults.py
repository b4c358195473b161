"""What a fault does to NCCL ranks: steps behind an aborted collective, new groups, and a lost device."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import nbkit
from nbkit._torch import c10d
from nbkit.errors import DeadlockError, RankError
from nbkit.group.controller import machine
from tests.gpu.conftest import two_ranks
from tests.kernel import LONG_S
from tests.training.models import seeded_net

pytestmark = pytest.mark.gpu
run = SimpleNamespace()


def reduce_and_step(failing_rank=None):
    run.weight = torch.zeros(1, device="cuda")
    run.weight.grad = torch.ones_like(run.weight)
    optimizer = torch.optim.SGD([run.weight], lr=1)
    dist.barrier()
    assert dist.get_rank() != failing_rank
    dist.all_reduce(run.weight.grad)
    optimizer.step()
    torch.cuda.synchronize()


def weight():
    return run.weight.item()


def test_a_step_waits_for_its_gradients(pair):
    pair.run(reduce_and_step)
    assert pair.run(weight) == [-2, -2]


def test_a_step_behind_an_aborted_collective_is_not_taken(pair):
    with pytest.raises(RankError, match="rank 1 raised AssertionError") as caught:
        pair.run(reduce_and_step, failing_rank=1)
    assert pair.run(weight) == [0, 0]
    assert caught.value.ranks == (1,)
    assert "optimizer step" not in str(caught.value)


def step_on_regardless():
    with contextlib.suppress(KeyboardInterrupt):
        reduce_and_step(failing_rank=1)
    torch.optim.SGD([run.weight], lr=1).step()


def test_nor_is_one_after_a_swallowed_interrupt(pair):
    with pytest.raises(RankError, match="rank 1 raised AssertionError"):
        pair.run(step_on_regardless)
    assert pair.run(weight) == [0, 0]


def fail_in_a_batch():
    with dist.distributed_c10d._coalescing_manager():
        dist.all_reduce(torch.ones(1, device="cuda"))
        raise KeyError("typo")


def test_an_error_in_a_batch_of_collectives_does_not_swallow_later_ones(pair):
    with pytest.raises(RankError, match="typo"):
        pair.run(fail_in_a_batch)
    pair.run(reduce_and_step)
    assert pair.run(weight) == [-2, -2]


def step_without_reducing_and_fail():
    if dist.get_rank() == 1:
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # which lets rank 0 pass the vote
    reduce_and_step(failing_rank=1)


def test_running_ahead_reports_a_step_only_if_it_was_spoiled(monkeypatch):
    monkeypatch.setattr(machine, "GRACE_S", LONG_S)  # so that rank 0 comes to its step, however late
    with two_ranks("ahead", env={"NBKIT_RUN_AHEAD": 1}) as group:
        with pytest.raises(RankError, match="rank 1 raised AssertionError") as caught:
            group.run(reduce_and_step, failing_rank=1)
        assert "optimizer step" not in str(caught.value)
        assert group.run(weight) == [0, 0]
        with pytest.raises(RankError, match="On rank 0, an optimizer step was queued"):
            group.run(step_without_reducing_and_fail)
        spoiled, spared = group.run(weight)
        assert spoiled != 0 == spared


def make_groups():
    run.groups = [dist.new_group(), dist.new_group([1])]


def collectives_issued():
    return [c10d.operations_issued(each) for each in run.groups if isinstance(each, dist.ProcessGroup)]


def test_groups_connect_when_they_are_made_and_when_they_are_repaired(pair):
    pair.run(make_groups)
    assert pair.run(collectives_issued) == [[1], [1, 0]]
    with pytest.raises(DeadlockError, match="new_group"):
        pair.execute("import torch; torch.distributed.new_group()", ranks=0)
    assert pair.run(collectives_issued) == [[1], [1, 0]]


def call_the_model_unevenly(direction):
    model, tokens = nbkit.wrap_fsdp(seeded_net()), torch.tensor([1], device="cuda")
    loss = model(tokens).sum()
    if dist.get_rank() == 0:
        model(tokens) if direction == "forward" else loss.backward()
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    total.item()


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_ballot_on_the_host_that_meets_a_collective_on_the_device_is_a_deadlock(pair, direction):
    with pytest.raises(DeadlockError, match=r"rank 0 .* a sharded model.* rank 1 .*all_reduce"):
        pair.run(call_the_model_unevenly, direction)
    pair.run(reduce_and_step)


def assert_on_the_device():
    if dist.get_rank() == 1:
        torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].item()
    dist.barrier()


def test_a_lost_device_is_not_called_intact(pair):
    pair.push(kept=7)
    with pytest.raises(RankError, match="all that rank 1 held on the GPU is lost") as caught:
        pair.run(assert_on_the_device)
    assert "intact" not in str(caught.value)
    assert not pair.alive
    assert pair.pull("kept", rank=0) == 7


def test_a_device_side_assert_is_reported_as_lost_state():
    with nbkit.start(1, name="doomed") as group:
        with pytest.raises(RankError, match="all that rank 0 held on the GPU is lost"):
            group.execute(
                "import torch; torch.ones(2, device=device)[torch.tensor([5], device=device)].item()"
            )
        assert not group.alive
