import collections
import dataclasses
import math
from argparse import Namespace

import numpy as np
import pytest
import torch

from nbkit import describe


def test_nested_data():
    @dataclasses.dataclass
    class Batch:
        pair: tuple
        extra: dict

    pair = collections.namedtuple("Pair", "x y")(
        torch.tensor([1, math.nan, 3, -math.inf]), np.arange(6)[::-2]
    )
    rows = describe(Batch(pair, {"<b>": [0.5] * 10})).rows
    assert [row.name for row in rows] == ["data", "pair", "x", "y", "extra", "<b>"]
    assert [(row.shape, row.low, row.high, row.mean, row.nan, row.inf) for row in rows if row.shape] == [
        ((4,), 1, 3, 2, 1, 1),
        ((3,), 1, 5, 3, 0, 0),
        ((10,), 0.5, 0.5, 0.5, 0, 0),
    ]


@pytest.mark.parametrize(
    ("array", "mean"),
    [
        (torch.tensor([True, False]), 0.5),
        (torch.full((70000,), 2.0, dtype=torch.float16), 2),
        (torch.ones(2).to(torch.float8_e4m3fn), 1),
        (torch.tensor([3 + 4j]), 5),
        (torch.eye(3).to_sparse(), 1),
        (torch.tensor(2.0, requires_grad=True), 2),
        (torch.arange(3.0).expand(1, 2**20, 3), 1),
        (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged), 1),
        (torch.ones(0, 3), None),
        (torch.ones(3, device="meta"), None),
        (torch.nn.UninitializedParameter(), None),
        (np.array(["a"]), None),
        (np.array(2, ">u2"), 2),
    ],
)
def test_every_kind_of_array(array, mean):
    description = describe(array)
    assert description.rows[0].mean == (mean and pytest.approx(mean))
    assert type(array).__name__ in description.text()


def test_cycles_huge_containers_and_iterators():
    numbers = iter(range(3))
    data = {"numbers": numbers, "names": ["x" * 10**6] * 10**6}
    data["self"] = data
    wide = []
    for _ in range(2000):
        wide = [wide] * 50
    text = describe(data).text()
    assert "cycle back to data" in text
    assert "999,980 more" in text
    assert len(text) < 5000
    assert next(numbers) == 0
    assert len(describe(wide).rows) < 220


def test_parsed_arguments_are_opened():
    assert describe(Namespace(x=torch.tensor(float("nan")))).rows[1].nan == 1
