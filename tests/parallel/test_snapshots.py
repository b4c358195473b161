"""Every kind of spread model goes back bit for bit, in the same ranks and in their successors."""

import os
import signal

import pytest
import torch
from torch import nn

import nbkit
from nbkit.errors import RankDiedError
from nbkit.parallel import named_parameters
from nbkit.tensors.dtypes import to_local
from tests.group.conftest import eventually, mortal2, mortal4  # noqa: F401
from tests.parallel import runs


class Wrapped(runs.DataParallel):
    def spread(self, model):
        nn.utils.parametrizations.weight_norm(model[2])
        return nbkit.wrap_fsdp(model, blocks=nn.Linear, precision="bf16", activation_checkpointing=True)


class Compiled(runs.DataParallel):
    def spread(self, model):
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")


class Hooked(runs.DataParallel):
    def spread(self, model):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model[0].weight.register_hook(lambda gradient: 2 * gradient)
        model = nn.parallel.DistributedDataParallel(model, static_graph=True, gradient_as_bucket_view=True)
        model.register_comm_hook(None, fp16_compress_hook)
        return model


class Scripted(runs.DDP):
    def spread(self, model):
        model[2] = torch.jit.script(model[2])
        return super().spread(model)


class Accelerated(runs.DataParallel):
    """Its optimizer's class is never constructed, its forward refuses pickling, and its state is shared."""

    def backward(self, x, y):
        with self.accelerator.accumulate(self.model):
            assert self.optimizer.gradient_state.sync_gradients is self.accelerator.sync_gradients
            super().backward(x, y)

    def make_optimizer(self):
        from accelerate import Accelerator
        from accelerate.utils import convert_outputs_to_fp32

        self.model.forward = convert_outputs_to_fp32(self.model.forward)
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        self.model, optimizer = self.accelerator.prepare(self.model, super().make_optimizer())
        return optimizer


class SmallBuckets(runs.DataParallel):
    def spread(self, model):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.0002)


class TwoWays(runs.Plain):
    def spread(self, model):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        self.mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, self.mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return nbkit.wrap_fsdp(model, mesh=self.mesh["dp"])

    def share(self, tensor):
        return tensor[self.mesh.get_local_rank("dp") :: 2]


TWO = [
    *(runs.DDP, runs.ZeRO, runs.FSDP2, runs.FSDP1, runs.FSDP1Original, runs.TensorParallel),
    *(runs.GPipe, runs.Interleaved, runs.Traced, Wrapped, Compiled, Hooked),
    *(Scripted, Accelerated),
]
FOUR = [SmallBuckets, runs.Hybrid, runs.ShardedStages, TwoWays]


def begin(kinds):
    made = vars(__import__("__main__"))["made"] = [kind() for kind in kinds]
    for run in made:
        run.scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: 0.9**step)


def train(*numbers):
    """What each run then holds on this rank. The noise makes random states count."""
    held = {}
    for run in __import__("__main__").made:
        for number in numbers:
            run.train(number + int(torch.randint(1000, ())))
            run.scheduler.step()
        averages = run.ema.state_dict()["averages"]["0.5"]
        tensors = [*named_parameters(run.module).values(), *averages.values()]
        held[type(run).__name__] = [to_local(each.detach()).clone() for each in tensors]
    return held


def differing(results, expected):
    return [
        (name, rank)
        for rank, (ours, theirs) in enumerate(zip(results, expected, strict=True))
        for name in theirs
        if not all(map(torch.equal, ours[name], theirs[name]))
    ]


@pytest.mark.parametrize(("size", "kinds"), [(2, TWO), (4, FOUR)])
def test_training_goes_on_bit_for_bit_after_a_rewind_and_after_a_death(size, kinds, request):
    group = request.getfixturevalue(f"mortal{size}")
    group.restart()
    group.run(torch.manual_seed, 0)
    group.run(begin, kinds)
    fresh = group.snapshot("fresh")
    then = group.run(train, 0, 1, 2)
    snapshot = group.snapshot("trained")
    assert (snapshot.skipped, snapshot.step) == ({}, 3)
    expected = group.run(train, 3, 4, 5)
    assert len(differing(expected, then)) == size * len(kinds)

    for _ in range(2):
        group.restore(snapshot)
        assert not differing(group.run(train), then)
        assert not differing(group.run(train, 3, 4, 5), expected)
    group.restore(fresh)
    assert not differing(group.run(train, 0, 1, 2), then)

    os.kill(group.pids[1], signal.SIGKILL)
    eventually(lambda: not group.alive)
    with pytest.raises(RankDiedError, match=r"group\.recover\(\) .* 'trained', of step 3"):
        group.run(train, 6)
    group.recover()
    group.snapshot("trained")  # of objects that were themselves restored
    assert not differing(group.run(train, 3, 4, 5), expected)
    group.restore()
    assert not differing(group.run(train, 3, 4, 5), expected)
    del group.snapshots["trained"], group.snapshots["fresh"]
    group.restart()


def train_until_told(folder):
    """Wait to be rewound, and then take the steps that followed the snapshot."""
    for _ in nbkit.MetricLogger().log_every(range(10**9)):
        (folder / "waiting").touch()
        if nbkit.all_reduce_mean(float((folder / "go on").exists())):
            return train(3, 4, 5)


@pytest.mark.parametrize(("size", "kinds"), [(2, TWO[:-1]), (4, FOUR)])
def test_a_running_call_is_rewound_bit_for_bit_and_the_snapshot_makes_a_checkpoint(
    size, kinds, request, tmp_path
):
    group = request.getfixturevalue(f"mortal{size}")
    group.restart()
    group.run(begin, kinds)
    group.run(train, 0, 1, 2)
    snapshot = group.snapshot("trained")
    expected = group.run(train, 3, 4, 5)
    future = group.submit(train_until_told, tmp_path)
    eventually((tmp_path / "waiting").exists)
    group.restore(snapshot)
    (tmp_path / "go on").touch()
    assert not differing(future.result(120), expected)
    snapshot.save(tmp_path / "saved")
    group.run(load_all, tmp_path / "saved")
    assert not differing(group.run(train, 3, 4, 5), expected)
    del group.snapshots["trained"]
    group.restart()


def load_all(path):
    state = {}
    for number, run in enumerate(__import__("__main__").made):
        parts = {f"parts_{at}": each for at, each in enumerate(getattr(run, "parts", ()))}
        own = {name: getattr(run, name) for name in ("model", "module", "optimizer", "ema", "scheduler")}
        state |= {f"made_{number}_{name}": each for name, each in (own | parts).items()}
    saved = nbkit.training.checkpoint.folder.Folder(path).read_json("rank-0.json")
    nbkit.load_checkpoint(path, **{name: each for name, each in state.items() if name in saved})
