import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import nbkit
from nbkit.runtime import check_replicas
from tests.training.models import Net, train


def test_a_whole_training_run_with_every_generator_repeats():
    def run():
        model = nn.Sequential(
            nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout(), nn.TransformerEncoderLayer(4, 2, 8)
        )
        lstm = nn.LSTM(4, 4)
        optimizer = torch.optim.AdamW([*model.parameters(), *lstm.parameters()], foreach=True)
        for _ in range(2):
            x = torch.randn(3, 2, 4) * random.random() + torch.from_numpy(np.random.rand(4)).float()
            lstm(model(x))[0].sum().backward()
            optimizer.step()
        filled = torch.empty(1000)
        filled[torch.arange(500)] = 1
        filled[500:] = 2
        return filled

    report = nbkit.check_determinism(run, runs=3)
    assert report.ok, report
    assert report.operations > 100


def test_it_names_the_first_operation_and_its_line():
    def run():
        x = torch.randn(3) + 1
        noise = torch.as_tensor(np.random.default_rng().random(3))  # <b>
        return x + noise

    report = nbkit.check_determinism(run)
    assert not report
    assert report.difference.line == run.__code__.co_firstlineno + 2
    assert report.difference.file == __file__
    assert "default_rng()" in report.text()
    assert "&lt;b&gt;" in report.html()
    assert "input already differed" in report.difference.cause


def test_a_private_generator_is_told_from_a_changed_input():
    generator = torch.Generator()
    difference = nbkit.check_determinism(lambda: torch.rand(2, generator=generator)).difference
    assert difference.operation == "aten.rand.generator"
    assert "inputs were equal" in difference.cause


def test_one_bit_in_backward_on_the_third_run():
    factors = iter([1, 1, 1 + 2**-23])

    def run():
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda grad: grad * next(factors))
        x.sum().backward()

    difference = nbkit.check_determinism(run, runs=3).difference
    assert (difference.run, difference.operation) == (3, "aten.mul.Tensor")


def test_other_paths_and_plain_results():
    count = itertools.count()
    branching = nbkit.check_determinism(lambda: torch.ones(1).neg() if next(count) else torch.ones(1))
    assert "another path" in branching.difference.cause
    assert nbkit.check_determinism(lambda: {"n": next(count)}).difference.operation == "the return value"
    assert nbkit.check_determinism(lambda: torch.zeros(1) / 0).ok
    with pytest.raises(ValueError, match="runs=1"):
        nbkit.check_determinism(print, runs=1)


def test_sharded_training_repeats(group):
    reports = group.run(nbkit.check_determinism, lambda: train(nbkit.wrap_fsdp(Net(dropout=0.5)), 2))
    assert all(reports), reports


def drift(strategy, **options):
    model = nbkit.wrap_fsdp(Net(), strategy=strategy, **options)
    train(model, 1)
    before = check_replicas(model)
    if nbkit.get_rank() == 3:
        nbkit.tensors.to_local(model.blocks[1].up.bias.detach()).add_(1e-6)
    model.scale += nbkit.get_rank() == 0
    return before.ok, check_replicas(model), list(check_replicas(model, buffers=True).drifted)


def test_drifted_parameters_are_named_with_their_ranks(group4):
    ok, report, with_buffers = group4.run(drift, "ddp")[0]
    assert ok
    assert report.drifted == {"blocks.1.up.bias": [[0, 1, 2], [3]]}
    assert "ranks 0-2  |  rank 3" in report.text()
    assert with_buffers == ["blocks.1.up.bias", "scale"]
    assert group4.run(drift, "hybrid", shard_size=2)[0][1].drifted == {"blocks.1.up.bias": [[1], [3]]}
    assert "Nothing to compare" in group4.run(drift, "full")[0][1].text()
