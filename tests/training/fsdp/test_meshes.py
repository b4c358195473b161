"""``mesh=``, on four ranks as two by two."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbkit
from nbkit.training import full_state_dict
from tests.training.fsdp.reference import fit, seeded
from tests.training.fsdp.test_uneven import Routed, wandering


@functools.cache
def two_by_two():
    return dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def even():
    return Routed(widths=(4, 4, 6, 8))


def tensor_parallel(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in model.blocks:
        parallelize_module(block, two_by_two()["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def trained_in_two_dimensions():
    torch.manual_seed(nbkit.get_rank())  # only rank 0's weights may count
    mesh = two_by_two()["dp"]
    model = nbkit.wrap_fsdp(tensor_parallel(even()), mesh=mesh)
    fit(model, wandering, [mesh.get_local_rank()], range(8))
    return full_state_dict(model), model.blocks[3].up.weight.to_local().shape


def test_it_composes_with_tensor_parallelism(group4):
    fit(model := seeded(even), wandering, [0, 1], range(8))
    for state, shape in group4.run(trained_in_two_dimensions):
        torch.testing.assert_close(state, dict(model.state_dict()), atol=1e-5, rtol=0)
        assert shape == (2, 6)


def from_meta():
    with torch.device("meta"):
        model = even()
    return full_state_dict(nbkit.wrap_fsdp(tensor_parallel(model), mesh=two_by_two()["dp"]))


def test_a_tensor_parallel_model_is_initialised_alike_but_its_parts_are_not(group4):
    first, *others = group4.run(from_meta)
    torch.testing.assert_close(others, [first] * 3, atol=0, rtol=0)
    assert len(first["blocks.3.up.weight"].unique(dim=0)) == 8


def one_model_for_each_pair():
    torch.manual_seed(nbkit.get_rank())
    model = nn.Linear(2, 3 + nbkit.get_rank() // 2)
    return full_state_dict(nbkit.wrap_fsdp(model, mesh=two_by_two()["tp"]))


def test_each_mesh_starts_from_its_own_first_rank(group4):
    for rank, state in enumerate(group4.run(one_model_for_each_pair)):
        torch.manual_seed(rank // 2 * 2)
        torch.testing.assert_close(state, dict(nn.Linear(2, 3 + rank // 2).state_dict()))


def refusals():
    mesh, model = two_by_two(), tensor_parallel(even())
    for options in ({}, {"mesh": mesh}, {"mesh": mesh["tp"]}):
        with pytest.raises(ValueError, match=r"blocks\.0\.up\.weight is already split.*mesh\['dp'\]"):
            nbkit.wrap_fsdp(model, **options)
    with pytest.raises(ValueError, match=r"'ddp' takes a mesh of shape \(replicas, 1\), not \(2,\)"):
        nbkit.wrap_fsdp(model, mesh=mesh["dp"], strategy="ddp")
    with pytest.raises(ValueError, match="shard_size=2 and mesh="):
        nbkit.wrap_fsdp(model, mesh=mesh, strategy="hybrid", shard_size=2)
    with pytest.raises(TypeError, match=r"mesh=\(2, 2\) is not a DeviceMesh"):
        nbkit.wrap_fsdp(model, mesh=(2, 2))
    return nbkit.wrap_fsdp(even(), mesh=mesh, strategy="hybrid").stem.weight.to_local().shape


def test_refusals(group4):
    assert group4.run(refusals)[0] == (3, 6)
