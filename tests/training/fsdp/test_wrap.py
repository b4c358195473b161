import copy
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import nbkit
from nbkit.runtime import compile_model
from nbkit.tensors import to_local
from nbkit.tensors.dtypes import is_dtensor
from nbkit.training import full_state_dict
from nbkit.training.fsdp.wrap import _compute_dtype
from tests.conftest import count_descriptors
from tests.training.models import Block, Net, loss_at, seeded_net, train


def trained(compiled=False, **options):
    # Each rank builds different weights and buffers; only rank 0's may count.
    model = nbkit.wrap_fsdp(seeded_net(nbkit.get_rank()), **options)
    if compiled:
        compile_model(model, blocks=True, backend="aot_eager")
    losses = train(model, 5)
    return (
        losses,
        full_state_dict(model),
        model.head.weight is model.embed.weight,
        len(to_local(model.head.weight)),
    )


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, 3),
        ({"strategy": "grad_op"}, 3),
        ({"strategy": "hybrid"}, 3),
        ({"strategy": "hybrid", "shard_size": 2}, 6),
        ({"strategy": "ddp"}, 11),
        ({"blocks": [Block, nn.Linear]}, 3),
        ({"activation_checkpointing": True}, 3),
        ({"cpu_offload": True}, 3),
        ({"precision": "auto"}, 3),
    ],
    ids=str,
)
def test_training_matches_one_process(group4, options, rows):
    model = seeded_net()
    expected = train(model, 5)
    results = group4.run(trained, **options)
    assert results[0][3] == rows
    for losses, state, tied, _ in results:
        assert losses == pytest.approx(expected, abs=1e-5)
        torch.testing.assert_close(state, dict(model.state_dict()), atol=1e-5, rtol=0)
        assert tied


def test_compiled_blocks_match_one_process(group):
    losses, *_ = group.run(trained, compiled=True, activation_checkpointing=True)[0]
    assert losses == pytest.approx(train(seeded_net(), 5), abs=1e-5)


def between_forward_and_backward(**options):
    model = nbkit.wrap_fsdp(Net(), **options)
    calls = []
    model.blocks[0].up.register_forward_hook(lambda _, inputs, output: calls.append(output.dtype))
    loss = loss_at(model, 0)
    sharded = is_dtensor(model.blocks[0].up.weight)
    loss.backward()
    return sharded, calls, {loss.dtype, model.gain.dtype, model.gain.grad.dtype}


@pytest.mark.parametrize(
    ("options", "sharded", "calls"),
    [
        ({}, True, [torch.float32]),
        ({"strategy": "grad_op"}, False, [torch.float32]),
        ({"precision": "bf16", "activation_checkpointing": True}, True, [torch.bfloat16] * 2),
    ],
)
def test_options_take_effect(group, options, sharded, calls):
    assert group.run(between_forward_and_backward, **options)[0] == (sharded, calls, {torch.float32})


def options_for_a_gpu():
    from torch.distributed import fsdp

    with mock.patch.object(fsdp, "fully_shard", wraps=fsdp.fully_shard) as shard:
        nbkit.wrap_fsdp(Net(), cpu_offload=True)
    return [type(call.kwargs["offload_policy"]).__name__ for call in shard.call_args_list]


def test_offloading_reaches_every_unit(group):
    assert group.run(options_for_a_gpu)[0] == ["CPUOffloadPolicy"] * 4


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, None)])
def test_auto_precision_is_bf16_only_where_it_is_native(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda emulated=True: emulated or native)
    assert _compute_dtype("auto", torch.device("cuda")) == dtype


def test_bf16_follows_float32(group):
    assert group.run(trained, precision="bf16")[0][0] == pytest.approx(train(seeded_net(), 5), rel=0.03)


def batch_norm_in_bf16():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 1))
    model = nbkit.wrap_fsdp(model.to(memory_format=torch.channels_last), precision="bf16")
    model(torch.randn(2, 2, 5, 5)).square().sum().backward()
    return model[1].running_mean.dtype, len(nbkit.training.grad_norm(model).by_name)


def test_batch_norm_and_channels_last(group):
    assert group.run(batch_norm_in_bf16)[0] == (torch.float32, 6)


def tied_across_blocks():
    model = seeded_net()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


def test_ties_across_blocks_survive(group):
    losses = group.run(lambda: train(nbkit.wrap_fsdp(tied_across_blocks()), 5))[0]
    assert losses == pytest.approx(train(tied_across_blocks(), 5), abs=1e-5)


def init_net(module):
    if isinstance(module, Net):
        module.gain.fill_(1)
        module.scale.uniform_()
        nn.init.normal_(module.blocks[0].up.weight)


def from_meta(**options):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = Net()
    whole = []
    model.blocks[2].up.reset_parameters = lambda: (
        nn.Linear.reset_parameters(model.blocks[2].up),
        whole.extend(n for n, p in model.named_parameters() if not p.is_meta and not is_dtensor(p)),
    )
    nbkit.wrap_fsdp(model, init=init_net, **options)
    return full_state_dict(model), whole, train(model, 2)


