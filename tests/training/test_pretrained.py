"""``load_weights`` gives the outputs of ``from_pretrained``, on tiny models with real files' quirks."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.errors import CheckpointError
from nbkit.training import full_state_dict, load_weights, rename_keys, save_weights

TOKENS = torch.arange(2, 8)[None]
LAYER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYER | {"vocab_size": 16, "intermediate_size": 8}
T5 = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
OLD_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
# The class, its config, and how the published file differs from what save_pretrained writes now.
MODELS = {
    "own head": (
        "T5ForConditionalGeneration",
        T5 | {"tie_word_embeddings": False},
        lambda state: state | {"lm_head.weight": torch.randn(16, 8), OLD_BIAS: torch.ones(32, 2)},
    ),
    "masks and no prefix": (
        "GPT2LMHeadModel",
        {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8},
        lambda state: rename_keys(state, {"transformer.": ""}) | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)},
    ),
    "old names": (
        "BertModel",
        TEXT,
        lambda state: (
            rename_keys(state, {"Norm.weight": "Norm.gamma", re.compile("^"): "bert."})
            | {"bert.embeddings.position_ids": torch.arange(512)[None]}
        ),
    ),
    "split tensors": (
        "Dinov2Model",
        LAYER | {"image_size": 4, "patch_size": 2, "use_swiglu_ffn": True},
        dict,
    ),
    "joined experts": ("MixtralModel", TEXT | {"num_key_value_heads": 2, "num_local_experts": 11}, dict),
}


def new_model(kind, device="meta"):
    import transformers

    cls = getattr(transformers, MODELS[kind][0])
    with torch.device(device):
        return cls(cls.config_class(**MODELS[kind][1]))


def published(kind, folder):
    (model := new_model(kind, "cpu")).save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file(MODELS[kind][2](load_file(file)), file, {"format": "pt"})
    return type(model).from_pretrained(folder)


def output(model):
    if model.main_input_name == "pixel_values":
        return model.eval()(torch.linspace(0, 1, 48).view(1, 3, 4, 4))[0]
    return model.eval()(TOKENS, **{"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})[0]


@pytest.mark.parametrize("kind", MODELS)
def test_a_published_folder_gives_the_same_outputs_and_goes_back(tmp_path, kind):
    want = output(published(kind, tmp_path))
    model = new_model(kind)
    assert load_weights(model, tmp_path) == ([], [])
    torch.testing.assert_close(output(model), want)
    save_weights(model, tmp_path / "model.safetensors")
    load_weights(again := new_model(kind), tmp_path)
    for other in again, type(model).from_pretrained(tmp_path):
        torch.testing.assert_close(output(other), want)


def sharded(kind, folder):
    model = nbkit.wrap_fsdp(new_model(kind))
    if kind == "own head":
        with pytest.raises(CheckpointError, match="untie them in a new model") as caught:
            load_weights(model, folder)
        exec(str(caught.value).split("`")[1], {"torch": torch, "model": (model := new_model(kind))})
        nbkit.wrap_fsdp(model)
    load_weights(model, folder)
    return full_state_dict(model)


@pytest.mark.parametrize("kind", ["own head", "split tensors"])
def test_a_sharded_model_loads_alike_or_is_given_a_line_that_unties_it(group, tmp_path, kind):
    want = dict(published(kind, tmp_path).state_dict())
    torch.testing.assert_close(group.run(sharded, kind, tmp_path)[1], want, rtol=0, atol=0)


def test_a_head_is_not_untied_behind_an_optimizers_back(tmp_path):
    published("own head", tmp_path)
    optimizer = torch.optim.SGD((model := new_model("own head", "cpu")).parameters())
    with pytest.raises(CheckpointError, match="or make an optimizer"):
        load_weights(model, tmp_path)
    assert model.lm_head.weight is optimizer.param_groups[0]["params"][0]
