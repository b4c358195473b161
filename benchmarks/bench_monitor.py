"""What watching a run costs: logging, redrawing, the dashboard, and summarising a large model."""

import statistics
import time
from collections import defaultdict, deque

import torch

import nbkit
from benchmarks.report import report


class DetrMeter:
    """The update path of the SmoothedValue that DETR, DeiT and MAE share."""

    def __init__(self):
        self.deque, self.total, self.count = deque(maxlen=20), 0.0, 0

    def update(self, value, n=1):
        self.deque.append(value)
        self.count += n
        self.total += value * n


class DetrLogger:
    def __init__(self):
        self.meters = defaultdict(DetrMeter)

    def update(self, **kwargs):
        for k, v in kwargs.items():
            if isinstance(v, torch.Tensor):
                v = v.item()
            assert isinstance(v, (float, int))
            self.meters[k].update(v)


class Nowhere:
    """A sink that drops frames."""

    def frame(self, key, view, *, final):
        pass

    def end_cell(self):
        pass


def cpu_seconds(fn, *args):
    start = time.process_time()
    fn(*args)
    return time.process_time() - start


def log_steps(log, steps):
    for step in range(steps):
        log.update(loss=1 / (step + 1), lr=0.001, accuracy=0.5, norm=2.0, scale=1024.0)


def bench_update(steps=50_000):
    """Both figures include the work that nbkit defers, which falls due every 1,024 steps."""
    nbkit.display.set_sink(Nowhere())
    theirs, inside, outside = [], [], []
    for _ in range(9):
        theirs.append(cpu_seconds(log_steps, DetrLogger(), steps))
        outside.append(cpu_seconds(log_steps, nbkit.MetricLogger(), steps))
        log = nbkit.MetricLogger()
        inside.extend(cpu_seconds(log_steps, log, steps) for _ in log.log_every([0]))
    for where, ours in (("in log_every", inside), ("in a bare loop", outside)):
        detail = f"{min(ours) / steps * 1e6:.2f} us against {min(theirs) / steps * 1e6:.2f} us"
        report(f"update, 5 floats, {where} / DETR-style", min(ours) / min(theirs), detail, at_most=0.6)
    nbkit.display.set_sink(None)


def bench_redraw():
    for steps in (1_000, 1_000_000):
        log, times = nbkit.MetricLogger(), []
        log_steps(log, steps)
        for _ in range(100):
            log_steps(log, 1)
            times.append(cpu_seconds(log.bundle))
        report(f"redraw at step {steps:,}, ms", statistics.median(times) * 1e3, "text and HTML", at_most=2)
    frame = log._frame()
    for size in (8, 256):
        frames = dict.fromkeys(range(size), frame)
        seconds = min(cpu_seconds(lambda f: type(frame).merge(f).bundle(), frames) for _ in range(10))
        report(f"merge and redraw {size} ranks, ms", seconds * 1e3, "in the kernel")


def train(watched, steps):
    """The CPU time that a rank's threads spend on anything but the 5 ms steps, and the time in those."""
    log, in_steps, start = nbkit.MetricLogger(), 0.0, time.process_time()
    for step in log.log_every(range(steps)) if watched else range(steps):
        began = time.thread_time()
        while time.thread_time() < began + 0.005:
            torch.ones(64, 64).sum()
        in_steps += time.thread_time() - began
        if watched:
            log.update(loss=1 / (step + 1), lr=0.001, accuracy=0.5, norm=2.0, scale=1024.0)
    return time.process_time() - start - in_steps, in_steps


def bench_overhead(steps=800):
    nbkit.display.set_sink(Nowhere())
    with nbkit.start(1, devices="cpu") as group:
        group.run(train, True, 10)
        bare, _ = group.run(train, False, steps)[0]
        dashboard = nbkit.watch_memory(group)
        watched, in_steps = group.run(train, True, steps)[0]
        dashboard.close()
    nbkit.display.set_sink(None)
    detail = f"{(watched - bare) / steps * 1e6:.0f} us of the rank's CPU time per step"
    report("logger and dashboard, % of a 5 ms step", (watched - bare) / in_steps * 100, detail, at_most=2)


def bench_summary():
    import torchinfo
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
    ours = min(cpu_seconds(lambda: repr(nbkit.summarize(model))) for _ in range(15))
    theirs = min(cpu_seconds(lambda: repr(torchinfo.summary(model, verbose=0))) for _ in range(5))
    detail = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms; {nbkit.summarize(model).total:,} parameters"
    report("summarize a 7B meta model, speed / torchinfo", theirs / ours, detail, at_least=10)


if __name__ == "__main__":
    bench_update()
    bench_redraw()
    bench_summary()
    bench_overhead()