def test_meta_models_are_initialised_a_block_at_a_time(group, group4):
    (state, whole, losses), (other, *_) = group.run(from_meta)
    assert whole == [f"blocks.2.{name}" for name, _ in Block().named_parameters()]
    torch.testing.assert_close(other, state, rtol=0, atol=0)
    for name in ("embed.weight", "blocks.0.up.weight", "blocks.1.up.weight"):
        assert len(state[name].unique(dim=0)) == len(state[name])
    plain = Net()
    plain.load_state_dict(state)
    assert losses == pytest.approx(train(plain, 2), abs=1e-5)
    hybrid = [result[0] for result in group4.run(from_meta, strategy="hybrid", shard_size=2)]
    torch.testing.assert_close(hybrid[0], hybrid[3], rtol=0, atol=0)
    assert torch.equal(hybrid[0]["blocks.1.up.weight"], state["blocks.1.up.weight"])


def real_on_rank_zero():
    with torch.device("meta" if nbkit.get_rank() else "cpu"):
        model = seeded_net()
    return train(nbkit.wrap_fsdp(model), 2)


def test_only_rank_zero_needs_real_weights(group):
    assert group.run(real_on_rank_zero)[0] == pytest.approx(train(seeded_net(), 2), abs=1e-5)


def refusals():
    with torch.device("meta"):
        first, second, attention = Net(), Net(), nn.TransformerEncoderLayer(4, 2, 8)
        second.register_buffer("mask", torch.ones(2, dtype=torch.bool))
        second.register_buffer("positions", torch.arange(2))
    with pytest.raises(ValueError, match="Nothing initialises gain, scale"):
        nbkit.wrap_fsdp(first)
    with pytest.raises(ValueError, match="Nothing initialises mask, positions,"):
        nbkit.wrap_fsdp(second, init=init_net)
    with pytest.raises(ValueError, match=r"Ranks 0 and 1 built different models: blocks\.3"):
        nbkit.wrap_fsdp(Net(depth=3 + nbkit.get_rank()))
    with pytest.raises(ValueError, match=r"shard_size=3 does not divide the 2 ranks. Use one of \[1, 2\]"):
        nbkit.wrap_fsdp(Net(), strategy="hybrid", shard_size=3)
    scalar = Net()
    scalar.gain = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(ValueError, match="cannot shard gain"):
        nbkit.wrap_fsdp(scalar)
    return nbkit.tensors.find_nonfinite(nbkit.wrap_fsdp(attention))


def test_refusals_on_ranks(group):
    assert group.run(refusals) == [{}, {}]


def twice_and_late():
    model = nbkit.wrap_fsdp(seeded_net())
    with pytest.warns(match="already wrapped with these options"):
        assert nbkit.wrap_fsdp(model) is model
    with pytest.raises(ValueError, match="already wrapped, with strategy='full'"):
        nbkit.wrap_fsdp(model, strategy="ddp")
    late = Net()
    optimizer = torch.optim.SGD(late.parameters())
    with pytest.warns(match="Make the optimizer after wrap_fsdp"):
        nbkit.wrap_fsdp(late)
    del optimizer
    with torch.no_grad():
        model(torch.arange(2))
    return train(model, 3)


def test_wrapping_twice_and_an_optimizer_made_after_inference(group):
    assert group.run(twice_and_late)[0] == pytest.approx(train(seeded_net(), 3), abs=1e-5)


def hybrid_over_hosts(hosts):
    with mock.patch("socket.gethostname", return_value=hosts[nbkit.get_rank()]):
        mesh = nbkit.wrap_fsdp(Net(), strategy="hybrid").gain.device_mesh
        descriptors = count_descriptors()
        nbkit.wrap_fsdp(Net(), strategy="hybrid")
    return mesh.mesh.tolist(), count_descriptors() <= descriptors


def test_hybrid_shards_within_each_host_and_reuses_its_mesh(group4):
    assert group4.run(hybrid_over_hosts, "aabb")[0] == ([[0, 1], [2, 3]], True)
    with pytest.raises(nbkit.errors.RankError, match="equally many consecutive ranks"):
        group4.run(hybrid_over_hosts, "aaab")


def test_a_recomputing_model_comes_back_plain(group):
    model = group.run(lambda: nbkit.wrap_fsdp(seeded_net(), activation_checkpointing=True))[0]
    assert type(model) is Net
    assert train(copy.deepcopy(model), 2) == pytest.approx(train(seeded_net(), 2), abs=1e-6)


def test_without_a_group_it_says_so_and_still_works(monkeypatch):
    monkeypatch.setenv("NBKIT_DEVICE", "cpu")
    with pytest.warns(match="no process group"):
        assert between_forward_and_backward(precision="bf16")[1:] == ([torch.bfloat16], {torch.float32})
    with warnings.catch_warnings(action="ignore"):
        assert from_meta()[0]["gain"] == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_distributed"):
        nbkit.wrap_fsdp(Net())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "zero3"}, "'zero3' is unknown. The strategies are 'full', 'grad_op', 'hybrid', 'ddp'"),
        ({"precision": "int8"}, "precision='int8'"),
        ({"shard_size": 2}, "applies to strategy='hybrid' only"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        nbkit.wrap_fsdp(Net(), **options)
