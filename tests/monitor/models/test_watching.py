import collections
import contextlib
import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint

import nbkit
from nbkit.monitor import watch_layers
from nbkit.monitor.models.watching import probes, step_stats

pytestmark = pytest.mark.usefixtures("sink")


class Poison(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * math.nan


class Bad(nn.Module):
    """Does nothing, until it is armed."""

    phase = None

    def forward(self, x):
        faults = {
            "forward": lambda: x * math.nan,
            "inf": lambda: x + math.inf,
            "backward": lambda: Poison.apply(x),
        }
        return faults.get(self.phase, lambda: x + 0)()


class Block(nn.Module):
    def __init__(self, in_place=False, checkpointed=None):
        super().__init__()
        self.up, self.gate, self.bad = nn.Linear(8, 15), nn.ReLU(in_place), Bad()
        self.down, self.checkpointed = nn.Linear(15, 8), checkpointed

    def inner(self, x):
        return self.down(self.bad(self.gate(self.up(x))))

    def forward(self, x):
        if self.checkpointed is None:
            return x + self.inner(x)
        return x + checkpoint(self.inner, x, use_reentrant=self.checkpointed)


def make(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Block(**options), Block(**options), nn.Linear(8, 8))
    with torch.no_grad():
        model[1].up.bias[:5] = -100
    return model


def batch(step, rank=0, size=1):
    return torch.randn(32, 8, generator=torch.Generator().manual_seed(step)).chunk(size)[rank]


def train(model, steps=4, *, before=bool, rank=0, size=1, passes=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        before(step)
        optimizer.zero_grad()
        for _ in range(passes):
            model(batch(step, rank, size)).square().mean().backward()
        optimizer.step()


def arm(bad, phase, at=2):
    return lambda step: setattr(bad, "phase", phase if step == at else None)


def rms(*tensors):
    return torch.cat([each.detach().flatten() for each in tensors]).square().mean().sqrt().item()


def test_figures_are_those_of_plain_torch():
    model, plain = make(), make()
    with watch_layers(model, every=2) as watch:
        train(model, 3)
    train(plain, 2)
    up, inner = plain[1].up, plain[1].up(plain[0](batch(2)))
    plain.zero_grad()
    plain(batch(2)).square().mean().backward()
    gradient, rows = rms(up.weight.grad, up.bias.grad), {row.name: row for row in watch.rows}
    assert rows["1.up"][2:5] == pytest.approx(
        (rms(inner), gradient, 0.1 * gradient / rms(up.weight, up.bias)), rel=1e-3
    )
    assert rows["1.gate"].dead == pytest.approx((inner <= 0).all(0).float().mean().item())
    assert rows["1.gate"].dead >= 1 / 3
    assert [each.step for each in rows["1.up"].history] == [0, 2]
    assert watch.finding == "No NaN or inf in 3 steps."


VARIANTS = {
    "plain": {},
    "in place": {"in_place": True},
    "checkpoint": {"checkpointed": False},
    "reentrant": {"checkpointed": True},
}


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("phase", ["forward", "backward", "inf"])
@pytest.mark.parametrize("passes", [1, 2])
def test_the_first_bad_layer_is_named_also_between_readings(options, phase, passes):
    model = make(**options)
    with watch_layers(model) as watch:
        train(model, before=arm(model[2].bad, phase), passes=passes)
    value, phase = ("inf", "forward") if phase == "inf" else ("NaN", phase)
    where = f"in the {phase} pass of layer 2.bad (Bad)"
    assert watch.finding == f"The first {value} arose on rank 0 at step 2, {where}."


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_checks_that_are_read_late_as_on_a_gpu_find_the_same(monkeypatch, phase):
    monkeypatch.setattr(probes, "is_at_hand", lambda tensor: False)
    model = make(in_place=True)
    with watch_layers(model) as watch:
        train(model, 13, before=arm(model[1].bad, phase))
    assert watch.nonfinite[:6] == (0, 2, "1.bad", "Bad", phase, "NaN")


def test_a_layer_is_not_blamed_for_its_input_or_for_the_loss():
    model = make()
    with watch_layers(model) as watch:
        model(batch(0) * math.nan)
    assert watch.finding.endswith("in the input of the model's forward pass.")
    with watch_layers(model) as watch:
        (model(batch(0)) * 0).sqrt().sum().backward()
    assert watch.finding.endswith("in the backward pass of the loss, before it reached the model.")
    with watch_layers(model) as watch:
        (model(batch(0)).sum() * math.nan).backward()
    assert watch.nonfinite.layer == ""


def test_code_between_layers_and_bad_weights_are_told_apart():
    model = make()
    model[2].inner = lambda x: model[2].down(model[2].up(x).log())
    with watch_layers(model) as watch:
        model(batch(0))
    assert watch.finding.endswith("layer 2 (Block), in its own code before layer 2.down (Linear).")
    model[1].down.weight.data[0, 0] = math.nan
    with watch_layers(model) as watch:
        model(batch(0))
    assert watch.finding.endswith("layer 1.down (Linear), whose weights are not finite.")


def test_an_update_that_spoils_the_weights_in_the_last_step_is_not_missed():
    model = make()
    with watch_layers(model) as watch:
        model(batch(0)).sum().backward()
        torch.optim.Adam(model[1].parameters(), eps=0).step()  # 0 / 0 for the dead units
    assert "at step 0, in the weights of layer 1.up (Linear), by an update" in watch.finding


def test_a_dead_layer_is_named():
    model = make()
    model[2].up.bias.data.fill_(-100)
    with watch_layers(model) as watch:
        train(model, 1)
    assert watch.finding == "No NaN or inf in 1 step, but 100% of the units of layer 2.gate (ReLU) are dead."


class Mask(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.arange(8) > 4, -math.inf)


def masked():
    return nn.Sequential(nn.Linear(8, 8), Mask(), nn.Softmax(-1), nn.Dropout(), nn.Linear(8, 8)), batch


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    return model, lambda step: (batch(step).view(4, 8, 8), nn.Transformer.generate_square_subsequent_mask(8))


def convolutions():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(144, 2)
    return nn.Sequential(*layers), lambda step: batch(step).view(4, 1, 8, 8)


def recurrent():
    return nn.LSTM(8, 8), batch


def sparse():
    return nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 8)), lambda n: torch.arange(n + 1)


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, n_positions=8)
    return transformers.GPT2LMHeadModel(config), lambda step: batch(step).abs().long()


