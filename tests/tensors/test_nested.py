import argparse
import dataclasses
import enum
import json
import math
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from nbkit.tensors import batch_size, find_nonfinite, serialize, to, to_local

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    y: object = "label"


def nests(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.lists(inner, max_size=3),
            st.tuples(inner, inner),
            st.builds(Pair, inner, inner),
            st.builds(Batch, inner, inner),
            *(
                st.dictionaries(st.text(max_size=2), inner, max_size=3).map(k)
                for k in (dict, OrderedDict, UserDict)
            ),
        ),
        max_leaves=8,
    )


@given(nests(st.sampled_from([torch.ones(1), torch.ones(1).long(), torch.ones(1).bool(), "text", None, 1.5])))
def test_to_changes_floats_and_nothing_else(data):
    before = repr(data)
    moved = to(data, "cpu", torch.float64)
    assert repr(moved) == before.replace("tensor([1.])", "tensor([1.], dtype=torch.float64)")
    assert repr(data) == before


def test_to_keeps_a_default_factory_and_a_packed_sequence():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    moved = to(defaultdict(list, packed=packed), "meta")
    assert moved["new"] == []
    assert moved["packed"].data.is_meta
    assert moved["packed"].batch_sizes.tolist() == [2, 1]


def test_channels_last_applies_at_the_matching_rank_only():
    data = [torch.zeros(2, 3), torch.zeros(2, 3, 4, 4), torch.zeros(2, 3, 4, 4, 4)]
    assert [x.stride(1) for x in to(data, memory_format=torch.channels_last)] == [1, 1, 64]
    assert [x.stride(1) for x in to(data, memory_format=torch.channels_last_3d)] == [1, 16, 1]


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(3, 2),
        (torch.zeros(3, 5), torch.zeros(3)),
        [np.zeros((3, 5)), np.zeros(3)],
        {"step": torch.tensor(1), "tokens": [torch.zeros(5), torch.zeros(9), torch.zeros(2)]},
        ([torch.zeros(5), torch.zeros(9), torch.zeros(2)], ["a", "b", "c"]),
        Batch({"inner": torch.zeros(3)}),
        ["a", "b", "c"],
    ],
)
def test_batch_size(batch):
    assert batch_size(batch) == 3


def test_refusals():
    with pytest.raises(ValueError, match="no tensor"):
        batch_size({"step": 3})
    with pytest.raises(ValueError, match="dtype='int64'"):
        to([], dtype="int64")
    with pytest.raises(ValueError, match="both become '1'"):
        serialize({1: "a", "1": "b"})


@given(nests(st.floats() | st.floats(width=32).map(np.float32) | st.floats().map(torch.tensor) | st.binary()))
def test_serialize_gives_strict_json(data):
    values = serialize(data)
    assert json.loads(json.dumps(values, allow_nan=False)) == values


def test_serialize_values():
    loop, shared = [1], [2]
    loop.append(loop)
    data = {
        (1, "a"): np.int64(3),
        None: Batch(np.array([[math.nan, -math.inf]]), np.True_),
        "loop": loop,
        "twice": [shared, shared],
        "rest": argparse.Namespace(path=Path("/x"), mode=enum.Enum("Mode", {"A": "a"}).A, tags={"b", "a"}),
    }
    assert serialize(data) == {
        '[1, "a"]': 3,
        "null": {"x": [["NaN", "-Infinity"]], "y": True},
        "loop": [1, "<cycle>"],
        "twice": [[2], [2]],
        "rest": {"path": "/x", "mode": "a", "tags": ["a", "b"]},
    }


def test_find_nonfinite_in_a_model_and_in_numbers():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    assert find_nonfinite(model) == {}
    model[0].weight.grad = torch.tensor([math.nan, math.inf])
    model[0].running_var[0] = math.inf
    assert find_nonfinite({"model": model, "loss": math.nan, "name": "x"}) == {
        "model.0.weight.grad": {"nan": 1, "inf": 1},
        "model.0.running_var": {"nan": 0, "inf": 1},
        "loss": {"nan": 1, "inf": 0},
    }


def sharded_facts():
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    whole = torch.tensor([0, 1, 2, math.nan])
    data = {
        "split": distribute_tensor(whole, mesh, [Shard(0)]),
        "copied": distribute_tensor(whole, mesh, [Replicate()]),
    }
    awaited = to_local(all_reduce(torch.ones(1), "sum", dist.group.WORLD))
    return find_nonfinite(data), to_local(data["split"])[0].item(), type(awaited), awaited.item()


def test_sharded_and_asynchronous_tensors(group):
    found = {"split": {"nan": 1, "inf": 0}, "copied": {"nan": 1, "inf": 0}}
    assert group.run(sharded_facts) == [(found, 0, torch.Tensor, 2), (found, 2, torch.Tensor, 2)]
