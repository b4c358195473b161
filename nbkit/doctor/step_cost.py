"""On a rank: the time of a DDP step here, and in a twin process in which nbkit has touched nothing."""

import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

from nbkit.distributed import get_device, get_rank, get_world_size

_ROUNDS, _STEPS = 7, 10
_TWIN = f"import sys, {__name__} as cost; cost.serve_as_twin(*sys.argv[1:])"


class _Loop:
    """A training loop that never waits for the GPU of its own accord."""

    def __init__(self) -> None:
        device = get_device()
        width, batch = (2048, 512) if device.type == "cuda" else (256, 128)
        layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).to(device)
        self._model = nn.parallel.DistributedDataParallel(layers)
        self._optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-5)
        self._x = torch.randn(batch, width, device=device)
        self.seconds_per_step()

    def seconds_per_step(self) -> float:
        dist.all_reduce(self._x[0, :1].clone())
        self._x[0, 0].item()
        began = time.perf_counter()
        for _ in range(_STEPS):
            self._model(self._x).square().mean().backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        self._x[0, 0].item()
        return (time.perf_counter() - began) / _STEPS


def compare(meeting_file: str) -> tuple[float, float]:
    """The median seconds of a step here and in the twin, which take turns."""
    command = [sys.executable, "-c", _TWIN, str(dist.get_backend()), meeting_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as twin:
        assert twin.stdout
        loop, here, there = _Loop(), [], []
        for _ in range(_ROUNDS):
            print(file=twin.stdin, flush=True)
            answer = next((line for line in twin.stdout if line.startswith("seconds ")), None)
            if answer is None:
                raise RuntimeError(f"The plain twin process exited with status {twin.wait()}.")
            there.append(float(answer.split()[1]))
            here.append(loop.seconds_per_step())
        twin.communicate()
    return statistics.median(here), statistics.median(there)


def serve_as_twin(backend: str, meeting_file: str) -> None:
    if get_device().type == "cuda":
        torch.cuda.set_device(get_device())
    dist.init_process_group(backend, f"file://{meeting_file}", rank=get_rank(), world_size=get_world_size())
    loop = _Loop()
    for _ in sys.stdin:
        print("seconds", loop.seconds_per_step(), flush=True)
    dist.destroy_process_group()