def compiled():
    return torch.compile(make(), backend="aot_eager", fullgraph=True), batch


def hooks_on(model):
    held = [vars(module)[name] for module in model.modules() for name in vars(module) if "hooks" in name]
    held += [each._backward_hooks for each in model.parameters()]
    held += [optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]
    return sum(len(each or ()) for each in held)


@pytest.mark.parametrize("build", [masked, encoder, convolutions, recurrent, sparse, gpt2, compiled])
def test_a_healthy_model_is_accused_of_nothing_and_left_as_it_would_be(build):
    def run(watching):
        torch.manual_seed(0)
        model, inputs = build()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def forward(step):
            output = model(*given) if isinstance(given := inputs(step), tuple) else model(given)
            return output if isinstance(output, torch.Tensor) else output[0]

        before = hooks_on(model)
        with watching(model) as watch:
            for step in range(3):
                optimizer.zero_grad()
                forward(step).square().mean().backward()
                optimizer.step()
            with torch.no_grad():
                model.eval()
                last = forward(3)
        assert hooks_on(model) == before
        return watch, [last, *model.state_dict().values(), torch.get_rng_state()]

    (watch, ours), (_, plain) = run(lambda model: watch_layers(model, every=2)), run(contextlib.nullcontext)
    assert all(map(torch.equal, ours, plain))
    assert watch.finding == "No NaN or inf in 3 steps."
    assert any(row.update and row.gradient for row in watch.rows)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradscalers_overflow_is_no_fault_and_its_scale_is_not_in_the_figures(fused):
    def run(scale, phase=None):
        model, scaler = make(), torch.amp.GradScaler("cpu", init_scale=scale)
        optimizer = torch.optim.SGD(model.parameters(), lr=0, fused=fused)
        with watch_layers(model, every=1) as watch:
            for step in range(12):
                arm(model[1].bad, phase)(step)
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = model(batch(0)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return watch

    overflowing, calm = run(2.0**26), run(16.0)
    assert overflowing.finding == calm.finding == "No NaN or inf in 12 steps."
    assert "GradScaler" in overflowing.text()
    assert overflowing.rows[0].gradient == pytest.approx(calm.rows[0].gradient, rel=0.01)
    assert run(2.0**26, "forward").nonfinite[1:5] == (2, "1.bad", "Bad", "forward")


def test_a_gradscaler_that_is_not_in_use_excuses_nothing():
    model, _idle = make(), torch.amp.GradScaler("cpu")
    with watch_layers(model) as watch:
        train(model, before=arm(model[1].bad, "backward"))
    assert watch.nonfinite[1:5] == (2, "1.bad", "Bad", "backward")


def test_a_large_weights_update_is_estimated_from_a_part(monkeypatch):
    monkeypatch.setattr(step_stats, "MOST_COPIED", 2**12)
    model = nn.Linear(8, 2**12, bias=False)
    before = model.weight.clone()
    with watch_layers(model) as watch:
        train(model, 1)
    assert watch.rows[0].update == pytest.approx(rms(model.weight - before) / rms(before), rel=0.05)


def test_a_long_run_keeps_a_bounded_history_and_copies_are_not_watched(sink):
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(8, 8))
    with watch_layers(model, every=1) as watch:
        train(model, 200)
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin(batch(0) * math.nan)
            assert not any(each._forward_hooks or each._forward_pre_hooks for each in twin.modules())
    steps = [each.step for each in watch.rows[0].history]
    assert (steps[0], steps[-1], watch.nonfinite) == (0, 199, None)
    assert 16 <= len(steps) <= 34
    assert "<b>" not in watch.html()
    assert not sink.frames[0][2]
    assert sink.frames[-1][1].text() == watch.text()


