"""What nbkit adds to a training step: DDP against torchrun, and wrap_fsdp against hand-written fully_shard.

A single step varies by a tenth, and one set of processes or models can be lucky throughout. So contenders
take many short turns in a shuffled order, over many sets. Each set gives one ratio of total times, which
counts rare stalls too, and the interval comes from how the sets differ. The baseline runs twice, as a
control: its ratio to itself shows how small a difference the method can tell from none.

On few cores, gloo's threads take the core from each other in the middle of a message, which adds a quarter to
an FSDP step and doubles its spread. So all contenders run under Linux's batch policy, where threads that wake
wait their turn. nbkit's share of a step is then larger.
"""

import contextlib
import functools
import gc
import math
import os
import random
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import nbkit
from benchmarks import workloads
from benchmarks.bench_fsdp import build, trainer
from benchmarks.report import report

SETS = 16
STUDENTS_T = 2.13  # for a 95% interval from 16 sets
DDP_TURNS, FSDP_TURNS = 16, 60
FSDP_WARM_UP = 12  # wrap_fsdp checks half of its first passes for written weights, and later one in 256
TARGET = 1.02


def total_seconds(contenders, turns, seed, warm_up=2):
    """Each contender returns the seconds of one turn. The turns of the warm-up do not count."""
    order, totals, shuffle = (
        list(range(len(contenders))),
        [0.0] * len(contenders),
        random.Random(seed).shuffle,
    )
    for turn in range(-warm_up, turns):
        shuffle(order)
        for index in order:
            totals[index] += contenders[index]() * (turn >= 0)
    return [total / turns for total in totals]


def report_ratio(name, pairs, **target):
    logs = [math.log(ours / theirs) for ours, theirs in pairs]
    mean, margin = statistics.fmean(logs), STUDENTS_T * statistics.stdev(logs) / math.sqrt(len(logs))
    ours, theirs = (1e3 * statistics.fmean(seconds) for seconds in zip(*pairs, strict=True))
    interval = f"{math.exp(mean - margin):.3f} to {math.exp(mean + margin):.3f}"
    report(name, math.exp(mean), f"95% interval {interval}; {ours:.2f} ms, {theirs:.2f} ms", **target)


def report_sets(name, sets):
    report_ratio(name, [(ours, (first + second) / 2) for ours, first, second in sets], at_most=TARGET)
    report_ratio("  control: the baseline / itself", [(first, second) for _, first, second in sets])


@contextlib.contextmanager
def under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "benchmarks.workloads"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, **pipes) as job:

        def turn():
            print(file=job.stdin, flush=True)
            return float(job.stdout.readline())

        yield turn


def ddp_set(seed):
    with under_torchrun() as first, under_torchrun() as second, nbkit.start(2, devices="cpu") as group:
        return total_seconds(
            [lambda: group.run(workloads.seconds_per_step)[0], first, second], DDP_TURNS, seed
        )


def by_hand(strategy):
    from torch.distributed.fsdp import fully_shard

    options = {"mesh": mesh_of(replicated=strategy == "ddp")}
    if strategy != "full":
        options["reshard_after_forward"] = False
    model = build()
    for block in model[:-1]:
        fully_shard(block, **options)
    return fully_shard(model, **options)


@functools.cache
def mesh_of(replicated):
    sizes = {"replicate": 2, "shard": 1} if replicated else {"shard": 2}
    return dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def timed(step):
    dist.barrier()
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def fsdp_set(strategy, seed):
    """On the ranks. All three models must end with the same loss."""
    models = nbkit.wrap_fsdp(build(), strategy=strategy), by_hand(strategy), by_hand(strategy)
    steps = [trainer(model)[0] for model in models]
    gc.collect()  # the last set's models
    seconds = total_seconds(
        [functools.partial(timed, step) for step in steps], FSDP_TURNS, seed, FSDP_WARM_UP
    )
    torch.testing.assert_close(steps[0](), steps[1]())
    return seconds


def main():
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # children inherit it
    report_sets("DDP step / under torchrun", [ddp_set(seed) for seed in range(SETS)])
    with nbkit.start(2, devices="cpu") as group:
        for strategy in ("full", "grad_op", "ddp"):  # on one host, "hybrid" is "full"
            sets = [group.run(fsdp_set, strategy, seed)[0] for seed in range(SETS)]
            report_sets(f"wrap_fsdp step, {strategy} / hand-written fully_shard", sets)


if __name__ == "__main__":
    main()
