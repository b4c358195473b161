"""A card that is completely full, and models that give all their memory back."""

import gc
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbkit
from nbkit.doctor import training
from nbkit.errors import RankError
from tests import stand_in
from tests.parallel import runs
from tests.parallel.test_table import ROWS

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def cards_left_empty(pair):
    yield
    pair.execute("import torch; globals().pop('kept', None); torch.cuda.empty_cache()")


def fill_the_card():
    """To the last block of torch's allocator, and to the last segment that the card could give it."""
    kept, size = vars(sys.modules["__main__"]).setdefault("kept", []), 1 << 36
    while size:
        try:
            kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            if size == 1:
                raise
            size //= 2


@pytest.mark.stand_in  # a real card may be shared with other jobs
@pytest.mark.parametrize("kind", ["DDP", "FSDP"])
def test_a_repair_needs_no_memory_on_the_card(pair, kind):
    pair.execute("import torch; other = torch.distributed.new_group()")
    pair.run(training.begin, kind, 2)
    with pytest.raises(RankError, match=r"(?s)out of memory.*`kept`.*The group was repaired") as caught:
        pair.run(training.step_with, fill_the_card)
    assert "could not be reset" not in str(caught.value)
    pair.execute("kept = []; other = torch.distributed.new_group()")  # with the cache still full
    pair.run(training.train, 2)
    torch.testing.assert_close(pair.run(training.weights)[0], training.reference_weights(4, 2))


class Expert(nn.Sequential):
    def forward(self, x):
        self.loss = (x := super().forward(x)).mean()
        return x


class KeepsALoss(runs.DataParallel):
    """As a mixture of experts does, whose blocks hold their balancing loss until the next pass."""

    def spread(self, model):
        return nbkit.wrap_fsdp(nn.Sequential(Expert(*model[:4]), Expert(*model[4:])), blocks=Expert)


def allocated_without_a_run():
    runs.end()
    runs.DEVICE = nbkit.get_device()
    gc.collect()
    dist.barrier()
    return torch.cuda.memory_allocated()


# Without use_orig_params, FullyShardedDataParallel leaks its flat parameters in any process.
KINDS = [kind for kinds in ROWS.values() for kind in kinds if kind is not runs.FSDP1]


@pytest.mark.parametrize("kind", [*KINDS, runs.WrapFSDP, KeepsALoss])
def test_a_deleted_model_leaves_nothing_on_the_card(pair, kind):
    allocated = [pair.run(allocated_without_a_run)]
    for _ in range(2):
        pair.run(runs.begin, kind, 2)
        allocated.append(pair.run(allocated_without_a_run))
    # A real cuBLAS keeps a workspace from its first use on each stream.
    assert allocated[2] == allocated[0 if stand_in.IS_ACTIVE else 1]


@pytest.mark.parametrize("kind", [runs.DDP, runs.WrapFSDP])
def test_neither_a_restore_nor_a_fault_leaves_anything(pair, kind):
    pair.run(allocated_without_a_run)
    pair.run(runs.begin, kind, 2)
    before = pair.run(allocated_without_a_run)
    pair.run(runs.begin, kind, 2)
    pair.snapshot()
    for _ in range(2):
        pair.restore()
        with pytest.raises(RankError, match="planted"):
            pair.run(runs.faulty_step, 2, "backward", 1)
    assert pair.run(allocated_without_a_run) == before


@pytest.mark.stand_in
def test_a_restore_makes_room_on_a_full_card(pair):
    pair.run(training.begin, "DDP", 2)
    pair.execute("import torch; large = torch.full([2**22], 7, device=device)")
    pair.snapshot()
    with pytest.raises(RankError, match="out of memory"):
        pair.run(fill_the_card)
    pair.restore()
    pair.run(training.train, 2)
    assert pair.pull("large.min().item(), 'kept' in globals()") == [(7, False)] * 2
    torch.testing.assert_close(pair.run(training.weights)[0], training.reference_weights(4, 2))


LARGE_RUN = """
import sys, torch, nbkit
from nbkit.group.snapshot import draft
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False, device=device) for _ in range(9)))
model = {}(model); adam = torch.optim.Adam(model.parameters())
def train():
    model(torch.full([1, 1024], 1.0 + rank, device=device)).sum().backward(); adam.step(); adam.zero_grad()
def sums():
    weight = next(model.parameters())
    return [nbkit.tensors.to_local(each).sum().item() for each in (weight, adam.state[weight]["exp_avg"])]
train(); train()
"""


@pytest.mark.parametrize("spread", ["torch.nn.parallel.DistributedDataParallel", "nbkit.wrap_fsdp"])
def test_a_gpus_state_is_stored_once_through_reused_pinned_memory_and_restored_without_room(pair, spread):
    pair.restart()
    pair.execute(LARGE_RUN.format(spread))
    state_bytes, expected = 3 * 4 * 9 * 1024**2, pair.pull("sums()")
    for _ in range(2):
        assert state_bytes < pair.snapshot("large").nbytes < 1.01 * state_bytes
    assert pair.pull("draft._staging().is_pinned(), draft._staging.cache_info().misses") == [(True, 1)] * 2
    pair.execute("train(); torch.cuda.reset_peak_memory_stats(); sys.held = torch.cuda.memory_allocated()")
    pair.restore("large")
    one_weight = 4 << 20  # FSDP's whole weights have no memory, and get it for a moment as they are rebuilt
    assert max(pair.pull("torch.cuda.max_memory_allocated() - sys.held")) <= one_weight
    assert pair.pull("sums()") == expected
    del pair.snapshots["large"]
    pair.restart()
