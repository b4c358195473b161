"""Snapshots against copies and checkpoints, and what pausing costs a run."""

import contextlib
import io
import math
import statistics
import tempfile
import time

import nbkit
from benchmarks.report import report
from nbkit.group.snapshot.history import host_bytes

STATE = """
import time, torch, nbkit
from torch import nn
from nbkit.tensors import to_local
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(22)))
DDP = nn.parallel.DistributedDataParallel
model = nbkit.wrap_fsdp(model, blocks=nn.Linear) if KIND == "FSDP" else DDP(model)
optimizer = torch.optim.AdamW(model.parameters())

def train(steps):
    began = time.perf_counter()
    for _ in range(steps):
        model(torch.randn(8, 2048)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - began

def state():
    moments = [each for own in optimizer.state.values() for each in own.values()]
    return [to_local(each.detach()) for each in (*model.parameters(), *moments)]

def copy():
    for target, source in zip(__copies, state()):
        target.copy_(source)

train(2)
__copies = [each.clone() for each in state()]  # a name with two underscores is no part of a snapshot
"""
SMALL = """
import time, torch, nbkit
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


LORA = """
import torch
from torch import nn
model = nn.Sequential(*(nn.Linear(2048, 2048).requires_grad_(False) for _ in range(22)), nn.Linear(2048, 8))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.module[-1].parameters())
for _ in range(20):
    model(torch.randn(8, 2048)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def snapshots(group, kind, folder):
    group.restart()
    group.execute(f"KIND = {kind!r}{STATE}")
    size = [group.snapshot("kept").nbytes for _ in range(2)][-1]
    whole = 3 * 4 * sum(each.numel() for each in group.pull("model", rank=0).parameters())
    report(f"{kind}: copies of the state on the host", size / whole, f"{size / 2**30:.2f} GiB", at_most=1.01)
    state = f"{folder!r}, model=model, optimizer=optimizer"
    group.execute(f"nbkit.save_checkpoint({state});")
    taking, restoring, copying, loading = medians(
        9,
        taking=lambda: group.snapshot("kept"),
        restoring=group.restore,
        copying=lambda: group.execute("copy()"),
        loading=lambda: group.execute(f"nbkit.load_checkpoint({state});"),
    )
    for what, ours in (("a replacing snapshot", taking), ("a restore", restoring)):
        report(f"{kind}: {what}, against a copy", ours / copying, f"{ours:.2f} s, {copying:.2f} s", at_most=2)
    report(f"{kind}: load_checkpoint, against restore", loading / restoring, f"{loading:.2f} s", at_least=3)
    ours, apart = medians(3, ours=group.recover, apart=lambda: (group.restart(), group.restore()))
    report(
        f"{kind}: recover, against restart and restore",
        ours / apart,
        f"{ours:.2f} s, {apart:.2f} s",
        at_most=1.2,
    )
    del group.snapshots["kept"]


def frozen_weights():
    with nbkit.start(2, devices="cpu", name="frozen", snapshot_every=0) as group:
        group.execute(LORA)
        held = sum(host_bytes(list(group.snapshots.values())).values())
        detail = f"{len(group.snapshots)} snapshots, {held / 2**20:.0f} MiB"
    report("copies of frozen weights over a history", held / (22 * 2049 * 2048 * 4), detail, at_most=1.02)


def automatic_snapshots(title, code, seconds):
    """Turns with snapshots and without, in one group. Two groups would differ anyway."""
    with nbkit.start(2, devices="cpu", name="automatic") as group:
        group.execute(code)
        index = group._owner.state().health.snapshot_index
        group.execute("train(4);")
        steps = round(seconds / (group.pull("train(20)")[0] / 20))

        def turn(is_on):
            index.every, index.due_at = ("auto", time.monotonic() + waits[0]) if is_on else (None, math.inf)
            [taken] = medians(1, train=lambda: group.execute(f"train({steps});"))
            waits[0] = index.due_at - time.monotonic() if is_on else waits[0]  # the turns between pay nothing
            index.every, index.due_at = None, math.inf
            return taken

        waits, before = [0.0], index.taken
        turns = [turn(number % 2) for number in range(17)]
    ratios = [2 * turns[at] / (turns[at - 1] + turns[at + 1]) for at in range(1, 17, 2)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    detail = f"standard error {error:.3f}; {index.taken - before} snapshots in 8 turns of {steps} steps"
    report(f"training under the default, {title}", statistics.mean(ratios), detail, at_most=1.02)


def pauses(group):
    group.restart()
    group.execute(SMALL)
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
    with (
        tempfile.TemporaryDirectory() as scratch,
        nbkit.start(2, devices="cpu", snapshot_every=None) as ranks,
    ):
        for each in ("FSDP", "DDP"):
            snapshots(ranks, each, scratch)
        pauses(ranks)
    frozen_weights()
    automatic_snapshots("1 GiB", f"KIND = 'FSDP'{STATE}", 25)
    automatic_snapshots("a small model", f"KIND = 'DDP'{STATE.replace('2048', '128')}", 5)
