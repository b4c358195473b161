import collections
import copy
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nbkit
from nbkit import summarize


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.embed = nn.Embedding(10, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(3))
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.embed.weight
        self.embed.requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens) * self.scale
        for block in self.blocks:
            x = block(x)
        return self.head(x)


GOLDEN = """\
module       type           output      parameters  subtotal  share       trainable  dtype     size
model        Tied           [2, 5, 10]           1       101  ░░░░░░░░░░       100%  float32    4 B
├─ embed     Embedding      [2, 5, 4]           40            ████░░░░░░         0%  float32  160 B
├─ blocks    ModuleList                                   60
│  └─ 0-2    Sequential x3  [2, 5, 4]                     60
│     ├─ 0   Linear         [2, 5, 4]           60            ██████░░░░       100%  float32  240 B
│     └─ 1   ReLU           [2, 5, 4]
└─ head      Linear         [2, 5, 10]   weight tied to embed.weight
101 parameters  61 trainable (60.40%)  404 B"""


def test_the_tree():
    text = summarize(Tied(), torch.zeros(2, 5, dtype=torch.long)).text()
    assert [line.split() for line in text.splitlines()] == [line.split() for line in GOLDEN.splitlines()]


def test_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config())
    summary = summarize(model)
    assert summary.total == sum(row.parameters for row in summary.rows) == 124_439_808
    assert [row.repeats for row in summary.rows if row.kind == "GPT2Block"] == [12]
    small = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2))
    shapes = summarize(small, kwargs={"input_ids": torch.zeros(1, 3, dtype=torch.long)})
    assert shapes.rows[0].output == "[1, 3, 50257]"


trees = st.recursive(st.integers(0, 5), lambda below: st.lists(below, max_size=4), max_leaves=12)


@given(trees, st.none() | st.integers(0, 3))
def test_rows_add_up_to_what_torch_counts(tree, depth):
    reused = nn.Linear(2, 3)
    leaves = [nn.ReLU, lambda: nn.Linear(2, 2), lambda: nn.BatchNorm1d(2), lambda: reused]
    leaves += [lambda: nn.Linear(2, 2).half().requires_grad_(False), lambda: nn.Sequential(reused)]

    def build(tree):
        return nn.Sequential(*map(build, tree)) if isinstance(tree, list) else leaves[tree]()

    model = build(tree)
    summary = summarize(model, depth=depth)
    weights = list(model.parameters())
    assert summary.total == sum(row.parameters for row in summary.rows) == sum(p.numel() for p in weights)
    assert summary.trainable == sum(row.trainable for row in summary.rows)
    assert summary.trainable == sum(p.numel() for p in weights if p.requires_grad)
    assert summary.nbytes == sum(row.nbytes for row in summary.rows)
    assert summary.nbytes == sum(t.nbytes for t in [*weights, *model.buffers()])


