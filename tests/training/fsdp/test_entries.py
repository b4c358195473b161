"""Entering a sharded model by other ways than calling it."""

import inspect
import pickle

import pytest
import torch
from torch import nn

import nbkit
from tests.training.fsdp.reference import assert_trains_as_one_process, batch, seeded


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        return self.layer(x).tanh()

    def invert(self, x):
        return x @ self.layer.weight


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), Stage(), Stage())
        self.decoder, self.probe = nn.Linear(6, 6), nn.Embedding(3, 6)

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z, *, gain=1):
        return gain * self.decoder(z)

    def forward(self, x):
        return self.decode(self.encode(x))

    def polish(self, x, times):
        for _ in range(times):
            x = self(x)
        return self.decoder(x)

    def score(self, x):
        return self(x) @ self.probe.weight.T

    def undo(self, x):
        return self.encoder[1].invert(self.decoder(x))

    def peek(self, x):
        return x @ self.encoder[1].layer.weight


WAYS = {
    "common methods": (lambda model, x, rank: model.decode(model.encode(x), gain=2), ()),
    "common submodules": (lambda model, x, rank: model.decoder(model.encoder(x)), ()),
    "forward by name": (lambda model, x, rank: model.forward(x), ()),
    "another on each rank": (lambda model, x, rank: model.decode(x) if rank else model(x), ()),
    "a block first": (lambda model, x, rank: model(model.encoder[2](x)), ()),
    "a loop of any length": (lambda model, x, rank: model.polish(x, 1 + 2 * rank), "polish"),
    "a block's method": (lambda model, x, rank: model.undo(x), ["undo", "invert"]),
    "a named submodule": (lambda model, x, rank: model.probe(torch.tensor(rank)), ["probe"]),
}


@pytest.mark.parametrize("way", WAYS)
def test_training_through(group, way):
    def loss(model, rank, step):
        return WAYS[way][0](model, batch(rank, step), rank).square().mean()

    assert_trains_as_one_process(group, Autoencoder, loss, methods=WAYS[way][1])


def test_methods_compute_in_bf16_and_return_float32(group):
    def encoded():
        return nbkit.wrap_fsdp(seeded(Autoencoder), precision="bf16").encode(batch(0))

    result, exact = group.run(encoded)[0], seeded(Autoencoder).encode(batch(0))
    assert torch.equal(result, result.bfloat16().float())
    torch.testing.assert_close(result, exact, atol=0.02, rtol=0)


def unnamed():
    model = nbkit.wrap_fsdp(seeded(Autoencoder), methods=["undo", "peek"])
    with pytest.raises(RuntimeError, match=r"model\.score\(\) uses sharded.*\['score'\]"), torch.no_grad():
        model.score(batch(0))
    with pytest.raises(RuntimeError, match=r"submodule probe uses sharded weights.*methods=\['probe'\]"):
        model.probe(torch.arange(2))
    with pytest.raises(RuntimeError, match=r"submodule encoder\.0 uses sharded weights"):
        model.encoder[0](batch(0))
    with pytest.raises(RuntimeError, match=r"encoder\.1\.invert\(\) uses sharded.*methods=\['invert'\]"):
        model.undo(batch(0))
    with pytest.raises(RuntimeError, match="outside that block's forward"):
        model.peek(batch(0))
    return model(batch(0))


def test_an_unnamed_way_in_is_an_error_that_says_what_to_name(group):
    torch.testing.assert_close(group.run(unnamed)[0], seeded(Autoencoder)(batch(0)))


def test_bad_names():
    with pytest.raises(ValueError, match="methods='encdoe' is neither"):
        nbkit.wrap_fsdp(Autoencoder(), methods=["encdoe"])
    with pytest.raises(TypeError, match="methods takes names"):
        nbkit.wrap_fsdp(Autoencoder(), methods=[Autoencoder.encode])


def test_nothing_of_it_comes_back_with_the_model(group):
    def wrapped():
        model = nbkit.wrap_fsdp(seeded(Autoencoder), methods=["polish", "invert", "probe"])
        return model, list(inspect.signature(model.decode).parameters)

    (model, parameters), plain = group.run(wrapped)[0], seeded(Autoencoder)
    assert parameters == ["z", "gain"]
    assert b"nbkit" not in pickle.dumps(model)
    for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert {key: bool(value) for key, value in vars(ours).items()} == {
            key: bool(value) for key, value in vars(theirs).items()
        }
    assert torch.equal(model.polish(batch(0), 1), plain.polish(batch(0), 1))


def language_model(kind):
    import transformers

    ids = {"vocab_size": 40, "eos_token_id": None, "pad_token_id": 0}
    if kind == "gpt2":
        config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, bos_token_id=0, **ids)
        config.initializer_range = 1.0
        return transformers.GPT2LMHeadModel(config).eval()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "initializer_factor": 5.0}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **ids)
    return transformers.T5ForConditionalGeneration(config).eval()


def generated(kind):
    plain, sharded = (seeded(lambda: language_model(kind)) for _ in range(2))
    nbkit.wrap_fsdp(sharded)
    rank = nbkit.get_rank()
    prompt = torch.tensor([[3, 4, 5 + rank]])
    return [
        [
            model.generate(prompt, max_new_tokens=3 + 4 * rank, do_sample=False, **options).tolist()
            for options in ({}, {"synced_gpus": False}, {"synced_gpus": False, "num_beams": 2})
        ]
        for model in (sharded, plain)
    ]


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_generating_to_different_lengths(group, kind):
    (first, first_alone), (second, second_alone) = group.run(generated, kind)
    assert (first, second) == (first_alone, second_alone)
    assert len(first[0][0]) + 4 == len(second[0][0])
