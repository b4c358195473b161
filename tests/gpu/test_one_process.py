"""What needs a card but no group."""

from functools import partial

import pytest
import torch

from nbkit import MetricLogger, video_grid
from nbkit.monitor import memory_stats, track_memory
from nbkit.monitor.memory import gauges
from nbkit.tensors import sample_binary, sample_gaussian, sample_gumbel, sample_topk, to

pytestmark = pytest.mark.gpu
MIB = 2**20


def test_a_gpu_gives_the_same_picture():
    videos = torch.rand(4, 3, 5, 16, 16)
    assert (video_grid(videos.cuda()).int() - video_grid(videos)).abs().max() <= 1


@pytest.mark.parametrize("sample", [sample_gumbel, partial(sample_topk, k=2), sample_binary, sample_gaussian])
def test_samplers_take_a_generator_and_give_a_gradient(sample):
    logits = torch.zeros(2, 3, 4, device="cuda", requires_grad=True)
    state = torch.cuda.get_rng_state()
    first, second = (sample(logits, generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert first.shape[:-1] == (2, 3)
    first[..., 0].sum().backward()
    assert logits.grad.isfinite().all()
    assert logits.grad.any()


def test_copies_to_the_cpu_are_complete():
    slow = torch.ones(4096, 4096, device="cuda")
    assert to([slow @ slow], "cpu")[0].eq(4096).all()


def test_update_does_not_synchronise_a_gpu():
    log, loss = MetricLogger(), torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3000):
            log.update(loss=loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert log.loss.total == 3000


def test_gpu_peaks_nest_and_leave_the_cache():
    with track_memory(device="cuda") as outer:
        torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
        with track_memory(device="cuda") as inner:
            torch.empty(16 * MIB, dtype=torch.uint8, device="cuda")
    assert (outer.extra_bytes, inner.extra_bytes) == (64 * MIB, 16 * MIB)
    assert memory_stats("cuda").reserved_bytes >= 64 * MIB
    assert gauges.sample(torch.device("cuda", 0)).card.used_bytes >= 64 * MIB
