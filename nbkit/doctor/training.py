"""Run on ranks: a small training run whose correct weights are known, and faults to plant in a step."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import nbkit
from nbkit.training import full_state_dict

_SAMPLES_PER_RANK = 4
_CHUNK_BYTES = 1 << 24


def _model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def _loss(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).sin())


def _batch(number: int, size: int) -> torch.Tensor:
    return torch.randn(size * _SAMPLES_PER_RANK, 6, generator=torch.Generator().manual_seed(number))


def reference_weights(steps: int, size: int) -> dict[str, torch.Tensor]:
    """Return the weights that one plain process reaches on the batches of ``size`` ranks."""
    model = _model()
    optimizer = _optimizer(model)
    for number in range(steps):
        _loss(model, _batch(number, size)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


class ToyRun:
    """One rank's model, optimizer and step count. ``kind`` is "DDP" or "FSDP"."""

    def __init__(self, kind: str) -> None:
        self.layers = _model().to(nbkit.get_device())
        self.model: nn.Module = (
            nn.parallel.DistributedDataParallel(self.layers, bucket_cap_mb=1e-4)
            if kind == "DDP"
            else nbkit.wrap_fsdp(self.layers, blocks=nn.Linear)
        )
        self.optimizer, self.steps = _optimizer(self.model), 0
        self.end = sys.maxsize

    def train(self, steps: int) -> None:
        """Take some steps. Gradients are cleared last, so that any left by a fault show in the weights."""
        rank, size = dist.get_rank(), dist.get_world_size()
        for _ in range(steps):
            _loss(self.model, _batch(self.steps, size)[rank::size].to(nbkit.get_device())).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.steps += 1


def current_run() -> ToyRun:
    run: ToyRun = vars(sys.modules["__main__"])["run"]
    return run


def begin(kind: str, steps: int) -> None:
    vars(sys.modules["__main__"])["run"] = ToyRun(kind)
    train(steps)


def train(steps: int) -> None:
    current_run().train(steps)


def train_until_told() -> None:
    while current_run().steps < current_run().end:
        train(1)


def inspect_and_set_end() -> int:
    """In a pause, leave stray gradients that must not reach the run, and have it end three steps later."""
    _loss(current_run().model, _batch(0, 1).to(nbkit.get_device())).backward()
    current_run().end = current_run().steps + 3
    return current_run().end


def weights() -> dict[str, torch.Tensor]:
    return full_state_dict(current_run().model)


def save(folder: str) -> None:
    nbkit.save_checkpoint(
        folder, model=current_run().model, optimizer=current_run().optimizer, steps=current_run().steps
    )


def load(folder: str) -> None:
    current_run().steps = nbkit.load_checkpoint(
        folder, model=current_run().model, optimizer=current_run().optimizer
    )["steps"]


def step_with(fault: Callable[..., None], *args: Any) -> None:
    """Take a step in which the last rank calls ``fault`` half way through the backward pass."""

    def plant(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if dist.get_rank() == dist.get_world_size() - 1:
            output.register_hook(lambda grad: fault(*args))

    # On CUDA the hook would run on autograd's own thread, which no interrupt reaches.
    with (
        current_run().layers[1].register_forward_hook(plant),
        torch.autograd.set_multithreading_enabled(False),
    ):
        train(1)


def step_without_the_last_rank() -> None:
    train(int(dist.get_rank() < dist.get_world_size() - 1))


def raise_error() -> None:
    raise ValueError("planted")


def run_out_of_memory() -> None:
    """Allocate until that fails. On a GPU this fills a small quota, since other jobs may share the card."""
    device, held = nbkit.get_device(), []
    if device.type == "cuda":
        quota = torch.cuda.memory_reserved() + 8 * _CHUNK_BYTES
        torch.cuda.set_per_process_memory_fraction(quota / torch.cuda.mem_get_info()[1])
    while True:
        held.append(
            torch.empty(_CHUNK_BYTES if device.type == "cuda" else 1 << 60, dtype=torch.uint8, device=device)
        )


def lift_quota() -> None:
    if nbkit.get_device().type == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)


def wait_for_interrupt(flag: Path) -> None:
    flag.touch()
    while True:
        time.sleep(0.01)


def assert_on_device() -> None:
    device = nbkit.get_device()
    torch.ones(2, device=device)[torch.tensor([5], device=device)].item()


def check_repeatable() -> tuple[bool, str]:
    """Run ``check_determinism`` on a short training step, and return its verdict and its text."""

    def short_run() -> torch.Tensor:
        layers = nn.Conv2d(3, 8, 3), nn.Dropout(0.2), nn.Flatten(), nn.Linear(8 * 36, 4)
        model = nn.Sequential(*layers).to(device := nbkit.get_device())
        loss: torch.Tensor = model(torch.randn(4, 3, 8, 8, device=device)).square().mean()
        loss.backward()
        dist.all_reduce(
            total := torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        )
        return total

    with nbkit.set_determinism():
        nbkit.seed_everything(0)
        report = nbkit.check_determinism(short_run)
    return report.ok, report.text()
