"""Adding a kind, a kind that was not added, and what is particular to one."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations

import nbkit
from nbkit.errors import RankError
from nbkit.group.codec import blame
from nbkit.group.codec.results import pack_result
from nbkit.training import export_checkpoint
from tests.parallel import runs, striped, striped_adapter
from tests.parallel.runs import alone, begin, current, faulty_step, train


def save(path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        nbkit.save_checkpoint(path, **current().state)
    return " ".join(str(warning.message) for warning in caught if "torch/" not in warning.filename)


def test_one_file_adds_a_kind(group, tmp_path):
    group.run(begin, striped_adapter.Run, 1)
    with pytest.raises(RankError, match=r"was repaired.* striped.* models were cleared\.$"):
        group.run(faulty_step, 1, "backward", 1, 2)
    group.run(train, 1)
    expected = alone(2)
    torch.testing.assert_close(group.pull("run.model", rank=1).state_dict(), expected.model.state_dict())
    assert group.run(lambda: repr(nbkit.summarize(current().model)))[0] == repr(
        nbkit.summarize(expected.model)
    )
    assert group.run(save, tmp_path) == ["", ""]
    export_checkpoint(tmp_path, tmp_path / "all.pt")
    saved = torch.load(tmp_path / "all.pt")
    torch.testing.assert_close(saved["model"], expected.model.state_dict())
    torch.testing.assert_close(saved["ema"], expected.ema.state_dict())


def test_a_kind_with_no_adapter_is_named(group, tmp_path):
    group.run(begin, striped.Run, 1)
    assert "no adapter for Striped, so it cannot vouch for model" in group.run(save, tmp_path)[0]
    assert "no adapter for Striped" in group.run(lambda: repr(nbkit.summarize(current().model)))[0]
    with pytest.raises(RankError, match=r"run\.model\.group \(ProcessGroup\) cannot be sent"):
        group.pull("run.model")
    with pytest.raises(RankError, match="cannot vouch for a Striped, for which it has no adapter") as caught:
        group.run(faulty_step, 1, "backward", 1)
    assert "repaired" not in str(caught.value)


def bytes_packed(role):
    parcel = pack_result(current().model, "model", role if dist.get_rank() else "sender")
    return sum(map(len, parcel.regions))


@pytest.mark.parametrize("kind", [runs.FSDP1, runs.FSDP2, runs.TensorParallel, runs.GPipe])
def test_a_rank_that_helps_with_a_pull_keeps_no_weights(group, kind):
    group.run(begin, kind)
    assert group.run(bytes_packed, "helper") == [nbkit.summarize(runs.plain_model()).nbytes, 0]


def normed():
    torch.manual_seed(0)
    first, second = nn.Linear(4, 6), nn.Linear(6, 4)
    return nn.Sequential(parametrizations.weight_norm(first), parametrizations.spectral_norm(second)).eval()


@pytest.mark.parametrize("wrap", [lambda model: model, nbkit.wrap_fsdp, nn.parallel.DistributedDataParallel])
def test_a_parametrized_model_goes_to_the_ranks_and_back(group, wrap):
    model, x = normed(), torch.ones(2, 4)
    pulled = group.run(wrap, model)[1]
    torch.testing.assert_close(pulled.state_dict(), model.state_dict())
    torch.testing.assert_close(pulled(x), model(x))
    with torch.no_grad():
        pulled[0].parametrizations.weight.original0 *= 2
    torch.testing.assert_close(pulled[0].weight, 2 * model[0].weight)


def gradient_norms():
    current().backward(*runs.batch(0))
    return nbkit.training.grad_norm(current().model).by_name


@pytest.mark.parametrize("kind", [runs.FSDP1, runs.FSDP1Original])
def test_flat_parameters_are_measured_and_pulled_under_their_own_names(group, kind):
    group.run(begin, kind)
    plain = runs.Plain()
    plain.backward(*runs.batch(0))
    assert (
        group.run(gradient_norms)
        == [pytest.approx(nbkit.training.grad_norm(plain.model).by_name, rel=1e-4)] * 2
    )
    torch.testing.assert_close(group.pull("run.model.module[0].weight", rank=1), plain.model[0].weight)
    torch.testing.assert_close(
        group.pull("run.model.module[6]", rank=0).state_dict(), plain.model[6].state_dict()
    )
    with pytest.raises(RankError, match="Pass the model itself"):
        group.run(lambda: nbkit.training.grad_norm(current().model.parameters()))
    with pytest.raises(RankError, match="only save_checkpoint puts together"):
        group.pull("run.optimizer")


def test_zero_is_pulled_as_the_optimizer_within(group):
    group.run(begin, runs.ZeRO, 2)
    model, optimizer = group.pull("run.model, run.optimizer", rank=1)
    assert type(optimizer) is torch.optim.Adam
    nn.functional.mse_loss(model(runs.batch(2)[0]), runs.batch(2)[1]).backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), alone(3).model.state_dict())


def step_on_rank_zero():
    current().backward(*runs.batch(1))
    assert dist.get_rank() == 0
    current().optimizer.step()


@pytest.mark.parametrize("kind", [runs.ZeRO, runs.TensorParallel])
def test_no_rank_steps_its_share_alone(group, kind):
    group.run(begin, kind, 1)
    with pytest.raises(RankError, match=r"were cleared\.$"):
        group.run(step_on_rank_zero)
    group.run(train, 1)
    torch.testing.assert_close(group.pull("run.model", rank=0).state_dict(), alone(2).model.state_dict())


def test_a_pipeline_that_was_split_by_tracing_is_pulled(group):
    group.run(begin, runs.Traced, 1)
    model, x = group.pull("run.model", rank=0), runs.batch(5)[0]
    torch.testing.assert_close(model(x), alone(1).model(x))
    group.run(train, 1)
    runs.assert_same_weights(group.pull("run.model", rank=1).state_dict(), alone(2).model.state_dict())


def pack_without_hurry():
    with mock.patch.object(blame, "_SEARCH_S", 1000):
        pack_result(current().model, "model")


@pytest.mark.parametrize(
    ("kind", "layer"), [(runs.FSDP1, "run.model.module[6]"), (runs.GPipe, "run.parts[0]")]
)
def test_what_cannot_be_pulled_is_named_and_not_the_wrappers_own_parts(group, kind, layer):
    group.run(begin, kind)
    group.execute(f"import threading; {layer}.lock = threading.Lock()")
    with pytest.raises(RankError, match=r"\.lock \(lock\) cannot be sent"):
        group.run(pack_without_hurry)
