"""What the vote before a step costs under a launcher, where it goes over TLS to the host of rank 0.

The ranks share this machine and talk over loopback, so the figures hold the vote's own work and none of a
network's delay. Between real hosts, add one round trip to each step.
"""

import contextlib
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import nbkit
from benchmarks import workloads
from benchmarks.bench_steps import DDP_TURNS, SETS, report_sets, total_seconds, under_torchrun
from benchmarks.report import report

STEPS = 500


@contextlib.contextmanager
def launched():
    command = ["sh", "-c", 'exec "$@" --nprocs 2', "sh"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NBKIT_JOIN_DIR"] = folder
        with nbkit.start(2, launcher=command, address="127.0.0.1", devices="cpu") as group:
            yield group


def ddp_set(seed):
    with under_torchrun() as first, under_torchrun() as second, launched() as group:
        return total_seconds(
            [lambda: group.run(workloads.seconds_per_step)[0], first, second], DDP_TURNS, seed
        )


def seconds_of_one_vote_and_one_all_reduce():
    """On the ranks. An optimizer with no gradients does nothing but vote."""
    optimizer, one = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), torch.zeros(1)
    votes, reductions = [], []
    for _ in range(STEPS):
        began = time.perf_counter()
        dist.all_reduce(one)
        reduced = time.perf_counter()
        optimizer.step()
        votes.append(time.perf_counter() - reduced)
        reductions.append(reduced - began)
    return statistics.median(votes), statistics.median(reductions)


def report_one_vote(name, group):
    vote, reduction = group.run(seconds_of_one_vote_and_one_all_reduce)[0]
    report(
        f"{name} / an all_reduce of one number",
        vote / reduction,
        f"{vote * 1e6:.0f} µs, {reduction * 1e6:.0f} µs",
    )


def main():
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as in bench_steps
    with nbkit.start(2, devices="cpu") as group:
        report_one_vote("a local vote", group)
    with launched() as group:
        report_one_vote("a vote over TLS", group)
    report_sets("DDP step under a launcher / under torchrun", [ddp_set(seed) for seed in range(SETS)])


if __name__ == "__main__":
    main()
