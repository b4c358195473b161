"""Freezing, adapters, modes, parametrizations and optimizers."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import nbkit
from tests.training.fsdp.reference import assert_trains_as_one_process, batch, fit, seeded, square
from tests.training.fsdp.test_entries import Autoencoder, language_model


def thawing(model, rank, step):
    """All is frozen at first. Later steps freeze one part or another."""
    model.requires_grad_(step > 0)
    model.decoder.requires_grad_(step in (1, 5, 6, 7))
    model.encoder[1].requires_grad_(step > 1)
    return model(batch(rank, step).requires_grad_()).square().mean()


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "atol": 5e-3}], ids=str)
def test_freezing_and_unfreezing(group, options):
    assert_trains_as_one_process(group, Autoencoder, thawing, steps=9, **options)


def frozen_only_for_forward(model, rank, step):
    if step % 2 == 0:
        model.requires_grad_(False)
    loss = model(batch(rank, step).requires_grad_()).square().mean()
    model.requires_grad_(True)
    return loss


def frozen_after_evaluating(model, rank, step):
    if step == 2:
        model(batch(rank))
        model.decoder.requires_grad_(False)
    return square(model, rank, step)


@pytest.mark.parametrize("strategy", ["full", "grad_op"])
@pytest.mark.parametrize("loss", [frozen_only_for_forward, frozen_after_evaluating])
def test_freezing_while_whole_copies_are_shown(group, loss, strategy):
    assert_trains_as_one_process(group, Autoencoder, loss, strategy=strategy)


def in_another_order(model, loss, ranks, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in steps:
        total = sum(loss(model, rank, step) for rank in ranks) / len(ranks)
        model.zero_grad()
        total.backward()
        loss(model, 0, step)  # as for a metric, but without no_grad
        optimizer.step()


@pytest.mark.parametrize("strategy", ["full", "grad_op"])
def test_zeroing_and_stepping_while_whole_copies_are_shown(group, strategy):
    assert_trains_as_one_process(group, Autoencoder, train=in_another_order, strategy=strategy)


def with_lora():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(language_model("gpt2"), config).eval()


def against_the_base_model(model, rank, step):
    tokens = torch.randint(40, (2, 5), generator=torch.Generator().manual_seed(10 * step + rank))
    with torch.no_grad(), model.disable_adapter():
        base = model(tokens).logits
    model.generate(tokens, max_new_tokens=2)
    output = model(tokens, labels=tokens)
    return (output.loss + (output.logits - base).abs().mean()) / 100


def test_lora(group):
    assert_trains_as_one_process(group, with_lora, against_the_base_model, steps=3)


def modes():
    first = nbkit.get_rank() == 0
    with torch.device("cpu" if first else "meta"):
        model = Autoencoder()
    if first:
        model.eval().decoder.train().requires_grad_(False)
    nbkit.wrap_fsdp(model)
    return (
        [name for name, module in model.named_modules() if module.training],
        [name for name, weight in model.named_parameters() if not weight.requires_grad],
    )


def test_modes_and_frozen_parameters_follow_rank_zero(group):
    assert group.run(modes) == [(["decoder"], ["decoder.weight", "decoder.bias"])] * 2


NORMS = [parametrizations.weight_norm, parametrizations.spectral_norm, parametrizations.orthogonal]
NORMS += [nn.utils.weight_norm, nn.utils.spectral_norm]


def normed(norm):
    with warnings.catch_warnings(action="ignore"):  # the older functions are deprecated
        return nn.Sequential(norm(nn.Linear(6, 5)), nn.Tanh(), norm(nn.Linear(5, 5)), nn.Linear(5, 3))


def in_one_batch(model, loss, ranks, steps):
    """Spectral norm takes a step of its own in each forward."""
    fit(
        model,
        lambda _, __, step: model(torch.cat([batch(r, step) for r in ranks])).square().mean(),
        [0],
        steps,
    )


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "atol": 1e-2}], ids=str)
@pytest.mark.parametrize("norm", NORMS, ids=lambda norm: f"{norm.__module__}.{norm.__name__}")
def test_parametrized_modules(group, norm, options):
    assert_trains_as_one_process(group, partial(normed, norm), train=in_one_batch, **options)


def matrices():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 4, bias=False))


def with_optimizer(kind, model, loss, ranks, steps):
    optimizer = kind(model.parameters(), lr=0.05)

    def closure():
        optimizer.zero_grad()
        (total := sum(loss(model, rank, 0) for rank in ranks) / len(ranks)).backward()
        return nbkit.all_reduce_mean(total)

    for _ in steps:
        optimizer.step(closure)


def test_adamw_and_muon_on_replicas_need_no_warning(group):
    def strictly(kind, *args):
        with warnings.catch_warnings(action="error", category=UserWarning):
            with_optimizer(kind, *args)

    assert_trains_as_one_process(group, matrices, train=partial(strictly, torch.optim.AdamW))
    muon = partial(strictly, torch.optim.Muon)
    assert_trains_as_one_process(group, matrices, train=muon, steps=1, strategy="ddp")


def test_lbfgs_is_right_when_given_the_mean_loss(group):
    lbfgs = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    assert_trains_as_one_process(group, matrices, train=partial(with_optimizer, lbfgs), steps=2)


def optimizers():
    model, alike = nbkit.wrap_fsdp(seeded(matrices)), (square, [nbkit.get_rank()], range(1))
    with pytest.raises(RuntimeError, match="Adafactor keeps statistics over whole rows"):
        with_optimizer(torch.optim.Adafactor, model, *alike)
    with pytest.warns(match="Muon orthogonalises in bf16"):
        with_optimizer(torch.optim.Muon, model, *alike)
    with pytest.warns(match="LBFGS decides from the loss"):
        with_optimizer(partial(torch.optim.LBFGS, max_iter=1), model, *alike)
    with_optimizer(torch.optim.Adafactor, plain := seeded(matrices), *alike)
    return torch.equal(plain[0].weight, seeded(matrices)[0].weight)


def test_optimizers_that_need_whole_tensors_are_named(group):
    assert group.run(optimizers) == [False, False]


def strays():
    model = nbkit.wrap_fsdp(Autoencoder())
    model(batch(0))
    with pytest.raises(RuntimeError, match="made between a forward pass and its backward"):
        fit(model, square, [0], range(1))
    model.decoder = nn.Linear(6, 2)
    with pytest.raises(RuntimeError, match=r"decoder\.weight was added to the model after wrap_fsdp"):
        fit(model, square, [0], range(1))
    model = Autoencoder()
    model.probe.half().requires_grad_(False)
    nbkit.wrap_fsdp(model, methods="probe")(batch(0)).sum().backward()
    model.requires_grad_(True)
    with pytest.raises(TypeError, match=r"the root now has torch\.float16 and torch\.float32"):
        (model(batch(0)) + model.probe(torch.tensor(0))).sum().backward()
    return True


def test_parameters_that_would_not_be_trained_rightly_are_refused(group):
    assert group.run(strays) == [True, True]


class Clamping(nn.Linear):
    limit = 9.0

    def forward(self, x):
        self.bias.data.clamp_(max=self.limit)
        return super().forward(x)


def writes_in_forward():
    model = nbkit.wrap_fsdp(nn.Sequential(Clamping(6, 6), Clamping(6, 6)), precision="bf16")
    fit(model, square, [0], range(5))
    model[1].limit = -1.0
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"1\.bias was written to during a forward pass"):
            fit(model, square, [0], range(5))
    model[1].limit = 9.0
    fit(model, square, [0], range(1))
    with pytest.raises(RuntimeError, match="weight was written to"):
        nbkit.wrap_fsdp(nn.Embedding(4, 6, max_norm=0.01))(torch.arange(4))
    return True


def test_a_forward_that_writes_to_its_weights_is_refused(group):
    assert group.run(writes_in_forward) == [True, True]


def llama_from_meta():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    return dict(nbkit.wrap_fsdp(model).named_buffers()), dict(type(model)(config).named_buffers())


def test_a_transformers_model_initialises_itself_from_the_meta_device(group):
    ours, theirs = group.run(llama_from_meta)[1]
    assert len(ours) > 0
    torch.testing.assert_close(ours, theirs)
