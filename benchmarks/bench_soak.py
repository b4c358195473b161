"""Seeded faults, kills and mixed moves: the weights must not notice, and nothing may pile up."""

import contextlib
import io
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import nbkit
from benchmarks.report import report
from nbkit.errors import DeadlockError, GroupError, RankDiedError, RankError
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
import torch, nbkit
from tests.mixing import on_ranks
from tests.parallel import runs

def main(last, made=None):
    "Two models that only this function holds. One that a stop has left a step behind catches up first."
    made = made or [on_ranks.KINDS[kind]() for kind in ("DDP", "Wrapped")]
    for _ in nbkit.MetricLogger().log_every(range(10**9)):
        if (number := min(map(on_ranks.steps_of, made))) >= last:
            return [each.model for each in made]
        for run in [each for each in made if on_ranks.steps_of(each) == number]:
            run.backward(*runs.batch(10**6 + number))
            run.train(number)
"""
LOOK = "for run in made: run.module.eval(); run.model(runs.batch(0)[0]).sum().backward()"


def under_fire(group, chance, landed):
    """Start the run from what is left of the last, look at it, and kill, stop or rewind it."""
    run = group._execute("main(1e9, made)", None, "the soak", background=True)
    time.sleep(0.2 + chance.random())
    with group.paused():
        group.execute(LOOK)
    time.sleep(0.3 * chance.random())
    landed[what := chance.choice(["kill", "kill in a snapshot or restore", "stop", "rewind"])] += 1
    if what == "rewind":
        group.restore(step=chance.choice(group._owner.state().health.snapshot_index.branch[:3]).step)
        time.sleep(0.1)
    if what.startswith("kill"):
        victim = chance.choice(group.pids), chance.choice([signal.SIGKILL, signal.SIGSEGV])
        if what != "kill":
            group.pause()
        threading.Timer(0.03 * chance.random(), os.kill, victim).start()
        with contextlib.suppress(GroupError):
            if what != "kill":
                group.snapshot("named") if chance.random() < 0.5 else group.restore("timed")
        assert isinstance(run.exception(60), RankDiedError)
        saved = group.snapshots._latest().step
        group.recover()
        landed["steps lost beyond a snapshot"] += saved - steps_of(group)[0]
        return
    group.interrupt()
    error = run.exception(60)
    assert isinstance(error, KeyboardInterrupt), error
    if len(set(steps_of(group))) > 1 or "differ" in str(error):  # the stop came between the two models' steps
        group.restore(step=min(steps_of(group)))


def steps_of(group):
    return group.pull("list(map(on_ranks.steps_of, made))", rank=0)


def kills():
    chance, landed, used = random.Random(0), Counter(), []
    with nbkit.start(2, devices="cpu", start_method="forkserver") as group:  # noqa: SIM117
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            group.execute(BEGIN)
            first = group._execute("main(1e9)", None, "the soak", background=True)
            while not group.snapshots:
                time.sleep(0.1)
            group.interrupt()
            first.exception(60)
            group.recover()
            for number in range(2 * FAULTS):
                under_fire(group, chance, landed)
                if number in (FAULTS // 2, 2 * FAULTS - 1):  # by the first, the history has its full length
                    group.recover()
                    used.append(usage([os.getpid(), *group.pids]))
            last = max(steps_of(group)) + 1
            soaked = group.pull(f"main({last}, made)")[0]
            group.restart()
            group.execute(BEGIN)
            undisturbed = group.pull(f"main({last})")[0]
    pairs = (
        zip(a.parameters(), b.parameters(), strict=True) for a, b in zip(soaked, undisturbed, strict=True)
    )
    wrong = sum(int((ours != right).sum()) for each in pairs for ours, right in each)
    title = f"kills: weights that differ after {2 * FAULTS} faults"
    report(title, wrong, f"{last} steps; {dict(landed)}", at_most=0)
    report_growth("kills", *used, f"after fault {FAULTS // 2}", 5)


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
    with tempfile.TemporaryDirectory() as folder, nbkit.start(2, devices="cpu", snapshot_every=None) as ranks:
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
