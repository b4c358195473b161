"""Seeded faults, kills and mixed moves: the weights must not notice, and nothing may pile up."""

import contextlib
import io
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import nbkit
from benchmarks.report import report
from nbkit.errors import DeadlockError, RankDiedError, RankError
from nbkit.group.daemon import records
from tests.group import training
from tests.mixing.machine import Notebook, mix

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


def usage(pids):
    time.sleep(1.5)  # for threads that show output to end
    return torch.tensor(
        [(p.num_fds(), p.num_threads(), p.memory_info().rss / 2**20) for p in map(psutil.Process, pids)]
    )


def report_growth(title, before, after, detail, mebibytes):
    growth = (after - before).amax(0).tolist()
    for name, grown, limit in zip(("descriptors", "threads", "MiB"), growth, (0, 0, mebibytes), strict=True):
        report(f"{title}: growth in {name}", grown, f"worst process, {detail}", at_most=limit)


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
            before = usage([os.getpid(), *group.pids])
    report_growth(kind, before, usage([os.getpid(), *group.pids]), f"after fault {WARM_UP}", 5)
    expected, weights = training.reference(FAULTS), group.pull("model", rank=1).state_dict()
    gap = max((weights[name] - expected[name]).abs().max().item() for name in expected)
    report(
        f"{kind}: weight error after {FAULTS} faults, in millionths",
        gap * 1e6,
        "against one process",
        at_most=10,
    )


BEGIN = """
import torch
from tests.mixing import on_ranks
runs, ballast = [on_ranks.KINDS[kind]() for kind in ("DDP", "Wrapped")], torch.rand(1 << 21)

def train(last):
    while min(map(on_ranks.steps_of, runs)) < last:
        on_ranks.step(min(runs, key=on_ranks.steps_of), 1e-3)
"""


def under_fire(group, chance, landed):
    """One fault, at a random moment of training, of a snapshot or of a restore."""
    doing = {"training": lambda: group.execute("train(1e9)"), "snapshot": lambda: group.snapshot("named")}
    doing["restore"] = group.restore
    what, how = chance.choice(list(doing)), chance.choice([signal.SIGKILL, signal.SIGSEGV, None])
    with ThreadPoolExecutor(1) as pool:
        index = group._owner.state().health.snapshot_index
        taken, call = index.taken, pool.submit(doing[what])
        while not call.done() and (
            group._owner.state().is_idle or (what == "training" and index.taken < taken + 3)
        ):
            time.sleep(0.001)
        time.sleep(chance.random() * (0.3 if what == "training" else 0.03))
        os.kill(chance.choice(group.pids), how) if how else group.interrupt()
        error = call.exception(60)
    assert error is None or isinstance(error, RankDiedError if how else KeyboardInterrupt), error
    landed[what] += error is not None
    if how:
        while group.alive:
            time.sleep(0.005)
        group.recover()
    elif "differ" in str(error):
        landed["said to differ"] += 1
        group.restore()


def kills():
    chance, landed, used = random.Random(0), Counter(), []
    with nbkit.start(2, devices="cpu", start_method="forkserver", snapshot_every=0.1) as group:
        group.execute(BEGIN)
        group.snapshot("first")
        with contextlib.redirect_stdout(io.StringIO()):
            for number in range(2 * FAULTS):
                under_fire(group, chance, landed)
                if number in (WARM_UP, 2 * FAULTS - 1):
                    group.snapshot("named")
                    group.recover()
                    used.append(usage([os.getpid(), *group.pids]))
        last = group.pull("max(map(on_ranks.steps_of, runs))", rank=0) + 1
        weights = []
        for _ in range(2):
            group.execute(f"train({last})")
            weights.append(
                [p for model in group.pull("[r.model for r in runs]", rank=0) for p in model.parameters()]
            )
            group.restart()
            group.execute(BEGIN)
    wrong = sum(int((ours != right).sum()) for ours, right in zip(*weights, strict=True))
    report(
        f"kills: weights that differ after {2 * FAULTS} faults",
        wrong,
        f"{last} steps; {dict(landed)}",
        at_most=0,
    )
    report_growth("kills", *used, f"after fault {WARM_UP}", 5)


def mixed(folder):
    def settled():
        notebook.run("for name in group.snapshots: del group.snapshots[name]\ngroup.restart()")
        return usage([records.record_of(notebook.name).pid, *notebook.value("group.pids")])

    with Notebook(folder) as notebook:
        mix(notebook, examples=8, moves=20, number=1)
        before = settled()
        mix(notebook, examples=35, moves=30, number=2)
        report_growth("mixed", before, settled(), f"over {dict(notebook.moves)}", 10)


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
    kills()
    with tempfile.TemporaryDirectory() as folder:
        mixed(Path(folder))
