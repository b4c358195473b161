"""``load_weights``, ``save_weights`` and exports to safetensors."""

import json
import os
import re
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import nbkit
from nbkit.errors import CheckpointError
from nbkit.training import export_checkpoint, full_state_dict, load_weights, rename_keys, save_weights
from tests.training.fsdp.reference import batch, fit, seeded, square
from tests.training.fsdp.test_meshes import even, tensor_parallel, two_by_two


class Tied(nn.Module):
    """Its sizes do not divide among ranks, and one weight leaves a rank with nothing."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(5)
        self.blocks = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1))
        self.second.weight = self.first.weight
        self.register_buffer("gain", torch.empty(6), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.gain.copy_(torch.arange(6))
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        return self.blocks(self.second(self.first(x).tanh()) * self.gain)


def on_meta(make):
    with torch.device("meta"):
        return make()


def sharded_by_hand(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.blocks)
    return fully_shard(model)


def first_fsdp(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=nbkit.get_device(), ignored_states=[model.norm])


def after_a_forward(model):
    model(batch(0))
    return model


def assert_same(state, model):
    torch.testing.assert_close(dict(state), dict(model.state_dict()), atol=0, rtol=0)


def write_folder(folder, state, ending="safetensors"):
    """Three tensors to a file, and a tied weight once."""
    keys, index = [key for key in state if key != "second.weight"], {}
    for start in range(0, len(keys), 3):
        part, name = {key: state[key] for key in keys[start : start + 3]}, f"model-{start}.{ending}"
        (save_file if ending == "safetensors" else torch.save)(part, folder / name)
        index |= dict.fromkeys(part, name)
    (folder / f"model.{ending}.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def saved(name):
    def write(folder, model):
        save_weights(model, path := f"{folder}/{name}")
        return path

    return write


def in_the_oldest_format(folder, model):
    torch.save(model.state_dict(), folder / "old.pt", _use_new_zipfile_serialization=False)
    return folder / "old.pt"


def without_a_suffix(folder, model):
    save_weights(model, folder / "model.safetensors")
    return (folder / "model.safetensors").rename(folder / "blob")


SOURCES = {
    "dict": lambda folder, model: model.state_dict(),
    "safetensors": saved("model.safetensors"),
    "torch": saved("model.pt"),
    "oldest torch": in_the_oldest_format,
    "no suffix": without_a_suffix,
    "url": lambda folder, model: saved("model.safetensors")(f"memory://{folder.name}", model),
    "folder": lambda folder, model: write_folder(folder, model.state_dict()),
    "folder of torch files": lambda folder, model: write_folder(folder, model.state_dict(), "bin"),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_any_source_fills_a_meta_model(tmp_path, kind):
    model, want = on_meta(Tied), seeded(Tied)
    assert load_weights(model, SOURCES[kind](tmp_path, want)) == ([], [])
    assert_same(model.state_dict(), want)
    assert model.second.weight is model.first.weight
    assert model.first.weight.data_ptr() != want.first.weight.data_ptr()
    assert torch.equal(model(batch(0)), want(batch(0)))


MODELS = {
    "wrapped": lambda: nbkit.wrap_fsdp(Tied()),
    "wrapped on meta": lambda: nbkit.wrap_fsdp(on_meta(Tied)),
    "still on meta": lambda: sharded_by_hand(on_meta(Tied)),
    "showing whole copies": lambda: after_a_forward(nbkit.wrap_fsdp(Tied(), strategy="grad_op")),
    "FSDP1": lambda: first_fsdp(Tied()),
    "DDP": lambda: nn.parallel.DistributedDataParallel(Tied(), find_unused_parameters=True),
}


def loaded_and_trained(kind, folder):
    model = MODELS[kind]()
    load_weights(model, folder)
    fit(model, square, [nbkit.get_rank()], range(2))
    save_weights(model, folder / "out" / "trained.safetensors")
    return load_file(folder / "out" / "trained.safetensors")


@pytest.mark.parametrize("kind", MODELS)
def test_loading_training_and_saving_match_one_process(group, tmp_path, kind):
    write_folder(tmp_path, (model := seeded(Tied)).state_dict())
    fit(model, square, [0, 1], range(2))
    for state in group.run(loaded_and_trained, kind, tmp_path):
        torch.testing.assert_close(state, dict(model.state_dict()))


def in_two_dimensions(folder):
    model = nbkit.wrap_fsdp(tensor_parallel(on_meta(even)), mesh=two_by_two()["dp"])
    load_weights(model, folder)
    save_weights(model, folder / "out.pt")
    load_weights(other := nbkit.wrap_fsdp(even()), model.state_dict())
    return torch.load(folder / "out.pt"), full_state_dict(other)


def test_a_tensor_parallel_model_and_a_sharded_source(group4, tmp_path):
    write_folder(tmp_path, (model := seeded(even)).state_dict())
    for state in group4.run(in_two_dimensions, tmp_path)[3]:
        assert_same(state, model)


def test_a_folder_goes_from_transformers_and_back(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=True, **sizes)
    want, tokens = transformers.LlamaForCausalLM(config), torch.arange(9)[None]
    want.save_pretrained(tmp_path / "in", max_shard_size="1KB")
    assert (tmp_path / "in" / "model.safetensors.index.json").exists()
    load_weights(model := on_meta(lambda: transformers.LlamaForCausalLM(config)), tmp_path / "in")
    assert torch.equal(model(tokens).logits, want(tokens).logits)
    config.save_pretrained(tmp_path / "out")
    save_weights(model, tmp_path / "out" / "model.safetensors")
    assert_same(type(model).from_pretrained(tmp_path / "out").state_dict(), want)


def with_a_new_head():
    torch.manual_seed(nbkit.get_rank())
    state = {key: value for key, value in Tied().state_dict().items() if "blocks.0" not in key}
    model = on_meta(Tied)
    model.blocks[0].register_buffer("copy", torch.empty(4, device="meta"))
    model.blocks[0].reset_parameters = lambda: [
        nn.init.normal_(t) for t in model.blocks[0].state_dict().values()
    ]
    unmatched = load_weights(sharded_by_hand(model), state | {"spare": torch.ones(1)}, strict=False)
    return unmatched, full_state_dict(model.blocks[0])


def test_what_the_source_lacks_is_initialised_alike_on_all_ranks(group):
    (unmatched, first), (_, second) = group.run(with_a_new_head)
    assert unmatched == (["blocks.0.weight", "blocks.0.bias", "blocks.0.copy"], ["spare"])
    torch.testing.assert_close(first, second)
    assert len(first["weight"].unique()) == 30


def test_only_the_trainable_are_saved_and_load_over_the_rest(tmp_path):
    tuned, base = Tied().requires_grad_(False), Tied().bfloat16()
    with pytest.raises(CheckpointError, match="are frozen"):
        save_weights(tuned, tmp_path / "part.safetensors", trainable_only=True)
    tuned.blocks[2].requires_grad_(True)
    save_weights(tuned, tmp_path / "part.safetensors", trainable_only=True)
    assert sorted(load_file(tmp_path / "part.safetensors")) == ["blocks.2.bias", "blocks.2.weight"]
    before = base.first.weight.clone()
    load_weights(base, tmp_path, strict=False)
    assert torch.equal(base.blocks[2].weight, tuned.blocks[2].weight.bfloat16())
    assert torch.equal(base.first.weight, before)


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_extra_state_needs_a_torch_file(tmp_path):
    model, other = (nn.Sequential(Counting(2, 2)) for _ in range(2))
    model[0].count = 3
    with pytest.raises(CheckpointError, match=r"0\._extra_state is a dict.*\.pt"):
        save_weights(model, tmp_path / "model.safetensors")
    save_weights(model, tmp_path / "model.pt")
    load_weights(other, tmp_path)
    assert (other[0].count, os.listdir(tmp_path)) == (3, ["model.pt"])


def changed(**changes):
    return lambda folder, state: state | {key.replace("__", "."): value for key, value in changes.items()}


def spoiled(name, spoil):
    def make(folder, state):
        spoil(write_folder(folder, state) / name)
        return folder

    return make


def pickled(folder, state):
    torch.save(Tied(), folder / "model.pt")
    return folder


def checkpoint(folder, state):
    nbkit.save_checkpoint(folder, model=Tied())
    return folder


INDEX = "model.safetensors.index.json"
BAD = {
    "The source lacks first.bias.*strict=False": lambda _, s: {k: s[k] for k in s if k != "first.bias"},
    "The model has no spare": changed(spare=torch.ones(1)),
    r"blocks.2.bias has shape \[1\] in the model, but \[2\]": changed(blocks__2__bias=torch.ones(2)),
    "float32 in the model, but torch.int8": changed(blocks__2__bias=torch.ones(1, dtype=torch.int8)),
    "blocks.2.bias is a list": changed(blocks__2__bias=[1.0]),
    "on the meta device in the source": changed(blocks__2__bias=torch.ones(1, device="meta")),
    "first.weight and second.weight are tied": changed(second__weight=torch.ones(6, 6)),
    r"torch.load\(path\)\['model'\]": lambda _, state: {"model": state, "step": 3},
    "rename_keys": lambda _, state: {f"module.{key}": value for key, value in state.items()},
    "not a Tied": lambda *_: Tied(),
    "the path does not exist": lambda folder, _: folder / "absent",
    "it has no safetensors file": lambda folder, _: folder,
    "model-9.safetensors, which is missing": spoiled("model-9.safetensors", os.remove),
    "model-9.safetensors is damaged": spoiled(
        "model-9.safetensors", lambda p: os.truncate(p, p.stat().st_size - 1)
    ),
    "model-9.safetensors lacks": spoiled("model-9.safetensors", lambda p: save_file({}, p)),
    "no one index": spoiled(INDEX, os.remove),
    "not an index": spoiled(INDEX, lambda p: p.write_text("{")),
    "outside its folder": spoiled(INDEX, lambda p: p.write_text('{"weight_map": {"a": "../a.safetensors"}}')),
    "could run code": pickled,
    "load_checkpoint": checkpoint,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_source_changes_nothing(tmp_path, message):
    source, model = BAD[message](tmp_path, Tied().state_dict()), seeded(lambda: [Tied(), Tied()])[1]
    with pytest.raises(CheckpointError, match=re.compile(message, re.DOTALL)):
        load_weights(model, source)
    assert_same(model.state_dict(), seeded(lambda: [Tied(), Tied()])[1])


def test_a_meta_buffer_that_nothing_sets_is_refused():
    model = on_meta(Tied)
    model.first.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    before = [*model.parameters(), *model.buffers()]
    with pytest.raises(CheckpointError, match=r"first\.table is on the meta device.*reset_parameters"):
        load_weights(model, Tied().state_dict())
    after = [*model.parameters(), *model.buffers()]
    assert all(now is then and now.is_meta for now, then in zip(after, before, strict=True))


def bad_on_one_rank(folder):
    model, state = nbkit.wrap_fsdp(seeded(Tied)), Tied().state_dict()
    with pytest.raises(CheckpointError, match=r"does not exist\. \(on rank 1\)"):
        load_weights(model, folder / "absent" if dist.get_rank() else state)
    with pytest.raises(CheckpointError, match=r"Rank 0 has first\.weight and rank 1 does not"):
        load_weights(model, {"first.bias": state["first.bias"]} if dist.get_rank() else state, strict=False)
    with pytest.raises(CheckpointError, match="The model has no weight, bias"):
        load_weights(first_fsdp(Tied()).first, Tied().first.state_dict())
    return full_state_dict(model)


def test_a_load_happens_on_all_ranks_or_on_none(group, tmp_path):
    assert_same(group.run(bad_on_one_rank, tmp_path)[0], seeded(Tied))


def into_a_part():
    model = after_a_forward(nbkit.wrap_fsdp(Tied()))
    load_weights(model.first, seeded(Tied).first.state_dict())
    return full_state_dict(model.first)


def test_a_part_of_a_sharded_model_can_be_loaded(group):
    assert_same(group.run(into_a_part)[1], seeded(Tied).first)


def stages(folder):
    torch.manual_seed(rank := dist.get_rank())
    layer = nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match="weight differs between ranks 0 and 1"):
        save_weights(layer, folder / "all.pt")
    with pytest.raises(CheckpointError, match="Give all one path"):
        save_weights(layer, folder / f"{rank}.pt")
    save_weights(stage := nn.ModuleDict({f"layer{rank}": layer}), folder / "all.pt")
    return stage.state_dict()


def test_ranks_with_different_layers_are_all_saved_or_refused(group, tmp_path):
    first, second = group.run(stages, tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "all.pt"), {**first, **second})


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match=r"model\.safetensor' gives no format"):
        save_weights(Tied(), tmp_path / "model.safetensor")
    with pytest.raises(CheckpointError, match=r"first\.weight is on the meta device"):
        save_weights(on_meta(Tied), tmp_path / "model.pt")
    assert os.listdir(tmp_path) == []


def test_a_checkpoint_is_exported_to_safetensors(tmp_path):
    nbkit.save_checkpoint(tmp_path / "run", model=(model := Tied()), step=3)
    with pytest.raises(CheckpointError, match=r"only dense tensors by name, but model is a.*name="):
        export_checkpoint(tmp_path / "run", tmp_path / "model.safetensors")
    export_checkpoint(tmp_path / "run", tmp_path / "model.safetensors", name="model")
    export_checkpoint(tmp_path / "run", tmp_path / "model.pt", name="model")
    assert_same(load_file(tmp_path / "model.safetensors"), model)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "model.pt").stat().st_mode


@pytest.mark.parametrize("name", ["model.safetensors", "tuned.safetensors", "model.pt", "tuned.ckpt"])
def test_a_folder_stands_for_the_weights_that_were_saved_last(tmp_path, name):
    (folder := tmp_path / "net").mkdir()
    write_folder(folder, Tied().state_dict())
    torch.save(Tied().state_dict(), folder / "pytorch_model.bin")
    save_weights(tuned := Tied(), folder / name)
    save_weights(Tied(), folder / "head.pth", trainable_only=True)
    shutil.copytree(folder, tmp_path / "copy")
    os.utime(tmp_path / "copy" / name, (0, 0))
    for source in folder, tmp_path / "copy":
        load_weights(model := Tied(), source)
        assert_same(model.state_dict(), tuned)
    os.utime(folder / name, (0, 0))
    write_folder(folder, (later := Tied()).state_dict())  # as by another library
    load_weights(model, folder)
    assert_same(model.state_dict(), later)


def test_a_folder_at_a_url_stands_for_the_weights_that_were_saved_last(tmp_path):
    for name in "model.safetensors", "model.pt":
        save_weights(last := Tied(), f"memory://{tmp_path.name}/{name}")
    load_weights(model := Tied(), f"memory://{tmp_path.name}")
    assert_same(model.state_dict(), last)


def test_trainable_only_keeps_the_buffers_that_training_changed(tmp_path):
    def make():
        norms = nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True)
        return nn.Sequential(nn.Sequential(*norms).requires_grad_(False), nn.Linear(3, 1))

    model, other, x = make(), make(), torch.randn(2, 4, 3) + 5
    model(x)
    save_weights(model, tmp_path / "head.safetensors", trainable_only=True)
    assert load_weights(other, tmp_path, strict=False).missing_keys == ["0.0.weight", "0.0.bias"]
    assert torch.equal(other.eval()(x), model.eval()(x))


def test_keys_of_compiled_layers_and_absent_batch_counters_need_no_option():
    state = (want := Tied()).state_dict()
    load_weights(model := Tied(), rename_keys(state, {"blocks.0": "blocks.0._orig_mod", "num_batches": None}))
    assert_same(model.state_dict(), want)


def test_a_renamed_layer_is_not_advised_to_be_left_random():
    with pytest.raises(CheckpointError, match=r"If head\.weight is the model's blocks\.2\.weight") as caught:
        load_weights(Tied(), rename_keys(Tied().state_dict(), {"blocks.2": "head"}))
    assert "strict=False" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("weight_scale", ()), ("weight_scale", (7,)), ("scale_weight", (7, 1)), ("weight_scale_inv", (2, 2))],
)
def test_float8_weights_get_their_scales(name, shape):
    weight, scale = torch.randn(7, 8).to(torch.float8_e4m3fn), torch.rand(shape)
    load_weights(model := nn.Linear(8, 7, bias=False), {"weight": weight, name: scale})
    factors = torch.kron(scale, torch.ones(4, 4))[:7] if shape == (2, 2) else scale.view(-1, 1)
    assert torch.equal(model.weight, weight.float() * factors)


@pytest.mark.parametrize(
    "others",
    [
        {"weight_scale": torch.ones(2, 1)},  # blocks of 3 or of 4?
        {"scales.0": torch.ones(())},
        {"weight_scale": torch.ones(()), "weight_scale_2": torch.ones(())},
    ],
)
def test_a_scale_that_cannot_be_applied_is_never_passed_over(others):
    with pytest.raises(CheckpointError, match="Multiply each weight by its scale"):
        load_weights(
            nn.Linear(2, 6), {"weight": torch.ones(6, 2).to(torch.float8_e5m2)} | others, strict=False
        )


def test_a_recurrent_layer_on_the_meta_device_is_filled():
    want, x = nn.LSTM(2, 2), torch.ones(3, 2)
    load_weights(model := on_meta(lambda: nn.LSTM(2, 2)), want.state_dict())
    assert torch.equal(model(x)[0], want(x)[0])


def test_weight_norms_old_names_load_into_its_parametrization():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1, bias=False))
    load_weights(model, {"weight_g": torch.tensor([[10.0]]), "weight_v": torch.tensor([[3.0, 4.0]])})
    assert model.weight.tolist() == [[6, 8]]