class Meddler(nn.Module):
    """Changes all that it can, and needs real values to run."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.rnn = nn.LSTM(4, 3)
        self.seen = []

    def forward(self, x):
        self.seen.append(random.random())
        self.norm.weight.data.add_(1)
        x = self.norm(x.add_(torch.rand_like(x)))
        return self.rnn(x[: int(x.isfinite().sum())])[0]


def test_nothing_changes():
    model, x, calls = Meddler(), torch.ones(1, 4), []
    model.rnn.eval().register_forward_hook(lambda *_: calls.append(1))
    state, torch_state, python_state = (
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
        random.getstate(),
    )
    assert summarize(model, x).rows[0].output == "[1, 3]"
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert (model.seen, calls, x.sum()) == ([], [], 4)
    assert [module.training for module in model.modules()] == [True, True, False]
    assert [len(module._forward_hooks) for module in model.modules()] == [0, 0, 1]


def test_a_large_model_that_writes_to_its_weights_keeps_them(monkeypatch):
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(4, 8, max_norm=0.1), nn.Linear(8, 3)

        def forward(self, x):
            assert x.max() < 4  # this needs real values
            self.head.weight.data[0].zero_()
            self.head.bias.data = self.head.bias.data + 1
            return self.head(self.embed(x))

    monkeypatch.setattr("nbkit.monitor.models.dry_run._COPY_LIMIT_BYTES", 0)
    model = Writer()
    state = copy.deepcopy(model.state_dict())
    assert summarize(model, torch.arange(4)).rows[0].output == "[4, 3]"
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_lazy_model_is_counted_and_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    assert (summarize(model).total, summarize(model).rows[1].dtypes) == (0, ("lazy",))
    assert summarize(model, torch.ones(2, 5)).total == 18 + 6
    assert model[0].has_uninitialized_params()
    assert model(torch.ones(2, 7)).shape == (2, 3)


def test_wrappers_and_reparametrised_weights():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    inner = nn.Sequential(checkpoint_wrapper(nn.Linear(2, 3)), nn.utils.spectral_norm(nn.Linear(3, 1)))
    rows = summarize(torch.compile(inner), torch.ones(4, 2)).rows
    assert [(row.path, row.output) for row in rows] == [("", "[4, 1]"), ("0", "[4, 3]"), ("1", "[4, 1]")]


def test_several_models_count_a_shared_part_once():
    trunk = nn.Linear(2, 2)
    summary = summarize({"actor": nn.Sequential(trunk, nn.Linear(2, 1)), "critic": nn.Sequential(trunk)})
    assert summary.total == 9
    assert summary.rows[-1].note == "same as actor.0"


def test_packed_weights_count_logically():
    model = nn.Sequential(nn.Module(), nn.Module(), nn.Module())
    model[0].weight = nn.Parameter(torch.zeros(32, 1, dtype=torch.uint8), requires_grad=False)
    model[0].weight.quant_state = SimpleNamespace(shape=(8, 8))
    model[1].weight = nn.Parameter(torch.empty(8, 4, dtype=torch.float4_e2m1fn_x2), requires_grad=False)
    model[2].bits = 4
    model[2].register_buffer("qweight", torch.zeros(1, 8, dtype=torch.int32))
    assert [(row.parameters, row.nbytes) for row in summarize(model).rows[1:]] == [(64, 32)] * 3


def test_activations_are_what_backward_needs():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    with torch.no_grad():
        estimate = summarize(model, torch.ones(100, 8)).estimate_memory()
    assert estimate.ddp.activations == 100 * (8 + 16) * 4


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"(?s)Linear could not run the example inputs \(\[2, 5\]\).*2x5"):
        summarize(nn.Linear(4, 4), torch.ones(2, 5))
    with pytest.raises(TypeError, match="describe"):
        summarize(torch.ones(2))
    with pytest.raises(ValueError, match="'lion'"):
        summarize(nn.Linear(1, 1)).estimate_memory(optimizer="lion")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamically_quantised_layers_keep_their_counts(dtype):
    model = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 2, bias=False), nn.LSTM(3, 4, 2), nn.GRUCell(3, 4)])
    summary = summarize(torch.ao.quantization.quantize_dynamic(model, dtype=dtype))
    assert (summary.total, summary.trainable) == (summarize(model).total, 0)
    width = 1 if dtype is torch.qint8 else 2
    assert summary.nbytes == sum(p.numel() * (width if p.ndim == 2 else 4) for p in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_statically_quantised_layers_are_counted():
    layers = torch.ao.nn.quantized
    assert summarize(layers.Conv2d(2, 3, 3)).total == summarize(nn.Conv2d(2, 3, 3)).total
    for dtype, nbytes in ((torch.quint8, 40), (torch.quint4x2, 20)):
        weight = torch.quantize_per_channel(torch.rand(5, 8), torch.ones(5), torch.zeros(5), 0, dtype)
        embedding = layers.Embedding(5, 8, dtype=dtype)
        embedding.set_weight(weight)
        summary = summarize(embedding)
        assert (summary.total, summary.nbytes) == (40, nbytes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
def test_quantised_layers_are_counted_in_torchscript():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)))
    assert summarize(torch.jit.script(model)).total == 58
    assert summarize(torch.jit.trace(model, torch.ones(1, 4))).total == 58
    assert summarize(torch.jit.script(torch.ao.nn.quantized.dynamic.GRU(3, 4))).total == 108


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_model_is_counted():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).eval()
    traced, plain = summarize(torch.jit.trace(model, torch.ones(2, 4))), summarize(model)
    assert (traced.total, traced.nbytes) == (plain.total, plain.nbytes)


class Masked(nn.Module):
    """It reads its mask's values, as Hugging Face's models do."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)

    def forward(self, input_ids, attention_mask=None):
        hidden = self.embed(input_ids)
        return self.head(hidden if attention_mask.to(hidden.device).all() else hidden[:, :3])


def summaries_of_a_sharded_model():
    model = nbkit.wrap_fsdp(Masked())
    batch = {"input_ids": torch.ones(2, 5, dtype=torch.long), "attention_mask": torch.eye(2, 5)}
    if nbkit.get_rank() == 1:  # alone, so that a collective would be found out
        return nbkit.summarize(model, kwargs=batch), nbkit.summarize(model, collections.UserDict(batch))


def test_a_sharded_model_runs_a_batch_whose_values_it_reads(group):
    for summary in group.run(summaries_of_a_sharded_model)[1]:
        assert [row.output for row in summary.rows] == ["[2, 3, 10]", "[2, 5, 8]", "[2, 3, 10]"]
        assert (summary.total, summary.local_total) == (170, 85)
        assert "zeros for weights" in summary.text()


def test_a_model_that_takes_a_dict_gets_it_whole():
    class Takes(nn.Linear):
        def forward(self, *args, **kwargs):
            return super().forward(args[0]["x"])

    assert nbkit.summarize(Takes(2, 3), {"x": torch.ones(2)}).rows[0].output == "[3]"
