"""What needs a card but no group."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from nbkit import MetricLogger, set_determinism, start, video_grid
from nbkit.monitor import memory_stats, profile_range, track_memory
from nbkit.monitor.memory import gauges
from nbkit.runtime import register_resolvers, set_numa_affinity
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


@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator])
def test_a_tracked_block_and_the_programs_own_peak_do_not_disturb_each_other(module):
    def use(mebibytes):
        torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")

    use(1)
    module.reset_peak_memory_stats()
    held = module.memory_allocated()
    use(64)
    with track_memory(device="cuda") as small:
        use(16)
    assert (small.extra_bytes, module.max_memory_allocated() - held) == (16 * MIB, 64 * MIB)
    with track_memory(device="cuda") as around_a_reset:
        use(32)
        module.reset_peak_memory_stats()
        use(8)
    assert (around_a_reset.extra_bytes, module.max_memory_allocated() - held) == (32 * MIB, 8 * MIB)
    assert memory_stats("cuda").peak_bytes == held + 8 * MIB


def test_a_script_that_picked_another_card_is_measured_there():
    code = """import torch, nbkit.monitor
kept = torch.empty(2**20, device=f"cuda:{torch.cuda.device_count() - 1}")
assert nbkit.monitor.memory.usage.device_in_use() == kept.device
assert nbkit.monitor.memory_stats("cuda").device == "cuda:0"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_named_range_is_ended_by_an_error_too():
    with pytest.raises(KeyError), profile_range("step"):
        raise KeyError
    assert torch.cuda.nvtx.range_push("next") <= 0  # its depth, or less where no profiler listens
    torch.cuda.nvtx.range_pop()


@pytest.mark.filterwarnings("ignore:This comes too late for the ranks")
def test_determinism_that_comes_after_cuda_warns(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    torch.cuda.init()
    with pytest.warns(UserWarning, match="CUDA is already in use"), set_determinism():
        pass


def test_a_config_can_choose_by_the_cards_memory():
    omegaconf = pytest.importorskip("omegaconf")
    register_resolvers()
    assert omegaconf.OmegaConf.create({"size": "${by_gpu_memory:{0: cpu, 2: gpu, 9999: huge}}"}).size == "gpu"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: start(devices=[0, 64]), "There is no GPU 64"),
        (lambda: start(devices=["gpu0"]), "'gpu0' is not a device"),
        (lambda: start(devices=[0, "cpu"], backend="nccl"), "needs a separate GPU"),
        (lambda: set_numa_affinity(64), "There is no cuda:64"),
    ],
)
def test_a_card_that_is_not_there_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()
