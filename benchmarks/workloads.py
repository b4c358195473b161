"""What baselines run in processes of their own. It imports only torch, so nbkit touches nothing there."""

import contextlib
import functools
import sys
import time
import types

import torch
import torch.distributed as dist


@contextlib.contextmanager
def as_main():
    """Spare a bare spawn from importing the benchmark again, which a notebook would not do either."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def first_all_reduce(rank, folder, done):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))
    done.put(rank)
    dist.destroy_process_group()


@functools.cache
def _training():
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    return model, torch.optim.SGD(model.parameters(), 1e-3), torch.randn(256, 256)


def seconds_per_step():
    """Over 50 steps, which is long enough to include one of the kernel's looks at the ranks."""
    model, optimizer, x = _training()
    dist.barrier()
    began = time.perf_counter()
    for _ in range(50):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return (time.perf_counter() - began) / 50


if __name__ == "__main__":  # under torchrun: one measurement for each line of input
    dist.init_process_group("gloo")
    while True:
        line = [sys.stdin.readline() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(line)
        if not line[0]:
            break
        seconds = seconds_per_step()
        if dist.get_rank() == 0:
            print(seconds, flush=True)
    dist.destroy_process_group()