def test_an_error_in_the_block_leaves_the_finding_and_no_hook(sink):
    model = make()
    before, model[1].bad.phase = hooks_on(model), "forward"
    with pytest.raises(AssertionError), watch_layers(model):
        assert model(batch(0)).isfinite().all()
    assert "layer 1.bad (Bad)" in sink.frames[-1][1].finding
    assert hooks_on(model) == before


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="'model'"):
        watch_layers("model")
    with pytest.raises(ValueError, match="every=0"):
        watch_layers(make(), every=0)


def figures_of(row):
    return [-1 if value is None else value for figures in row.history for value in figures]


def with_tensor_parallelism():
    from torch.distributed.tensor import parallel

    model, styles = wide(), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, dist.device_mesh.init_device_mesh("cpu", (2,)), styles)
    with watch_layers(model, every=2) as watch:
        train(model)
    return watch


def wide():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    model[0].bias.data[:3] = -100  # all in one rank's part
    return model


def test_figures_are_right_under_tensor_parallelism(group):
    with watch_layers(model := wide(), every=2) as alone:
        train(model)
    for ours, theirs in zip(group.run(with_tensor_parallelism)[0].rows, alone.rows, strict=True):
        assert figures_of(ours) == pytest.approx(figures_of(theirs), rel=1e-3), ours.name


def on_ranks(kind, phase=None):
    model, rank = make(), dist.get_rank()
    bad = model[2].bad
    model = DistributedDataParallel(model) if kind == "ddp" else nbkit.wrap_fsdp(model)
    with watch_layers(model, every=2) as watch:
        train(model, before=arm(bad, phase if rank else None, at=1), rank=rank, size=2)
    return watch


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_ranks_figures_are_those_of_one_process(group, kind):
    model = make()
    with watch_layers(model, every=2) as alone:
        train(model)
    for watch in group.run(on_ranks, kind):
        assert watch.finding == alone.finding
        assert [row[:2] for row in watch.rows] == [row[:2] for row in alone.rows]
        for ours, theirs in zip(watch.rows, alone.rows, strict=True):
            assert figures_of(ours) == pytest.approx(figures_of(theirs), rel=1e-3), ours.name


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_bad_layer_on_one_rank_is_named_and_not_its_echo(group, kind, phase):
    expected = f"The first NaN arose on rank 1 at step 1, in the {phase} pass of layer 2.bad (Bad)."
    assert [watch.finding for watch in group.run(on_ranks, kind, phase)] == [expected] * 2


def test_a_cell_shows_one_live_table_for_all_ranks(kernel):
    cell = kernel.run("""%%ranks
def watched():
    import time
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Threshold(9.0, [0.0, float("nan")][rank]))
    with nbkit.monitor.watch_layers(model, every=1):
        for _ in range(3):
            model(torch.ones(1, 2))
            time.sleep(0.3)
watched()
del watched
""")
    (table,) = cell.displays
    assert cell.updates
    assert table["text/plain"].startswith(
        "The first NaN arose on rank 1 at step 0, in the forward pass of layer 1"
    )
    assert "They cover all 2 ranks." in table["text/plain"]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_loss_with_finite_gradients_is_named(scaled):
    model, other, backward = make(), nn.Linear(1, 1), torch.autograd.backward
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), lr=0.1),
        torch.amp.GradScaler("cpu", enabled=scaled),
    )
    with watch_layers(model) as watch:
        for step in range(4):
            (other(torch.ones(1)) * math.nan).backward()  # it never reaches the watched model
            loss = nn.functional.cross_entropy(
                model(batch(step)), torch.full((32,), -100 if step == 2 else 1)
            )
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (
        watch.finding
        == "The first NaN arose on rank 0 at step 2, in the loss, after the model's forward pass."
    )
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert torch.autograd.backward is backward


def test_long_names_are_shown_whole():
    blocks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(2)))
    model = nn.Sequential(collections.OrderedDict(a_transformer_with_long_names=blocks))
    blocks[0].add_module("<b>", nn.Identity())
    blocks[0].register_forward_hook(lambda layer, _, output: layer.get_submodule("<b>")(output))
    with watch_layers(model) as watch:
        train(model, 1)
    for shown in (watch.text(), watch.html()):
        assert all(f"a_transformer_with_long_names.{block}" in shown for block in range(2))
    assert "&lt;b&gt;" in watch.html()
