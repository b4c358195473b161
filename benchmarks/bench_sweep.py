"""A sweep of eight rates from one warm-up, against eight torchrun launches that each load its checkpoint."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbkit
from benchmarks.report import report

RATES = [1e-5 * 2**power for power in range(8)]
TRIAL_S = 10
STATE_BYTES = 256 << 20  # the weights, their gradients and AdamW's two moments
PROGRAM = """
import sys, time, torch, torch.distributed as dist
from torch import nn

def build():
    global model, optimizer
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))))
    optimizer = torch.optim.AdamW(model.parameters())

def train(lr, steps):
    began, optimizer.param_groups[0]["lr"] = time.perf_counter(), lr
    for _ in range(steps):
        loss = (model(torch.randn(8, 1024)) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with open(f"seconds-{dist.get_rank()}", "a") as file:
        print(time.perf_counter() - began, file=file)
    return loss.item()
"""
LAUNCHED = """
dist.init_process_group("gloo")
build()
saved = torch.load("warm.pt")
model.load_state_dict(saved["model"])
optimizer.load_state_dict(saved["optimizer"])
train(float(sys.argv[1]), int(sys.argv[2]))
if dist.get_rank() == 0:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "trial.pt")
dist.destroy_process_group()
"""


def seconds_in_trials():
    """What rank 0 has spent training since this was last asked."""
    seconds = sum(map(float, Path("seconds-0").read_text().split()))
    Path("seconds-0").unlink()
    return seconds


def timed(work):
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.perf_counter() - began, seconds_in_trials()


def seconds_for_new_memory(size):
    """What one process takes to fill that much new shared memory, as each trial's snapshot must."""
    data, descriptor = b"1" * size, os.memfd_create("new")
    began = time.perf_counter()
    os.write(descriptor, data)
    seconds = time.perf_counter() - began
    os.close(descriptor)
    return seconds


def launches(steps):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    for lr in RATES:
        command = [*torchrun, "--nproc-per-node=2", "trial.py", str(lr), str(steps)]
        subprocess.run(command, check=True, capture_output=True)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("trial.py").write_text(PROGRAM + LAUNCHED)
        with nbkit.start(2, devices="cpu") as group:
            group.execute(f"{PROGRAM}\nbuild(); train(1e-5, 3);")
            seconds_in_trials()
            steps = round(TRIAL_S * 10 / timed(lambda: group.execute("train(1e-5, 10);"))[1])
            state = '{"model": model.state_dict(), "optimizer": optimizer.state_dict()}'
            group.execute(f"torch.save({state}, 'warm.pt')", ranks=0)
            ours, training = timed(
                lambda: group.sweep(lambda lr: __import__("__main__").train(lr, steps), {"lr": RATES})
            )
            filling = seconds_for_new_memory(STATE_BYTES)
        theirs, their_training = timed(lambda: launches(steps))
    each, their_each = ((a - b) / len(RATES) for a, b in ((ours, training), (theirs, their_training)))
    detail = f"{each:.2f} s for {STATE_BYTES >> 20} MiB of state; a trial took {training / len(RATES):.1f} s"
    report("changing trials, as a share of a trial", each * len(RATES) / training, detail, at_most=0.05)
    report("changing trials, against filling as much new memory", each / filling, f"{filling:.2f} s")
    report("a launch, against changing trials", their_each / each, f"{their_each:.2f} s")
    report("eight launches, against the sweep", theirs / ours, f"{theirs:.0f} s, {ours:.0f} s")
