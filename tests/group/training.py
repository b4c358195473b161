"""A small training run with places to plant faults. The soak benchmark uses it too."""

import ctypes
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

import nbkit

BATCH = 8
run = SimpleNamespace()


def make_model():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16), torch.nn.Linear(16, 1)]
    return torch.nn.Sequential(*layers)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def batch(number):
    x = torch.randn(BATCH, 6, generator=torch.Generator().manual_seed(number))
    return x, x.sum(1, keepdim=True).sin()


def reference(steps):
    """The weights that one process reaches on the whole batches."""
    model = make_model()
    optimizer = make_optimizer(model)
    for number in range(steps):
        x, y = batch(number)
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def set_up(kind):
    device = nbkit.get_device()
    model = run.inner = make_model().to(device)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
    elif kind != "plain":
        from torch.distributed.fsdp import fully_shard

        shape = (2, dist.get_world_size() // 2) if kind == "hsdp" else (dist.get_world_size(),)
        names = ("replicate", "shard")[-len(shape) :]
        mesh = dist.device_mesh.init_device_mesh(device.type, shape, mesh_dim_names=names)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    run.kind, run.model, run.optimizer = kind, model, make_optimizer(model)
    sys.modules["__main__"].model = model


def step(number, *_):
    """Gradients are cleared last, so any that a fault leaves behind would spoil the next step."""
    x, y = (part.to(nbkit.get_device())[dist.get_rank() :: dist.get_world_size()] for part in batch(number))
    if run.kind == "plain":
        run.optimizer.zero_grad()
    torch.nn.functional.mse_loss(run.model(x), y).backward()
    if run.kind == "plain":
        for parameter in run.model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()
    run.optimizer.step()
    run.optimizer.zero_grad()


def fail(how, flag=None):
    """Go wrong on the last rank. For an interrupt, raise the flag and wait for it."""
    if dist.get_rank() != dist.get_world_size() - 1:
        return
    print("last words")
    if how == "raise":
        raise ValueError("planted")
    if how == "sys.exit":
        sys.exit(3)
    if how == "hard exit":
        os._exit(7)
    if how == "segfault":
        ctypes.string_at(0)
    Path(flag).touch()
    while True:
        time.sleep(0.01)


class FailsWhenLoaded:
    def __init__(self, *fault):
        self.fault = fault

    def __reduce__(self):
        return fail, self.fault


class FailsWhenPickled(FailsWhenLoaded):
    def __reduce__(self):
        fail(*self.fault)
        return int, ()


def faulty_step(number, stage, *fault):
    """A step that no rank completes."""
    if stage == "return":
        return FailsWhenPickled(*fault)
    if stage == "backward":

        def plant(module, inputs, output):
            output.register_hook(lambda grad: fail(*fault))

        # On CUDA the hook would run on autograd's own thread, which no interrupt reaches.
        with run.inner[1].register_forward_hook(plant), torch.autograd.set_multithreading_enabled(False):
            return step(number)
    if stage == "collective":
        work = dist.all_reduce(torch.ones(1 << 16, device=nbkit.get_device()), async_op=True)
        fail(*fault)
        work.wait()
    else:
        fail(*fault)
    return step(number)


def submit_fault(group, number, stage, how, flag):
    if stage == "send":
        future = group.submit(step, number, FailsWhenLoaded(how, flag))
    else:
        future = group.submit(faulty_step, number, stage, how, flag)
    if how == "interrupt":
        while not flag.exists() and not future.done():
            time.sleep(0.01)
        group.interrupt()
        flag.unlink()
    return future
