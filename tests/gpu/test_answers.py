"""The profiler, the census and the watch on a card. ``doctor --full`` has them on NCCL ranks."""

import math

import pytest
import torch
from torch import nn

import nbkit
from nbkit.doctor import monitors, training
from nbkit.errors import RankError
from nbkit.monitor import memory_holders, profile, watch_layers

pytestmark = pytest.mark.gpu


@pytest.mark.real_gpu("CUPTI")
def test_kernels_are_timed_on_the_card_and_named_by_their_operation():
    matrix = torch.ones(4096, 4096, device="cuda")
    matrix @ matrix
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with profile() as result:
        start.record()
        for _ in range(20):
            torch.mm(matrix, matrix)
        end.record()
    assert "as the GPU spent it" in result.text()
    assert result.operations[0].name == "mm"
    assert result.operations[0].seconds == pytest.approx(start.elapsed_time(end) / 1e3, rel=0.3)


def test_the_holders_add_up_to_what_the_allocator_has_handed_out():
    block = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    rows = [row for row in memory_holders().rows if row.device == str(block.device)]
    assert rows[0][:2] == ("block", 2**28)
    assert sum(row.nbytes for row in rows) == torch.cuda.memory_allocated()


def test_watching_waits_for_the_card_only_after_a_reading():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).cuda()
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4, 8, device="cuda")
    with watch_layers(model) as watch:
        try:
            for step in range(9):
                torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
                (model(x).sum() * (math.nan if step == 5 else 1)).backward()
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (watch.nonfinite.step, watch.nonfinite.phase) == (5, "forward")  # the loss itself


def test_a_search_and_an_error_on_a_full_card():
    with nbkit.start(devices=[0, 0], backend="nccl", name="answers") as group:
        group.run(training.begin, "FSDP", 2)
        before = group.run(training.weights)[0]
        assert group.find_batch_size(monitors.step_of) == monitors.LARGEST_BATCH
        after = group.run(training.weights)[0]
        assert all(torch.equal(before[name], after[name]) for name in before)
        with pytest.raises(
            RankError, match=r"largest holders of memory on rank 1: the variables of the functions"
        ):
            group.run(monitors.step_of, 9)
