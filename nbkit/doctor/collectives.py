"""Run on ranks: checking each kind of collective against its known result, and timing ``all_reduce``."""

import time

import torch
import torch.distributed as dist

from nbkit.distributed import get_device

_ROUNDS = 5


def wrong_answers() -> list[str]:
    """The names of the collectives that gave this rank a wrong result."""
    rank, size, device = dist.get_rank(), dist.get_world_size(), get_device()
    ranks = torch.arange(size, dtype=torch.float32, device=device)
    mine = ranks + 10 * rank
    answers = {}

    dist.all_reduce(total := mine.clone())
    answers["all_reduce"] = total, size * ranks + 10 * ranks.sum()
    dist.broadcast(last := mine.clone(), size - 1)
    answers["broadcast"] = last, ranks + 10 * (size - 1)
    dist.all_gather(parts := [torch.empty_like(mine) for _ in range(size)], mine)
    answers["all_gather"] = torch.stack(parts), ranks + 10 * ranks[:, None]
    dist.reduce_scatter(part := mine.new_empty(1), list(mine.clone().split(1)))
    answers["reduce_scatter"] = part, answers["all_reduce"][1][rank : rank + 1]
    dist.all_to_all_single(swapped := torch.empty_like(mine), mine)
    answers["all_to_all"] = swapped, rank + 10 * ranks
    before, passed = (rank - 1) % size, torch.empty_like(mine)
    ring = [dist.P2POp(dist.isend, mine, (rank + 1) % size), dist.P2POp(dist.irecv, passed, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    answers["send and recv"] = passed, ranks + 10 * before
    return [name for name, (got, wanted) in answers.items() if not torch.equal(got, wanted)]


def time_all_reduce(nbytes: int) -> float:
    """Return the mean seconds that an ``all_reduce`` of ``nbytes`` takes."""
    data = torch.zeros(nbytes // 4, device=get_device())
    dist.all_reduce(data)
    data[0].item()  # waits for a GPU
    began = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(data)
    data[0].item()
    return (time.perf_counter() - began) / _ROUNDS
