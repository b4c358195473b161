import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

import nbkit
from nbkit.distributed import all_gather, all_reduce_mean, average_losses, barrier, reduce_losses


def count_collectives(function):
    before = dist.group.WORLD._get_sequence_number_for_group()
    result = function()
    return result, dist.group.WORLD._get_sequence_number_for_group() - before


def means():
    rank = nbkit.get_rank()
    tensor = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True).T * (rank + 1)
    before = tensor.clone()
    return (
        all_reduce_mean([0, 0.5][rank]),
        all_reduce_mean(np.int64(rank)),
        all_reduce_mean(torch.tensor(2**40 + rank)).item(),
        all_reduce_mean(torch.tensor(60_000, dtype=torch.float16)).item(),
        all_reduce_mean(tensor).tolist(),
        torch.equal(tensor, before),
    )


def test_all_reduce_mean(group):
    assert group.run(means) == [(0.25, 0.5, 2**40 + 0.5, 60_000, [[1.5, 4.5], [3, 6]], True)] * 2


def test_a_barrier_is_a_collective(group):
    assert group.run(count_collectives, barrier) == [(None, 1)] * 2


def gathered():
    rank = nbkit.get_rank()
    return all_gather(2**70 + rank), [part.tolist() for part in all_gather(torch.arange(rank + 1))]


def test_all_gather(group):
    assert group.run(gathered) == [([2**70, 2**70 + 1], [[0], [0, 1]])] * 2


def test_alone_the_result_is_a_copy():
    tensor = torch.ones(2, dtype=torch.float64)
    all_reduce_mean(tensor).zero_()
    all_gather(tensor)[0].zero_()
    assert tensor.tolist() == [1, 1]


def reduced(dst):
    own = [{"a": torch.tensor(1.0), "b": 10, "é": math.inf}, {"c": torch.tensor([7]), "b": 20.0, "a": 2.0}]
    losses = own[nbkit.get_rank()]
    before = repr(losses)
    return *count_collectives(lambda: reduce_losses(losses, dst=dst)), repr(losses) == before


def test_reduce_losses_merges_by_name_in_one_collective(group):
    expected = {"a": 1.5, "b": 15, "c": 7, "é": math.inf}
    assert group.run(reduced, None) == [(expected, 1, True)] * 2
    assert group.run(reduced, 1) == [({}, 1, True), (expected, 1, True)]


def many_on_one_rank(count):
    losses = {f"loss/{i}": i for i in range(count * nbkit.get_rank())}
    return count_collectives(lambda: reduce_losses(losses))


@pytest.mark.parametrize(("count", "collectives"), [(0, 1), (2000, 1), (5000, 2)])
def test_any_number_of_losses(group, count, collectives):
    assert group.run(many_on_one_rank, count) == [({f"loss/{i}": i for i in range(count)}, collectives)] * 2


def test_average_losses():
    first = torch.tensor(1.0)
    assert average_losses([{"a": first, "b": 5}, {}, {"b": 7, "a": torch.tensor(2.0)}]) == {"a": 1.5, "b": 6}
    assert first == 1
    assert average_losses([]) == {}
    assert math.isnan(average_losses([{"a": math.inf}, {"a": -math.inf}])["a"])


def test_refusals():
    with pytest.raises(ValueError, match=r"'a' has shape \(2,\)"):
        reduce_losses({"a": torch.ones(2)})
    with pytest.raises(ValueError, match="dst=3"):
        reduce_losses({}, dst=3)
    with pytest.raises(TypeError, match="reduce_losses"):
        all_reduce_mean({"a": 1})
