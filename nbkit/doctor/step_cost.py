"""Run on ranks: timing a training step here, and in a baseline process that nbkit has not set up.

Each rank starts one baseline process, and those form a process group of their own. A rank sends the kind of
step over stdin, and reads the seconds back from stdout.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import nn

import nbkit
from nbkit.distributed import get_device, get_rank, get_world_size

_ROUNDS, _STEPS = 7, 8
_LEAST_STEP_S, _WIDTHS = 0.015, (256, 512, 1024, 2048, 4096)
_BASELINE = f"import sys, {__name__} as cost; cost.serve_as_baseline(*sys.argv[1:])"


class _TimedLoop:
    """A small training loop that waits for the GPU only at the start and the end of a timing."""

    def __init__(self, kind: str, width: int) -> None:
        self._model = _wrap(nn.Sequential(*(nn.Linear(width, width) for _ in range(4))), kind)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-5)
        self._x = torch.randn(width // 2, width, device=get_device())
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


def _wrap(layers: nn.Sequential, kind: str) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    layers.to(device := get_device())
    if kind == "DDP":
        return nn.parallel.DistributedDataParallel(layers)
    if kind == "wrap_fsdp":
        return nbkit.wrap_fsdp(layers, blocks=nn.Linear)
    mesh = dist.device_mesh.init_device_mesh(device.type, (get_world_size(),))
    for module in (*layers, layers):
        fully_shard(module, mesh=mesh)
    return layers


def _fitting_width() -> int:
    """Return the least model width at which a step takes long enough to resemble a real one."""
    for width in _WIDTHS:
        if nbkit.all_reduce_mean(_TimedLoop("DDP", width).seconds_per_step()) >= _LEAST_STEP_S:
            break
    return width


def baseline_environment(user_settings: Mapping[str, str | None]) -> dict[str, str]:
    """Return this rank's environment with nbkit's settings put back to the user's. None unsets a variable."""
    variables = {**os.environ, **user_settings}
    if "NCCL_HOSTID" in os.environ:  # ranks that share a card cannot do without this one
        variables["NCCL_NVLS_ENABLE"] = "0"
    return {name: value for name, value in variables.items() if value is not None}


def compare(meeting_file: str, user_settings: Mapping[str, str | None]) -> dict[str, tuple[float, float]]:
    """Return the median seconds of each kind of step, here and in the baseline. The two take turns."""
    command = [
        sys.executable,
        "-c",
        _BASELINE,
        str(dist.get_backend()),
        meeting_file,
        str(width := _fitting_width()),
    ]
    pipe, times = subprocess.PIPE, {}
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=baseline_environment(user_settings)
    ) as baseline:
        assert baseline.stdout
        for name, ours, theirs in (
            ("a DDP step", "DDP", "DDP"),
            ("an FSDP step", "wrap_fsdp", "fully_shard"),
        ):
            loop, here, there = _TimedLoop(ours, width), [], []
            for _ in range(_ROUNDS):
                print(theirs, file=baseline.stdin, flush=True)
                answer = next((line for line in baseline.stdout if line.startswith("seconds ")), None)
                if answer is None:
                    raise RuntimeError(f"The plain baseline process exited with status {baseline.wait()}.")
                there.append(float(answer.split()[1]))
                here.append(loop.seconds_per_step())
            times[name] = statistics.median(here), statistics.median(there)
        baseline.communicate()
    return times


def serve_as_baseline(backend: str, meeting_file: str, width: str) -> None:
    if get_device().type == "cuda":
        torch.cuda.set_device(get_device())
    dist.init_process_group(backend, f"file://{meeting_file}", rank=get_rank(), world_size=get_world_size())
    loops: dict[str, _TimedLoop] = {}
    for kind in map(str.strip, sys.stdin):
        loops[kind] = loops.get(kind) or _TimedLoop(kind, int(width))
        print("seconds", loops[kind].seconds_per_step(), flush=True)
    dist.destroy_process_group()
