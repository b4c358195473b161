"""Snapshots against clones and checkpoints, and what pausing costs a run."""

import contextlib
import io
import math
import statistics
import tempfile
import time

import nbkit
from benchmarks.report import report

STATE = """
import time, torch, nbkit
from torch import nn
from nbkit.tensors import to_local
torch.manual_seed(0)
model = nbkit.wrap_fsdp(nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(22))), blocks=nn.Linear)
optimizer = torch.optim.AdamW(model.parameters())

def train(steps):
    began = time.perf_counter()
    for _ in range(steps):
        model(torch.randn(8, 2048)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - began

def clone():
    state = [each for own in optimizer.state.values() for each in own.values()]
    return [to_local(each.detach()).clone() for each in (*model.parameters(), *state)]

train(2);
"""
SMALL = """
import time, torch, nbkit
from nbkit.distributed import boundary
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer, step, going = torch.optim.SGD(model.parameters(), 0.01), 0, True

def train(loop):
    global step
    for _ in nbkit.MetricLogger().log_every(range(10**6)) if loop == "log_every" else range(10**6):
        model(torch.ones(8)).sum().backward()
        time.sleep(0.01 - 0.005 * rank)
        optimizer.step()
        step += 1
        if not going:
            break

def bookkeeping():
    '''The seconds that one gap and one optimizer step spend on being pausable.'''
    from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
    after_step = next(hook for hook in hooks.values() if "Boundaries" in hook.__qualname__)
    def step_wrapper():
        after_step(optimizer)
    with boundary.loop_gaps() as gap:
        began = time.process_time()
        for _ in range(20_000):
            step_wrapper()
            gap()
    return (time.process_time() - began) / 20_000
"""


def medians(turns, **contenders):
    times = {name: [] for name in contenders}
    for _ in range(turns):
        for name, contender in contenders.items():
            began = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                contender()
            times[name].append(time.perf_counter() - began)
    return [statistics.median(each) for each in times.values()]


def snapshots(group, folder):
    group.execute(STATE)
    size = f"{group.snapshot('kept').nbytes / 2**30:.2f} GiB"
    keep = "__clones.append(clone())"  # a name with two underscores is no part of a snapshot
    group.execute("__clones = []")
    ours, clone = medians(3, ours=group.snapshot, clone=lambda: group.execute(keep))
    report(
        "a snapshot, against clones that are kept",
        ours / clone,
        f"{ours:.2f} s, {clone:.2f} s, {size}",
        at_most=2,
    )
    group.execute("__clones.clear()")
    for name in set(group.snapshots) - {"kept"}:
        del group.snapshots[name]
    ours, clone = medians(7, ours=lambda: group.snapshot("kept"), clone=lambda: group.execute("clone();"))
    report("the same, where each replaces the last", ours / clone, f"{ours:.2f} s, {clone:.2f} s", at_most=2)
    state = f"{folder!r}, model=model, optimizer=optimizer"
    group.execute(f"nbkit.save_checkpoint({state});")
    ours, load = medians(
        5, ours=group.restore, load=lambda: group.execute(f"nbkit.load_checkpoint({state});")
    )
    report("load_checkpoint, against restore", load / ours, f"{load:.2f} s, {ours:.2f} s", at_least=3)
    ours, apart = medians(5, ours=group.recover, apart=lambda: (group.restart(), group.restore()))
    report("recover, against restart and restore", ours / apart, f"{ours:.2f} s, {apart:.2f} s", at_most=1.2)


def timed_snapshots():
    """Turns of 30 s, with a snapshot in the middle or with none. Two groups would differ anyway."""
    with nbkit.start(2, devices="cpu", name="timed", snapshot_every=30) as group:
        group.execute(STATE)
        index, steps = group._owner.state().health.snapshot_index, round(30 / (group.pull("train(4)")[0] / 4))

        def turn(snapshots):
            index.due_at, taken = time.monotonic() + (15 if snapshots else math.inf), index.taken
            [seconds] = medians(1, train=lambda: group.execute(f"train({steps});"))
            assert index.taken == taken + snapshots
            return seconds

        turns = [turn(number % 2) for number in range(13)]
    ratios = [2 * turns[at] / (turns[at - 1] + turns[at + 1]) for at in range(1, 13, 2)]
    detail = f"turns of {steps} steps: {', '.join(f'{each:.3f}' for each in ratios)}"
    report("training with a snapshot every 30 s", statistics.median(ratios), detail, at_most=1.03)


def pauses(group):
    group.restart()
    group.execute(SMALL)
    cost = max(group.run(lambda: __import__("__main__").bookkeeping()))
    report("being pausable, in % of a 10 ms step", cost * 1e4, f"{cost * 1e6:.1f} us a step", at_most=1)
    for loop in ("log_every", "bare"):
        group.push(going=True)
        late = []
        with contextlib.redirect_stdout(io.StringIO()):
            run = group.submit(lambda loop: __import__("__main__").train(loop), loop)
            for turn in range(50):
                time.sleep(0.05 + turn / 5000)
                before = max(group.probe(eval, "__import__('__main__').step"))
                with group.paused():
                    late.append(group.pull("step", rank=0) - before)
                    group.push(going=turn < 49)
            run.result()
        detail = f"worst of {len(late)}; mean {statistics.mean(late):.2f}"
        report(f"steps until a pause lands: {loop}", max(late), detail, at_most=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, nbkit.start(2, devices="cpu") as ranks:
        snapshots(ranks, scratch)
        timed_snapshots()
        pauses(ranks)
