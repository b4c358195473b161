"""What goes another way outside Linux. `make portable` runs this, and more, with Linux's facilities off."""

import os
import shutil
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from nbkit.errors import RankDiedError, RankError
from tests.conftest import IS_LINUX
from tests.group import training
from tests.kernel import Kernel
from tests.test_readme import ROOT, assert_the_example_recovers, example_cells


@pytest.mark.skipif(IS_LINUX, reason="test_readme.py runs it on Linux")
def test_the_readmes_example_runs_and_rewinds(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with Kernel(tmp_path) as kernel:
        cells = [kernel.run(code) for code in example_cells()]
        assert "training state is back at step" in cells[2].text
        assert_the_example_recovers(kernel)


def threads_left_waiting():
    return sum(thread.name == "nbkit-wait" for thread in threading.enumerate())


@pytest.mark.usefixtures("long_grace")
def test_a_rank_is_released_although_gloo_stays_blocked(victim):
    before = victim.run(threads_left_waiting)
    with pytest.raises(RankError, match="The group was repaired"):
        victim.execute("import torch; assert rank == 0; torch.distributed.all_reduce(torch.ones(1))")
    assert victim.run(threads_left_waiting) == [before[0] + (not IS_LINUX), before[1]]


def wait_in(way):
    assert dist.get_rank() == 0
    if way == "a monitored barrier":
        dist.monitored_barrier()
    elif way == "a future":
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    elif way == "a functional collective":
        with torch.inference_mode():
            dist._functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item()
    else:
        training.step(1)


def add_a_hook():
    training.run.model.register_comm_hook(None, allreduce_hook)


@pytest.mark.parametrize(
    "way", ["a monitored barrier", "a future", "a functional collective", "a hook of DDP"]
)
def test_each_way_of_waiting_is_released(victim, way):
    victim.run(training.set_up, "ddp")
    victim.run(add_a_hook)
    for number in range(2):
        victim.run(training.step, number)
    with pytest.raises(RankError, match="The group was repaired") as caught:
        victim.run(wait_in, way)
    assert caught.value.ranks == (1,)
    victim.run(training.step, 2)
    torch.testing.assert_close(victim.pull("model", rank=0).state_dict(), training.reference(3))


def begin_a_collective_and_fail():
    assert dist.get_rank() == 0
    sys.modules["__main__"].work = dist.all_reduce(torch.ones(1), async_op=True)


@pytest.mark.usefixtures("long_grace")
def test_a_collective_from_before_a_repair_raises_when_it_is_waited_for(victim):
    with pytest.raises(RankError, match="The group was repaired"):
        victim.run(begin_a_collective_and_fail)
    with pytest.raises(RankError, match="RuntimeError"):
        victim.execute("work.wait()", ranks=0)


def overlap():
    """It ends only if the collective returns before the peer has joined it."""
    total, note = torch.ones(1), torch.zeros(1)
    if dist.get_rank() == 1:
        dist.recv(note, 0)
    work = dist.all_reduce(total, async_op=True)
    if dist.get_rank() == 0:
        dist.send(note, 1)
    work.wait()
    return total.item()


def test_asynchronous_collectives_stay_asynchronous(victim):
    assert victim.run(overlap) == [2, 2]


def test_a_rank_that_waits_for_a_dead_one_can_be_rescued(victim):
    victim.push(kept=7)
    with pytest.raises(RankDiedError):
        victim.run(lambda: os._exit(1) if dist.get_rank() else dist.barrier())
    assert victim.pull("kept", rank=0) == 7
