"""The registry of training objects, and the one way to read and write each."""

import copy
import gc
import inspect
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import nbkit
from nbkit._torch import instances
from nbkit.parallel import state_of
from nbkit.parallel.recovery import StateSummary, inconsistencies
from nbkit.parallel.state import training_objects


def make_all():
    model = nn.Sequential(nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    return [
        ("model", model),
        ("optimizer", optimizer),
        ("scheduler", lr_scheduler.StepLR(optimizer, 1)),
        ("scaler", torch.amp.GradScaler("cpu")),
        ("average", nbkit.EMA(model)),
        ("average", AveragedModel(model)),
        ("loader", nbkit.distributed.data_loader(range(4))),
    ]


def found_without_searching_the_heap():
    def kinds():
        with mock.patch.object(instances, "search_heap", side_effect=AssertionError):
            return {id(each.value): each.kind for each in training_objects()}

    made = make_all()  # only this running function holds them
    model, optimizer = made[0][1], made[1][1]
    made += [
        *copy.deepcopy(made),
        *pickle.loads(pickle.dumps(made)),
        ("model", copy.deepcopy(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))),
        ("scheduler", lr_scheduler.ReduceLROnPlateau(optimizer)),  # never calls its base's constructor
        ("loader", DataLoader(range(4))),
    ]
    found, wanted = kinds(), {id(value): kind for kind, value in made}
    assert {key: found.get(key) for key in wanted} == wanted
    assert id(model[0]) not in found
    del made, model, optimizer
    gc.collect()
    assert not wanted.keys() & kinds().keys()


def test_a_rank_knows_its_training_objects_however_they_were_made_and_keeps_none_alive(group):
    group.run(found_without_searching_the_heap)


def test_a_plain_process_finds_them_too_and_torch_is_not_patched_there():
    made = make_all()
    found = {id(each.value): each.kind for each in training_objects()}
    assert [found[id(value)] for _, value in made] == [kind for kind, _ in made]
    assert nn.Module.__new__ is object.__new__


def signatures():
    classes = nn.Module, nn.Linear, nn.Tanh, DataLoader, torch.optim.SGD, torch.amp.GradScaler, nbkit.EMA
    return [list(inspect.signature(cls).parameters) for cls in classes]


def compile_a_function_that_makes_modules():
    def loss(x):
        return nn.MSELoss()(nn.Softmax(dim=0)(x), x)

    return torch.compile(loss, fullgraph=True, backend="eager")(torch.ones(2)).item()


def test_tracking_is_invisible_to_the_users_code(group):
    assert group.run(signatures) == [signatures()] * 2
    assert group.run(compile_a_function_that_makes_modules) == [0.25, 0.25]


@pytest.mark.parametrize("index", range(7))
def test_what_is_read_from_one_object_can_be_written_into_another(index):
    model, optimizer, scheduler, scaler, ema, averaged, loader = trained = [value for _, value in make_all()]
    next(iter(loader))
    scaler.scale(model(torch.ones(2)).sum()).backward()
    scaler.step(optimizer)
    for advance in (scaler.update, scheduler.step, ema.update, lambda: averaged.update_parameters(model)):
        advance()
    source, target = state_of(trained[index]), state_of(make_all()[index][1])
    assert str(target.read()) != str(source.read())
    target.write(source.read())
    assert str(target.read()) == str(source.read())


@pytest.mark.parametrize(
    ("held", "differ"), [(([1], [1, 2]), False), (([1, 3], [1, 2]), True), (([1], [2]), True)]
)
def test_a_model_that_only_one_rank_still_holds_is_no_replica_that_differs(held, differ):
    summaries = {
        rank: StateSummary(replicas=[("a DDP model", (0, 1), each) for each in checksums])
        for rank, checksums in enumerate(held)
    }
    assert bool(inconsistencies(summaries, {0: 1, 1: 1})) == differ
