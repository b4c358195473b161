"""One small training run, spread in each way, and the same run in one plain process."""

import sys
import time
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import nbkit

DEVICE = torch.device("cpu")
"""The GPU tests set it on their ranks."""


class Trap(torch.autograd.Function):
    """Springs what ``planted`` holds, in the forward or the backward pass."""

    planted = None
    passes = 0
    """How many times it lets a pass through first."""

    @classmethod
    def spring(cls, where):
        if cls.planted and cls.planted[0] == where:
            cls.passes -= 1
            if cls.passes < 0:
                cls.planted[1]()

    @staticmethod
    def forward(ctx, x):
        Trap.spring("forward")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Trap.spring("backward")
        return gradient


class Squash(nn.Module):
    def forward(self, x):
        return Trap.apply(x).tanh()


def plain_model(seed=0):
    """Only the last layer's sizes do not divide evenly, so that tensor parallelism can split the others."""
    torch.manual_seed(seed)
    sizes = [(6, 8), (8, 12), (12, 8), (8, 3)]
    return nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(*size), Squash()))).to(DEVICE)


def batch(number):
    x = torch.randn(16, 6, generator=torch.Generator().manual_seed(number)).to(DEVICE)
    return x, x[:, :3].sin()


class Plain:
    """``model`` is what a user would pull or save, and ``module`` holds this rank's parameters."""

    def __init__(self, seed=0):
        self.model = self.module = self.spread(plain_model(seed))
        if not isinstance(self.model, nn.Module):
            self.module = nn.ModuleList(self.parts)
        self.optimizer = self.make_optimizer()
        self.ema = nbkit.EMA(self.model, 0.5)

    def spread(self, model):
        return model

    def make_optimizer(self):
        return torch.optim.Adam(self.module.parameters(), 0.01, eps=1e-3, foreach=False)

    def share(self, tensor):
        return tensor

    def backward(self, x, y):
        loss = mse_loss(self.model(self.share(x)), self.share(y))
        Trap.spring("loss")
        loss.backward()

    def train(self, *numbers):
        """Gradients are cleared last, so any that a fault leaves behind would spoil the next step."""
        for number in numbers:
            self.backward(*batch(number))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.ema.update()

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "ema": self.ema}


class DataParallel(Plain):
    def share(self, tensor):
        return tensor[dist.get_rank() :: dist.get_world_size()]


class DDP(DataParallel):
    def spread(self, model):
        return nn.parallel.DistributedDataParallel(model)


class ZeRO(DDP):
    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.module.parameters(), torch.optim.Adam, lr=0.01, eps=1e-3)


class FSDP2(DataParallel):
    def spread(self, model):
        from torch.distributed.fsdp import fully_shard

        for module in (model[2], model[4], model):
            fully_shard(module)
        return model


class WrapFSDP(DataParallel):
    def spread(self, model):
        return nbkit.wrap_fsdp(model, blocks=nn.Linear)


class FSDP1(DataParallel):
    def options(self):
        return {}

    def spread(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        options = {"device_id": DEVICE, **self.options()}
        for index in (2, 4):
            model[index] = FullyShardedDataParallel(model[index], **options)
        return FullyShardedDataParallel(model, **options)


class FSDP1Original(FSDP1):
    def options(self):
        return {"use_orig_params": True}


class TensorParallel(Plain):
    """No collective follows the first layer's backward pass."""

    def spread(self, model):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (dist.get_world_size(),))
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


class GPipe(Plain):
    schedule, stages_each = "ScheduleGPipe", 1

    def pipeline_group(self):
        return dist.group.WORLD

    def part(self, layers):
        return layers

    def spread(self, model):
        from torch.distributed import pipelining

        group = self.group = self.pipeline_group()
        count = group.size() * self.stages_each
        places, length = range(group.rank(), count, group.size()), len(model) // count
        self.parts = [self.part(model[place * length : (place + 1) * length]) for place in places]
        stages = [
            pipelining.PipelineStage(part, place, count, DEVICE, group=group)
            for part, place in zip(self.parts, places, strict=True)
        ]
        return getattr(pipelining, self.schedule)(stages if stages[1:] else stages[0], 4, loss_fn=mse_loss)

    def backward(self, x, y):
        inputs = [self.share(x)] if self.group.rank() == 0 else []
        self.model.step(*inputs, target=self.share(y) if self.group.rank() == self.group.size() - 1 else None)


class OneForwardOneBackward(GPipe):
    schedule = "Schedule1F1B"


class Interleaved(GPipe):
    schedule, stages_each = "ScheduleInterleaved1F1B", 2


class Renumbered(GPipe):
    """Each stage numbers its layers from 0, so all have the same keys."""

    def part(self, layers):
        return nn.Sequential(*layers)


class Traced(GPipe):
    def spread(self, model):
        from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline

        pipe = pipeline(model, (batch(0)[0][:4],), split_spec={"4": SplitPoint.BEGINNING})
        stage = pipe.build_stage(dist.get_rank(), DEVICE)
        self.group, self.parts = dist.group.WORLD, [stage.submod]
        return ScheduleGPipe(stage, 4, loss_fn=mse_loss)


class ShardedStages(Renumbered):
    """Two stages, each sharded over two ranks."""

    def pipeline_group(self):
        self.mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("stage", "data"))
        return self.mesh.get_group("stage")

    def part(self, layers):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(super().part(layers), mesh=self.mesh["data"])

    def share(self, tensor):
        return tensor[self.mesh.get_local_rank("data") :: 2].contiguous()


class Hybrid(FSDP1):
    def options(self):
        from torch.distributed.fsdp import ShardingStrategy

        if not hasattr(self, "mesh"):
            self.mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (2, 2))
        groups = self.mesh.get_group(1), self.mesh.get_group(0)
        return {
            "sharding_strategy": ShardingStrategy.HYBRID_SHARD,
            "process_group": groups,
            "use_orig_params": True,
        }


@cache
def alone(steps):
    run = Plain()
    run.train(*range(steps))
    return run


def begin(kind, steps=0, seed=0):
    """On a rank: make the variable ``run``."""
    run = sys.modules["__main__"].run = kind(seed)
    run.train(*range(steps))


def end():
    """On a rank: leave no model for another test's repair to find."""
    vars(sys.modules["__main__"]).pop("run", None)


def current():
    return sys.modules["__main__"].run


def train(*numbers):
    current().train(*numbers)


def faulty_step(number, where, rank, passes=0, flag=None):
    """One rank raises. With a flag, it raises that and waits for an interrupt."""

    def fail():
        if flag is None:
            raise KeyError("planted")
        Path(flag).touch()
        while True:
            time.sleep(0.01)

    Trap.planted, Trap.passes = (where, fail) if dist.get_rank() == rank else None, passes
    try:
        train(number)
    finally:
        Trap.planted = None


def assert_same_weights(state, expected):
    """Keys aside, which a pipeline of renumbered stages does not keep."""
    torch.testing.assert_close(list(state.values()), list(expected.values()), atol=1e-5, rtol=0)
