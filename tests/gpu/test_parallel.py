"""Each kind of parallelism on NCCL ranks, against one plain process."""

import pytest
import torch

import nbkit
from nbkit.errors import RankError
from tests.parallel import runs
from tests.parallel.test_table import assert_trained, each_kind, load, save

pytestmark = pytest.mark.gpu


def use_the_card():
    runs.DEVICE = nbkit.get_device()


@each_kind
def test_a_fault_a_checkpoint_and_a_snapshot(pair, kind, tmp_path):
    pair.run(use_the_card)
    pair.run(runs.begin, kind, 1)
    with pytest.raises(RankError, match=r"(?s)planted.*The group was repaired"):
        pair.run(runs.faulty_step, 1, "backward", 1, 1)
    pair.run(runs.train, 1)
    pair.run(save, tmp_path)
    pair.run(runs.begin, kind, 0, seed=1)
    pair.run(load, tmp_path)
    pair.snapshot()
    pair.run(runs.train, 7)
    pair.restore()
    pair.run(runs.train, 2)
    assert_trained(pair, 3)
    pair.run(runs.end)


def build_on_meta():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    torch.manual_seed(nbkit.get_rank())
    model, dtypes = nbkit.wrap_fsdp(model, precision="auto"), []
    model[1].register_forward_pre_hook(lambda layer, _: dtypes.append(layer.weight.dtype))
    state, x = torch.cuda.get_rng_state(), torch.ones(2, 4, device="cuda")
    assert "[2, 4]" in repr(nbkit.summarize(model, x))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    return model(x).detach(), dtypes[-1], torch.cuda.is_bf16_supported(False)


def test_a_meta_model_is_made_alike_on_each_card_and_computes_in_bf16(pair):
    (first, dtype, has_bf16), (second, *_) = pair.run(build_on_meta)
    assert first.any()
    assert torch.equal(first, second)
    assert dtype == (torch.bfloat16 if has_bf16 else torch.float32)
