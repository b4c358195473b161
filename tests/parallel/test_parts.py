"""Checkpoints of modules that differ from rank to rank."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbkit
from nbkit import load_checkpoint, save_checkpoint
from nbkit.errors import CheckpointError, RankError
from nbkit.training import export_checkpoint
from tests.parallel import runs
from tests.parallel.runs import alone, assert_same_weights, begin, current


def layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(2, 2)


def layers(*numbers, seed=0):
    return nn.ModuleDict({f"layer{number}": layer(number + seed) for number in numbers})


def stepped(model, lr=0.1):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def states(state):
    return state["model"].state_dict(), state["optimizer"].state_dict()["state"]


def exported(path, name="model"):
    export_checkpoint(path, path / "exported.pt", name=name)
    return torch.load(path / "exported.pt")


@pytest.fixture
def halves(group, tmp_path):
    group.run(lambda: save_checkpoint(tmp_path, **stepped(layers(dist.get_rank(), dist.get_rank() + 2))))
    return tmp_path


def load_layers(path, by_rank):
    state = stepped(layers(*by_rank[nbkit.get_rank()], seed=9))
    load_checkpoint(path, **state, restore_rng=False)
    return states(state)


@pytest.mark.filterwarnings("error")
def test_parts_with_their_own_keys_load_in_any_division(group, halves):
    for division in [(0, 2), (1, 3)], [(3,), (0, 1, 2)]:
        expected = [states(stepped(layers(*numbers))) for numbers in division]
        torch.testing.assert_close(group.run(load_layers, halves, division), expected)
    torch.testing.assert_close(load_layers(halves, [(0, 1, 2, 3)]), states(stepped(layers(0, 1, 2, 3))))
    whole = states(stepped(layers(0, 2, 1, 3)))
    torch.testing.assert_close((exported(halves), exported(halves, "optimizer")["state"]), whole)


def test_every_saved_part_must_be_taken(group, halves):
    with pytest.raises(RankError, match=r"no rank's model has layer3\.bias, layer3\.weight"):
        group.run(load_layers, halves, [(0, 2), (1,)])
    with pytest.raises(CheckpointError, match=r"the model lacks layer1\.bias"):
        load_layers(halves, [(0, 2)])
    with pytest.raises(RankError, match=r"(?s)the checkpoint lacks layer4\.weight.*on rank 1"):
        group.run(load_layers, halves, [(0, 2), (1, 3, 4)])


def test_an_optimizer_of_parts_needs_its_model_and_one_rate(group, tmp_path, halves):
    state = stepped(layers(0, 2))
    with pytest.raises(CheckpointError, match="Pass their model too"):
        load_checkpoint(halves, optimizer=state["optimizer"])
    group.run(lambda: save_checkpoint(tmp_path, **stepped(layers(dist.get_rank()), lr=dist.get_rank())))
    with pytest.raises(CheckpointError, match="ranks 0, 1 had different settings"):
        load_layers(tmp_path, [(0, 1)])


def test_other_weights_under_one_key_return_to_their_ranks_or_are_refused(group, tmp_path):
    def load():
        load_checkpoint(tmp_path, model=(model := layer(9)))
        return model.state_dict()

    group.run(lambda: save_checkpoint(tmp_path, model=layer(dist.get_rank())))
    torch.testing.assert_close(group.run(load), [layer(0).state_dict(), layer(1).state_dict()])
    for refused in load, lambda: exported(tmp_path):
        with pytest.raises(CheckpointError, match="ranks 0, 1 saved different weights as weight"):
            refused()


def test_an_export_says_that_it_took_one_ranks_statistics(group, tmp_path):
    def save():
        model = nn.BatchNorm1d(1, momentum=1)
        model(torch.full((2, 1), dist.get_rank() + 1.0))
        save_checkpoint(tmp_path, model=model)

    group.run(save)
    with pytest.warns(match="what differed by rank in model, the file holds the first rank's"):
        assert exported(tmp_path)["running_mean"] == 1


def test_stages_with_the_same_keys_are_numbered_as_when_pulled(group, tmp_path):
    group.run(begin, runs.Renumbered, 2)
    group.run(lambda: save_checkpoint(tmp_path, model=current().parts[0], optimizer=current().optimizer))
    pulled, x = group.pull("run.model", rank=0), runs.batch(0)[0]
    torch.testing.assert_close(pulled(x), alone(2).model(x))
    assert list(exported(tmp_path)) == list(pulled.state_dict())
    assert_same_weights(exported(tmp_path), alone(2).model.state_dict())

    state = stepped(pulled)
    load_checkpoint(tmp_path, **state, restore_rng=False)
    save_checkpoint(tmp_path, **state)
    group.run(begin, runs.Renumbered, seed=1)
    group.run(
        lambda: load_checkpoint(
            tmp_path, model=current().model, optimizer=current().optimizer, restore_rng=False
        )
    )
    group.run(runs.train, 2)
    assert_same_weights(group.pull("run.model", rank=0).state_dict(), alone(3).model.state_dict())


class KeepsTheWhole(runs.GPipe):
    def spread(self, model):
        self.whole = nn.Sequential(model[:4], model[4:])
        return super().spread(model)

    def part(self, layers):
        return self.whole[dist.get_rank()]


def test_a_ranks_stale_copy_of_another_stage_is_not_exported(group, tmp_path):
    group.run(begin, KeepsTheWhole, 2)
    group.run(lambda: save_checkpoint(tmp_path, model=current().whole))
    assert_same_weights(exported(tmp_path), alone(2).model.state_dict())


def test_the_terms_of_a_partial_dtensor_are_summed(group, tmp_path):
    def save():
        from torch.distributed.tensor import DTensor, Partial

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        save_checkpoint(
            tmp_path, total=DTensor.from_local(torch.ones(1) + dist.get_rank(), mesh, [Partial()])
        )

    group.run(save)
    assert exported(tmp_path, "total") == 3


def test_other_frozen_parameters_are_named(tmp_path):
    model = layers(0, 1)
    model["layer0"].weight.requires_grad_(False)
    save_checkpoint(
        tmp_path, model=model, optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad])
    )
    with warnings.catch_warnings(action="error"):
        load_checkpoint(tmp_path, model=model)
    other = layers(0, 1, seed=5)
    other["layer1"].requires_grad_(False)
    said = r"layer0\.weight was frozen when saved, and not here; layer1\.bias, layer1\.weight were trained"
    with pytest.raises(CheckpointError, match=f"(?s)its groups held.*{said}"):
        load_checkpoint(tmp_path, model=other, optimizer=torch.optim.SGD(other["layer0"].parameters()))
    with pytest.warns(match=said):
        load_checkpoint(tmp_path, model=other)
    torch.testing.assert_close(other.state_dict(), model.state_dict())
    assert not other["layer1"].weight.requires_grad
