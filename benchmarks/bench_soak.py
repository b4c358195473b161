"""200 seeded faults in one training run: the weights must not notice, and nothing may pile up."""

import contextlib
import io
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import nbkit
from benchmarks.report import report
from nbkit.errors import DeadlockError, RankDiedError, RankError
from tests.group import training

FAULTS = 100  # for each of DDP and FSDP
WARM_UP = 20
ERRORS = {
    "raise": RankError,
    "sys.exit": RankError,
    "interrupt": KeyboardInterrupt,
    "deadlock": DeadlockError,
    "mismatch": DeadlockError,
}


def alone(number):
    if dist.get_rank() == 0:
        training.step(number)


def mismatched(number):
    training.step(number) if dist.get_rank() == 0 else dist.barrier()


def usage(group):
    processes = [psutil.Process(), *map(psutil.Process, group.pids)]
    return [(p.num_fds(), p.num_threads(), p.memory_info().rss / 2**20) for p in processes]


def soak(group, kind, flag, delays):
    chance = random.Random(0)
    group.run(training.set_up, kind)
    for number in range(FAULTS):
        how = chance.choice(list(ERRORS))
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            if ERRORS[how] is DeadlockError:
                future = group.submit(alone if how == "deadlock" else mismatched, number)
            else:
                stage = chance.choice(["send", "run", "backward", "collective", "return"])
                future = training.submit_fault(group, number, stage, how, flag)
            assert isinstance(future.exception(60), ERRORS[how]), future.exception()
        delays[how].append(time.perf_counter() - began)
        group.run(training.step, number)
        if number == WARM_UP:
            before = usage(group)
    growth = (torch.tensor(usage(group)) - torch.tensor(before)).amax(0).tolist()
    expected, weights = training.reference(FAULTS), group.pull("model", rank=1).state_dict()
    gap = max((weights[name] - expected[name]).abs().max().item() for name in expected)
    report(
        f"{kind}: weight error after {FAULTS} faults, in millionths",
        gap * 1e6,
        "against one process",
        at_most=10,
    )
    for name, grown, limit in zip(("descriptors", "threads", "MiB"), growth, (0, 0, 5), strict=True):
        report(f"{kind}: growth in {name}", grown, f"worst process, after fault {WARM_UP}", at_most=limit)


if __name__ == "__main__":
    delays = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, nbkit.start(2, devices="cpu") as ranks:
        for model in ("ddp", "fsdp"):
            soak(ranks, model, Path(folder) / "flag", delays)
        start = time.perf_counter()
        with contextlib.suppress(RankDiedError), contextlib.redirect_stdout(io.StringIO()):
            ranks.run(training.faulty_step, 0, "backward", "segfault")
        delays["death"].append(time.perf_counter() - start)
    for fault, seconds in sorted(delays.items()):
        target = 3 if ERRORS.get(fault) is DeadlockError else 2
        detail = f"median {statistics.median(seconds):.2f} s of {len(seconds)}"
        report(f"worst seconds from call to error: {fault}", max(seconds), detail, at_most=target)
